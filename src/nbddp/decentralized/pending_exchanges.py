"""Exchanges that no step will wait for, as their model or their process is going.

The last step always leaves one. Dropping it would break the connection under a neighbour that is a step behind.
"""

import atexit
import contextlib
import threading
import time
import weakref
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

_EXIT_PATIENCE_S = 120.0
_GLOO_RELEASE_S = 0.1
_POLL_S = 0.01


class Pending(NamedTuple):
    """A send, receive or all-reduce that an ``Exchange`` has started and not yet waited for."""

    work: Any
    group: dist.ProcessGroup
    """Held so that its connections outlive ``destroy_process_group``."""
    on_gpu: bool


_of_living: weakref.WeakKeyDictionary[object, list[Pending]] = weakref.WeakKeyDictionary()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def finish_at_exit(owner: object, pending: list[Pending]) -> None:
    _of_living[owner] = pending


def finish_in_background(pending: list[Pending]) -> None:
    """Empty the list, and let its operations finish with nobody waiting."""
    taken, pending[:] = pending[:], []
    if not taken:
        return
    if taken[0].on_gpu:
        with contextlib.suppress(RuntimeError):  # its communicator may have been aborted
            for each in taken:
                each.work.wait()  # this only orders the streams, so that the buffers are not used again too early
        return
    thread = threading.Thread(target=_wait, args=(taken,), name="nbddp-pending-exchanges", daemon=True)
    _threads.add(thread)
    thread.start()


def _wait(pending: list[Pending], *timeout: timedelta) -> None:
    while pending:
        with contextlib.suppress(BaseException):  # nobody needs the result, and a broken group shows at its next use
            pending.pop().work.wait(*timeout)


def _poll(pending: list[Pending], deadline: float) -> None:
    """NCCL's own wait returns at once."""
    with contextlib.suppress(RuntimeError):
        while time.monotonic() < deadline and not all(each.work.is_completed() for each in pending):
            time.sleep(_POLL_S)


@atexit.register
def _finish() -> None:
    deadline = time.monotonic() + _EXIT_PATIENCE_S
    lists, threads = [pending for pending in _of_living.values() if pending], list(_threads)
    for pending in lists:
        if pending[0].on_gpu:
            _poll(pending, deadline)
        else:
            _wait(pending, timedelta(seconds=max(0.001, deadline - time.monotonic())))
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    if lists or threads:
        time.sleep(_GLOO_RELEASE_S)  # its threads need the GIL to free the tensors, and abort if Python is ending
