"""Repair plans and their warnings, without processes."""

from hypothesis import given
from hypothesis import strategies as st

from nbddp.audits import PartAudit, RankAudit, TrainingAudit
from nbddp.supervisor.recovery.repair_warnings import explain
from nbddp.supervisor.recovery.repairs import RunFault, plan


def audit(history, spoilage="", now=None):
    """``history`` has the samples of the parameters at the start and after each update."""
    now = history[-1] if now is None else now
    before = tuple(history[-1:] if spoilage == "torn" else history[-2:-1])
    part = PartAudit("`model`", "model", "replicated", True, now, history[0], before, history[-1], now)
    settings = dict.fromkeys(range(len(history) + 1), 0)
    training = TrainingAudit(
        True,
        "`opt`",
        ("opt",),
        {"m": part},
        updates=len(history) - 1,
        is_mid_step=True,
        spoilage=spoilage,
        settings=settings,
    )
    return RankAudit(trainings={"opt": training})


def outcome(*audits, ran=None):
    audits = dict(enumerate(audits))
    ran = frozenset(audits if ran is None else ran)
    fault = RunFault(0, ran, cut=ran, raised=frozenset(), is_coupled=True, is_regrouped=True)
    repair = plan(audits, fault)
    sources = {target: copy.source for copy in repair.trainings["opt"].copies for target in copy.targets if copy.parts}
    return sources, " ".join(warning.text for warning in explain(audits, fault, repair) if warning.code != "repaired")


histories = st.lists(st.integers(0, 1), min_size=1, max_size=4).map(
    lambda turns: [hash(tuple(turns[: n + 1])) for n in range(len(turns))]
)


@given(st.lists(histories, min_size=2, max_size=4), st.data())
def test_only_a_rank_one_step_past_the_source_is_overwritten_and_any_other_difference_is_named(ranks, data):
    ran = data.draw(st.sets(st.sampled_from(range(len(ranks))), min_size=1))
    sources, told = outcome(*map(audit, ranks), ran=ran)
    for target, source in sources.items():
        assert {target, source} <= ran and ranks[target][:-1] == ranks[source]
    ends = {ranks[sources.get(rank, rank)][-1] for rank in range(len(ranks))}
    assert ("`model`" in told) == (len(ends) > 1)


def test_a_rank_that_is_a_step_ahead_is_left_if_its_weights_were_changed_since():
    assert outcome(audit([1, 2, 3]), audit([1, 2])) == ({0: 1}, "")
    assert outcome(audit([1, 2, 3], now=9), audit([1, 2]))[0] == {}
    assert outcome(audit([1, 2, 3]), audit([1, 2], now=9))[0] == {}


def test_after_an_update_that_ran_ahead_the_source_is_a_rank_whose_collectives_all_completed():
    sources, told = outcome(audit([1, 7, 8], "aborted"), audit([1, 2]), audit([1, 9], "aborted"))
    assert sources == {0: 1, 2: 1} and "buffers of `model` on ranks 0,2 are suspect" in told


def test_with_no_such_rank_the_weights_are_called_suspect():
    sources, told = outcome(audit([1, 7], "aborted"), audit([1, 8], "aborted"))
    assert not sources and "suspect and cannot be mended" in told


def test_a_torn_update_is_never_the_source():
    assert outcome(audit([1], "torn", now=9), audit([1, 2])) == ({0: 1}, "")
