"""The one way up: events, batched, in order."""

import contextlib
import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import torch

from nbddp.protocol.rank import Batch, Clear, Display, Event, RankSpec, Text
from nbddp.rank.reporting.capture import Capture
from nbddp.rank.reporting.evidence import EvidenceBuffer
from nbddp.rank.reporting.metrics import MetricBuffer
from nbddp.train import sink

TICK_S = 0.1
MOST_NAMES_PER_TICK = 200
"""The notebook pays for each name in a batch, however few its points, and must never fall behind."""
_IDLE_TICK_S = 5.0
_POINTS_EVERY_S = 0.5
"""While points flow and nothing else does. Each batch wakes three more processes, on cores that ranks may need."""


class Reporter:
    """Sends a batch at each tick of a task that has news, and sleeps between tasks."""

    def __init__(self, spec: RankSpec, send: Callable[[Batch], None], after_write: Callable[[], None]) -> None:
        self._spec, self._send, self._pid = spec, send, os.getpid()
        self._task, self._is_aside = 0, False
        self._outbox: list[Event] = []
        self._sent_at = -math.inf
        self._sending = threading.Lock()
        self._busy = threading.Event()
        self.metrics, self.evidence = MetricBuffer(), EvidenceBuffer()
        self._capture = Capture(spec, self._outbox.append, after_write)

    def start(self, on_tick: Callable[[], Iterable[Event | None]]) -> None:
        threading.Thread(target=self._tick, args=(on_tick,), name="nbddp-reporter", daemon=True).start()

    def begin(self, task: int, is_run: bool) -> None:
        if is_run:
            self._capture.note_start_of_run()
        self._task, self._sent_at = task, -math.inf
        self._capture.renew_allowance()
        self.metrics.restart_steps()
        self.evidence.begin()
        self._busy.set()

    @contextlib.contextmanager
    def aside(self, task: int) -> Iterator[None]:
        """For a live task: all that comes within this is its own, wherever the training has sent its output."""
        self.flush()
        with self._sending:
            own = self._task, self.metrics, self.evidence, sink.current
            self._task, self.metrics, self.evidence = task, MetricBuffer(), EvidenceBuffer()
            sink.current, was_busy, self._is_aside = self.metrics, self._busy.is_set(), True
        self._busy.set()
        stdout, stderr = self._capture.streams
        try:
            with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
                yield
        finally:
            with self._sending:
                (self._task, self.metrics, self.evidence, sink.current), self._is_aside = own, False
            if not was_busy:
                self._busy.clear()

    def await_gpu(self, for_evidence: bool) -> None:
        """Until it has computed the values that were logged last. Raises if it never will."""
        while self.metrics.awaits_gpu() or (for_evidence and self.evidence.awaits_gpu()):
            torch.cuda.current_stream().query()
            time.sleep(0.002)

    def drop_what_gpu_owes(self) -> None:
        self.metrics.drop_what_gpu_owes()
        self.evidence.drop_what_gpu_owes()

    def end(self, last: Event) -> None:
        self._busy.clear()
        self.flush(last)

    def display(self, display: Display | Clear | Text) -> None:
        if os.getpid() == self._pid:
            self._capture.drain()
            self._outbox.append(display)

    def notify(self, text: str) -> None:
        self.display(Text("notice", text + "\n"))

    def add(self, event: Event | None) -> None:
        """To the next batch."""
        self._outbox += filter(None, [event])

    def send_alone(self, *events: Event) -> None:
        """For answers that may come between tasks, when there is no run to show output in."""
        with self._sending:
            self._send(Batch(self._spec.rank, self._spec.incarnation, self._task, events))

    def flush(self, *last: Event, most_names: int | None = None) -> None:
        with self._sending:
            self._capture.drain()
            events = self._outbox[:]
            del self._outbox[: len(events)]
            events = [*_still_visible(events), *self.metrics.take(most_names), *self.evidence.take(), *last]
            if events:
                self._sent_at = time.monotonic()
                self._send(Batch(self._spec.rank, self._spec.incarnation, self._task, tuple(events)))

    def _tick(self, on_tick: Callable[[], Iterable[Event | None]]) -> None:
        jitter = random.Random()  # ticks sample the training loop, and must not fall in step with it
        while True:
            while not self._busy.wait(_IDLE_TICK_S):
                self._capture.trim()  # a thread or a child may print on between cells
            time.sleep(TICK_S * jitter.uniform(0.8, 1.2))
            if self._busy.is_set():
                events = [] if self._is_aside else list(filter(None, on_tick()))
                if events or not self._can_wait():
                    self.flush(*events, most_names=MOST_NAMES_PER_TICK)

    def _can_wait(self) -> bool:
        if not self.metrics.is_flowing() or time.monotonic() > self._sent_at + _POINTS_EVERY_S - TICK_S / 2:
            return False
        with self._sending:
            self._capture.drain()
            return not self._outbox and self.evidence.is_empty()


def _still_visible(outputs: list[Event]) -> list[Event]:
    """Leave out what a later output has cleared or updated already."""
    kept: list[Event] = []
    updated, cleared, followed = set(), False, False
    for output in reversed(outputs):
        if isinstance(output, Display) and output.update:  # its display may be in an earlier cell, so no clear hides it
            if output.display_id not in updated:
                kept.append(output)
            updated.add(output.display_id)
        elif not cleared:
            kept.append(output)
            cleared = isinstance(output, Clear) and (followed or not output.wait)
            followed |= not isinstance(output, Clear)
    return kept[::-1]
