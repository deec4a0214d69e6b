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

    def __init__(self, epochs: int, visible: bool) -> None:
        self._epochs, self._visible, self._width = epochs, visible, 0
        self._first: tuple[float, float] | None = None
        """The first moment at which it was known how many epochs were done, and that number."""
        self._drawn_at = time.monotonic()
        # The output of nbddp's ranks is a file too, but one that is shown live.
        self._is_live = sys.stdout.isatty() or "NBDDP_DEVICE" in os.environ

    def step(self, epoch: int, fraction: float | None, step: int, loss: float) -> None:
        now = time.monotonic()
        self._first = self._first or (now, epoch - 1 + (fraction or 0))
        if now - self._drawn_at >= (_REDRAW_S if self._is_live else _REDRAW_IN_FILE_S):
            self._drawn_at = now
            if fraction is None:
                text = f"step {step:,}, loss {loss:.4g}"
            else:
                bar = ("#" * round(fraction * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
                text = f"[{bar}] loss {loss:.4g}{self._left(epoch - 1 + fraction)}"
            self._write(f"epoch {epoch}/{self._epochs} {text}", not self._is_live)

    def epoch(self, epoch: int, values: Mapping[str, float]) -> None:
        parts = [f"{name} {value:.4g}" for name, value in values.items()]
        left = self._left(epoch) if epoch < self._epochs else ""
        self.note(f"epoch {epoch}/{self._epochs}: {', '.join(parts)}{left}")

    def note(self, text: str) -> None:
        self._write(text, stays=True)

    def _left(self, done: float) -> str:
        if not self._first or done <= self._first[1]:
            return ""
        epoch_s = (time.monotonic() - self._first[0]) / (done - self._first[1])
        return f", {datetime.timedelta(seconds=round(epoch_s * (self._epochs - done)))} left"

    def _write(self, text: str, stays: bool) -> None:
        if self._visible:
            start = "\r" if self._width or not stays else ""
            print(start + text.ljust(self._width), end="\n" if stays else "", flush=True)
        self._width = 0 if stays else len(text)
