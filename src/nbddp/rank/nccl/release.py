"""Raising ``Released`` in the user's code, wherever it has blocked behind a collective that is about to be aborted.

``.item()``, a copy or a full launch queue just return after an abort. But Python runs a pending signal's handler as
soon as any call has returned, so a signal that is sent beforehand ends the cell before the result is used.
"""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from nbddp.rank import safe_points
from nbddp.rank.reporting.failures import Released

_REPEAT_S = 0.002


class Releaser:
    """Raises ``Released`` in the user's code when a collective that it may wait for is about to be aborted.

    It has a signal of its own, as the user's code may well handle SIGINT.
    """

    def __init__(self) -> None:
        self._is_armed = self._is_due = self._is_suspended = False
        self.on_release: Callable[[], None] = lambda: None

    def listen(self) -> None:
        self._signal = signal.SIGRTMIN + 7
        signal.signal(self._signal, self._on_signal)
        signal.siginterrupt(self._signal, False)

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        """Only the user's work is interrupted."""
        self._is_armed, self._is_due = True, False
        try:
            yield
        finally:
            self._is_armed = self._is_due = False

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For a live task. A release that comes meanwhile is the training's, and is raised afterwards."""
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    def release(self) -> None:
        """For the command thread. The signal is pending once this returns, and is repeated until it has raised."""
        if self._is_armed and not self._is_due:
            self._is_due = True
            self._send()
            threading.Thread(target=self._repeat, name="nbddp-release", daemon=True).start()

    def cancel(self) -> None:
        """Another exception is about to leave the code that was blocked."""
        self._is_due = False

    def raise_if_due(self) -> None:
        """For our own code, in which the signal is put off, as it returns to the user's."""
        if self._is_due and not self._is_suspended and threading.current_thread() is threading.main_thread():
            self._raise()

    def _send(self) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, self._signal)

    def _repeat(self) -> None:
        while self._is_due:
            self._send()
            time.sleep(_REPEAT_S)

    def _on_signal(self, _signal: int, frame: FrameType | None) -> None:
        if not self._is_armed or not self._is_due or self._is_suspended or frame is None:
            return
        if safe_points.is_updating(frame) or safe_points.is_bookkeeping(frame) or safe_points.is_tidying(frame):
            return
        safe_points.retire_torn_loaders(frame)
        self._raise()

    def _raise(self) -> None:
        self._is_due = False
        self.on_release()
        if not isinstance(sys.exception(), Released):  # else this is the user's `finally`, on the way out already
            raise Released.by_abort()
