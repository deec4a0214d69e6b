"""A job loses nothing, and does nothing other than it was asked in silence."""

import errno
import os
import re
import shutil

import pytest
import torch
from torch.optim import lr_scheduler as schedules

import jobs
import nbddp
from nbddp.train.job.history import HistoryRow
from nbddp.train.job.policy import Policy


def names(folder):
    return sorted(path.name for path in folder.glob("*.pt"))


def spoilt(at, how="loss"):
    """A step whose calls of these numbers in training, from 1, have a NaN."""
    calls = []

    def step(model, batch):
        calls.extend([None] * model.training)
        if not (model.training and len(calls) in at):
            return jobs.step(model, batch)
        if how == "loss":
            return jobs.step(model, (batch[0] * torch.nan, batch[1]))
        return jobs.step(model, batch) + (next(model.parameters()).sum() * 0).sqrt()

    return step


@pytest.mark.parametrize(("how", "words"), [("loss", "the loss on rank 0 is"), ("gradient", "the gradients are")])
def test_a_nan_stops_it_as_after_the_last_good_step_and_the_advice_works(tmp_path, how, words):
    good, reference = jobs.make(tmp_path / "good", on_step=lambda job: job.step == 17 and job.stop())
    good.start(3)
    job, model = jobs.make(tmp_path / "bad", step=spoilt([18], how), keep=1)
    with pytest.raises(nbddp.NbddpError, match=f"step 18, of epoch 2, {words} not finite") as raised:
        job.start(3)
    assert jobs.weights(model) == jobs.weights(reference) and names(tmp_path / "bad") == ["epoch-0001.pt"]
    eval(re.search(r"job\.resume\(.*?\)", str(raised.value))[0])
    assert job.epoch == 3


def test_a_skipped_step_changes_neither_weights_nor_statistics(tmp_path, capsys):
    seen = []
    job, model = jobs.make(tmp_path, step=spoilt([2, 3]), on_nan="skip", on_step=lambda job: seen.append(jobs.weights(job.model)))  # fmt: skip
    job.start(1)
    assert seen[0] == seen[1] == seen[2] != seen[3] and model[0].weight.isfinite().all()
    said = capsys.readouterr().out
    assert "2 steps of this epoch were skipped" in said and "epoch 1/1: loss nan" not in said


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_what_the_scaler_skips_is_no_nan_unless_it_goes_on(tmp_path):
    job, model = jobs.make(tmp_path / "once", step=spoilt([5]), precision="fp16")
    job.start(1)
    assert all(value.isfinite().all() for value in model.state_dict().values())
    with pytest.raises(nbddp.NbddpError, match="step 14"):
        jobs.make(tmp_path / "ever", step=spoilt(range(5, 99)), precision="fp16")[0].start(1)


@pytest.mark.parametrize("is_old", [False, True])
def test_the_last_finite_and_the_best_outlast_keep_and_a_missing_history(tmp_path, capsys, is_old):
    options = {"keep": 1, "best": "error", "best_mode": "max", "on_nan": "continue"}
    jobs.make(tmp_path, step=spoilt([46]), **options)[0].start(5)
    assert names(tmp_path) == ["epoch-0001.pt", "epoch-0003.pt", "epoch-0005.pt"]
    (tmp_path / "history.jsonl").unlink()
    for path in tmp_path.glob("*.pt") if is_old else ():
        torch.save({name: value for name, value in torch.load(path).items() if name != "job"}, path)
    job, model = jobs.make(tmp_path, **options)
    job.resume(epochs=6)
    assert set(names(tmp_path)) - {"epoch-0005.pt"} == {"epoch-0001.pt", "epoch-0003.pt", "epoch-0006.pt"}
    eval(re.search(r"not finite.*(job\.resume\(.*\))", capsys.readouterr().err)[1])
    assert model[0].weight.isfinite().all()


def test_a_score_that_rises_as_the_loss_falls_is_warned_of_and_its_highest_kept(tmp_path, capsys):
    metrics = {"fit": lambda model, batch: -jobs.step(model, batch)}
    job, _ = jobs.make(tmp_path, metrics=metrics, best="fit", keep=1, on_epoch=lambda job: job.epoch == 3 and job.model[6].bias.data.add_(50))  # fmt: skip
    job.start(4)
    assert capsys.readouterr().err.count('best_mode="max"') == 1 and "epoch-0003.pt" in names(tmp_path)
    jobs.make(tmp_path / "same", metrics={"mse": jobs.step}, best="mse")[0].start(3)
    assert "best_mode" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("best", "losses", "scores"), [("m", [1, 2, 3], [9, 8, 7]), ("val_acc", [0.3, 0.4, 0.5], [0.85, 0.91, 0.87])]
)
def test_so_is_one_that_falls_as_the_loss_rises_or_is_named_like_a_score(best, losses, scores):
    rows = [
        HistoryRow(0, 1, {"val/loss": loss, f"val/{best}": score}) for loss, score in zip(losses, scores, strict=True)
    ]
    assert [Policy(1, None, None, 1, best, mode).seems_upside_down(rows) for mode in (None, "min")] == [True, False]


SCHEDULES = {
    "none": lambda optimizer, scale=1: None,
    "step": lambda optimizer, scale=1: schedules.StepLR(optimizer, 2, 0.5),
    "lambda": lambda optimizer, scale=1: schedules.LambdaLR(optimizer, lambda at: 1 / (at + 1)),
    "cosine": lambda optimizer, scale=1: schedules.CosineAnnealingWarmRestarts(optimizer, 3, eta_min=0.001 * scale),
    "cycle": lambda optimizer, scale=1: schedules.OneCycleLR(optimizer, 0.1 * scale, total_steps=9),
    "chain": lambda optimizer, scale=1: schedules.SequentialLR(
        optimizer, [schedules.LinearLR(optimizer, total_iters=3), schedules.CosineAnnealingLR(optimizer, 9)], [3]
    ),
}


def scheduled(folder, schedule, lr=0.01):
    """A job, its optimizer, and each epoch's rates."""
    model, rates = jobs.network(), []
    groups = [{"params": model[:2].parameters()}, {"params": model[2:].parameters(), "lr": lr / 2}]
    optimizer = torch.optim.SGD(groups, lr, 0.5)
    note = lambda job: rates.append([group["lr"] for group in optimizer.param_groups])  # noqa: E731
    parts = {"model": model, "optimizer": optimizer, "step": jobs.step, "scheduler": schedule(optimizer)}
    return nbddp.Job(folder, train=nbddp.loader(jobs.Noisy(4), 4), on_step=note, **parts), optimizer, rates


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_new_rate_scales_the_rest_of_the_schedule_and_lasts(tmp_path, capsys, kind):
    job, _, unbroken = scheduled(tmp_path, SCHEDULES[kind])
    job.start(7)
    job, _, rates = scheduled(tmp_path, SCHEDULES[kind])
    job.resume(2, epochs=4, lr=unbroken[2][0] / 8)
    job.resume(epochs=5)
    job, _, later = scheduled(tmp_path, SCHEDULES[kind])
    job.resume(epochs=7)
    torch.testing.assert_close(torch.tensor(rates + later) * 8, torch.tensor(unbroken[2:]), rtol=1e-6, atol=0)
    assert "yours was" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["none", "step"])
@pytest.mark.parametrize("how", ["made anew", "by hand", "an old checkpoint"])
def test_a_changed_rate_is_named_with_both_values_and_the_advice_applies_it(tmp_path, capsys, kind, how):
    job, optimizer, rates = scheduled(tmp_path, SCHEDULES[kind], 0.125)
    job.start(1)
    if how == "an old checkpoint":
        path = tmp_path / "epoch-0001.pt"
        torch.save({name: value for name, value in torch.load(path).items() if name != "job"}, path)
    if how == "by hand":
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = 1e-5, 5e-6
    else:
        job, _, rates = scheduled(tmp_path, SCHEDULES[kind], 1e-5)
    job.resume(epochs=1)
    said = capsys.readouterr().err
    assert "is [0.125, 0.0625], and yours was [1e-05, 5e-06]" in said
    eval(re.search(r"job\.resume\(.*\)", said)[0].replace("epochs=1", "epochs=2"))
    assert rates[-1] == pytest.approx([1e-5, 5e-6])


def test_a_warm_up_from_nothing_takes_a_new_peak_and_a_changed_function_is_named(tmp_path, capsys):
    def warm_up(steps):
        return lambda optimizer: schedules.LambdaLR(optimizer, lambda at: min(1, at / steps))

    job, _, rates = scheduled(tmp_path, warm_up(2))
    job.resume(epochs=3, lr=0.5)
    assert [first for first, _ in rates] == [0, 0.25, 0.5]
    for epochs in (4, 5):
        scheduled(tmp_path, warm_up(20))[0].resume(epochs=epochs)
    assert capsys.readouterr().err.count("steps has gone from 2 to 20") == 1


@pytest.mark.parametrize("is_new_scheduler", [False, True])
def test_what_is_unfrozen_but_not_in_the_optimizer_is_named_and_can_join_the_schedule(
    tmp_path, capsys, is_new_scheduler
):
    model = jobs.network()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[1:].parameters(), 0.1)
    parts = {"model": model, "optimizer": optimizer, "step": jobs.step, "train": nbddp.loader(jobs.Noisy(4), 4)}
    job = nbddp.Job(tmp_path, scheduler=SCHEDULES["lambda"](optimizer), **parts)
    job.start(1)
    model.requires_grad_(True)
    job.resume(epochs=2)
    assert "The optimizer lacks 0.weight" in capsys.readouterr().err
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.4})
    if is_new_scheduler:
        optimizer.param_groups[0]["lr"] = 0.1
        job = nbddp.Job(tmp_path, scheduler=SCHEDULES["lambda"](optimizer), **parts)
    job.resume(epochs=3)
    assert [group["lr"] for group in optimizer.param_groups] == [0.025, 0.1] and "lacks" not in capsys.readouterr().err


def test_a_changed_or_missing_schedule_is_named(tmp_path, capsys):
    scheduled(tmp_path, lambda optimizer: schedules.CosineAnnealingLR(optimizer, 2))[0].start(2)
    longer = scheduled(tmp_path, lambda optimizer: schedules.CosineAnnealingLR(optimizer, 60))[0]
    with pytest.raises(nbddp.UsageError, match="nothing to scale"):
        longer.resume(epochs=3, lr=0.1)
    assert "T_max is 2, and yours was 60" in capsys.readouterr().err
    scheduled(tmp_path, SCHEDULES["none"])[0].resume(epochs=2)
    assert "also has scheduler, which this job lacks" in capsys.readouterr().err
    with pytest.raises(nbddp.UsageError, match="a list of 2"):
        longer.resume(epochs=3, lr="small")


@pytest.mark.parametrize(("at", "training"), [(1, True), (9, True), (1, False)])
def test_an_attempt_that_fails_before_its_first_checkpoint_is_taken_back(tmp_path, at, training):
    job, unbroken = jobs.make(tmp_path / "unbroken")
    job.start(2)
    job, model = jobs.make(tmp_path / "run", step=jobs.step_that(lambda: 1 / 0, at, training))
    with pytest.raises(ZeroDivisionError):
        job.start(2)
    job.resume(epochs=2)
    assert jobs.weights(model) == jobs.weights(unbroken)
    assert sorted(os.listdir(tmp_path / "run")) == [".lock", "epoch-0001.pt", "epoch-0002.pt", "history.jsonl"]


def test_a_new_model_is_not_given_an_earlier_attempts_beginning(tmp_path):
    with pytest.raises(ZeroDivisionError):
        jobs.make(tmp_path / "run", step=jobs.step_that(lambda: 1 / 0, 3))[0].start(1)
    weights = []
    for folder in ("run", "fresh"):
        job, model = jobs.make(tmp_path / folder, seed=3)
        job.resume(epochs=1)
        weights.append(jobs.weights(model))
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    "fault",
    [
        {"step": spoilt([1])},
        {"step": spoilt(range(99)), "on_nan": "skip"},
        {"on_step": lambda job: 1 / 0},
        {"state": {"a": print}},
    ],
)
def test_overwrite_deletes_nothing_until_a_step_has_worked(tmp_path, fault):
    jobs.make(tmp_path)[0].start(1)
    before = {name: (tmp_path / name).read_bytes() for name in ("epoch-0001.pt", "history.jsonl")}
    with pytest.raises((nbddp.NbddpError, ZeroDivisionError)):
        jobs.make(tmp_path, **fault)[0].start(1, overwrite=True)
    assert {name: (tmp_path / name).read_bytes() for name in before} == before


def test_its_folder_stays_through_chdir_and_its_lock_goes_on_a_full_disk(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path)
    job, _ = jobs.make("run", on_step=lambda job: os.chdir(tmp_path / "sub"))
    with monkeypatch.context() as patch, pytest.raises(nbddp.CheckpointError, match="No space"):
        patch.setattr(os, "write", full)
        job.start(1)
    job.start(1)
    job.resume(epochs=2)
    assert len(names(tmp_path / "run")) == 2 and not os.listdir(tmp_path / "sub")


def test_damaged_lines_of_the_history_cost_only_themselves(tmp_path, capsys):
    jobs.make(tmp_path / "run")[0].start(1)
    lines = (tmp_path / "run/history.jsonl").read_bytes().splitlines(keepends=True)
    damage = [
        b'{"step": 1, "epoch": "x", "values": {}}',
        b'{"step": 1e999, "epoch": null, "values": {}}',
        b"\xff\0",
        b"[]",
    ]
    damage += [b'{"format": 2}', b'{"step": 2, "epoch": [], "values": {"loss": null}}', b"[" * 100_000]
    shutil.copytree(tmp_path / "run", tmp_path / "damaged")
    (tmp_path / "damaged/history.jsonl").write_bytes(b"".join([*lines[:3], b"\n".join([*damage, b""]), *lines[3:]]))
    for folder in ("run", "damaged"):
        jobs.make(tmp_path / folder)[0].resume(epochs=2)
    assert (tmp_path / "run/history.jsonl").read_text() == (tmp_path / "damaged/history.jsonl").read_text()
    assert "leave out 7 lines" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jobs.make(None), "folder first"),
        (lambda: nbddp.loader([1], 1, seed=None), "Try seed=0"),
        (lambda: nbddp.loader([1, 2], 1, weights=[1]), "class_weights"),
        (lambda: nbddp.loader([1, 2], 1, weights=[1, -1]), "at least 0"),
        (lambda: nbddp.loader([1, 2], 1, weights="ab"), "not a str"),
        (lambda: nbddp.loader([1], 1, weights=[1], train=False), "at random"),
        (lambda: nbddp.mean(None), "not a NoneType"),
        (lambda: nbddp.mean([1, object()]), "not a object"),
        (lambda: nbddp.all_gather({"n": -(2**70)}), "more than 64 bits"),
    ],
)
def test_bad_input_says_why(call, words):
    with pytest.raises(nbddp.UsageError, match=words):
        call()
