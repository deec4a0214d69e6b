"""A run as a client sees it, and following it: showing it, asking its questions and passing Stop on.

The connection's thread writes here, and views read from another. The supervisor drives the run whatever they do.
"""

import contextlib
import contextvars
import getpass
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from nbddp.errors import RankError
from nbddp.protocol import client as c
from nbddp.results.output import Line, Output
from nbddp.results.run_metrics import RunMetrics

if TYPE_CHECKING:
    from nbddp.client.connection import SupervisorConnection

_REFRESH_S = 0.1
_UNHEEDED_S = 5.0


class View(Protocol):
    """Shows one run. One that raises is dropped, and the run goes on."""

    def open(self, run: "FollowedRun") -> None:
        """Called first, in the cell that the run is shown in."""

    def update(self, run: "FollowedRun") -> None: ...

    def close(self, run: "FollowedRun") -> None:
        """The run has ended: show what is to stay."""


class FollowedRun:
    """Without a ``connection``, its job runs in this process, and calls ``end``."""

    def __init__(
        self, header: c.RunHeader, metrics: RunMetrics, connection: "SupervisorConnection | None" = None
    ) -> None:
        self.header, self.ranks, self.metrics, self._connection = header, header.ranks, metrics, connection
        self.moment = c.Moment()
        self.is_replayed = False
        """It was begun by another client."""
        self.note = ""
        """A status of this process's own."""
        self.error: BaseException | None = None
        self.ending = ""
        """The error as text, which stays when the error has been raised."""
        self.has_failed = False
        self.stop_times: list[float] = []
        self.interrupt_delay_s = 0.0
        """How long an interrupt waits before it is a Stop."""
        self.advice_on: Callable[[RankError], list[str]] = lambda _: []
        self.on_shown: Callable[[], None] = lambda: None
        self._outputs: deque[Output] = deque()
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._done, self._ending = threading.Event(), threading.Lock()
        self._interrupts: deque[float] = deque()
        self._has_begun, self._asking, self._checked_stops = True, False, 1
        self._answered: set[c.Question] = set()
        self._viewer: threading.Thread | None = None
        self._value: Any = None

    # --- For the connection

    def take(self, progress: c.RunProgress) -> None:
        for rank, event in progress.points:
            self.metrics.add(rank, event)
        if not self.is_done():
            self._outputs.extend(progress.outputs)
            self.moment = progress.moment
        if progress.outcome:
            self.end(progress.outcome)
        elif not self.is_done():
            self._news.put(None)

    def end(self, outcome: c.RunOutcome) -> None:
        """The first outcome stands."""
        with self._ending:
            if self.is_done():
                return
            if isinstance(error := outcome.error, RankError):
                error.args = ("\n".join([error.args[0], *self.advice_on(error)]),)
            self.error, self._value, self.has_failed = error, outcome.value, outcome.has_failed
            self.ending = f"{type(error).__name__}: {error}" if error else ""
            if remark := self.metrics.end(outcome):
                self.notify(remark)
            self._done.set()
        self._news.put(None)

    def notify(self, text: str) -> None:
        """Add a line of nbddp's own to the output."""
        self._outputs.append(Output((), Line("stdout", text)))

    # --- For views

    def take_output(self) -> tuple[list[Output], list[Output]]:
        """What has become final since the last call, and the lines that are still changing."""
        return [self._outputs.popleft() for _ in range(len(self._outputs))], list(self.moment.live_lines)

    @property
    def status(self) -> str:
        """What the user should know just now."""
        if self.is_done():
            return ""
        alert = self._connection.alert() if self._connection else ""
        return alert or ("Stopping..." if self._interrupts else self.note or self.moment.status)

    @property
    def question(self) -> c.Question | None:
        question = self.moment.question
        return None if self.is_done() or question in self._answered else question

    def stop(self) -> None:
        """Safe in a signal handler."""
        self.stop_times.append(time.monotonic())
        if self._connection and not self.is_done():
            self._connection.tell(c.StopRun(self.header.id))

    def is_done(self, within_s: float = 0) -> bool:
        return self._done.wait(within_s) if within_s else self._done.is_set()

    # --- For callers

    def follow(self, view: View, begin: Callable[[], None] = lambda: None) -> Any:
        """Show it, with Ctrl-C or Jupyter's Stop passed on to it. Returns or raises its outcome."""
        with self._taking_interrupts():
            self._has_begun = False
            begin()
            self._has_begun = True
            self._pass_on_interrupts()
            self._show(_Guarded(view, self), in_foreground=True)
        return self._outcome()

    def follow_in_background(self, view: View) -> None:
        # The context tells the kernel which cell this thread's messages belong to.
        arguments = (self._show, _Guarded(view, self), False)
        self._viewer = threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True)
        self._viewer.start()

    def await_view(self, timeout_s: float) -> None:
        if self._viewer:
            self._viewer.join(timeout_s)

    def join(self) -> Any:
        """Wait for a run in the background, and answer its questions."""
        assert self._viewer is not None
        with self._taking_interrupts():
            while self._viewer.is_alive() or not self.is_done(within_s=_REFRESH_S):
                self._viewer.join(_REFRESH_S)
                self._attend(self.question)
        return self._outcome()

    def _show(self, view: "_Guarded", in_foreground: bool) -> None:
        try:
            while not self.is_done():
                with contextlib.suppress(queue.Empty):
                    self._news.get(timeout=_REFRESH_S)
                    while True:
                        self._news.get_nowait()
                if not self.is_done():
                    question = self.question  # what was printed before it is shown before it
                    view.update()
                    if in_foreground:
                        self._attend(question)
        except SystemExit:
            raise  # the process ends, and its exit handler decides what becomes of the cluster
        except BaseException:
            if not self.stop_times:
                self.stop()
            raise
        view.close()
        self.on_shown()

    def _attend(self, question: c.Question | None) -> None:
        self._pass_on_interrupts()
        if question and not (self.stop_times or self._interrupts):
            self._ask(question)
        if self._connection and self.stop_times and time.monotonic() > self.stop_times[-1] + _UNHEEDED_S:
            if self._connection.alert():
                self._connection.give_up()
            elif len(self.stop_times) > self._checked_stops:
                self._checked_stops = len(self.stop_times)
                self._connection.ask(c.GetLayout())  # which raises if the supervisor itself hangs

    def _ask(self, question: c.Question) -> None:
        text = None
        # The second is what Jupyter raises where nobody can answer, as under nbconvert.
        with contextlib.suppress(EOFError, NotImplementedError, OSError, KeyboardInterrupt):
            try:
                self._asking = True
                text = (getpass.getpass if question.ask.password else input)(question.prompt)
            finally:
                self._asking = False
        if self._connection and not (self.stop_times or self._interrupts):
            self._answered.add(question)
            self._connection.tell(c.AnswerPrompt(self.header.id, question, text))

    def _pass_on_interrupts(self) -> None:
        while self._interrupts and time.monotonic() >= self._interrupts[0] + self.interrupt_delay_s:
            self._interrupts.popleft()
            self.stop()

    def _outcome(self) -> Any:
        (error, value), (self.error, self._value) = (self.error, self._value), (None, None)
        if error is not None:
            raise error
        return value

    @contextlib.contextmanager
    def _taking_interrupts(self) -> Iterator[None]:
        def on_interrupt(*_: object) -> None:
            if self._has_begun and not self.interrupt_delay_s:
                self.stop()
            else:
                self._interrupts.append(time.monotonic())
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


class _Guarded:
    """A view whose faults cost only the view."""

    def __init__(self, view: View, run: FollowedRun) -> None:
        self._view: View | None = view
        self._run = run
        self._call(lambda view: view.open(run))

    def update(self) -> None:
        self._call(lambda view: view.update(self._run))

    def close(self) -> None:
        self._call(lambda view: view.close(self._run))

    def _call(self, method: Callable[[View], None]) -> None:
        try:
            if self._view:
                method(self._view)
        except Exception as error:
            self._view = None
            with contextlib.suppress(OSError, ValueError):  # the stream itself may be what has failed
                print(f"This run goes on, but can no longer be shown: {type(error).__name__}: {error}", file=sys.stderr)
