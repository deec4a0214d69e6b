"""One metric's points on one rank, kept compactly, and the pace at which they come."""

import math
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbddp.charts.series import Steps, Trace, Values

_RATE_WINDOW_S = 5.0
_STALL_S = 3.0


class _Column:
    """An array that grows at its end. Views of it stay valid, so readers need no copy."""

    def __init__(self, dtype: type) -> None:
        self._data: NDArray[Any] = np.empty(0, dtype)
        self.length = 0

    def extend(self, values: NDArray[Any]) -> None:
        end = self.length + len(values)
        if end > len(self._data):
            grown = np.empty(end + end // 8, self._data.dtype)
            grown[: self.length] = self._data[: self.length]
            self._data = grown
        self._data[self.length : end] = values
        self.length = end

    def view(self) -> NDArray[Any]:
        view = self._data[: self.length]
        view.flags.writeable = False
        return view


class _Batch(NamedTuple):
    """How far a trace had come at a time on its rank's clock."""

    time_s: float
    steps: int
    points: int


class Rate:
    """Of a trace's last few seconds. One thread adds, and any may ask."""

    def __init__(self) -> None:
        self._batches: deque[_Batch] = deque()
        self._ends = (_Batch(0, 0, 0),) * 2
        self._stalls_at = math.inf

    def add(self, time_s: float, steps: int, points: int) -> None:
        batches, last = self._batches, self._ends[1]
        pause_s = time_s - last.time_s if batches else math.inf
        batches.append(_Batch(time_s, last.steps + steps, last.points + points))
        while len(batches) > 2 and time_s - batches[1].time_s > _RATE_WINDOW_S:
            batches.popleft()
        self._ends, self._stalls_at = (batches[0], batches[-1]), time.monotonic() + max(_STALL_S, 3 * pause_s)

    def is_stalled(self, now: float) -> bool:
        """Whether far longer than usual has passed with no point, by this process's monotonic clock."""
        return now > self._stalls_at

    def steps_per_s(self, now: float) -> float | None:
        first, last = self._ends
        if last.steps == first.steps or last.time_s <= first.time_s:
            return None
        return 0.0 if self.is_stalled(now) else (last.steps - first.steps) / (last.time_s - first.time_s)

    def points_per_s(self, now: float) -> float:
        first, last = self._ends
        if last.time_s <= first.time_s or self.is_stalled(now):
            return 0.0
        return (last.points - first.points) / (last.time_s - first.time_s)


class GrowingTrace:
    """Steps take no memory while they count up one by one, and else four bytes if they fit."""

    def __init__(self, first_step: int) -> None:
        self._first_step, self.last_step = first_step, first_step - 1
        self._steps: _Column | None = None
        self._values = _Column(np.float64)
        self.rate = Rate()

    def extend(self, steps: Steps, values: Values, time_s: float | None) -> None:
        """Without a time, they are of the past, and say nothing of the pace."""
        taken, start = len(steps), self._first_step + self._values.length
        if self._steps is not None or steps.tobytes() != np.arange(start, start + len(steps)).tobytes():
            self._keep(steps)
            rises = np.diff(steps, prepend=self.last_step)
            taken = int(np.where(rises < 0, 1, rises).sum())
        self._values.extend(values)
        self.last_step = int(steps[-1])
        if time_s is not None:
            self.rate.add(time_s, taken, len(steps))

    def _keep(self, steps: Steps) -> None:
        if self._steps is None or self._steps.view().dtype == np.int32:
            fits = max(abs(self._first_step) + self._values.length, np.abs(steps).max()) < 2**31
            if self._steps is None or not fits:
                earlier, self._steps = self.read()[0], _Column(np.int32 if fits else np.int64)
                self._steps.extend(earlier)
        self._steps.extend(steps)

    def read(self) -> Trace:
        if self._steps is None:
            return np.arange(self._first_step, self._first_step + self._values.length), self._values.view()
        return self._steps.view().astype(np.int64, copy=False), self._values.view()
