"""This rank's memory and GPU use, for the dashboard."""

import contextlib
import time

import psutil
import torch

from nbddp.protocol.rank import Op, Vitals

_EVERY_S = 1.0


class VitalsMeter:
    """Measures this rank's memory and GPU use, which ``Worker`` reports as ``Vitals``."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._taken_at = self._reserved_at = 0.0
        self._reserved_bytes = 0
        self._waiting: Op | None = None
        self.begin()

    def begin(self) -> None:
        self._nccl_may_block = False

    def before_nccl(self) -> None:
        """From here on, whoever issues collectives reads the allocator's figure.

        ``empty_cache`` keeps the allocator's lock while it waits for a stuck collective. The reporter would wait for
        that lock with the GIL held, and then no thread could abort the collective.
        """
        self._nccl_may_block = True
        if time.monotonic() > self._reserved_at + _EVERY_S:
            self._read_reserved()

    def _read_reserved(self) -> None:
        self._reserved_bytes, self._reserved_at = torch.cuda.memory_reserved(self._device), time.monotonic()

    def read_if_due(self, waiting: Op | None) -> Vitals | None:
        """To be called at every tick."""
        if time.monotonic() < self._taken_at + _EVERY_S:
            return None
        # Ranks wait briefly in every step. Only a wait that has lasted since the last reading is worth showing.
        lasting = waiting.name if waiting is not None and waiting is self._waiting else ""
        self._taken_at, self._waiting = time.monotonic(), waiting
        try:
            memory_bytes = psutil.Process().memory_info().rss
        except OSError:  # the user's code has every descriptor
            return None
        gpu_bytes = gpu_percent = None
        if self._device != "cpu":
            if not self._nccl_may_block:
                self._read_reserved()
            gpu_bytes = self._reserved_bytes
            with contextlib.suppress(Exception):  # it needs nvidia-ml-py, and a GPU that reports its use
                gpu_percent = torch.cuda.utilization(self._device)
        return Vitals(lasting, memory_bytes, gpu_bytes, gpu_percent)
