import random

import pytest

from nbddp.health import stragglers
from nbddp.health.pace import Like, Pace
from nbddp.protocol.rank import Vitals

A100, T4 = Like("A100", 0.75), Like("T4", 0.75)


def slow_among(first, *later, likes=None, pace=None):
    """``later`` has what each further measurement gives."""
    readings = iter(later)

    def measure(keys, _longer):
        return {key: speed for key, speed in next(readings).items() if key in keys}

    return (pace or Pace()).find_slow(first, likes or dict.fromkeys(first, A100), measure)


def test_a_device_that_is_slow_every_time_is_named():
    found = slow_among(*[{"a": 100, "b": 50, "c": 98}] * 4)
    assert found.keys() == {"b"}
    assert found["b"].describe(str) == "at best 50 in 4 measurements, 50% of the 100 of its like"


@pytest.mark.parametrize("bad_moments", [1, 2, 3])
def test_one_good_measurement_clears_it(bad_moments):
    assert not slow_among(*[{"a": 100, "b": 10}] * bad_moments, {"a": 100, "b": 95})


def test_when_the_whole_machine_has_slowed_nobody_is_accused():
    assert not slow_among({"a": 100, "b": 40}, *[{"a": 41, "b": 40}] * 3)


def test_a_device_is_compared_only_with_its_like():
    assert not slow_among({"a": 100, "b": 20, "c": 21}, likes={"a": A100, "b": T4, "c": T4})


def test_devices_of_different_jobs_are_compared_in_either_order():
    pace = Pace()
    assert not slow_among({"early": 50}, pace=pace) and not slow_among({"fast": 100}, pace=pace)
    assert slow_among(*[{"late": 50}] * 4, pace=pace).keys() == {"late"}
    assert pace.overtaken() == {"early"}


def waiting(*shares, samples=100):
    return {rank: Vitals("", 0, None, None, share, samples) for rank, share in enumerate(shares)}


def test_the_straggler_is_the_rank_that_does_not_wait():
    assert stragglers.describe(waiting(0.6, 0.62, 0.03, 0.58)) == (
        "Straggler: rank 2 keeps the others waiting.\nTime outside collectives: 97%, against their 40%."
    )
    assert stragglers.find(waiting(0.05, 0.7, 0.1, 0.7)) == [0, 2]


@pytest.mark.parametrize(
    "vitals",
    [waiting(0.9, 0.9), waiting(0, 0.2), waiting(0, 0, 0.9), waiting(0, 1, samples=10), waiting(0.5), waiting()],
    ids=["a slow network", "a small gap", "one fast rank", "too early", "one rank", "no news"],
)
def test_these_have_no_straggler(vitals):
    assert stragglers.describe(vitals) == ""


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_the_noise_of_sampling_makes_no_straggler(share):
    draw = random.Random(0).random
    for samples in [20, 50, 100] * 50:
        seen = [sum(draw() < share for _ in range(samples)) / samples for _ in range(4)]
        assert not stragglers.find(waiting(*seen, samples=samples))
