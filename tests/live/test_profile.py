import random

import pytest

from nbddp.protocol import timing as t
from nbddp.results.timing import PHASES
from nbddp.supervisor.advice.profile import Profile
from slowdowns import LOOP, PLANTED

HEALTHY = {t.DATA: 1, t.FORWARD: 6, t.BACKWARD: 10, t.OPTIMIZER: 2}


def simulated(extra=lambda step, rank: {}, ranks=4, steps=100, link_ms=1, noise=0.05, seed=0):
    """The verdict on steps that end in one all-reduce, and what was said unasked."""
    chance, said = random.Random(seed), []
    profile, rows = Profile(said.append), {rank: [] for rank in range(ranks)}
    for step in range(steps):
        work = [
            [(HEALTHY.get(use, 0) * chance.gauss(1, noise) + extra(step, rank).get(use, 0)) / 1000 for use in t.USES]
            for rank in range(ranks)
        ]
        end_s = max(map(sum, work)) + link_ms / 1000
        for rank, own in enumerate(work):
            rows[rank].append(t.TimedStep(step, [[*own[:-1], end_s - sum(own)]], 1))
    for rank, own in rows.items():
        profile.take(rank, t.StepTimes(own, []), 0)
    profile.conclude()
    return profile.timing, said


@pytest.mark.parametrize(
    ("extra", "cause", "ranks"),
    [
        (lambda step, rank: {t.DATA: 40 * (rank in (1, 3))}, "data", [1, 3]),
        (lambda step, rank: {t.FORWARD: 8 * (rank == 2), t.BACKWARD: 14 * (rank == 2)}, "backward", [2]),
        (lambda step, rank: {t.GARBAGE: 200 * (step % 20 == 5 * rank)}, "other", [0, 1, 2, 3]),
        (lambda step, rank: {t.FORWARD: 300 * (step % 12 == 0 == rank)}, "forward", [0]),
        (lambda step, rank: {t.SAVING: 300 * (step % 10 == 0 == rank)}, "other", [0]),
    ],
)
def test_the_cause_is_named_and_the_prediction_is_the_healthy_step(extra, cause, ranks):
    timing, said = simulated(extra)
    assert (timing.cause, timing.ranks, said) == (cause, ranks, [timing.verdict])
    assert timing.possible_step_s == pytest.approx(simulated()[0].step_s, rel=0.05)
    assert [sum(timing.shares[phase][rank] for phase in PHASES) for rank in range(4)] == pytest.approx([1] * 4)


def test_a_delay_that_hides_behind_anothers_is_not_promised_back():
    timing, _ = simulated(lambda step, rank: {t.DATA: 60 * (rank == 0), t.OPTIMIZER: 30 * (rank == 1)}, noise=0)
    assert (timing.cause, timing.ranks, timing.possible_step_s) == ("data", [0], pytest.approx(0.050))
    assert [timing.shares["waiting"][rank] for rank in (0, 1, 2)] == pytest.approx([0, 30 / 80, 60 / 80])


@pytest.mark.parametrize(
    "options",
    [
        *({"seed": seed, "noise": 0.15, "ranks": 2 + seed * 4} for seed in range(4)),
        {"extra": lambda step, rank: {t.FORWARD: 500}},
        {"extra": lambda step, rank: {t.SAVING: 5000 * (step == 50 and rank == 0)}},
        {"ranks": 1, "link_ms": 0},
    ],
)
def test_noise_equal_work_and_one_checkpoint_are_no_cause(options):
    timing, said = simulated(**options)
    assert (timing.cause, timing.ranks, timing.possible_step_s, said) == (None, [], timing.step_s, [])


@pytest.mark.parametrize(("steps", "cause"), [(60, None), (300, "backward")])
def test_a_device_that_is_half_as_slow_again_is_a_cause_once_that_has_lasted(steps, cause):
    assert simulated(lambda step, rank: {t.FORWARD: 3 * rank, t.BACKWARD: 6 * rank}, 2, steps)[0].cause == cause


def test_of_two_causes_that_each_take_under_a_third_the_larger_is_named():
    assert simulated(lambda step, rank: {t.DATA: 14, t.OTHER: 13})[0].cause == "data"


def test_logging_between_the_passes_is_not_taken_for_them(pair):
    pair.run(
        """
import time
def log_batch(): time.sleep(0.15)
model = nbddp.parallelize(torch.nn.Linear(1, 1)); optimizer = torch.optim.SGD(model.parameters(), lr=0)
for _ in range(10):
    loss = model(torch.rand(1) + rank); log_batch(); loss.backward(); optimizer.step()
"""
    )
    assert (pair.timing.cause, pair.timing.ranks) == ("other", [0, 1])


def test_under_a_third_of_the_step_is_a_cause_but_is_not_said_unasked():
    timing, said = simulated(lambda step, rank: {t.DATA: 8 * (rank == 1)})
    assert (timing.cause, said) == ("data", [])


def test_the_users_line_stays_text_in_the_picture():
    timing, _ = simulated()
    page = type(timing)(**vars(timing) | {"verdict": "x[a<b] = '<script>$1$'"})._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_cause_is_found_on_real_ranks(pair, fault, capsys):
    """The delay is so long that no load on the machine outweighs it."""
    planted = PLANTED[fault]
    pair.run(f"{LOOP}\ntrain({fault!r}, delay_s={0.06 if fault == 'garbage' else 0.15}, steps=10, work_s=0)")
    assert (pair.timing.cause, pair.timing.ranks) == planted[:2], pair.timing
    assert planted.words in pair.timing.verdict


@pytest.mark.parametrize(
    "wrap",
    [
        "fully_shard",
        "lambda net: torch.compile(nn.parallel.DistributedDataParallel(net), backend='eager')",
        "lambda net: net",
    ],
)
def test_other_kinds_of_model_are_split_too(pair, wrap):
    pair.run(f"{LOOP}\nfrom torch.distributed.fsdp import fully_shard")
    pair.configure(**vars(pair.options) | {"ignore": "all"})
    pair.run(f"train('one loader', delay_s=0.15, steps=6, work_s=0.01, wrap={wrap})")
    pair.configure(**vars(pair.options) | {"ignore": ()})
    timing = pair.timing
    assert (timing.cause, timing.ranks) == ("data", [1])
    assert all(timing.shares[phase][1] * timing.step_s > 0.009 for phase in ("forward", "backward"))
    assert (timing.shares["waiting"][0] > 0.3) == (wrap != "lambda net: net")


def test_the_verdict_is_said_once_can_be_silenced_and_outlasts_later_cells(pair, capsys):
    for ignore, times in [((), 1), ("slow-step", 0)]:
        pair.configure(**vars(pair.options) | {"ignore": ignore})
        pair.run(f"{LOOP}\ntrain('one loader', delay_s=0.2, steps=8, work_s=0)")
        assert capsys.readouterr().out.count("%ddp_profile shows the whole step") == times
    timing = pair.timing
    pair.run("pass")
    assert pair.timing is timing and pair.warnings == []
