"""Collecting the timer's steps and samples of the stack, for the reporter to send."""

import time

from nbddp.protocol.timing import StackSample, StepTimes
from nbddp.rank.steps import Steps
from nbddp.rank.timing.samples import sample
from nbddp.rank.timing.timer import WARM_UP_STEPS, StepTimer

_MOST_SAMPLES_PER_STEP = 4
"""So a long step costs no more than a short one, and a loop that has ended costs nothing."""


class StepMeter:
    """The reporter's thread calls ``tick`` and ``take``, and the worker ``end``."""

    def __init__(self, timer: StepTimer, steps: Steps, device: str) -> None:
        self._timer, self._steps, self._is_on_gpu = timer, steps, device != "cpu"
        self._samples: list[StackSample] = []
        self._sampled_at = 0.0
        self._sampled_step = self._samples_of_step = 0

    def tick(self) -> None:
        """Only steps that are timed are sampled."""
        timer, step = self._timer, self._steps.done
        if not timer.laps or step < WARM_UP_STEPS:
            return
        if step != self._sampled_step:
            self._sampled_step, self._samples_of_step = step, 0
        # The gap is no simple fraction of the step, or samples would always find the same parts of it.
        now = time.monotonic()
        if now > self._sampled_at + timer.step_s / 3.3 and self._samples_of_step < _MOST_SAMPLES_PER_STEP:
            self._sampled_at, self._samples_of_step = now, self._samples_of_step + 1
            self._samples += filter(None, [sample(timer.use, timer.has_seen_forward, self._is_on_gpu)])

    def end(self) -> StepTimes | None:
        last = self.take()
        self._steps.reset()
        self._timer.reset()
        self._samples = []
        return last

    def take(self) -> StepTimes | None:
        if not (steps := self._timer.take()):
            return None
        samples, self._samples = self._samples, []
        return StepTimes(steps, samples)
