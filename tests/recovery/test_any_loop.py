"""A sample of the generator's cases. ``loop_faults`` says how to run more."""

import pytest

import loop_faults
import nbddp
from support import stop_when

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


PLAIN = """
import pathlib, time
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
"""
BACKWARD = "model(torch.ones(2)).sum().backward()"


def stop_before_any_collective(pair, folder, code):
    pair.run(PLAIN)
    with stop_when(lambda: len(list(folder.iterdir())) == 2), pytest.raises(KeyboardInterrupt):
        pair.run(f"{code}\npathlib.Path({str(folder)!r}, str(rank)).touch(); time.sleep(600); dist.barrier()")


def test_stop_before_the_first_collective_leaves_no_gradient_for_the_next_step(pair, tmp_path):
    stop_before_any_collective(pair, tmp_path, BACKWARD)
    assert loop_faults.evaluate(pair, "model.weight.grad", [0, 1]) == {0: None, 1: None}


def test_stop_before_the_first_collective_names_a_schedule_that_it_left_apart(pair, tmp_path):
    stop_before_any_collective(pair, tmp_path, f"{BACKWARD}; optimizer.step(); rank and scheduler.step()")
    assert "The schedule of `optimizer` differs" in loop_faults.suspicions(pair)


def test_stop_before_the_first_collective_steps_a_scheduler_that_every_rank_owed_a_step(pair, tmp_path):
    update = f"{BACKWARD}; optimizer.step()"
    stop_before_any_collective(pair, tmp_path, f"for _ in range(2): {update}; scheduler.step()\n{update}")
    assert loop_faults.evaluate(pair, "scheduler.last_epoch", [0, 1]) == {0: 3, 1: 3}


def test_a_typo_where_ranks_work_alone_keeps_their_gradients(pair):
    with pytest.raises(nbddp.RankError, match="NameError"):
        pair.run(f"{PLAIN}{BACKWARD}; optimiser.step()")
    assert loop_faults.evaluate(pair, "model.weight.grad.tolist()", [0, 1]) == {0: [[1, 1]], 1: [[1, 1]]}
