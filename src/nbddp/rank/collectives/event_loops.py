"""Keeping gloo's event loops from wasting the cores that ranks share.

A loop that finds a connection locked tries again at once. If its own waking has taken the core from the thread with
the lock, it spins until Linux takes that core back, for milliseconds. As ``SCHED_BATCH`` it takes nobody's core on
waking. But where no core is ever idle it would then queue for each message, so there it keeps the usual policy.
"""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

from nbddp import _cores
from nbddp.protocol.rank import RankSpec

_NAME = b"gloo_tcp_loop\n"
_EVERY_S = 1.0
_IDLE_CORES = 0.02
unchanged = threading.Lock()
"""Held while the health check times a link, since it compares each with the others."""


class EventLoops:
    """Chooses the scheduling policy of this rank's loops. A GPU or a network may be worth waking at once for."""

    def __init__(self, spec: RankSpec) -> None:
        are_all_here = int(spec.env["LOCAL_WORLD_SIZE"]) == spec.world_size > 1
        applies = sys.platform == "linux" and spec.device == "cpu" and are_all_here
        self._last = _cores.read() if applies else None

    def tick(self) -> None:
        if self._last and time.monotonic() >= self._last.at_s + _EVERY_S and unchanged.acquire(blocking=False):
            try:
                last, self._last = self._last, _cores.read()
                give_way(self._last.had_idle(_IDLE_CORES, since=last))
            except OSError:
                pass  # the user's code has every descriptor
            finally:
                unchanged.release()


def give_way(should: bool) -> None:
    """A policy that the user has chosen for the process stands."""
    if os.sched_getscheduler(os.getpid()) != os.SCHED_OTHER:
        return
    policy, other = (os.SCHED_BATCH, os.SCHED_OTHER) if should else (os.SCHED_OTHER, os.SCHED_BATCH)
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(OSError):  # it has ended, or a sandbox forbids this
            if os.sched_getscheduler(thread) == other and Path(f"/proc/self/task/{thread}/comm").read_bytes() == _NAME:
                os.sched_setscheduler(thread, policy, os.sched_param(0))
