"""The collectives that this rank's GPU has yet to finish, and whether an abort has spoiled their results."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch

from nbddp.rank.errands import Errands
from nbddp.rank.failures import Released
from nbddp.train import aborts

_POLL_S = 0.002


class Backlog:
    """The threads that issue collectives count them here, and the command thread seals it."""

    def __init__(self, device: str) -> None:
        self._device, self._errands = device, Errands()
        self.is_pending = False
        """Whether a collective has been queued or awaited on a stream since the host last waited for the GPU."""
        self.calls: list[None] = []
        """An entry for each call into NCCL that is under way. A list needs no lock."""
        self.is_spoiled = False
        """In this run, the GPU has gone on, or is about to, from a collective that was aborted."""

    def refuse_if_spoiled(self) -> None:
        if self.is_spoiled:
            raise Released.by_abort()

    def wait(self) -> None:
        """Return once the collectives that the current stream depends on have completed. Raises if they never will."""
        if self.is_pending:
            self.is_pending = False
            torch.cuda.current_stream(self._device).synchronize()
        self.refuse_if_spoiled()

    def leaving_out(self, call: Callable[..., Any], /, *args: Any) -> Any:
        """Stands around a call whose collectives nothing need wait for, as it guards their results itself."""
        was_pending = self.is_pending
        try:
            return call(*args)
        finally:
            self.is_pending = was_pending

    def drains(self, within_s: float) -> bool:
        """Whether the GPU finishes all that it has. The groups must refuse new collectives already."""
        deadline = time.monotonic() + within_s
        while self.calls:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_S)
        # Polling would keep the GIL while it waits for the driver, which the main thread may hold.
        errand = self._errands.start(lambda: torch.cuda.synchronize(self._device))
        with contextlib.suppress(RuntimeError):
            return errand.is_done(max(0, deadline - time.monotonic())) and errand.result() is None
        return False

    def spoil(self) -> None:
        self.is_spoiled = True
        aborts.announce(True)

    def begin(self) -> None:
        self.is_spoiled = False
