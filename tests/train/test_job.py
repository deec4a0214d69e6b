import inspect
import json
import os
import shutil
import signal

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import jobs
import nbddp
from support import ROOT, torchrun


def names(folder):
    return sorted(path.name for path in folder.glob("*.pt"))


def saved_weights(path):
    return [value.numpy().tobytes() for value in torch.load(path, weights_only=True)["model"].values()]


def rows(folder):
    return [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()[1:]]


def plain_job(folder, batch_size, **options):
    model = jobs.network(dropout=0, batchnorm=False)
    x = jobs.Noisy(44).x
    data, optimizer = (
        TensorDataset(x, x.sum(1, keepdim=True)),
        torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    parts = {"model": model, "optimizer": optimizer, "step": jobs.step, "scheduler": scheduler}
    return nbddp.Job(folder, train=nbddp.loader(data, batch_size), **parts | options), data, model, optimizer, scheduler


def by_hand(folder, interval, dtype=None):
    _, data, model, optimizer, scheduler = plain_job(folder, 12)
    sampler, scaler = DistributedSampler(data, 1, 0), torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for batch in DataLoader(data, 12, sampler=sampler):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = jobs.step(model, batch)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            if interval == "step":
                scheduler.step()
        if interval == "epoch":
            scheduler.step()
    return model


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    ("interval", "precision", "dtype"),
    [("epoch", "fp32", None), ("step", "bf16", torch.bfloat16), ("step", "fp16", torch.float16)],
)
def test_a_job_is_the_loop_that_one_would_write(tmp_path, interval, precision, dtype):
    job, _, model, *_ = plain_job(tmp_path, 12, scheduler_interval=interval, precision=precision, clip_norm=0.5)
    job.start(epochs=3)
    assert jobs.weights(model) == jobs.weights(by_hand(tmp_path, interval, dtype))


def test_accumulating_on_two_ranks_is_one_large_batch(pair, tmp_path):
    pair.push({"folder": tmp_path})
    pair.run(f"import jobs\nfrom torch.utils.data import TensorDataset\n{inspect.getsource(plain_job)}")
    pair.run("job, _, model, *_ = plain_job(folder, 3, accumulate=2, clip_norm=0.5); job.start(epochs=3)")
    torch.testing.assert_close(pair.pull("model").state_dict(), by_hand(tmp_path, "epoch").state_dict())


def test_sync_batchnorm_on_two_ranks_is_batchnorm_on_one(pair, tmp_path):
    def train(folder, batch_size):
        model, x = jobs.network(dropout=0), jobs.Noisy(16).x
        batches, optimizer = nbddp.loader(TensorDataset(x, x[:, :1]), batch_size), torch.optim.SGD(model.parameters())
        nbddp.Job(folder, model=model, optimizer=optimizer, step=jobs.step, train=batches, sync_batchnorm=True).start(1)
        return model.state_dict()

    torch.testing.assert_close(pair.call(train, tmp_path / "two", 4)[1], train(tmp_path / "one", 8))


@pytest.mark.parametrize("options", ["wrap=jobs.in_buckets, workers=1", "accumulate=2", "wrap=jobs.sharded"])
def test_resuming_on_three_ranks_is_bit_identical(trio, tmp_path, options):
    trio.push({"folder": tmp_path})
    trio.run(f"import jobs; job, model = jobs.make(folder, save_every_steps=4, {options}); job.start(epochs=3)")
    trio.run("unbroken = jobs.weights(model)")
    history = rows(tmp_path)
    for ckpt in (2, next(name for name in names(tmp_path) if "step" in name)):
        trio.run(f"job, model = jobs.make(folder, seed=5, {options}); job.resume({ckpt!r}, epochs=3)")
        trio.run("resumed = jobs.weights(model)")
        assert trio.gather("resumed") == trio.gather("unbroken")
        assert rows(tmp_path) == history
        shown = trio.metrics["loss"]
        losses = [(row["step"], row["values"]["loss"]) for row in history if row["epoch"] is None]
        assert list(zip(shown.steps, shown.values[:, 0], strict=True)) == losses
        assert len(trio.metrics["val/error"].steps) == 3


def test_scores_are_weighted_by_sample_at_any_world_size(trio, pair, tmp_path):
    job, model = jobs.make(tmp_path)
    job.start(epochs=1)
    (batch,) = nbddp.loader(jobs.Noisy(13), 13, train=False)
    expected = {"loss": jobs.step(model.eval(), batch).item(), "error": jobs.error(model, batch).mean().item()}
    assert job.evaluate() == pytest.approx(expected, rel=1e-6)
    for ranks in (pair, trio):
        for options in ({}, {"wrap": jobs.sharded}):
            scores = ranks.call(lambda options: jobs.make(tmp_path, 3, **options)[0].evaluate(ckpt=1), options)
            assert scores == [pytest.approx(expected, rel=1e-6)] * ranks.world_size


def test_evaluating_leaves_the_live_model_as_it_was(pair, tmp_path):
    pair.run(
        f"""
import jobs
job, model = jobs.make({str(tmp_path)!r})
job.start(epochs=2)
model[3].eval()
def state(): return jobs.weights(model), [m.training for m in model.modules()], torch.get_rng_state().tolist()
before = state()
scores = [job.evaluate(ckpt=1), job.evaluate(), job.evaluate(ckpt="latest")]
after = state()
"""
    )
    assert pair.gather("before") == pair.gather("after")
    logged = [row["values"]["val/loss"] for row in rows(tmp_path) if row["epoch"]]
    assert [score["loss"] for score in pair.pull("scores", 1)] == [*logged, logged[1]]


@pytest.mark.parametrize(
    ("name", "at", "training", "saved"),
    [("SIGTERM", 11, True, "epoch-0002-step-00000011.pt"), ("SIGUSR1", 1, False, "epoch-0001-step-00000008.pt")],
)
def test_a_signal_to_one_rank_and_its_workers_saves_on_all(pair, tmp_path, name, at, training, saved):
    pair.push({"folder": tmp_path})
    pair.run(
        f"""
import jobs, os, psutil, signal
job, model = jobs.make(folder / "unbroken"); job.start(epochs=2); unbroken = jobs.weights(model)
def send():
    for process in [psutil.Process(), *psutil.Process().children()] if rank == 1 else []:
        process.send_signal(signal.{name})
job, model = jobs.make(folder, workers=1, step=jobs.step_that(send, {at}, {training}))
"""
    )
    with pytest.raises(nbddp.RankError, match=f"SystemExit: {128 + getattr(signal, name)}") as raised:
        pair.run("job.start(epochs=2)")
    assert raised.value.ranks == [0, 1]
    assert names(tmp_path)[-1] == saved
    pair.run("job, model = jobs.make(folder, seed=4); job.resume(epochs=2); resumed = jobs.weights(model)")
    assert pair.gather("resumed") == pair.gather("unbroken")
    assert rows(tmp_path) == rows(tmp_path / "unbroken")


def test_stop_in_a_notebook_saves_and_the_chart_goes_on(notebook):
    notebook.ok(
        f"%ddp import sys; sys.path.append({str(ROOT / 'tests')!r}); import jobs; job, model = jobs.make('run')"
    )
    cell = notebook.start("%%ddp\njob.start(epochs=10_000)")
    notebook.until(lambda: "epoch 2/10000: loss" in cell.text and " left" in cell.text)
    notebook.stop()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    assert "and saved run/epoch-" in cell.text
    epochs = len(names(notebook.folder / "run")) + 1
    resumed = notebook.ok(f"%%ddp\njob.resume(epochs={epochs})")
    assert any("image/png" in data for data in resumed.displays)
    assert notebook.value("nbddp.current_cluster().metrics['loss'].steps.tolist()") == list(range(1, epochs * 8 + 1))
    notebook.ok(f"%%ddp\njob, other = jobs.make('unbroken'); job.start(epochs={epochs})")
    assert notebook.gather("jobs.weights(model) == jobs.weights(other)") == [True, True]


def test_starting_and_going_back_in_one_cell_draws_each_step_once(notebook):
    notebook.ok(f"%ddp import sys; sys.path.append({str(ROOT / 'tests')!r}); import jobs; job, _ = jobs.make('back')")
    notebook.ok("%%ddp\njob.start(epochs=9); job.resume(ckpt=1, epochs=2); job.resume(epochs=3)")
    assert notebook.value("nbddp.current_cluster().metrics['loss'].steps.tolist()") == list(range(1, 25))
    assert notebook.value("nbddp.current_cluster().metrics['val/loss'].steps.tolist()") == [8, 16, 24]


def test_torchrun_gives_the_weights_that_the_ranks_give(pair, tmp_path):
    code = f"import sys; sys.path.append({str(ROOT / 'tests')!r}); import jobs; jobs.make(FOLDER)[0].resume(epochs=2)"
    (tmp_path / "train.py").write_text(code.replace("FOLDER", "'torchrun'"))
    assert "epoch 2/2: loss" in torchrun("train.py", 2, tmp_path)
    pair.run(code.replace("FOLDER", repr(str(tmp_path))))
    assert saved_weights(tmp_path / "epoch-0002.pt") == saved_weights(tmp_path / "torchrun/epoch-0002.pt")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"save_every_epochs": 2}, ["0002", "0003"]),
        ({"save_every_epochs": None, "save_every_steps": 10}, ["0001-step-00000010", "0002-step-00000020", "0002", "0003-step-00000040", "0003"]),
        ({"save_every_minutes": 1e-9, "keep": 2, "val": None, "metrics": None}, ["0003-step-00000044", "0003"]),
        ({"keep": 1, "best": "error", "best_mode": "max"}, ["0001", "0003"]),
    ],
)  # fmt: skip
def test_when_it_saves_and_what_it_keeps(tmp_path, options, expected):
    jobs.make(tmp_path, **options)[0].start(epochs=3)
    assert names(tmp_path) == [f"epoch-{name}.pt" for name in expected]


def test_the_best_is_remembered_across_a_resume(tmp_path):
    options = {"keep": 1, "best": "error", "best_mode": "max"}
    jobs.make(tmp_path, **options)[0].start(epochs=2)
    job, _ = jobs.make(tmp_path, **options)
    job.resume(epochs=4)
    errors = [row["values"]["val/error"] for row in rows(tmp_path) if row["epoch"]]
    assert job.evaluate("best")["error"] == max(errors) == errors[0]


def test_a_plateau_scheduler_watches_validation(tmp_path):
    _, data, model, optimizer, _ = plain_job(tmp_path, 12)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    loaders = {"train": nbddp.loader(data, 8), "val": nbddp.loader(data, 8, train=False)}
    job = nbddp.Job(tmp_path, model=model, optimizer=optimizer, step=jobs.step, scheduler=scheduler, **loaders)
    job.start(epochs=1)
    assert scheduler.best == job.evaluate()["loss"]


def test_nothing_is_lost_by_accident(tmp_path):
    job, _ = jobs.make(tmp_path)
    job.resume(epochs=3)
    third = (tmp_path / "epoch-0003.pt").read_bytes()
    for call, words in [
        (lambda: job.start(epochs=3), r"has checkpoints \(epochs 1-3\).*overwrite=True"),
        (lambda: job.resume(ckpt=7, epochs=9), "no checkpoint 7. It has: epochs 1-3"),
        (lambda: job.evaluate(ckpt=7), "no checkpoint 7. It has: epochs 1-3"),
        (lambda: job.resume(ckpt=2, epochs=1), "Try epochs=3"),
    ]:
        with pytest.raises(nbddp.NbddpError, match=words):
            call()
    job.resume(epochs=2)
    assert len(names(tmp_path)) == 3
    job.resume(ckpt=1, epochs=2)
    assert names(tmp_path) == ["epoch-0001.pt", "epoch-0002.pt"]
    assert (tmp_path / "set-aside/1/epoch-0003.pt").read_bytes() == third
    assert [rows(folder)[-1]["step"] for folder in (tmp_path, tmp_path / "set-aside/1")] == [30, 45]
    job.start(epochs=1, overwrite=True)
    assert (names(tmp_path), len(rows(tmp_path))) == (["epoch-0001.pt"], 16)


def test_a_damaged_latest_falls_back_and_says_so(tmp_path, capsys):
    job, unbroken = jobs.make(tmp_path)
    job.start(epochs=2)
    os.truncate(tmp_path / "epoch-0002.pt", 1000)
    (tmp_path / "epoch-0003.pt.partial-0123abcd").touch()
    with open(tmp_path / "history.jsonl", "a") as history:
        history.write('{"step": 3')
    job, model = jobs.make(tmp_path, seed=1)
    with pytest.raises(nbddp.CheckpointError, match=r"epoch-0002\.pt is damaged"):
        job.resume(ckpt=2, epochs=3)
    job.resume(epochs=2)
    said = capsys.readouterr().err
    assert "epoch-0002.pt is damaged" in said
    assert "Falling back" in said
    assert jobs.weights(model) == jobs.weights(unbroken)
    assert (len(rows(tmp_path)), list(tmp_path.glob("*partial*"))) == (32, [])
    for name in names(tmp_path):
        os.truncate(tmp_path / name, 0)
    with pytest.raises(nbddp.CheckpointError, match=r"epoch-0001\.pt is damaged"):
        job.resume(epochs=2)


def test_two_jobs_cannot_write_one_folder(pair, tmp_path):
    def intrude():
        with pytest.raises(nbddp.CheckpointError, match=r"Another job is writing .* \(this process\)"):
            jobs.make(tmp_path)[0].resume(epochs=1)
        with pytest.raises(nbddp.RankError, match=f"Another job is writing .*pid {os.getpid()}"):
            pair.call(lambda folder: jobs.make(folder)[0].resume(epochs=1), tmp_path)

    jobs.make(tmp_path, step=jobs.step_that(intrude, 2))[0].start(epochs=1)
    pair.call(lambda folder: jobs.make(folder)[0].resume(epochs=2), tmp_path)


def test_tensorboard_shows_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job, _ = jobs.make(tmp_path, tensorboard=True)
    job.start(epochs=2)
    job.resume(ckpt=1, epochs=3)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 46))
    logged = [row["values"]["val/error"] for row in rows(tmp_path) if row["epoch"]]
    assert [event.value for event in events.Scalars("val/error")] == pytest.approx(logged)


def test_a_stored_folder_still_resumes(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/job-format-1", tmp_path / "job")
    model, data = torch.nn.Linear(1, 1, bias=False), TensorDataset(torch.ones(2, 1), torch.ones(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    nbddp.Job(folder, model=model, optimizer=optimizer, step=jobs.step, train=nbddp.loader(data, 1)).resume(epochs=2)
    assert [row["values"]["loss"] for row in rows(folder) if not row["epoch"]] == [1, 1 / 4, 1 / 16, 1 / 64]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"train": jobs.Noisy(3)}, r"nbddp.loader\(train_set"),
        ({"train": DataLoader([])}, "no batch in epoch 1"),
        ({"step": lambda model, batch: {"mse": jobs.step(model, batch)}}, "needs a 'loss'"),
        ({"step": lambda model, batch: {"loss": jobs.step(model, batch), "id": "a"}}, "a str as 'id'"),
        ({"state": {"model": 1}}, "cannot name an entry"),
        ({"on_step": 3}, "takes a function"),
        ({"on_nan": "ignore"}, "'stop', 'skip', 'continue'"),
        ({"val": nbddp.loader([1], 1)}, "train=False"),
        ({"train": nbddp.loader([1], 2, drop_last=True)}, "no batch"),
        ({"model": torch.nn.Linear(1, 1)}, "none of this model's parameters"),
        ({"precision": "half"}, "'fp32', 'bf16', 'fp16'"),
        ({"keep": 0}, "above 0"),
        ({"best": "accuracy"}, "'loss', 'error'"),
        ({"metrics": [len]}, "by name"),
        ({"step": lambda model, batch: 0.5}, "returned a float"),
    ],
)
def test_bad_arguments_say_why(tmp_path, options, words):
    with pytest.raises(nbddp.NbddpError, match=words):
        jobs.make(tmp_path, **options)[0].start(epochs=1)
