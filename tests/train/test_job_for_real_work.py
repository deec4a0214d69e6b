"""State, callbacks, unfreezing and every kind of loader, against unbroken runs and against one process."""

import collections
import itertools

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import fine_tuning
import jobs
import nbddp
from support import IS_OLDEST_TORCH


@pytest.fixture
def ranks(trio, tmp_path):
    trio.push({"folder": tmp_path})
    trio.run("import fine_tuning, jobs")
    return trio


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        ("own", "on_nan='skip'"),
        ("weighted", "accumulate=2"),
        ("shuffled", ""),
        ("uneven", "accumulate=2"),
        ("streamed", ""),
    ],
)
def test_it_resumes_bit_for_bit_before_and_after_unfreezing_and_at_an_epochs_end(ranks, loader, options):
    ranks.run(f"""
job, trained = fine_tuning.make(folder / "unbroken", {loader!r}, {options})
job.start(3)
unbroken, steps, resumed = trained(), job.step, []
for seed, stop_at, epochs in [(0, 2, 3), (1, None, 1), (2, steps // 3 + 2, 3), (3, steps // 3 * 2, 3), (4, None, 3)]:
    job, trained = fine_tuning.make(folder / "run", {loader!r}, seed, stop_at, {options})
    job.resume(epochs=epochs)
    assert job.step == (stop_at or steps // 3 * epochs)
nbddp.check_replicas(job.model)
resumed = trained()
""")
    assert ranks.gather("resumed") == ranks.gather("unbroken")
    assert ranks.metrics["bias"].steps.tolist() == list(range(1, ranks.pull("steps") + 1))
    assert len(ranks.metrics["val/bias"].steps) == 3 and not ranks.warnings


def test_a_loader_with_no_state_resumes_exactly_at_an_epochs_end_and_else_says_that_it_restarts(ranks, capsys):
    ranks.run("""
job, trained = fine_tuning.make(folder, "plain", save_every_steps=7); job.start(2); unbroken = trained()
job, trained = fine_tuning.make(folder, "plain", 1, save_every_steps=7); job.resume(1, epochs=2); resumed = trained()
""")
    assert ranks.gather("resumed") == ranks.gather("unbroken") and "restarts" not in capsys.readouterr().err
    ranks.run("job.resume('epoch-0002-step-00000007.pt', epochs=2); steps = job.step")
    assert "restarts epoch 2 from its first batch" in capsys.readouterr().err and ranks.pull("steps") == 7 + 5


@pytest.mark.parametrize("wrap", ["", "jobs.sharded"])
def test_ranks_that_run_out_early_train_as_one_process_on_all_samples(ranks, capsys, wrap):
    if wrap and IS_OLDEST_TORCH:
        pytest.skip("on gloo, torch 2.8's FSDP2 adds the ranks' gradients up")
    lengths = [3, 8, 0]
    ranks.run(f"""
model = {wrap}(jobs.network(dropout=0, batchnorm=False))
train, val = (torch.utils.data.DataLoader(fine_tuning.Stream({lengths}), 2) for _ in range(2))
job = nbddp.Job(folder, model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), step=jobs.step, train=train, val=val)
job.start(2); score = job.values["val/loss"]
""")
    model = jobs.network(dropout=0, batchnorm=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for samples in [[0, 1, 3, 4], [2, 5, 6], [7, 8], [9, 10]] * 2:
        optimizer.zero_grad()
        jobs.step(model, fine_tuning.DATA[samples]).backward()
        optimizer.step()
    torch.testing.assert_close(ranks.pull("model").state_dict(), model.state_dict())
    assert ranks.pull("score") == pytest.approx(jobs.step(model, fine_tuning.DATA[:11]).item(), rel=1e-5)
    assert capsys.readouterr().err.count("The data ran out on rank 2") == 1


def test_with_a_plain_shuffling_loader_it_is_the_loop_that_one_would_write(tmp_path):
    job, model = jobs.make(tmp_path, train=DataLoader(fine_tuning.DATA, 8, shuffle=True), scheduler=None)
    job.start(2)
    reference = jobs.network()
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01)
    for _ in range(2):
        for batch in DataLoader(fine_tuning.DATA, 8, shuffle=True):
            optimizer.zero_grad()
            jobs.step(reference, batch).backward()
            optimizer.step()
    assert jobs.weights(model) == jobs.weights(reference)


def test_a_job_that_is_made_again_takes_back_a_callbacks_unfreezing_and_restores_tensors_in_place(tmp_path):
    model = jobs.network()
    model[0].requires_grad_(False)
    optimizer, total = torch.optim.SGD(model.parameters(), 0.1), torch.zeros(())

    def on_epoch(job):
        total.add_(job.epoch)
        model[0].requires_grad_(job.epoch >= 2 or model[0].weight.requires_grad)

    def make(train):
        parts = {"model": model, "optimizer": optimizer, "step": jobs.step, "train": train}
        return nbddp.Job(tmp_path, on_epoch=on_epoch, state={"nested": {"totals": [total]}}, **parts)

    make(DataLoader(fine_tuning.DATA, 8)).start(3)
    unbroken = jobs.weights(model)
    make(DataLoader(fine_tuning.DATA, 8)).resume(1, epochs=3)
    assert jobs.weights(model) == unbroken and total == 6
    make(nbddp.loader(fine_tuning.DATA, 8)).resume(epochs=4)


def test_a_stream_that_was_resumed_is_whole_in_the_next_run(tmp_path):
    job, _ = fine_tuning.make(tmp_path, "streamed", stop_at=3)
    job.start(1)
    job.resume(epochs=1)
    steps = job.step
    job.start(1, overwrite=True)
    assert job.step == 3 and job.resume(epochs=1) is None and job.step == steps == 15


def test_another_loaders_workers_outlast_a_signal_and_not_the_job(tmp_path):
    def send():
        for process in [psutil.Process(), *(set(psutil.Process().children()) - before)]:
            process.terminate()

    before, train = set(psutil.Process().children()), fine_tuning.stateful(fine_tuning.DATA, 4, num_workers=1)
    job, _ = jobs.make(tmp_path, train=train, step=jobs.step_that(send, 3))
    with pytest.raises(SystemExit, match="143"):
        job.start(1)
    job.resume(epochs=1)
    assert job.step == 15 and set(psutil.Process().children()) == before


def test_a_step_that_gathers_is_validated_on_uneven_shares(ranks):
    ranks.run("""
def step(model, batch):
    nbddp.all_gather(batch[0], uneven=True)
    return jobs.step(model, batch)
job, model = jobs.make(folder, step=step, val=nbddp.loader(jobs.Noisy(13), 4, train=False)); job.start(1)
assert abs(job.evaluate()["loss"] - jobs.make(folder)[0].evaluate(1)["loss"]) < 1e-5
""")


def test_unfreezing_by_hand_with_a_new_group_trains_one_model_as_one_process_does(ranks, tmp_path):
    def train(folder, batch_size):
        model = jobs.network(dropout=0, batchnorm=False)
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model[1:].parameters(), 0.05, 0.9)
        data = torch.utils.data.Subset(fine_tuning.DATA, range(24))
        job = nbddp.Job(folder, model=model, optimizer=optimizer, step=jobs.step, train=nbddp.loader(data, batch_size))
        job.start(1)
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.01})
        job.resume(epochs=3)
        return model.state_dict()

    alone = train(tmp_path / "one", 12)
    assert not torch.equal(alone["0.weight"], jobs.network()[0].weight)
    for own in ranks.call(train, tmp_path / "three", 4):
        torch.testing.assert_close(own, alone)


def test_what_cannot_be_wrapped_again_is_refused(ranks):
    ranks.run(
        "job, model = jobs.make(folder, wrap=lambda model: model[0].requires_grad_(False) and nbddp.parallelize(model))"
    )
    with pytest.raises(nbddp.RankError, match=r"0\.weight was frozen when this model was wrapped"):
        ranks.run("model.requires_grad_(True); job.start(1)")
    with pytest.raises(nbddp.RankError, match="ranks differ in which parameters are frozen"):
        ranks.run("jobs.make(folder, on_step=lambda job: rank or job.model[0].requires_grad_(False))[0].start(1)")


@pytest.mark.parametrize("is_decentralized", [False, True])
def test_one_ranks_nan_stops_or_is_skipped_on_all(ranks, is_decentralized):
    ranks.push({"is_decentralized": is_decentralized})
    ranks.run("""
def make(name, **options):
    model, calls = jobs.network(), iter(range(99))
    step = lambda model, batch: jobs.step(model, batch) * (float("nan") if next(calls) == 2 and rank == 1 else 1)
    if is_decentralized:
        model = nbddp.decentralized.DecentralizedDataParallel(model, lambda own: torch.optim.SGD([p for _, p in own], 0.1))
    optimizer = None if is_decentralized else torch.optim.SGD(model.parameters(), 0.1)
    return nbddp.Job(folder / name, model=model, optimizer=optimizer, step=step, train=nbddp.loader(jobs.Noisy(59), 4), **options)
job = make("stops")
""")
    with pytest.raises(nbddp.RankError, match="step 3, of epoch 1, the loss on rank 1") as raised:
        ranks.run("job.start(1)")
    assert raised.value.ranks == [0, 1, 2] and {warning.code for warning in ranks.warnings} <= {"not-finite"}
    ranks.run("job.resume(epochs=1, lr=0.01); skips = make('skips', on_nan='skip'); skips.start(1)")
    ranks.run("assert all(p.isfinite().all() for own in (job, skips) for p in own.model.parameters())")
    assert [warning.code for warning in ranks.warnings] == []


def test_a_pushed_or_copied_job_is_as_one_made_on_the_ranks(ranks, tmp_path):
    ranks.push({"pushed": jobs.make(tmp_path / "pushed")[0]})
    ranks.run("""
torch.manual_seed(rank); pushed.start(1)
job, model = jobs.make(folder / "made"); job.start(1)
assert jobs.weights(pushed.model) == jobs.weights(model) and pushed.evaluate() == job.evaluate()
job.resume(epochs=2); unbroken = jobs.weights(model)
""")
    ranks.replace(1)
    ranks.copy("pushed", "unbroken")
    ranks.run("import jobs; pushed.resume(epochs=2); assert jobs.weights(pushed.model)[0] == unbroken[0]")


def test_pushed_loaders_and_loaders_of_one_length_each_share_out_their_epochs(ranks):
    def assert_shared(*names):
        for name in names:
            ranks.run(f"seen = torch.cat(list({name})).tolist()")
            assert sorted(itertools.chain(*ranks.gather("seen"))) == list(range(30))

    make = "a, b = (nbddp.loader(torch.arange(30), 5) for _ in range(2))"
    ranks.push({"pushed": nbddp.loader(torch.arange(30), 5), "val": nbddp.loader(torch.arange(30), 4, train=False)})
    ranks.run(make)
    ranks.run("for own in (a, a, b, pushed): next(iter(own))\nonly_here = nbddp.loader(torch.arange(30), 5)", ranks=0)
    assert_shared("a", "b", "pushed", "val")
    ranks.run(make, ranks=2)  # as on a rank that was replaced
    assert_shared("a", "b")


def test_weights_hold_across_the_ranks_and_are_those_of_one_process(ranks):
    def drawn():
        batches = nbddp.loader(torch.arange(3000), 50, weights=[0] * 1000 + [1] * 1000 + [3] * 1000)
        by_sampler = list(batches.sampler)
        batches.sampler.set_epoch(0)
        return [torch.cat(list(batches)).tolist() for _ in range(2)], by_sampler

    by_rank, (first, second) = ranks.call(drawn), drawn()[0]
    assert [epochs for epochs, _ in by_rank] == [[first[rank::3], second[rank::3]] for rank in range(3)]
    assert all(epochs[0] == by_sampler for epochs, by_sampler in by_rank) and first != second
    shares = collections.Counter(sample // 1000 for sample in first + second)
    assert shares[0] == 0 and 2.7 < shares[2] / shares[1] < 3.3


@pytest.mark.parametrize("sizes", [(4, 4, 4), (5, 0, 2)])
def test_a_contrastive_loss_has_the_gradients_of_one_process_on_the_whole_batch(ranks, sizes):
    def gradients(rows, gather):
        model = jobs.network(dropout=0, batchnorm=False)[:5].double()
        wrapped = nbddp.parallelize(model) if gather else model
        first, second = wrapped(torch.stack([fine_tuning.X[rows], fine_tuning.X[rows].flip(1)]).double())
        if gather:
            both = nbddp.all_gather({"first": first, "second": second}, grad=True, uneven=len(set(sizes)) > 1)
            first, second = (torch.cat(list(own)) for own in both.values())
        torch.nn.functional.cross_entropy(first @ second.T, torch.arange(len(first))).backward()
        return [parameter.grad for parameter in model.parameters()]

    share = lambda own: slice(sum(sizes[:own]), sum(sizes[: own + 1]))  # noqa: E731
    for own in ranks.call(lambda: gradients(share(torch.distributed.get_rank()), True)):
        torch.testing.assert_close(own, gradients(slice(sum(sizes)), False))
    with pytest.raises(nbddp.RankError, match="on all ranks or on none"):
        ranks.run("nbddp.all_gather(torch.ones(1, requires_grad=rank > 0), grad=True)")
