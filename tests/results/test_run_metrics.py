"""What a run's points are taken to mean, with no process and a clock of the test's."""

import gc
import types
import weakref
from array import array

import pytest

from nbddp.protocol.client import RunHeader, RunOutcome
from nbddp.protocol.rank import Points, Trained
from nbddp.results import history, run_metrics, traces
from nbddp.results.results import Results
from nbddp.results.run_metrics import RunMetrics


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in (run_metrics, traces):
        monkeypatch.setattr(module, "time", clock)
    return clock


def log(run, name, steps, time_s=0.0, value=1.0):
    run.add(0, Points({name: len(steps)}, array("q", steps), array("d", [value] * len(steps)), time_s))


def test_the_pace_is_that_of_the_busiest_metric_and_falls_to_nothing_in_a_stall(clock):
    run = RunMetrics(1)
    for tick in range(100):
        clock.now = tick / 10
        if tick % 30 == 0:
            log(run, "logged first", [tick // 30], clock.now)
        log(run, "loss", [step % 20 for step in range(5 * tick, 5 * tick + 5)], clock.now)  # epochs of 20 steps
    key = run.entries()[1]
    version = run.version(key)
    assert run.steps_per_s() == {0: pytest.approx(50)} and "50 steps/s" in run.data(key).summary()
    clock.now += 4
    assert run.steps_per_s() == {0: 0} and "  0 steps/s" in run.data(key).summary() and run.version(key) != version


def test_slow_steps_are_no_stall_and_an_ended_run_keeps_its_pace(clock):
    run = RunMetrics(1)
    for step in range(3):
        clock.now = 20.0 * step
        log(run, "loss", [step], clock.now)
    clock.now += 19
    assert run.steps_per_s() == {0: 0.05}
    clock.now += 1000
    run.end(RunOutcome())
    assert run.steps_per_s() == {0: 0.05}


def test_nans_beyond_the_charts_are_named_up_to_a_few():
    run = RunMetrics(1)
    for number in range(30):
        log(run, f"m{number}", [7], value=float("nan") if number > 12 else 1)
    first, *_, last = warnings = run.warnings_after(12)
    assert (first, len(warnings)) == ("m13: NaN on rank 0 at step 7", 6) and last.startswith("Further")


def trained(results, run_id, model):
    run = results.begin(RunHeader(run_id), 1)
    log(run, "loss", [0, 1])
    run.add(0, Trained(model))
    return run


def test_a_run_that_is_replayed_again_is_not_counted_twice():
    results = Results()
    for run_id in "abab":
        trained(results, run_id, "model")
    assert results.history["loss"].steps.tolist() == [0, 1, 2, 3]


def test_only_so_many_models_are_remembered():
    results = Results()
    for number in range(history.MOST_MODELS + 1):
        trained(results, str(number), f"model {number}")
    for number, length in [(1, 4), (0, 2)]:
        trained(results, f"{number} again", f"model {number}")
        assert len(results.history["loss"].steps) == length


def test_points_that_are_replaced_go_without_waiting_for_the_collector():
    results = Results()
    gc.disable()
    try:
        log(results.begin(RunHeader("a"), 1), "loss", [0])
        replaced = weakref.ref(results.metrics["loss"])
        log(results.begin(RunHeader("b"), 1), "loss", [0])
        assert replaced() is None
    finally:
        gc.enable()
