"""Holding the checks' evidence until the GPU has computed it, for the reporter to send."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from nbddp.protocol.evidence import Evidence


class Pending(Protocol):
    """Numbers on their way from a device."""

    def ready(self) -> bool: ...


class EvidenceBuffer:
    """The training thread adds to it, and never waits. Evidence leaves in the order in which it came."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Sequence[Pending], Callable[[], Evidence | None]]] = deque()
        self._reading = threading.Lock()
        self._trusts_gpu = True

    def begin(self) -> None:
        with self._reading:
            self._queue.clear()
        self._trusts_gpu = True

    def add(self, evidence: Evidence) -> None:
        self._queue.append(((), lambda: evidence))

    def add_when_ready(self, make: Callable[[], Evidence | None], *awaited: Pending) -> None:
        """``make`` is called on another thread, so it must touch no tensor."""
        if self._trusts_gpu:
            self._queue.append((awaited, make))

    def is_empty(self) -> bool:
        return not self._queue

    def take(self) -> list[Evidence]:
        found = []
        with self._reading:
            while self._queue and all(each.ready() for each in self._queue[0][0]):
                found.append(self._queue.popleft()[1]())
        return list(filter(None, found))

    def awaits_gpu(self) -> bool:
        with self._reading:
            return not all(each.ready() for awaited, _ in self._queue.copy() for each in awaited)

    def drop_what_gpu_owes(self) -> None:
        """A collective is about to be aborted, and what the GPU computes from then on means nothing."""
        self._trusts_gpu = False
        with self._reading:
            entries = [self._queue.popleft() for _ in range(len(self._queue))]
            self._queue.extendleft(entry for entry in reversed(entries) if all(each.ready() for each in entry[0]))
