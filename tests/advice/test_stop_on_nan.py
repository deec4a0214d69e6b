"""``--stop-on-nan``."""

import pytest

import nans
import nbddp


@pytest.fixture(scope="module")
def cluster(pair):
    pair.run(nans.DEFINITIONS)
    return pair


@pytest.mark.parametrize("kind", nans.PLACES)
def test_it_names_the_rank_and_the_place_and_keeps_the_last_good_step(cluster, kind):
    assert nans.plant(cluster, "ddp", kind)
    cluster.run("train(2); nbddp.check_replicas(model); assert all(t.isfinite().all() for t in state())")


def test_two_hundred_planted_at_random(cluster):
    assert nans.play(cluster, rounds=200, seed=0) >= 0.95


@pytest.mark.parametrize("kind", ["nan input", "log", "constant", "sqrt"])
@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("model", ["by hand", "scaler", "fsdp2"])
def test_other_kinds_of_training(cluster, model, step, kind):
    if model == "scaler" and kind in nans.IN_BACKWARD:  # it is an overflow like any other, and the step is skipped
        cluster.run(
            f"build('scaler'); train(4, ('sqrt', 1), (0, {step})); assert scaler.get_scale() == 2", stop_on_nan=True
        )
        return
    is_located = nans.plant(cluster, model, kind, rank=0, step=step)
    assert bool(is_located) == (model != "fsdp2" or kind in ("nan input", "constant"))
    cluster.run("train(2); assert all(t.isfinite().all() for t in state())")
