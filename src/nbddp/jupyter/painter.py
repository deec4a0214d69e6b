"""Drawing a run's charts as often as the machine can afford."""

import contextlib
import ctypes
import time
from collections.abc import Iterator

import numpy as np

from nbddp import _cores
from nbddp.charts.data import Curves
from nbddp.charts.figure import LivePicture, Picture
from nbddp.charts.look import Look
from nbddp.results.run_metrics import Key, RunMetrics

MOST_PANELS = 12
_CORE_SHARE = 0.06
_SCARCE_CORE_SHARE = 0.01
"""With no core spare, each millisecond of drawing is one that all ranks wait."""
_SPARE_CORES = 0.7
_SAVED_UP_S = 4.0
"""Drawing may save up its share for this long, and owe it for half as long. So a slow picture freezes nothing."""


def warm_up() -> None:
    """Load the fonts and fill matplotlib's caches, so that a run's first picture does not wait for them."""
    LivePicture().draw(Curves("loss", {0: (np.arange(2), np.ones(2))}), Look())


class Budget:
    """The CPU time that drawing may take. It accrues as a share of one core."""

    def __init__(self) -> None:
        self.left_s = _SAVED_UP_S * _CORE_SHARE
        self._last = _cores.read()

    def accrue(self) -> None:
        last, self._last = self._last, _cores.read()
        elapsed_s = self._last.at_s - last.at_s
        share = _CORE_SHARE if self._last.had_idle(_SPARE_CORES, since=last) else _SCARCE_CORE_SHARE
        most_s = _SAVED_UP_S * share
        self.left_s = min(most_s, max(self.left_s, -most_s / 2) + elapsed_s * share)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        began_s = time.thread_time()
        yield
        self.left_s -= time.thread_time() - began_s


class Painter:
    """Keeps the latest picture of each of a run's first ``MOST_PANELS`` entries."""

    def __init__(self, metrics: RunMetrics) -> None:
        self._metrics = metrics
        self._live: dict[Key, LivePicture] = {}
        self._drawn: dict[Key, tuple[object, Look]] = {}
        """What each shows, the one that was drawn longest ago first."""
        self.pictures: dict[Key, Picture] = {}

    def stale(self, look: Look) -> list[tuple[Key, bool]]:
        """What to draw next, and whether it is urgent: the next new one, or one that a control has changed."""
        keys = self._metrics.entries()[:MOST_PANELS]
        new = [(key, not place) for place, key in enumerate(key for key in keys if key not in self._drawn)]
        drawn = self._drawn.items()
        return new + [(key, was[1] != look) for key, was in drawn if was != (self._metrics.version(key), look)]

    def draw(self, key: Key, look: Look, final: bool) -> Picture:
        self._drawn.pop(key, None)
        self._drawn[key] = self._metrics.version(key), look
        live = self._live.get(key) or self._live.setdefault(key, LivePicture())
        picture = self.pictures[key] = live.draw(self._metrics.data(key, whole=True), look, final)
        return picture

    def finish(self, look: Look, within_s: float) -> bool:
        """Draw each for good. Returns whether that took too long, so that some were left out or keep their axes."""
        began_s, is_late = time.thread_time(), False
        for key in self._metrics.entries()[:MOST_PANELS]:
            if key in self.pictures or not is_late:
                self.draw(key, look, final=not is_late)
            is_late = time.thread_time() - began_s > within_s
        self._live.clear()
        # glibc would keep the arrays that drawing has done with, which for a long run outweigh its points.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        return is_late
