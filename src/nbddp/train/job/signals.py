"""Turning the signals that end a job into a request, which the job grants between two steps."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Literal

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_DOUBLE_CLICK_S = 1.0


class EndRequest:
    """Notes the first signal that asks a job to end, for ``Loop`` to act on between two steps."""

    def __init__(self) -> None:
        self.signal = 0
        """The first that came, or 0."""
        self._came_at = 0.0
        self._pid = os.getpid()

    def note(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker has this handler too
            return
        if not self.signal:
            self.signal, self._came_at = number, time.monotonic()
            if number == signal.SIGINT:  # not print, which this handler may have interrupted
                os.write(2, b"Finishing this step first. A second Stop ends the job without saving.\n")
        elif number == signal.SIGINT and time.monotonic() > self._came_at + _DOUBLE_CLICK_S:
            raise KeyboardInterrupt  # the user will not wait for the step


@contextlib.contextmanager
def deferred() -> Iterator[EndRequest]:
    request = EndRequest()
    may_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, request.note) for number in ENDING if may_handle}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def job_in_progress() -> Literal["", "running", "ending"]:
    """For any thread."""
    request = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
    if not isinstance(request, EndRequest):
        return ""
    return "ending" if request.signal else "running"


def outcome(number: int) -> BaseException:
    """What to raise, so that the code after a job does not take it for finished."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def leave_to_parent() -> None:
    """In a loader worker: Slurm and torchrun signal every process, and the rank needs its workers for one more step."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    parent = os.getppid()

    def listen() -> None:
        # The parent's own SIGTERM is how a loader ends a worker that does not leave by itself.
        while (heard := signal.sigwaitinfo(ENDING)).si_signo != signal.SIGTERM or heard.si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)
    threading.Thread(target=listen, name="nbddp-signals", daemon=True).start()
