"""A decentralized model's life on three ranks: cells, faults, checkpoints and jobs."""

import pytest
import torch

import nbddp
from gossip import PRELUDE, assert_close, simulate, teams
from support import stop_when

MATRICES = {"ring": teams(3, "01", "12"), "complete": teams(3, "012")}
either_transport = pytest.mark.parametrize("topology", MATRICES)


def each(ranks, expression):
    ranks.run(f"result = {expression}")
    return ranks.gather("result")


def assert_trains_on_from_own_replicas(ranks, topology):
    """All are at one step, with replicas that differ; and the next step mixes those by that step's matrix."""
    (step,) = set(each(ranks, "model.steps"))
    assert len(set(each(ranks, "model.get_lr()"))) == 1
    before = torch.stack(each(ranks, "weights(model)"))
    assert not torch.equal(before[0], before[2])
    ranks.run("for o in model.optimizers: o.param_groups[0]['lr'] = o.param_groups[1]['lr'] = 0.0")
    matrix = torch.tensor(MATRICES[topology][step % len(MATRICES[topology])])
    assert_close(each(ranks, f"train(model, rank, {step + 1})"), matrix @ before)
    ranks.run(f"train(model, rank, {step + 4})")


@either_transport
def test_an_exchange_that_is_pending_at_a_cells_end_is_no_deadlock_and_is_used(ranks, topology, capsys):
    ranks.run(f"model = wrap(rank, topology={topology!r})")
    for step in range(1, 5):
        ranks.run(f"time.sleep(0.25 * (rank == {step})); train(model, rank, {step});")
        ranks.run("loss_of(model, rank, 0);", ranks=0)
        ranks.run("dist.barrier()")
    assert_close(each(ranks, "weights(model)"), simulate(MATRICES[topology], 4))
    assert capsys.readouterr() == ("", "")


@either_transport
@pytest.mark.parametrize("fault", ["1 / 0", "rank or 1 / 0; dist.barrier()", "loss_of(model, rank, 3); 1 / 0"])
def test_a_fault_between_steps_changes_no_number(ranks, topology, fault):
    with pytest.raises(nbddp.RankError, match="ZeroDivisionError"):
        ranks.run(f"model = wrap(rank, topology={topology!r}); train(model, rank, 3); dist.barrier(); {fault}")
    assert_close(each(ranks, "train(model, rank, 6)"), simulate(MATRICES[topology], 6))


@either_transport
@pytest.mark.parametrize("fault", ["1 / 0", "loss_of(model, 1, 3, in_backward=lambda: 1 / 0).backward()"])
def test_after_one_ranks_error_each_keeps_its_replica(ranks, topology, fault, capsys):
    with pytest.raises(nbddp.RankError, match="ZeroDivisionError") as caught:
        ranks.run(
            f"model = wrap(rank, topology={topology!r}); train(model, rank, 3)\nif rank == 1: {fault}\ntrain(model, rank, 9)"
        )
    assert caught.value.ranks == [1]
    assert "took the parameters" not in capsys.readouterr().out
    assert_trains_on_from_own_replicas(ranks, topology)


@either_transport
def test_unequal_numbers_of_steps_are_a_deadlock(ranks, topology, capsys):
    with pytest.raises(nbddp.DeadlockError):
        ranks.run(f"model = wrap(rank, topology={topology!r}); train(model, rank, 9 if rank else 3)")
    assert "Each rank keeps its own replica" in capsys.readouterr().out
    assert_trains_on_from_own_replicas(ranks, topology)


@either_transport
def test_training_goes_on_after_stop(ranks, topology, tmp_path):
    ranks.run(f"model = wrap(rank, topology={topology!r})")
    with stop_when((tmp_path / "ready").exists), pytest.raises(KeyboardInterrupt):
        ranks.run(f"train(model, rank, 3); open('{tmp_path}/ready', 'w').close(); train(model, rank, 10**9)")
    assert_trains_on_from_own_replicas(ranks, topology)


def test_a_dead_rank_gets_a_survivors_replica_and_the_others_keep_theirs(ranks):
    ranks.run("model = wrap(rank, topology='complete'); kept = train(model, rank, 3)")
    with pytest.raises(nbddp.RankDiedError):
        ranks.run("if rank == 1: os._exit(1)")
    ranks.run(PRELUDE, ranks=1)
    ranks.copy("model", "kept")
    assert all(each(ranks, "torch.equal(weights(model), kept)"))
    assert_trains_on_from_own_replicas(ranks, "complete")
    assert_close(each(ranks, "train(wrap(rank), rank, 3)"), simulate(MATRICES["ring"], 3))


def test_a_pull_gives_the_plain_module_and_the_distance_can_be_plotted(ranks):
    ranks.run("model = wrap(rank)\nfor n in (1, 2, 3): train(model, rank, n); nbddp.log(d=model.consensus_distance())")
    expected = simulate(MATRICES["ring"], 3)
    assert ranks.metrics["d"].values[-1] == pytest.approx((expected - expected.mean(0)).norm(dim=1).tolist(), abs=1e-5)
    assert_close([torch.cat([p.detach().flatten() for p in ranks.pull("model", rank=2).parameters()])], expected[2:])
    with pytest.raises(nbddp.RankError, match="differ on purpose"):
        ranks.run("nbddp.check_replicas(model)")


@pytest.mark.parametrize(("optimizer", "topology"), [("adamw", "ring"), ("accum_adam", "complete")])
def test_each_rank_resumes_its_own_replica_bit_for_bit(ranks, tmp_path, optimizer, topology):
    ranks.run(f"""
path, model = "{tmp_path}/last.pt", wrap(rank, {optimizer!r}, {topology!r})
train(model, rank, 5)
nbddp.save(path, dict(model=model))
unbroken = train(model, rank, 10)
for model in (model, wrap(7, {optimizer!r}, {topology!r})):
    nbddp.load(path, dict(model=model))
    assert model.steps == 5 and torch.equal(train(model, rank, 10), unbroken)""")
    assert_close(ranks.gather("unbroken"), simulate(MATRICES[topology], 10, optimizer))


def test_a_job_resumes_exactly_and_validates_the_average(ranks, tmp_path):
    ranks.run(f"""
import jobs
def make(folder, seed):
    model = wrap(rank, net=jobs.network(seed), bucket_size_in_mb=0.002)
    torch.manual_seed(seed + rank)
    train, val = nbddp.loader(jobs.Noisy(59), 4), nbddp.loader(list(zip(torch.eye(6), torch.ones(6, 1))), 3, train=False)
    return nbddp.Job(f"{tmp_path}/{{folder}}", model=model, step=jobs.step, train=train, val=val, accumulate=2), model
job, unbroken = make("whole", 0)
job.start(epochs=2)
make("broken", 0)[0].start(epochs=1)
job, model = make("broken", 1)
job.resume(epochs=2)
assert model.steps == 6 and jobs.weights(model) == jobs.weights(unbroken)
scores = job.evaluate()["loss"], job.evaluate(ckpt=2)["loss"]
assert jobs.weights(model) == jobs.weights(unbroken)""")
    replicas = ranks.gather("model")
    states, mean = [replica.state_dict() for replica in replicas], replicas[0].eval()
    assert not torch.equal(states[0]["0.weight"], states[1]["0.weight"])
    mean.load_state_dict({key: sum(state[key] for state in states) / 3 for key in states[0]})
    assert ranks.pull("scores") == pytest.approx([(mean(torch.eye(6)) - 1).pow(2).mean().item()] * 2, abs=1e-5)
    with pytest.raises(nbddp.RankError, match="give grad_clip_norm= to DecentralizedDataParallel"):
        ranks.run("nbddp.Job('unused', model=model, step=jobs.step, train=None, clip_norm=1)")


def test_on_digits_it_ends_within_a_point_of_ddp(ranks):
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    ranks.push({"images": torch.tensor(images / 16).float()[order], "labels": torch.tensor(labels)[order]})
    ranks.run("""
optim_fn = functools.partial(optim_fn_adamw, lr=0.02)
schedule = functools.partial(lr_scheduler_fn_cosine_with_warmup, t_max=190, t_warmup=10)

def accuracy(topology):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    if topology:
        model = DecentralizedDataParallel(net, optim_fn, schedule, topology)
    else:
        model, scheduler = nbddp.parallelize(net), schedule(optimizer := optim_fn(list(net.named_parameters())))
    for batch in torch.randint(400, (200, 32)) * 3 + rank:  # each rank has 400 images of its own
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        if not topology:
            optimizer.step(); optimizer.zero_grad(); scheduler.step()
    if topology:
        model.global_avg()
    return (net(images[1200:]).argmax(1) == labels[1200:]).float().mean().item()
result = [accuracy(topology) for topology in (None, "ring", "one-peer-exp")]""")
    ddp, *decentralized = ranks.pull("result")
    assert ddp > 0.95
    assert min(decentralized) >= ddp - 0.01


@either_transport
def test_an_average_right_after_a_caught_error_first_finishes_that_step(ranks, topology):
    ranks.run(f"""
model = wrap(rank, topology={topology!r}); train(model, rank, 2)
try: loss_of(model, rank, 2, in_backward=lambda: 1 / rank and None).backward()
except ZeroDivisionError: pass
with model.averaged(): inside = weights(model)
""")
    assert each(ranks, "model.steps") == [3, 3, 3]
    assert_close(each(ranks, "inside"), torch.stack(each(ranks, "weights(model)")).mean(0).expand(3, -1))


def test_averaging_equal_things_changes_none_of_them(ranks):
    """Neither bfloat16 weights, whose sum would round, nor a mask, whose sum would overflow."""
    ranks.run("""
net = nn.Linear(40, 40).bfloat16(); net.register_buffer("mask", mask := torch.tensor(torch.finfo().min))
model = DecentralizedDataParallel(net, lambda named: torch.optim.SGD([p for _, p in named], lr=0))
before = weights(model)
for _ in range(3): model(torch.ones(40).bfloat16()).sum().backward()
with model.averaged(): assert torch.equal(weights(model), before) and net.mask == torch.finfo().min
""")


def test_a_change_between_steps_is_mixed_alike_with_and_without_an_average(ranks):
    code = "model = wrap(rank); train(model, rank, 2); model.module.last.bias.data += 1\n{}\nresult = train(model, rank, 4)"
    ranks.run(code.format(""))
    expected = torch.stack(ranks.gather("result"))
    ranks.run(code.format("with model.averaged(): pass"))
    assert_close(ranks.gather("result"), expected)
