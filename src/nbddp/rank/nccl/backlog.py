"""The collectives that this rank's GPU has yet to finish, and whether an abort has spoiled their results."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch

from nbddp.rank.collectives.waiter_threads import WaiterThreads
from nbddp.rank.reporting.failures import Released
from nbddp.train import aborts

_POLL_S = 0.002


class Backlog:
    """Tracks whether this rank's GPU has collectives yet to finish, and whether an abort has spoiled them.

    The threads that issue collectives count them here, and the command thread seals it.
    """

    def __init__(self, device: str) -> None:
        self._device, self._waiter_threads = device, WaiterThreads()
        self.is_on_gpu = device != "cpu"
        self.queued = 0
        """Goes up whenever a collective is queued or awaited on a stream."""
        self._waited = self._marked = 0
        """What it was when the host last waited for the GPU, and at the last ``mark``."""
        self._mark: torch.Tensor | None = None
        self.calls: list[None] = []
        """An entry for each call into NCCL that is under way. A list needs no lock."""
        self.is_spoiled = False
        """In this run, the GPU has gone on, or is about to, from a collective that was aborted."""
        self.refuses = False
        """From then until the groups are formed again."""
        self._was_warned_late = False
        self.on_refusal: Callable[[], None] = lambda: None
        self.on_completion: Callable[[], None] = lambda: None

    @property
    def is_pending(self) -> bool:
        return self.queued != self._waited

    def doubt(self) -> None:
        """Have the next ``wait`` or ``mark`` made, even if nothing is queued before it."""
        self._waited = self._marked = -1

    def refuse_if_spoiled(self) -> None:
        if self.refuses:
            self.on_refusal()
            raise Released.by_abort()

    def wait(self) -> None:
        """Return once the collectives that the current stream depends on have completed. Raises if they never will."""
        if self.is_pending:
            self._waited = self.queued
            torch.cuda.current_stream(self._device).synchronize()
        self.refuse_if_spoiled()
        self.on_completion()

    def outwait(self) -> None:
        """Until the collectives that the current stream depends on have completed, or been aborted."""
        if self.is_pending and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(self._device).synchronize()

    def mark(self) -> None:
        """In place of ``wait``: have the GPU note whether it got this far before any abort."""
        if self.is_pending and self._marked != self.queued:
            self._marked, self._mark = self.queued, aborts.when_reached(torch.device(self._device))

    def was_aborted_before_mark(self) -> bool:
        """For after the abort, since it waits for the GPU."""
        return self._mark is not None and (self._was_warned_late or bool(self._mark))

    def leaving_out(self, call: Callable[..., Any], /, *args: Any) -> Any:
        """Stands around a call whose collectives nothing need wait for, as it guards their results itself."""
        queued = self.queued
        try:
            return call(*args)
        finally:
            self.queued = queued

    def drains(self, within_s: float) -> bool:
        """Whether the GPU finishes all that it has. The groups must refuse new collectives already."""
        deadline = time.monotonic() + within_s
        while self.calls:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_S)
        # Polling would keep the GIL while it waits for the driver, which the main thread may hold.
        blocking_call = self._waiter_threads.start(lambda: torch.cuda.synchronize(self._device))
        with contextlib.suppress(RuntimeError):
            return blocking_call.is_done(max(0, deadline - time.monotonic())) and blocking_call.result() is None
        return False

    def spoil(self, is_late: bool) -> None:
        """If it ``is_late``, the other ranks may have aborted already."""
        self.is_spoiled = self.refuses = True
        self._was_warned_late = is_late
        aborts.announce(True)

    def before_reform(self) -> None:
        self.refuses = False

    def begin(self) -> None:
        self.is_spoiled = self.refuses = False
        self._marked, self._mark = self._waited, None
