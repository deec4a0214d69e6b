"""When a job saves, and which checkpoints it keeps."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from nbddp.train.arguments import check_choice, check_positive
from nbddp.train.job.folder import Folder, Saved
from nbddp.train.job.history import HistoryRow
from nbddp.train.numbers import are_finite

_SCORE = re.compile(r"acc|f1|auc|score|precision|recall|iou|dice|bleu|rouge|reward|psnr|ssim|top_?\d$", re.IGNORECASE)


@dataclass(frozen=True)
class Policy:
    """A ``Job``'s options for saving, which tell ``Loop`` when to save and which checkpoints to delete."""

    epochs: int | None
    steps: int | None
    minutes: float | None
    keep: int | None
    best: str
    best_mode: str | None
    """``None`` is ``"min"``, with a warning if that looks wrong."""

    def __post_init__(self) -> None:
        check_positive("save_every_epochs", self.epochs)
        check_positive("save_every_steps", self.steps)
        check_positive("save_every_minutes", self.minutes, whole=False)
        check_positive("keep", self.keep)
        check_choice("best_mode", "min" if self.best_mode is None else self.best_mode, ("min", "max"))

    def is_time(self, unsaved_s: float) -> bool:
        return self.minutes is not None and unsaved_s >= self.minutes * 60

    def is_step(self, step: int) -> bool:
        return self.steps is not None and step % self.steps == 0

    def is_epoch(self, epoch: int) -> bool:
        return self.epochs is not None and epoch % self.epochs == 0

    def best_of(self, folder: Folder, rows: Iterable[HistoryRow]) -> Saved | None:
        return _best(self._scores(folder, rows), self.best_mode or "min")

    def last_finite(self, folder: Folder) -> Saved | None:
        return next((saved for saved in reversed(folder.checkpoints()) if _facts(folder, saved).is_finite), None)

    def seems_upside_down(self, rows: Sequence[HistoryRow]) -> bool:
        """Whether nobody has said which way is better, and it is named like a score or has moved against the loss."""
        if self.best_mode or self.best == "loss" or not rows:
            return False
        pairs = np.array([[row.values.get(f"val/{name}", math.nan) for name in ("loss", self.best)] for row in rows])
        losses, scores = pairs[np.isfinite(pairs).all(1)].T
        moves_against = np.cumsum((losses - losses[:1]) * (scores - scores[:1])) < 0
        return bool(moves_against.any() or (_SCORE.search(self.best) and "err" not in self.best.lower()))

    def surplus(self, folder: Folder, rows: Sequence[HistoryRow], has_scores: bool) -> list[Saved]:
        """Never the best, the last finite one, or one that for all we know is the best."""
        if self.keep is None or not (older := folder.checkpoints()[: -self.keep]):
            return []
        scores = self._scores(folder, rows)
        kept = {_best(scores, self.best_mode or "min"), self.last_finite(folder)}
        if self.seems_upside_down(rows):
            kept.add(_best(scores, "max"))
        kept |= {saved for saved in older if has_scores and saved.step == math.inf and saved not in scores}
        return [saved for saved in older if saved not in kept]

    def _scores(self, folder: Folder, rows: Iterable[HistoryRow]) -> dict[Saved, float]:
        """Each checkpoint has its own, but for those of earlier releases, whose are only in the history."""
        logged, name = {Saved(row.epoch): row.values for row in rows if row.epoch}, f"val/{self.best}"
        ends = (saved for saved in folder.checkpoints() if saved.step == math.inf)
        found = {saved: logged.get(saved) or _facts(folder, saved).values for saved in ends}
        return {saved: values[name] for saved, values in found.items() if name in values}


def _best(scores: Mapping[Saved, float], mode: str) -> Saved | None:
    """Of equals, the earliest."""
    scored = [saved for saved, score in scores.items() if not math.isnan(score)]
    return min(scored, key=lambda saved: scores[saved] * (1 if mode == "min" else -1), default=None)


class _Facts(NamedTuple):
    """What a checkpoint says of itself."""

    is_finite: bool
    values: Mapping[str, float]


def _facts(folder: Folder, saved: Saved) -> _Facts:
    path = (folder.path / saved.name).absolute()
    return _read_facts(path, path.stat().st_mtime_ns, path.stat().st_ino)


@functools.lru_cache(maxsize=256)
def _read_facts(path: Path, *_identity: int) -> _Facts:
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if "job" in contents:
            return _Facts(contents["job"]["is_finite"], contents["job"]["values"])
        return _Facts(are_finite(filter(torch.is_tensor, contents["model"].values())), {})
    except Exception:  # a damaged file can raise nearly anything
        return _Facts(False, {})
