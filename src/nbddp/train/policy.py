"""When a job saves, and which checkpoints it keeps."""

import math
import numbers
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from nbddp.errors import UsageError
from nbddp.train.folder import Saved
from nbddp.train.history import Row


def check_positive(name: str, value: Any, *, whole: bool = True, optional: bool = True) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if whole else numbers.Real) or not value > 0:  # type: ignore[operator,unused-ignore]
        raise UsageError(f"{name}={value!r}: expected a {'whole ' * whole}number above 0. Try {name}=2")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name}={value!r}: expected one of {', '.join(map(repr, choices))}.")


@dataclass(frozen=True)
class Policy:
    epochs: int | None
    steps: int | None
    minutes: float | None
    keep: int | None
    best: str
    best_mode: str

    def __post_init__(self) -> None:
        check_positive("save_every_epochs", self.epochs)
        check_positive("save_every_steps", self.steps)
        check_positive("save_every_minutes", self.minutes, whole=False)
        check_positive("keep", self.keep)
        check_choice("best_mode", self.best_mode, ("min", "max"))

    def is_time(self, unsaved_s: float) -> bool:
        return self.minutes is not None and unsaved_s >= self.minutes * 60

    def is_step(self, step: int) -> bool:
        return self.steps is not None and step % self.steps == 0

    def is_epoch(self, epoch: int) -> bool:
        return self.epochs is not None and epoch % self.epochs == 0

    def best_of(self, checkpoints: list[Saved], rows: Iterable[Row]) -> Saved | None:
        """Of equals, the earliest."""
        sign = 1 if self.best_mode == "min" else -1
        scores = {Saved(row.epoch): row.values.get(f"val/{self.best}", math.nan) for row in rows if row.epoch}
        scored = [saved for saved in checkpoints if not math.isnan(scores.get(saved, math.nan))]
        return min(scored, key=lambda saved: sign * scores[saved], default=None)

    def surplus(self, checkpoints: list[Saved], rows: Iterable[Row]) -> list[Saved]:
        if self.keep is None:
            return []
        best = self.best_of(checkpoints, rows)
        return [saved for saved in checkpoints[: -self.keep] if saved != best]
