import pytest

from nbddp.health.pace import Like, Pace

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
