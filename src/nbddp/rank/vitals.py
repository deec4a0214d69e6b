"""This rank's memory, GPU use and time in collectives, for the dashboard."""

import contextlib
import time
from collections import deque

import psutil
import torch

from nbddp.protocol import Op, Vitals
from nbddp.rank.stalls import Stalls

_EVERY_S = 1.0
_SAMPLES = 100


class VitalsMeter:
    def __init__(self, device: str, stalls: Stalls) -> None:
        self._device, self._stalls = device, stalls
        self._taken_at = 0.0
        self._waiting: Op | None = None
        self.begin()

    def begin(self) -> None:
        self._sampled_at, self._stalled_s = time.monotonic(), self._stalls.total_s
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)
        """For each of the last ticks, its length and how much of that was spent in collectives."""

    def read_if_due(self, waiting: Op | None) -> Vitals | None:
        """To be called at every tick."""
        self._sample(waiting is not None)
        if time.monotonic() < self._taken_at + _EVERY_S:
            return None
        # Ranks wait briefly in every step. Only a wait that has lasted since the last reading is worth showing.
        lasting = waiting.name if waiting is not None and waiting is self._waiting else ""
        self._taken_at, self._waiting = time.monotonic(), waiting
        gpu_bytes = gpu_percent = None
        if self._device != "cpu":
            gpu_bytes = torch.cuda.memory_reserved(self._device)
            with contextlib.suppress(Exception):  # it needs nvidia-ml-py, and a GPU that reports its use
                gpu_percent = torch.cuda.utilization(self._device)
        samples = list(self._samples)
        share = sum(waited_s for _, waited_s in samples) / (sum(length_s for length_s, _ in samples) or 1)
        return Vitals(lasting, psutil.Process().memory_info().rss, gpu_bytes, gpu_percent, min(share, 1), len(samples))

    def _sample(self, is_waiting: bool) -> None:
        now, stalled_s = time.monotonic(), self._stalls.total_s
        length_s = now - self._sampled_at
        self._samples.append((length_s, length_s if is_waiting else stalled_s - self._stalled_s))
        self._sampled_at, self._stalled_s = now, stalled_s
