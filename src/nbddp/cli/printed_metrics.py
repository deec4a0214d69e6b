"""Showing what an exported script logs, which the notebook drew."""

import atexit
import logging
import math
import sys
import time

from nbddp.train.sink import LoggerSink
from nbddp.train.snapshots import Snapshot

_EVERY_S = 5.0


class PrintingSink(LoggerSink):
    """Prints each metric's first value, then one every few seconds, and its last. Only those wait for the GPU."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._next_step: dict[str, int] = {}
        self._printed_at: dict[str, float] = {}
        self._unprinted: dict[str, tuple[int, float | Snapshot]] = {}
        atexit.register(self.print_last)

    def point(self, name: str, step: int | None, value: float | Snapshot) -> None:
        if self._logger.isEnabledFor(logging.INFO):  # the user has asked for every point
            super().point(name, step, value)
            return
        step = self._next_step.get(name, 0) if step is None else step
        self._next_step[name], self._unprinted[name] = step + 1, (step, value)
        if time.monotonic() > self._printed_at.get(name, -math.inf) + _EVERY_S:
            self._print(name)

    def print_last(self) -> None:
        """After an error, a GPU may never get to compute it."""
        for name, (_, value) in list(self._unprinted.items()):
            if not isinstance(value, Snapshot) or value.ready():
                self._print(name)

    def _print(self, name: str) -> None:
        step, value = self._unprinted.pop(name)
        self._printed_at[name] = time.monotonic()
        number = value.read()[0] if isinstance(value, Snapshot) else value
        sys.stdout.write(f"[{self._rank}] {name}={number:g} at step {step}\n")  # in one piece, as ranks share stdout
        sys.stdout.flush()
