"""A run: one cell or call on the ranks, with its output, metrics and outcome.

One thread drives the run and writes here. Views read from another, so Stop and slow drawing never disturb the driver.
"""

import contextlib
import contextvars
import getpass
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from nbddp.protocol import rank as p
from nbddp.results.metrics import Board
from nbddp.results.warnings import RunWarning
from nbddp.supervisor.runs.prompts import Prompts, Question
from nbddp.supervisor.runs.transcript import Output, Transcript

_REFRESH_S = 0.1


class Link(Protocol):
    """What a run needs of the ranks from outside the driver's thread."""

    log_pattern: str

    def wake(self) -> None: ...

    def reply(self, rank: int, answer: p.Answer) -> None: ...


class View(Protocol):
    def update(self, run: "Run") -> None: ...

    def close(self, run: "Run") -> None:
        """The run has ended: show what is to stay."""


class Run:
    def __init__(self, ranks: Collection[int], board: Board, link: Link, shown: Collection[int] | None = None) -> None:
        self.ranks, self.board = ranks, board
        self._shown = set(ranks if shown is None else shown)
        self._hidden = set(ranks) - self._shown
        self._transcript = Transcript(self._shown, link.log_pattern)
        self._using_transcript = threading.Lock()
        self._wake = link.wake
        self._news = threading.Event()
        self._done = threading.Event()
        self._viewer: threading.Thread | None = None
        self._asking = False
        self._value: Any = None
        self.error: BaseException | None = None
        self.prompts = Prompts(link.reply)
        self.vitals: dict[int, p.Vitals] = {}
        self.endings: dict[int, str] = {}
        """How each rank that is done ended, in a word."""
        self.status = ""
        """What the user should know just now. It is gone when the run ends."""
        self.activity = ""
        """What a large transfer is doing."""
        self.stop_times: list[float] = []
        self.warnings: list[RunWarning] = []

    # --- For the driver

    def record(self, rank: int, event: p.Event) -> None:
        match event:
            case p.Points() | p.Gathered():
                self.board.add(rank, event)
            case p.Vitals():
                self.vitals[rank] = event
            case p.Activity():
                self.activity = event.text
            case p.Ask():
                self._hidden.discard(rank)
                self.prompts.add(rank, event)
                self._news.set()
            case p.Text() | p.Display() | p.Clear() if rank not in self._hidden:
                with self._using_transcript:
                    self._transcript.add(rank, event, time.monotonic())

    def notify(self, text: str) -> None:
        """Add a line of nbddp's own to the output."""
        with self._using_transcript:
            self._transcript.add_notice(text)

    def warn(self, warning: RunWarning) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
            self.notify(warning.text)

    # --- For views

    def take_output(self) -> tuple[list[Output], list[Output]]:
        """What has become final since the last call, and the lines that are still changing."""
        now = time.monotonic()
        with self._using_transcript:
            return self._transcript.take(now, hold=not self.prompts.next()), self._transcript.live_lines(now)

    def state_of(self, rank: int) -> str:
        waiting_in = self.vitals[rank].waiting_in if rank in self.vitals else ""
        return self.endings.get(rank) or (f"waiting in {waiting_in}" if waiting_in else "running")

    def stop(self) -> None:
        """Safe in a signal handler."""
        self.stop_times.append(time.monotonic())
        self._wake()

    def is_done(self, within_s: float = 0) -> bool:
        return self._done.wait(within_s)

    # --- For callers

    def follow(self, view: View, job: Callable[["Run"], Any]) -> Any:
        """Do ``job`` and show it, with Ctrl-C or Jupyter's Stop passed on to it. Returns or raises its outcome."""
        with self._taking_interrupts():
            self._start(job)
            self._show(view, may_ask=True)
        return self._outcome()

    def follow_in_background(self, view: View, job: Callable[["Run"], Any]) -> None:
        self._start(job)
        # The context tells the kernel which cell this thread's messages belong to.
        arguments = (self._show, view, False)
        self._viewer = threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True)
        self._viewer.start()

    def join(self) -> Any:
        """Wait for a run in the background, and answer its questions."""
        assert self._viewer is not None
        with self._taking_interrupts():
            while self._viewer.is_alive() or not self.is_done(within_s=_REFRESH_S):
                self._viewer.join(_REFRESH_S)
                if question := self.prompts.next():
                    self._ask(question)
        return self._outcome()

    def _start(self, job: Callable[["Run"], Any]) -> None:
        def drive() -> None:
            try:
                try:
                    self._value = job(self)
                finally:
                    self.board.close()
            except BaseException as error:
                self.error = error
            with self._using_transcript:
                self._transcript.close()
            self.status = ""
            self._done.set()
            self._news.set()

        threading.Thread(target=drive, name="nbddp-run", daemon=True).start()

    def _show(self, view: View, may_ask: bool) -> None:
        try:
            while True:
                self._news.wait(_REFRESH_S)
                self._news.clear()
                if self.is_done():
                    break
                question = self.prompts.next()
                view.update(self)
                if question and may_ask:
                    self._ask(question)
        except BaseException:
            self.stop()
            raise
        view.close(self)

    def _ask(self, question: Question) -> None:
        if self.stop_times:
            return
        text = None
        # The second is what Jupyter raises where nobody can answer, as under nbconvert.
        with contextlib.suppress(EOFError, NotImplementedError, OSError, KeyboardInterrupt):
            try:
                self._asking = True
                text = (getpass.getpass if question.ask.password else input)(question.prompt)
            finally:
                self._asking = False
        if not self.stop_times:
            self.prompts.answer(question, text)

    def _outcome(self) -> Any:
        (error, value), (self.error, self._value) = (self.error, self._value), (None, None)
        if error is not None:
            raise error
        return value

    @contextlib.contextmanager
    def _taking_interrupts(self) -> Iterator[None]:
        def on_interrupt(*_: object) -> None:
            self.stop()
            if self._asking:
                self._asking = False
                raise KeyboardInterrupt

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler if previous is None else previous)
