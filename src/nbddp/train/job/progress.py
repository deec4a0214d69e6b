"""A job's progress as text: a line that is redrawn, and one that stays for each epoch."""

import datetime
import os
import sys
import time
from collections.abc import Mapping

_REDRAW_S = 0.2
_REDRAW_IN_FILE_S = 30.0
_BAR_WIDTH = 20


class ProgressLine:
    """Prints ``Loop``'s progress: a bar that is redrawn, and a line that stays for each epoch."""

    def __init__(self, epochs: int, steps_left: int, visible: bool) -> None:
        self._epochs, self._steps_left, self._visible = epochs, steps_left, visible
        self._steps_done = self._width = 0
        self._began_at = self._drawn_at = time.monotonic()
        # The output of nbddp's ranks is a file too, but one that is shown live.
        self._is_live = sys.stdout.isatty() or "NBDDP_DEVICE" in os.environ

    def step(self, epoch: int, fraction: float, loss: float) -> None:
        self._steps_done += 1
        now = time.monotonic()
        if now - self._drawn_at >= (_REDRAW_S if self._is_live else _REDRAW_IN_FILE_S):
            self._drawn_at = now
            bar = ("#" * round(fraction * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
            self._write(f"epoch {epoch}/{self._epochs} [{bar}] loss {loss:.4g}, {self._left()}", not self._is_live)

    def epoch(self, epoch: int, values: Mapping[str, float]) -> None:
        parts = [f"{name} {value:.4g}" for name, value in values.items()]
        if epoch < self._epochs:
            parts.append(self._left())
        self.note(f"epoch {epoch}/{self._epochs}: {', '.join(parts)}")

    def note(self, text: str) -> None:
        self._write(text, stays=True)

    def _left(self) -> str:
        step_s = (time.monotonic() - self._began_at) / max(self._steps_done, 1)
        return f"{datetime.timedelta(seconds=round(step_s * (self._steps_left - self._steps_done)))} left"

    def _write(self, text: str, stays: bool) -> None:
        if self._visible:
            start = "\r" if self._width or not stays else ""
            print(start + text.ljust(self._width), end="\n" if stays else "", flush=True)
        self._width = 0 if stays else len(text)
