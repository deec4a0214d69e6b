"""A run: one cell or call on the ranks, with its output, metrics and outcome.

One thread drives the run and writes here. Views read from another, so Stop and slow drawing never disturb the driver.
"""

import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from nbddp.cluster.metrics import Board
from nbddp.cluster.transcript import Output, Transcript
from nbddp.protocol import Display, Event, Gathered, Points, Text

_REFRESH_S = 0.1


class Run:
    def __init__(self, ranks: Collection[int], board: Board, log_pattern: str, wake: Callable[[], None]) -> None:
        self.board = board
        self._transcript = Transcript(ranks, log_pattern)
        self._using_transcript = threading.Lock()
        self._wake = wake
        self._done = threading.Event()
        self._value: Any = None
        self._error: BaseException | None = None
        self.status = ""
        """What the user should know just now. It is gone when the run ends."""
        self.stop_times: list[float] = []

    # --- For the driver

    def _start(self, job: Callable[["Run"], Any]) -> None:
        def drive() -> None:
            try:
                self._value = job(self)
            except BaseException as error:
                self._error = error
            with self._using_transcript:
                self._transcript.close()
            self.status = ""
            self._done.set()

        threading.Thread(target=drive, name="nbddp-run", daemon=True).start()

    def record(self, rank: int, event: Event) -> None:
        if isinstance(event, Points | Gathered):
            self.board.add(rank, event)
            return
        with self._using_transcript:
            if isinstance(event, Text):
                self._transcript.add_text(rank, event, time.monotonic())
            elif isinstance(event, Display):
                self._transcript.add_display(rank, event, time.monotonic())

    def notify(self, text: str) -> None:
        """Add a line of nbddp's own to the output."""
        with self._using_transcript:
            self._transcript.add_notice(text)

    # --- For views and callers

    def take_output(self) -> tuple[list[Output], list[Output]]:
        """What has become final since the last call, and the lines that are still changing."""
        now = time.monotonic()
        with self._using_transcript:
            return self._transcript.take(now), self._transcript.live_lines(now)

    def stop(self) -> None:
        """Safe in a signal handler."""
        self.stop_times.append(time.monotonic())
        self._wake()

    def follow(self, view: "View", job: Callable[["Run"], Any]) -> Any:
        """Do ``job`` and show it, with Ctrl-C or Jupyter's Stop passed on to it. Returns or raises its outcome."""
        with _interrupts_to(self.stop):
            self._start(job)
            try:
                while not self._done.wait(_REFRESH_S):
                    view.update(self)
            except BaseException:
                self.stop()
                raise
            view.close(self)
        error, self._error = self._error, None
        if error is not None:
            raise error
        value, self._value = self._value, None
        return value

    def is_done(self, within_s: float = 0) -> bool:
        return self._done.wait(within_s)


class View(Protocol):
    def update(self, run: Run) -> None: ...

    def close(self, run: Run) -> None:
        """The run has ended: show what is to stay."""


@contextmanager
def _interrupts_to(stop: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: stop())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler if previous is None else previous)
