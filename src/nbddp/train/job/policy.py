"""When a job saves, and which checkpoints it keeps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from nbddp.train.arguments import check_choice, check_positive
from nbddp.train.job.folder import Saved
from nbddp.train.job.history import HistoryRow


@dataclass(frozen=True)
class Policy:
    """A ``Job``'s options for saving, which tell ``Loop`` when to save and which checkpoints to delete."""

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

    def best_of(self, checkpoints: list[Saved], rows: Iterable[HistoryRow]) -> Saved | None:
        """Of equals, the earliest."""
        sign = 1 if self.best_mode == "min" else -1
        scores = {Saved(row.epoch): row.values.get(f"val/{self.best}", math.nan) for row in rows if row.epoch}
        scored = [saved for saved in checkpoints if not math.isnan(scores.get(saved, math.nan))]
        return min(scored, key=lambda saved: sign * scores[saved], default=None)

    def surplus(self, checkpoints: list[Saved], rows: Iterable[HistoryRow]) -> list[Saved]:
        if self.keep is None:
            return []
        best = self.best_of(checkpoints, rows)
        return [saved for saved in checkpoints[: -self.keep] if saved != best]
