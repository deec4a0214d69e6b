"""A tracker's process. It reads pickles from stdin, and writes a line to stdout for each thing to tell the user.

First comes an ``Opening``, then any number of ``Batch``, and last an ``Ending``. When stdin closes, it must go.
"""

import contextlib
import math
import os
import pickle
import signal
import threading
import time
from collections import deque
from typing import BinaryIO, NamedTuple

from nbddp.protocol.client import Tracking
from nbddp.protocol.rank import Points
from nbddp.results.trackers.adapters import MOST_ROWS, TRACKERS, Ending, Tracker
from nbddp.results.trackers.rows import Row, RowMerger

MOST_WAITING_POINTS = 10_000_000
_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
_LAST_CHANCE_S = 2.0
_LONGEST_MESSAGE = 400
_ADVICE = {"wandb": " To log in: wandb.login(). To work without a server: %env WANDB_MODE=offline"}


class Opening(NamedTuple):
    """What to track, and where."""

    tracking: Tracking
    name: str | None
    ranks: int


class Batch(NamedTuple):
    """A rank's points, and the wall clock's time when they came."""

    rank: int
    points: Points
    time_s: float


class _Sender:
    """One thread reads at once whatever the supervisor sends, so that the other may wait for the tracker."""

    def __init__(self, stdin: BinaryIO, talk: int) -> None:
        self._stdin, self._talk = stdin, talk
        self._opening: Opening = pickle.load(stdin)
        self._batches: deque[Batch] = deque()
        self._points_in = self._points_out = 0
        self._merger, self._rows = RowMerger(self._opening.ranks), list[Row]()
        self._ending: Ending = "failed"
        self._has_ended = threading.Event()
        self._tracker: Tracker | None = None

    def read(self) -> None:
        is_full = False
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while isinstance(message := pickle.load(self._stdin), Batch):
                if self._points_in - self._points_out < MOST_WAITING_POINTS:
                    self._points_in += len(message.points.steps)
                    self._batches.append(message)
                elif not is_full:
                    is_full = True
                    self.say(f"{MOST_WAITING_POINTS:,} points are waiting. Until there is room, others are left out.")
            self._ending = message
            self._has_ended.set()
            self._stdin.read()
        self._has_ended.set()
        time.sleep(_LAST_CHANCE_S)
        os.killpg(0, signal.SIGKILL)

    def send(self) -> None:
        while not (self._has_ended.wait(0.05) or self._batches):
            pass
        pause_s = _PAUSE_S
        while self._points_in:  # a cell with a typo makes no tracked run
            is_last = self._has_ended.is_set()
            try:
                tracker = self._catch_up(is_last)
                if is_last:
                    tracker.close(self._ending)
                    return
                if pause_s > _PAUSE_S:
                    self.say("It works again, and has caught up.")
                pause_s = _PAUSE_S
            except Exception as error:  # each library has errors of its own
                why = f"{type(error).__name__}: {' '.join(str(error).split())[:_LONGEST_MESSAGE]}"
                why += "" if self._tracker else _ADVICE.get(self._opening.tracking.tracker, "")
                if is_last:
                    self.say(f"Not all points could be sent. They are in the cluster's metrics. {why}")
                    return
                if pause_s == _PAUSE_S:
                    self.say(f"The points wait, and the run goes on. {why}")
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            self._has_ended.wait(pause_s)

    def _catch_up(self, is_last: bool) -> Tracker:
        if not self._tracker:
            tracking, name, ranks = self._opening
            self._tracker = TRACKERS[tracking.tracker](tracking.place, name, ranks)
            if self._tracker.where:
                self.say(f"This run is tracked in {self._tracker.where}")
        now = time.time()
        for _ in range(len(self._batches)):
            rank, points, time_s = self._batches.popleft()
            self._merger.add(rank, points, time_s)
            self._points_out += len(points.steps)
            self._rows += self._merger.take(time_s)
            self._write(self._tracker, at_least=MOST_ROWS)
        self._rows += self._merger.take(math.inf if is_last else now)
        self._write(self._tracker, at_least=1)
        self._tracker.flush()
        return self._tracker

    def _write(self, tracker: Tracker, at_least: int) -> None:
        while len(self._rows) >= at_least:
            tracker.write(self._rows[:MOST_ROWS])
            del self._rows[:MOST_ROWS]

    def say(self, text: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._talk, f"{text}\n".encode(errors="backslashreplace"))


def main() -> None:
    sender = _Sender(os.fdopen(os.dup(0), "rb"), os.dup(1))
    for stream in (0, 1):  # the libraries print, and may ask for a password
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    threading.Thread(target=sender.read, daemon=True).start()
    sender.send()
    sender.say("")
