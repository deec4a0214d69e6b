"""Collecting what ``log`` and ``all_gather`` record, for the reporter to send in batches."""

import itertools
import math
import numbers
import reprlib
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from nbddp.protocol.rank import Gathered, Points
from nbddp.train.snapshots import Snapshot

MOST_SHOWN_ELEMENTS = 256
_MOST_UNSORTED = 10_000


class MetricBuffer:
    """Holds logged and gathered values until the ``Reporter`` sends them.

    The user's threads append to it, and leave the rest to whoever calls ``take``, unless they outrun that.
    """

    def __init__(self) -> None:
        self._points: deque[tuple[str, int | None, int, float | Snapshot | None]] = deque()
        self._series: dict[str, tuple[array[int], array[float]]] = {}
        """Sorted points, the name that has waited longest first."""
        self._sorting = threading.Lock()
        self._forgotten: set[str] = set()
        self._gathered: dict[str, tuple[int, Any]] = {}
        self._next_step: dict[str, int] = {}
        self._calls: dict[str, int] = {}
        self._trusts_gpu = True
        self.passes = 0
        """The backward passes that the run has begun, which put a NaN here in order with one in the loss."""
        self.on_not_finite: Callable[[str, int, float, int], None] = lambda *_: None

    def restart_steps(self) -> None:
        self._next_step.clear()
        self._calls.clear()
        self._trusts_gpu = True

    def point(self, name: str, step: int | None, value: float | Snapshot) -> None:
        if self._trusts_gpu or not isinstance(value, Snapshot):
            self._points.append((name, step, self.passes, value))
        if len(self._points) > _MOST_UNSORTED and self._sorting.acquire(blocking=False):
            try:
                self._sort()
            finally:
                self._sorting.release()

    def forget(self, name: str) -> None:
        self._points.append((name, None, 0, None))

    def gathered(self, name: str, value: Any) -> None:
        calls = self._calls[name] = self._calls.get(name, 0) + 1
        self._gathered[name] = calls, _summarize(value)

    def take(self, most_names: int | None = None) -> list[Points | Gathered]:
        """What has come so far, but for values that a GPU has yet to compute. Further names wait their turn."""
        events: list[Points | Gathered] = []
        with self._sorting:
            self._sort()
            if self._series:
                events.append(self._take_points(most_names))
            for name in list(self._gathered)[:most_names]:
                calls, summary = self._gathered.pop(name)
                if _ready(summary):
                    value = _numbers(summary.read()) if isinstance(summary, Snapshot) else summary
                    events.append(Gathered(name, calls, value))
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
        afresh = frozenset(self._forgotten & counts.keys())
        self._forgotten -= afresh
        return Points(counts, steps, values, time.monotonic(), afresh)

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
            if value is None:
                self._series.pop(name, None)
                self._forgotten.add(name)
                continue
            if step is None:
                step = next_step.get(name, 0)
            next_step[name] = step + 1
            steps, values = self._series.get(name) or self._series.setdefault(name, (array("q"), array("d")))
            steps.append(step)
            values.append(value)
            if not math.isfinite(value):
                self.on_not_finite(name, step, value, passes)


def _ready(value: Any) -> bool:
    return not isinstance(value, Snapshot) or value.ready()


def _summarize(value: Any) -> Snapshot | float | str:
    if isinstance(value, torch.Tensor) and not value.is_complex():
        if value.numel() == 1 or (value.dim() == 1 and value.numel()):
            stride = -(-value.numel() // MOST_SHOWN_ELEMENTS)
            return Snapshot(value.reshape(-1)[::stride])
    elif isinstance(value, numbers.Real):
        return float(value)
    return _Brief().repr(value)


def _numbers(values: list[float]) -> float | tuple[float, ...]:
    return values[0] if len(values) == 1 else tuple(values)


class _Brief(reprlib.Repr):
    """Describes a gathered value in a few characters, without reading a GPU tensor."""

    def repr_Tensor(self, tensor: torch.Tensor, level: int) -> str:
        # Reading a GPU tensor here would make the training loop wait for the device.
        if tensor.numel() == 1 and tensor.is_cpu:
            return f"{tensor.item():.4g}"
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    def repr_float(self, number: float, level: int) -> str:
        return f"{number:.4g}"
