"""Keeping one run's recent steps, and having them judged now and then."""

import statistics
from collections import defaultdict, deque
from collections.abc import Callable

from nbddp.protocol.timing import StackSample, StepTimes, TimedStep
from nbddp.results.timing import Timing
from nbddp.supervisor.advice.slowness import judge, steps_spanned

LEAST_STEPS = 5
_WINDOW_S = 30.0
_JUDGE_EVERY_S, _NEW_SHARE = 1.0, 1 / 4
_LEAST_IN_WINDOW, _MOST_IN_WINDOW = 20, 400
_MOST_JUDGED = 3200
"""Steps times ranks."""
_MOST_SAMPLES = 300
_OUTLIER, _MOST_OUTLIERS = 3, 2
"""So few steps that are so much longer than the median are a validation or a checkpoint. More are a pattern."""
_TELL_OF_SHARE, _TELL_OF_STEP_S, _TELL_OF_TOTAL_S = 1 / 3, 0.005, 0.5


class Profile:
    """A ``Run`` gives it each rank's steps and the time. It calls ``tell`` once for each cause that is worth it."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._steps: dict[int, deque[tuple[float, TimedStep]]] = defaultdict(lambda: deque(maxlen=_MOST_IN_WINDOW))
        self._samples: dict[int, deque[tuple[float, StackSample]]] = defaultdict(lambda: deque(maxlen=_MOST_SAMPLES))
        self._told: set[object] = set()
        self._due_at = 0.0
        self._news = 0
        """The steps that have come since the last verdict, of all ranks."""
        self.timing: Timing | None = None

    def take(self, rank: int, times: StepTimes, now: float) -> None:
        if not self._steps:
            self._due_at = now + 0.3  # the other ranks' first steps follow
        steps, samples = self._steps[rank], self._samples[rank]
        self._news += len(times.steps)
        steps.extend((now, step) for step in times.steps)
        samples.extend((now, sample) for sample in times.samples)
        while len(steps) > _LEAST_IN_WINDOW and steps[0][0] < now - _WINDOW_S:
            steps.popleft()
        while samples and samples[0][0] < steps[0][0]:
            samples.popleft()

    def tick(self, now: float) -> None:
        """It waits until a part of the window is new, so that judging costs the same for each step at any pace."""
        if self._news and now >= self._due_at and self._news >= sum(map(len, self._steps.values())) * _NEW_SHARE:
            self._due_at = now + _JUDGE_EVERY_S
            self.conclude()

    def conclude(self) -> None:
        if not self._news or len(steps := self._shared_steps()) < LEAST_STEPS:
            return
        self._news = 0
        samples = {rank: [sample for _, sample in self._samples[rank]] for rank in steps[0]}
        timing = self.timing = judge(steps, samples)
        lost_s, spanned = timing.step_s - timing.possible_step_s, steps_spanned(steps)
        is_large = lost_s > max(timing.step_s * _TELL_OF_SHARE, _TELL_OF_STEP_S) and lost_s * spanned > _TELL_OF_TOTAL_S
        if is_large and timing.cause not in self._told:
            self._told.add(timing.cause)
            self._tell(timing.verdict)

    def _shared_steps(self) -> list[dict[int, TimedStep]]:
        """Each by rank. Ranks that train apart may have none in common, and then their latest stand side by side."""
        by_rank = {rank: {step.number: step for _, step in own} for rank, own in sorted(self._steps.items())}
        shared = sorted(set.intersection(*map(set, by_rank.values())))
        if len(shared) < LEAST_STEPS:
            latest = zip(*(reversed(own.values()) for own in by_rank.values()), strict=False)
            steps = [dict(zip(by_rank, row, strict=True)) for row in latest][::-1]
        else:
            steps = [{rank: own[number] for rank, own in by_rank.items()} for number in shared]
        return _without_outliers(steps[-max(_MOST_JUDGED // len(by_rank), _LEAST_IN_WINDOW) :])


def _without_outliers(steps: list[dict[int, TimedStep]]) -> list[dict[int, TimedStep]]:
    lengths = [max(sum(map(sum, own.stretches)) for own in step.values()) for step in steps]
    limit_s = _OUTLIER * statistics.median(lengths)
    usual = [step for step, length in zip(steps, lengths, strict=True) if length <= limit_s]
    # One rank's delay at the end of a step is its peers' wait in the next, so each may show twice.
    delays = sum(own > limit_s >= before for before, own in zip([0.0, *lengths], lengths, strict=False))
    return usual if delays <= _MOST_OUTLIERS and len(steps) - len(usual) <= 2 * _MOST_OUTLIERS else steps
