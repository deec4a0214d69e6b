"""A sample of the generator's cases. ``loop_faults`` says how to run more."""

import pytest

import loop_faults

SEEDS = range(60)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_fault_in_a_random_loop_ends_exact_or_named(pair, seed, tmp_path, capsys):
    loop_faults.play(pair, *loop_faults.draw(seed, 2), tmp_path / "flag")
    assert "could not be mended" not in capsys.readouterr().out


def test_the_sample_has_every_kind_of_loop_and_of_fault():
    loops, faults = zip(*(loop_faults.draw(seed, 2) for seed in SEEDS), strict=True)
    assert {loop.kind for loop in loops} == set(loop_faults.KINDS)
    assert {fault.kind for fault in faults} == set(loop_faults.FAULTS)
    assert {loop.critic for loop in loops} == {"", "together", "in turns"}
