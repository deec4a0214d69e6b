"""A decentralized model does the right thing, or refuses on all ranks alike."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbddp
from gossip import assert_close, loss_of, simulate, train, weights, wrap
from nbddp.decentralized import DecentralizedDataParallel, optim_fn_adamw
from nbddp.errors import UsageError
from support import stop_when

ALONE = [[[1.0]]]


def sgd(named):
    return torch.optim.SGD([parameter for _, parameter in named], lr=0.1)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


@pytest.mark.parametrize("topology", ["ring", "complete"])
@pytest.mark.parametrize(
    "call",
    [
        "with model.averaged(): pass",
        "model.global_avg()",
        "model.consensus_distance()",
        "nbddp.save(path, dict(m=model))",
    ],
)
def test_a_collective_call_refuses_ranks_at_different_steps(ranks, tmp_path, topology, call):
    ranks.run(f"path, model = '{tmp_path}/a.pt', wrap(rank, topology={topology!r})")
    with pytest.raises(nbddp.RankError, match=r"5 on ranks 0,2; 6 on rank 1\. Give each rank equally many") as caught:
        ranks.run(f"before = train(model, rank, 5 + (rank == 1))\n{call}")
    assert caught.value.ranks == [0, 1, 2] and not list(tmp_path.iterdir())
    ranks.run(f"assert torch.equal(weights(model), before); train(model, rank, 8)\n{call}")


@pytest.mark.parametrize("topology", ["ring", "complete"])
@pytest.mark.parametrize("then", ["", "model.global_avg()"])
def test_a_rank_that_is_many_steps_on_is_told_of_batch_counts(ranks, topology, then):
    with pytest.raises(nbddp.DeadlockError, match="numbers of batches") as caught:
        ranks.run(f"model = wrap(rank, topology={topology!r}); train(model, rank, 3 if rank else 9)\n{then}")
    assert "tag" not in str(caught.value) and "join" not in str(caught.value)


@pytest.mark.parametrize("optim_fn", [optim_fn_adamw, sgd])
@pytest.mark.parametrize(("bypass", "refusal"), [(False, UsageError), (True, RuntimeError)])
def test_a_second_backward_through_one_graph_is_refused(optim_fn, bypass, refusal):
    model = DecentralizedDataParallel(layers(), optim_fn)
    loss = (model.module if bypass else model)(torch.ones(2, 4)).square().sum()
    with model.no_sync():
        loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    after = weights(model)
    with pytest.raises(refusal, match=r"no_sync|modified by an inplace"):
        loss.backward()
    assert torch.equal(weights(model), after)


class Policy(nn.ModuleList):
    def forward(self, hidden, run):
        for layer in self:
            hidden = run(functools.partial(run, layer), hidden) if hidden.requires_grad else layer(hidden)
        return torch.distributions.Normal(hidden, 1.0)


@pytest.mark.parametrize("bypass", [False, True])
@pytest.mark.parametrize("options", [{}, {"bucket_size_in_mb": 1e-4}, {"grad_clip_norm": 100}])
def test_reentrant_checkpoints_make_one_step_whatever_forward_returns(bypass, options):
    plain, model = (
        Policy([layers(), layers(), layers()]),
        DecentralizedDataParallel(Policy([layers(), layers(), layers()]), sgd, **options),
    )
    optimizer, x = sgd(plain.named_parameters()), torch.ones(2, 4)
    for _ in range(3):
        optimizer.zero_grad()
        (-plain(x, lambda layer, x: layer(x)).log_prob(x).mean()).backward()
        optimizer.step()
        run = functools.partial(checkpoint, use_reentrant=True)
        (-(model.module if bypass else model)(x, run).log_prob(x).mean()).backward()
    assert model.steps == 3
    torch.testing.assert_close(weights(model), weights(plain))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_second_backward_through_a_checkpoint_and_a_distribution_is_refused(reentrant):
    model, x = DecentralizedDataParallel(Policy([layers()]), optim_fn_adamw), torch.ones(2, 4, requires_grad=True)
    loss = model(x, functools.partial(checkpoint, use_reentrant=reentrant)).log_prob(x).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(UsageError, match="before the model's last step"):
        loss.backward()


@pytest.mark.parametrize("options", [{}, {"grad_clip_norm": 1}])
def test_around_the_wrapper_a_caught_error_costs_one_more_batch_and_says_so(options):
    model, x = DecentralizedDataParallel(layers(), sgd, **options), torch.ones(4)
    (hidden := model.module[0](x)).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.module[1:](hidden).sum().backward()
    with pytest.raises(UsageError, match="Repeat this batch"):
        model.module(x).sum().backward()
    model.module(x).sum().backward()
    plain = DecentralizedDataParallel(layers(), sgd, **options)
    plain(x).sum().backward()
    assert model.steps == 2 and torch.equal(weights(model), weights(plain))


def test_assigned_weights_are_told_of_at_once_and_a_copy_of_the_average_trains(capsys):
    model = wrap(0)
    with model.averaged():
        twin = copy.deepcopy(model)
    assert_close([train(twin, 0, 2)], simulate(ALONE, 2))
    model.load_state_dict(twin.state_dict())
    assert not capsys.readouterr().err
    model.load_state_dict(copy.deepcopy(twin.state_dict()), assign=True)
    assert "Wrap its module again" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "bypass"),
    [
        (lambda net: net.__setitem__(2, nn.Linear(4, 1)), False),
        (lambda net: net.append(nn.Linear(4, 1)), True),
        (lambda net: net.load_state_dict(layers().state_dict(), assign=True), False),
    ],
)
def test_parameters_that_came_after_wrapping_are_refused_until_it_is_wrapped_again(change, bypass):
    model = DecentralizedDataParallel(layers(), sgd)
    model(torch.ones(4)).sum().backward()
    change(model.module)
    with pytest.raises(UsageError, match=r"Call model.global_avg\(\), and wrap model.module again"):
        (model.module if bypass else model)(torch.ones(4)).sum().backward()
    model.global_avg()
    model, before = DecentralizedDataParallel(model.module, sgd), weights(model.module[-1])
    model(torch.ones(4)).sum().backward()
    assert not torch.equal(weights(model.module[-1]), before)


def test_a_backward_pass_inside_the_average_is_no_step_and_leaves_no_gradient():
    model = wrap(0)
    train(model, 0, 2)
    with model.averaged():
        loss_of(model, 5, 5).backward()
        assert model.module.last.weight.grad is not None
    assert_close([train(model, 0, 4)], simulate(ALONE, 4))


def test_a_saliency_map_leaves_the_replicas_and_what_they_had_accumulated(ranks):
    code = "model = wrap(rank); train(model, rank, 2)\nwith model.no_sync(): loss_of(model, rank, 7).backward()\n{}\nresult = train(model, rank, 4)"
    ranks.run(code.format(""))
    expected = torch.stack(ranks.gather("result"))
    ranks.run(code.format("with model.averaged(): loss_of(model, 0, 0).backward()"))
    assert_close(ranks.gather("result"), expected)


def test_stop_turns_off_the_accumulation_that_its_cell_turned_on(ranks, tmp_path, capsys):
    ranks.run("model = wrap(rank); train(model, rank, 2); model.set_accumulate_grad(True)")
    with stop_when((tmp_path / "ready").exists), pytest.raises(KeyboardInterrupt):
        ranks.run(f"model.set_accumulate_grad(True); dist.barrier(); open('{tmp_path}/ready', 'a'); time.sleep(99)")
    assert "is off again" in "".join(capsys.readouterr())
    ranks.run("loss_of(model, rank, 2).backward(); assert model.steps == 3; model.set_accumulate_grad(True)")
    with pytest.raises(nbddp.RankError):
        ranks.run("1 / 0")
    ranks.run("loss_of(model, rank, 3).backward(); assert model.steps == 3")


def test_a_pull_and_a_second_wrapping_say_that_they_take_one_replica(ranks, capsys):
    def said(action, *arguments):
        action(*arguments)
        return "".join(capsys.readouterr())

    ranks.run("model = wrap(rank); train(model, rank, 3);")
    assert "own replica" in said(ranks.pull, "model") and "own replica" in said(ranks.pull, "model.module")
    assert "start from rank 0's replica" in said(ranks.run, "model = wrap(rank, net=model.module)")
    ranks.run("train(model, rank, 3); model.global_avg()")
    assert said(ranks.pull, "model") == said(ranks.run, "model = wrap(rank, net=model.module)") == ""
