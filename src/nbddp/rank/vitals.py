"""This rank's memory and GPU use, for the dashboard's strip."""

import contextlib
import time

import psutil
import torch

from nbddp.protocol import Op, Vitals

_EVERY_S = 1.0


class VitalsMeter:
    def __init__(self, device: str) -> None:
        self._device = device
        self._taken_at = 0.0
        self._waiting: Op | None = None

    def read_if_due(self, waiting: Op | None) -> Vitals | None:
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
        return Vitals(lasting, psutil.Process().memory_info().rss, gpu_bytes, gpu_percent)
