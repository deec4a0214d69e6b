"""Which runs make one curve, on real ranks."""

import csv

import numpy as np
import pytest

import nbddp
from support import ROOT, stop_when

SET_UP = f"""
import copy, sys, types
sys.path.append({str(ROOT / "tests")!r})
import jobs
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
net = lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
sgd = lambda model: torch.optim.SGD(model.parameters(), 0.01)
def train(model, optimizer, steps, numbered=()):
    for at in range(steps):
        nbddp.log(loss=at + rank / 2, step=numbered[at] if numbered else None)
        model(torch.ones(2)).sum().backward()
        if optimizer: optimizer.step()
        model.zero_grad()
"""
WRAPPED = "model = DDP(net()); optimizer = sgd(model)"


@pytest.fixture(scope="module")
def ranks(pair):
    pair.configure(nprocs=2, device="cpu", ignore="all")
    pair.run(SET_UP)
    return pair


def marks(figure):
    return [
        line[0, 0] for own in figure.axes[0].collections if own.get_label() == "starts" for line in own.get_segments()
    ]


def words(figure):
    return " ".join(text.get_text() for text in figure.axes[0].texts)


def test_training_on_continues_the_curve_the_chart_and_the_csv(ranks, tmp_path):
    ranks.run(WRAPPED + "; train(model, optimizer, 15)")
    ranks.run("nbddp.log(loss=9, accuracy=1)")  # an evaluation, which trains nothing
    assert len(ranks.history["loss"].steps) == 15 and ranks.metrics["loss"].values.tolist() == [[9, 9]]
    ranks.run("train(model, optimizer, 10)")
    whole = ranks.history["loss"]
    assert whole.steps.tolist() == list(range(25)) and whole.values[:, 0].tolist() == [*range(15), *range(10)]
    assert ranks.metrics["loss"].steps.tolist() == list(range(10))
    assert marks(ranks.history.plot("loss")) == [15]
    ranks.history.to_csv(tmp_path / "whole.csv")
    with open(tmp_path / "whole.csv") as file:
        assert [int(r["step"]) for r in csv.DictReader(file) if (r["metric"], r["rank"]) == ("loss", "1")] == [
            *range(25)
        ]
    assert len(ranks.history.to_pandas()) == 52


@pytest.mark.parametrize(
    ("first", "then", "is_same"),
    [
        (WRAPPED, "optimizer = sgd(model)", True),
        (WRAPPED, "model = DDP(model.module); optimizer = sgd(model)", True),
        (WRAPPED, "model = model.module.double().float(); optimizer = sgd(model)", True),
        (WRAPPED, WRAPPED, False),
        (WRAPPED, "model = DDP(copy.deepcopy(model.module)); optimizer = sgd(model)", False),
        ("model = net(); optimizer = sgd(model)", "optimizer = sgd(model)", True),
        ("model = net(); optimizer = sgd(model)", "old = model; model = net(); optimizer = sgd(model)", False),
        ("nets = {'a': net()}; model = lambda x: nets['a'](x); model.zero_grad = list; optimizer = sgd(nets['a'])", "optimizer = sgd(nets['a'])", True),
        ("model = DDP(net()); optimizer = None", "", True),
        ("model = net(); optimizer = None", "", True),
        ("model = net(); optimizer = None", "model = net()", False),
        ("model = fully_shard(net()); optimizer = sgd(model)", "optimizer = sgd(model)", True),
        ("model = net(); model[0].requires_grad_(False); optimizer = sgd(model[1])", "optimizer = sgd(model.requires_grad_())", True),
        ("model = net(); model[0].requires_grad_(False); optimizer = sgd(model[1])", "model[1] = nn.Linear(2, 1); optimizer = sgd(model[1])", False),
    ],
)  # fmt: skip
def test_a_model_is_the_same_while_its_trained_layers_are(ranks, first, then, is_same):
    ranks.run(f"{first}\ntrain(model, optimizer, 3)")
    ranks.run(f"{then}\ntrain(model, optimizer, 2)")
    assert len(ranks.history["loss"].steps) == (5 if is_same else 2)


def test_models_that_take_turns_each_have_their_own(ranks):
    ranks.run("a, b = net(), net()")
    for name, steps in [("a", 3), ("b", 1), ("a", 4)]:
        ranks.run(f"train({name}, sgd({name}), {steps})")
    assert len(ranks.history["loss"].steps) == 7


def test_given_steps_stay_and_those_that_restart_each_epoch_are_drawn_end_to_end(ranks):
    def drawn():
        return ranks.history.plot("loss").axes[0].lines[0].get_xdata().tolist()

    ranks.run(WRAPPED + "; train(model, optimizer, 3, [0, 10, 20])")
    ranks.run("train(model, optimizer, 2, [15, 60])")
    assert ranks.history["loss"].steps.tolist() == [0, 10, 15, 20, 60] and drawn() == [0, 10, 15, 60]
    assert "the earlier values are faint" in words(ranks.history.plot("loss"))
    ranks.run(WRAPPED + "; train(model, optimizer, 6, [0, 10, 20, 5, 15, 0])")
    assert ranks.history["loss"].steps.tolist() == [0, 0, 5, 10, 15, 20] and drawn() == [0, 10, 20, 21, 31, 32]
    assert "start again" in words(ranks.history.plot("loss"))


def test_a_named_cell_that_is_stopped_or_trains_on_loses_nothing(ranks, tmp_path):
    ranks.run(WRAPPED)
    for steps in (3, 2):
        ranks.run(f"train(model, optimizer, {steps})", name="on")
    assert (
        len(ranks.runs["on"]["loss"].steps) == 2
        and len(ranks.runs.plot("loss", "on").axes[0].lines[0].get_xdata()) == 5
    )
    with stop_when(lambda: len(ranks.metrics["loss"].steps) == 1), pytest.raises(KeyboardInterrupt):
        ranks.run(WRAPPED + "; train(model, optimizer, 1); import time; time.sleep(999)", name="on")
    assert len(ranks.runs["on (earlier)"]["loss"].steps) == 2


def test_a_resumed_job_doubles_no_point_and_is_drawn_as_a_mean_with_its_ranks(ranks, tmp_path):
    ranks.run(f"job, model = jobs.make({str(tmp_path)!r}); job.start(2)")
    ranks.run("job.resume(epochs=3)")
    assert ranks.history["loss"].steps.tolist() == list(range(1, 25)) and marks(ranks.history.plot("loss")) == [16]
    ranks.run("job.resume(1, epochs=2)")
    loss, figure = ranks.history["loss"], ranks.history.plot("loss")
    assert loss.steps.tolist() == list(range(1, 17)) and marks(figure) == [8]
    np.testing.assert_array_equal(loss.values, ranks.metrics["loss"].values)
    assert np.isnan(loss.values[:, 1]).all() and not any("\0" in name for name in ranks.metrics)
    first, second, mean = figure.axes[0].lines
    assert [line.get_label() for line in (first, second, mean)] == ["rank 0", "rank 1", "mean"]
    assert mean.get_ydata().tolist() == loss.values[:, 0].tolist() and first.get_zorder() < mean.get_zorder()
    np.testing.assert_allclose((first.get_ydata() + second.get_ydata()) / 2, mean.get_ydata())
    assert [line.get_label() for line in ranks.history.plot("val/loss").axes[0].lines] == ["mean"]

    ranks.run(f"train = nbddp.loader(jobs.Noisy(8), 4); nbddp.Job({str(tmp_path / 'next')!r}, model=model, optimizer=sgd(model), step=jobs.step, train=train).start(1)")  # fmt: skip
    assert len(ranks.history["loss"].steps) == 17
    ranks.run(SET_UP)


def test_a_nan_in_a_jobs_mean_is_put_down_to_its_rank(ranks, tmp_path, capsys):
    ranks.run("step = lambda model, batch: jobs.step(model, batch) + (float('nan') if rank else 0)")
    ranks.run(f"jobs.make({str(tmp_path)!r}, step=step, on_nan='continue')[0].start(1)")
    said = capsys.readouterr().out
    assert "NaN on rank 1 at step 1" in said and "NaN in the mean at step 8" in said and "on rank 0" not in said


def test_a_name_passes_only_to_a_run_that_logs_and_does_not_fail(ranks, capsys):
    ranks.run("nbddp.log(loss=1)", name="a")
    ranks.run("pass", name="a")
    for typo in ("typo", "nbddp.log(loss=2); typo"):
        with pytest.raises(nbddp.RankError):
            ranks.run(typo, name="a")
    assert {name: run["loss"].values[0, 0] for name, run in ranks.runs.items() if name[0] == "a"} == {
        "a": 1,
        "a (failed)": 2,
    }
    assert capsys.readouterr().out.count("This one is kept as 'a (failed)'") == 1
    ranks.run("nbddp.log(loss=3)", name="a")
    assert ranks.runs["a"]["loss"].values[0, 0] == 3


def test_choices_that_show_nothing_are_refused(ranks):
    ranks.run("nbddp.log(loss=1)")
    with pytest.raises(nbddp.UsageError, match=r"nothing from rank 5\. It has values from ranks 0-1"):
        ranks.metrics.plot("loss", ranks=5)
    with pytest.raises(nbddp.UsageError, match="from step 0 to 0"):
        ranks.metrics.plot("loss", steps=(5, 9))


def test_the_curve_outlasts_a_replaced_rank_and_a_detach_but_not_a_restart(kept):
    with nbddp.Cluster(2, device="cpu", keep="curve") as cluster:
        cluster.run(SET_UP + WRAPPED + "; train(model, optimizer, 3)")
        cluster.replace(0)
        cluster.run(SET_UP + WRAPPED, ranks=0)
        cluster.copy()
        for _ in range(23):  # more runs than those whose output is kept
            cluster.run("train(model, optimizer, 1)")
    with nbddp.attach("curve") as cluster:
        cluster.run("train(model, optimizer, 2)")
        assert cluster.history["loss"].steps.tolist() == list(range(28))
        cluster.restart(recovery=False)
        for code in (SET_UP + WRAPPED, ""):
            cluster.run(code + "\ntrain(model, optimizer, 2)")
        assert cluster.history["loss"].steps.tolist() == list(range(4))
