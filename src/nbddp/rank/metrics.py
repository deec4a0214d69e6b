"""Collecting what ``log`` and ``all_gather`` record, for the reporter to send in batches."""

import numbers
import reprlib
import time
from array import array
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from nbddp.protocol import Gathered, Points
from nbddp.train.sink import Snapshot

MOST_SHOWN_ELEMENTS = 256


class MetricBuffer:
    """The user's threads only append to it. All other work is left to whoever calls ``take``."""

    def __init__(self) -> None:
        self._points: deque[tuple[str, int | None, float | Snapshot | None]] = deque()
        self._forgotten: set[str] = set()
        self._gathered: dict[str, tuple[int, Any]] = {}
        self._next_step: dict[str, int] = {}
        self._calls: dict[str, int] = {}

    def restart_steps(self) -> None:
        self._next_step.clear()
        self._calls.clear()

    def point(self, name: str, step: int | None, value: float | Snapshot) -> None:
        self._points.append((name, step, value))

    def forget(self, name: str) -> None:
        self._points.append((name, None, None))

    def gathered(self, name: str, value: Any) -> None:
        calls = self._calls[name] = self._calls.get(name, 0) + 1
        self._gathered[name] = calls, _summarize(value)

    def take(self) -> Iterator[Points | Gathered]:
        """Everything so far, but for values that a GPU has yet to compute."""
        series: dict[str, Points] = {}
        now = time.monotonic()
        for _ in range(len(self._points)):
            if not _ready(self._points[0][2]):
                break
            name, step, value = self._points.popleft()
            if value is None:
                series.pop(name, None)
                self._forgotten.add(name)
                continue
            if step is None:
                step = self._next_step.get(name, 0)
            self._next_step[name] = step + 1
            if (points := series.get(name)) is None:
                points = series[name] = Points(name, array("q"), array("d"), now, name in self._forgotten)
                self._forgotten.discard(name)
            points.steps.append(step)
            points.values.append(float(value.read()) if isinstance(value, Snapshot) else value)
        yield from series.values()
        for name in list(self._gathered):
            calls, summary = self._gathered.pop(name)
            if _ready(summary):
                yield Gathered(name, calls, _numbers(summary.read()) if isinstance(summary, Snapshot) else summary)
            else:
                self._gathered.setdefault(name, (calls, summary))

    def is_empty(self) -> bool:
        return not self._points and not self._gathered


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


def _numbers(tensor: torch.Tensor) -> float | tuple[float, ...]:
    return float(tensor) if tensor.numel() == 1 else tuple(tensor.double().tolist())


class _Brief(reprlib.Repr):
    def repr_Tensor(self, tensor: torch.Tensor, level: int) -> str:
        # Reading a GPU tensor here would make the training loop wait for the device.
        if tensor.numel() == 1 and tensor.is_cpu:
            return f"{tensor.item():.4g}"
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    def repr_float(self, number: float, level: int) -> str:
        return f"{number:.4g}"
