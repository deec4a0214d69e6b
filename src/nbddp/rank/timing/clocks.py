"""Marking instants on the device that trains, and reading the time between them without waiting for it."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch

_TIME_A_STEP_EVERY_S = 0.02
_MOST_TIMED = 1 / 12
_EVENTS_PER_STEP = 2
"""On average. Each costs some microseconds to record, and as many to read."""


class Clock(Protocol):
    """For ``StepTimer``."""

    first_steps: int
    """So many are all timed."""
    mark: Callable[[], Any]
    """Gives ``None`` where no mark can be made."""

    def share(self, step_s: float, marks: int) -> float:
        """Of later steps, the part that may be timed."""

    def read(self, marks: Sequence[Any]) -> list[float] | None:
        """The seconds between each and the next, or ``None`` until they have all passed."""


class HostClock:
    """For a rank on the CPU."""

    first_steps = 64

    def __init__(self) -> None:
        self.mark: Callable[[], Any] = time.perf_counter

    def share(self, step_s: float, marks: int) -> float:
        return min(step_s / _TIME_A_STEP_EVERY_S, _MOST_TIMED)

    def read(self, marks: Sequence[float]) -> list[float]:
        return [later - earlier for earlier, later in pairwise(marks)]


class GpuClock:
    """CUDA events on the current stream. An idle GPU passes them at once, so the host's delays count too."""

    first_steps = 32

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._spare: list[torch.cuda.Event] = []
        self.mark: Callable[[], Any] = self._record

    def _record(self) -> torch.cuda.Event | None:
        if torch.cuda.is_current_stream_capturing():
            return None
        # torch.Event is cheaper, but holds the GIL while it waits for room in a full queue, so no abort could come.
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))  # the user may have made another device current
        return event

    def share(self, step_s: float, marks: int) -> float:
        return min(step_s / _TIME_A_STEP_EVERY_S, _MOST_TIMED, _EVENTS_PER_STEP / marks)

    def read(self, marks: Sequence[torch.cuda.Event]) -> list[float] | None:
        if torch.cuda.is_current_stream_capturing() or not all(event.query() for event in reversed(marks)):
            return None
        seconds = [max(0.0, earlier.elapsed_time(later) / 1000) for earlier, later in pairwise(marks)]
        self._spare += marks
        return seconds
