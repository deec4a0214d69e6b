"""Telling an operation that gloo has forgotten after a cut from one that it has yet to get to.

Only time can tell. But on a crowded machine gloo's threads may wait long for a core, and a mistake is dear: gloo ends
the process if it finishes an operation that we have ended, and a late one may write into tensors that are in use again.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_LOST_AFTER_S = 0.4
_TURN_S = 0.1
"""The CPU time in which a thread has done all that a cut asks of it. An event loop may then spin on."""
_WHILE_OWED = 0.1
"""How much of the time counts while a thread is owed its turn."""


class Patience:
    """It adds up the caller's pauses, and reads no clock, as the process may be suspended."""

    def __init__(self) -> None:
        self._waited_s = 0.0
        self._first_cpu_s: dict[str, float] = {}

    def has_run_out(self, pause_s: float) -> bool:
        had_s = [cpu_s - self._first_cpu_s.setdefault(thread, cpu_s) for thread, cpu_s in gloos_runnable_threads()]
        self._waited_s += pause_s * (_WHILE_OWED if min(had_s, default=_TURN_S) < _TURN_S else 1)
        return self._waited_s >= _LOST_AFTER_S


def gloos_runnable_threads() -> Iterator[tuple[str, float]]:
    """Each that is running or waits for a core, with its CPU time so far. Only Linux shows them."""
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            name, _, rest = (thread / "stat").read_bytes().rpartition(b") ")
            if b"gloo" in name and rest.startswith(b"R"):
                yield thread.name, sum(map(int, rest.split()[11:13])) / os.sysconf("SC_CLK_TCK")
