"""Why steps are slow. Pure functions.

A stretch between two collectives lasts as long as the slowest rank's work in it, and then as long as the rank that
waited least was blocked: that is communication, and the rest of any rank's wait is for a peer. Each possible cause is
taken out of the measured steps, and they are added up again by that rule. So a delay that hides behind another's is
worth nothing, and the cause is the one whose removal gains most.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import add, sub
from statistics import fmean

from nbddp.protocol import timing as t
from nbddp.results.timing import PHASES, Phase, Timing
from nbddp.supervisor.advice import verdicts
from nbddp.supervisor.advice.verdicts import Suspect

_OF_ALL_RANKS, _OF_SOME_RANKS = 1 / 3, 1 / 5
"""The least gain that makes a cause, as a share of the step. Some loading and communication belong to any training."""
_LEAST_GAIN_S = 0.002
_DRIFT_S, _DRIFT_SHARE, _BRIEF_DRIFT_SHARE, _BRIEF_S = 0.005, 1 / 4, 2 / 5, 5.0
"""Equal devices that share a machine drift apart by less than this, and further over a few seconds than over many."""
_EXPLAINS = 0.6
"""A narrower cause is preferred if it gains this much of what the wider one does."""
_COMPUTING, _IDLING = (t.FORWARD, t.BACKWARD), (t.DATA, t.OTHER, t.GARBAGE, t.SAVING)
_PHASES: dict[int, Phase] = {
    t.DATA: "data",
    t.FORWARD: "forward",
    t.BACKWARD: "backward",
    t.OPTIMIZER: "optimizer",
    t.OTHER: "other",
    t.GARBAGE: "other",
    t.SAVING: "other",
}
Column = Sequence[float]
"""Seconds in each stretch of all the steps."""


@dataclass
class _Measured:
    """The steps, by use and rank."""

    steps: int
    columns: dict[int, list[Column]]

    def __post_init__(self) -> None:
        self.means = {rank: [sum(column) / self.steps for column in own] for rank, own in self.columns.items()}
        self.work = {rank: self.of(rank, range(t.BLOCKED)) for rank in self.columns}
        self.communication_s = sum(map(min, zip(*(own[t.BLOCKED] for own in self.columns.values()), strict=True)))
        self.communication_s /= self.steps
        self.step_s = max(map(sum, self.means.values()))
        self._slowest_s = self._slowest(self.work)

    def of(self, rank: int, uses: Sequence[int]) -> Column:
        return list(map(sum, zip(*(self.columns[rank][use] for use in uses), strict=True)))

    def mean_s(self, rank: int, uses: Sequence[int]) -> float:
        return sum(self.means[rank][use] for use in uses)

    def gain_s(self, removed: Mapping[int, Column]) -> float:
        less = {rank: list(map(sub, self.work[rank], column)) for rank, column in removed.items()}
        return self._slowest_s - self._slowest(self.work | less)

    def _slowest(self, work: Mapping[int, Column]) -> float:
        if not self.communication_s:  # no rank waits for another
            return max(map(sum, work.values())) / self.steps
        return float(sum(map(max, zip(*work.values(), strict=True))) / self.steps)


def judge(steps: Sequence[Mapping[int, t.TimedStep]], samples: Mapping[int, Sequence[t.StackSample]]) -> Timing:
    rows = [_aligned(step) for step in steps]
    columns = {
        rank: _corrected(list(zip(*(stretch for row in rows for stretch in row[rank]), strict=True)), samples[rank])
        for rank in steps[0]
    }
    measured = _Measured(len(steps), columns)
    reductions = min(own.reductions for step in steps for own in step.values())
    is_brief = steps_spanned(steps) * measured.step_s < _BRIEF_S
    suspects = filter(None, _suspects(measured, reductions, _BRIEF_DRIFT_SHARE if is_brief else _DRIFT_SHARE))
    suspect = max(suspects, key=lambda each: each.gain_s, default=None)
    step_s, shares = measured.step_s, _shares(measured)
    if suspect is None:
        return Timing(step_s, shares, None, [], step_s, verdicts.of_health(shares), len(steps))
    sites = Counter(own.site for rank in suspect.ranks for own in samples[rank] if own.looks_like == suspect.use)
    cause = _PHASES.get(suspect.use, "communication")
    verdict = verdicts.of_suspect(suspect, step_s, len(columns), sites)
    return Timing(step_s, shares, cause, suspect.ranks, step_s - suspect.gain_s, verdict, len(steps))


def steps_spanned(steps: Sequence[Mapping[int, t.TimedStep]]) -> int:
    """From the first to the last, with those that were not timed."""
    rank = next(iter(steps[0]))
    return steps[-1][rank].number - steps[0][rank].number + 1


def _aligned(step: Mapping[int, t.TimedStep]) -> dict[int, Sequence[Sequence[float]]]:
    """Where the ranks' stretches do not match, as with messages between pairs, the whole step is one."""
    if len({len(own.stretches) for own in step.values()}) == 1:
        return {rank: own.stretches for rank, own in step.items()}
    return {rank: [list(map(sum, zip(*own.stretches, strict=True)))] for rank, own in step.items()}


def _corrected(columns: list[Column], samples: Sequence[t.StackSample]) -> list[Column]:
    """Give to each use the part of the others' time in which the stack looked like it."""
    totals, corrected = Counter(sample.use for sample in samples), list(columns)
    for (use, true_use), number in Counter(sample[:2] for sample in samples).items():
        if use != true_use and number > 1:
            moved = [seconds * number / totals[use] for seconds in columns[use]]
            corrected[use] = list(map(sub, corrected[use], moved))
            corrected[true_use] = list(map(add, corrected[true_use], moved))
    return corrected


def _shares(measured: _Measured) -> dict[Phase, dict[int, float]]:
    shares = {phase: dict.fromkeys(measured.means, 0.0) for phase in PHASES}
    for rank, means in measured.means.items():
        whole_s = sum(means) or 1
        for use, phase in _PHASES.items():
            shares[phase][rank] += max(0, means[use]) / whole_s
        shares["communication"][rank] = measured.communication_s / whole_s
        shares["waiting"][rank] = max(0, means[t.BLOCKED] - measured.communication_s) / whole_s
    return shares


def _suspects(measured: _Measured, reductions: int, drift_share: float) -> Iterator[Suspect | None]:
    everyone, step_s = list(measured.columns), measured.step_s
    of_all_s, of_some_s = (max(step_s * share, _LEAST_GAIN_S) for share in (_OF_ALL_RANKS, _OF_SOME_RANKS))
    is_mostly_idle = fmean(measured.mean_s(rank, _IDLING) for rank in everyone) > step_s / 2
    for use in (*_IDLING, t.OPTIMIZER):
        if sum(measured.means[rank][use] for rank in everyone) > of_some_s:
            is_never_normal = use == t.GARBAGE or (is_mostly_idle and use in _IDLING)
            some = _if_over(of_some_s, _of_slowest_ranks(measured, [use]))
            yield _narrowest(some, _if_over(of_some_s if is_never_normal else of_all_s, _of_all_ranks(measured, use)))
    waiting_s = max(means[t.BLOCKED] for means in measured.means.values()) - measured.communication_s
    if len(everyone) > 1 and (waiting_s > of_some_s / 2 or not measured.communication_s):
        some = _if_over(max(step_s * drift_share, _DRIFT_S), _of_slowest_ranks(measured, _COMPUTING))
        uneven = _if_over(max(of_some_s, _DRIFT_S), _of_uneven_work(measured)) if measured.communication_s else None
        yield _narrowest(None if some and _take_turns(measured, some.ranks) else some, uneven)
    spent_s = measured.communication_s
    repeated = Suspect(t.BLOCKED, everyone, spent_s, spent_s * (1 - 1 / max(reductions, 1)), reductions=reductions)
    yield _if_over(of_some_s, repeated) or _if_over(of_all_s, Suspect(t.BLOCKED, everyone, spent_s, spent_s))


def _if_over(least_s: float, suspect: Suspect | None) -> Suspect | None:
    return suspect if suspect and suspect.gain_s > least_s else None


def _narrowest(narrow: Suspect | None, wide: Suspect | None) -> Suspect | None:
    return narrow if narrow and not (wide and narrow.gain_s < wide.gain_s * _EXPLAINS) else wide


def _of_all_ranks(measured: _Measured, use: int) -> Suspect:
    gain_s = measured.gain_s({rank: own[use] for rank, own in measured.columns.items()})
    return Suspect(use, list(measured.columns), fmean(means[use] for means in measured.means.values()), gain_s)


def _of_slowest_ranks(measured: _Measured, uses: Sequence[int]) -> Suspect | None:
    """Those that take longer on the whole, brought down to the others' level."""
    means = {rank: measured.mean_s(rank, uses) for rank in measured.columns}
    middle_s = (max(means.values()) + min(means.values())) / 2
    slow, others = [rank for rank in means if means[rank] > middle_s], [r for r in means if means[r] <= middle_s]
    if not slow:
        return None
    level = [total / len(others) for total in map(sum, zip(*(measured.of(r, uses) for r in others), strict=True))]
    excess = {r: [max(0, own) for own in map(sub, measured.of(r, uses), level)] for r in slow}
    spent = {use: [fmean(measured.means[rank][use] for rank in own) for own in (slow, others)] for use in uses}
    use, first = max(uses, key=lambda use: spent[use][0] - spent[use][1]), sorted(excess[slow[0]])
    return Suspect(
        use,
        slow,
        spent[use][0],
        measured.gain_s(excess),
        others_s=spent[use][1],
        holds_up=bool(measured.communication_s),
        is_occasional=sum(first[-(measured.steps // 4) :]) > 0.8 * sum(first),
    )


def _take_turns(measured: _Measured, slow: Sequence[int]) -> bool:
    """Whether the other ranks are the slowest a good part of the time too."""
    sides = slow, [rank for rank in measured.columns if rank not in slow]
    longest = (map(max, zip(*(measured.of(rank, _COMPUTING) for rank in side), strict=True)) for side in sides)
    leads = list(map(sub, *longest))
    return bool(-sum(lead for lead in leads if lead < 0) > sum(lead for lead in leads if lead > 0) / 4)


def _of_uneven_work(measured: _Measured) -> Suspect:
    """Now one rank has more to compute and now another, and it is shared out evenly."""
    computing = {rank: measured.of(rank, _COMPUTING) for rank in measured.columns}
    even = [total / len(computing) for total in map(sum, zip(*computing.values(), strict=True))]
    gain_s = measured.gain_s({rank: list(map(sub, own, even)) for rank, own in computing.items()})
    return Suspect(t.FORWARD, list(computing), gain_s, gain_s, is_uneven=True)
