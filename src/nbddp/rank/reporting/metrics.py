"""Collecting what ``log`` and ``all_gather`` record, for the reporter to send in batches."""

import itertools
import math
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable
from typing import Any

from nbddp.protocol.rank import Gathered, Points, Redrawn, mean_of
from nbddp.rank.reporting.summaries import Summary, summarize
from nbddp.train.snapshots import Snapshot

_MOST_UNSORTED = 10_000
_MOST_HELD = 1000


class MetricBuffer:
    """Holds logged and gathered values until the ``Reporter`` sends them.

    The user's threads append to it, and leave the rest to whoever calls ``take``, unless they outrun that.
    """

    def __init__(self) -> None:
        self._points: deque[tuple[str, int | None, int, float | Snapshot | Redrawn]] = deque()
        self._series: dict[str, tuple[array[int], array[float]]] = {}
        """Sorted points, the name that has waited longest first."""
        self._sorting = threading.Lock()
        self._afresh: dict[str, Redrawn] = {}
        self._means: set[str] = set()
        self._numbered: set[str] = set()
        self._gathered: dict[str, tuple[int, Summary]] = {}
        self._next_step: dict[str, int] = {}
        self._calls: dict[str, int] = {}
        self._trusts_gpu = True
        self._unsorted_at_tick = 0
        self.passes = 0
        """The backward passes that the run has begun, which put a NaN here in order with one in the loss."""
        self.on_not_finite: Callable[[str, int, float, int], None] = lambda *_: None

    def restart_steps(self) -> None:
        self._next_step.clear()
        self._calls.clear()
        self._means.clear()
        self._numbered.clear()
        self._trusts_gpu = True

    def point(self, name: str, step: int | None, value: float | Snapshot) -> None:
        if self._trusts_gpu or not isinstance(value, Snapshot):
            self._points.append((name, step, self.passes, value))
        if len(self._points) > _MOST_UNSORTED and self._sorting.acquire(blocking=False):
            try:
                self._sort()
            finally:
                self._sorting.release()

    def redraw(self, name: str, job: Redrawn) -> None:
        self._points.append((name, None, 0, job))

    def own_point(self, name: str, job: Redrawn, step: int, value: float) -> None:
        self.point(job.own(name), step, value)

    def gathered(self, name: str, value: Any) -> None:
        calls = self._calls[name] = self._calls.get(name, 0) + 1
        self._gathered[name] = calls, summarize(value)

    def is_flowing(self) -> bool:
        """Asked once a tick: whether points have come since the last, and none are left over from a full batch."""
        before, self._unsorted_at_tick = self._unsorted_at_tick, len(self._points)
        return before < self._unsorted_at_tick < _MOST_HELD and not self._series

    def take(self, most_names: int | None = None) -> list[Points | Gathered]:
        """What has come so far, but for values that a GPU has yet to compute. Further names wait their turn."""
        events: list[Points | Gathered] = []
        with self._sorting:
            self._sort()
            self._unsorted_at_tick = len(self._points)
            if self._series:
                events.append(self._take_points(most_names))
            for name in list(self._gathered)[:most_names]:
                calls, summary = self._gathered.pop(name)
                if summary.ready():
                    events.append(Gathered(name, calls, summary.read()))
                else:
                    self._gathered.setdefault(name, (calls, summary))
        return events

    def _take_points(self, most_names: int | None) -> Points:
        counts, steps, values = {}, array("q"), array("d")
        for name in list(itertools.islice(self._series, most_names)):
            own_steps, own_values = self._series.pop(name)
            counts[name] = len(own_steps)
            steps += own_steps
            values += own_values
        afresh = {name: self._afresh.pop(name) for name in self._afresh.keys() & counts.keys()}
        return Points(counts, steps, values, time.monotonic(), afresh, frozenset(self._numbered.intersection(counts)))

    def awaits_gpu(self) -> bool:
        with self._sorting:
            return not all(_ready(entry[-1]) for entry in [*self._points.copy(), *list(self._gathered.values())])

    def drop_what_gpu_owes(self) -> None:
        """A collective is about to be aborted, and what the GPU computes from then on means nothing."""
        self._trusts_gpu = False
        with self._sorting:
            kept = [point for point in (self._points.popleft() for _ in range(len(self._points))) if _ready(point[-1])]
            self._points.extendleft(reversed(kept))
            for name, (_, summary) in list(self._gathered.items()):
                if not _ready(summary):
                    del self._gathered[name]

    def _sort(self) -> None:
        points, next_step = self._points, self._next_step
        for _ in range(len(points)):
            name, step, passes, value = points[0]
            if isinstance(value, Snapshot):
                if not value.ready():
                    return
                value = value.read()[0]
            points.popleft()
            if isinstance(value, Redrawn):
                self._series.pop(name, None)
                self._afresh[name] = value
                self._means.add(name)
                continue
            if step is None:
                step = next_step.get(name, 0)
            else:
                self._numbered.add(name)
            next_step[name] = step + 1
            steps, values = self._series.get(name) or self._series.setdefault(name, (array("q"), array("d")))
            steps.append(step)
            values.append(value)
            if not math.isfinite(value) and name not in self._means:  # a mean's NaN may be any rank's
                self.on_not_finite(mean_of(name) or name, step, value, passes)


def _ready(value: Any) -> bool:
    return not isinstance(value, Snapshot | Summary) or value.ready()
