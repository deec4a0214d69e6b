"""What a panel shows, and the arithmetic on it. This needs NumPy only."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Steps = NDArray[np.int64]
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Look:
    """What the dashboard's controls ask for."""

    smoothing: float = 0.0
    log_scale: bool = False
    ranks: frozenset[int] = frozenset()
    """Empty for all."""

    def choose(self, by_rank: Mapping[int, T]) -> Mapping[int, T]:
        return {rank: value for rank, value in by_rank.items() if rank in self.ranks} or by_rank


@dataclass(frozen=True)
class Curves:
    name: str
    by_rank: Mapping[int, tuple[Steps, Values]]
    steps_per_s: float | None = None
    first_bad: tuple[int, int, float] | None = None
    """The step, rank and value of the first NaN or infinity."""
    log_scale: bool = False

    def seen_as(self, look: Look) -> "Curves":
        by_rank = {rank: (s, smooth(v, look.smoothing)) for rank, (s, v) in look.choose(self.by_rank).items()}
        return dataclasses.replace(self, by_rank=by_rank, log_scale=look.log_scale)

    def table(self, world_size: int) -> tuple[Steps, Values]:
        """All steps, ascending, and a column of values for each rank."""
        steps, values = self._aligned(only_shared_prefix=False)
        table = np.full((len(steps), world_size), np.nan)
        table[:, list(self.by_rank)] = values.T
        return steps, table

    def spread(self) -> tuple[Steps, Values, Values, Values]:
        """Steps, and the mean, least and greatest value at each. It ends where the slowest rank has come to."""
        steps, values = self._aligned(only_shared_prefix=True)
        with np.errstate(all="ignore"):
            mean = np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0)
            return steps, mean, np.fmin.reduce(values), np.fmax.reduce(values)

    def caption(self) -> str:
        with np.errstate(all="ignore"):
            latest = np.mean([values[-1] for _, values in self.by_rank.values()])
        step = max(steps[-1] for steps, _ in self.by_rank.values())
        rate = self.steps_per_s
        speed = [] if rate is None else [f"{rate:,.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s"]
        return "  ·  ".join([f"{latest:.4g}", f"step {step:,}", *speed])

    def warning(self) -> str:
        if self.first_bad is None:
            return ""
        step, rank, value = self.first_bad
        return f"{'NaN' if np.isnan(value) else value} on rank {rank} at step {step:,}"

    def summary(self) -> str:
        return "  ·  ".join(filter(None, [f"{self.name}: {self.caption()}", self.warning()]))

    def _aligned(self, only_shared_prefix: bool) -> tuple[Steps, Values]:
        """Steps, and a row of values for each rank that has logged."""
        traces = list(self.by_rank.values())
        longest = max((steps for steps, _ in traces), key=len)
        if (np.diff(longest) >= 0).all() and all(np.array_equal(steps, longest[: len(steps)]) for steps, _ in traces):
            length = min(len(steps) for steps, _ in traces) if only_shared_prefix else len(longest)
            steps, places = longest[:length], [slice(min(length, len(steps))) for steps, _ in traces]
            rows = np.full((len(traces), length), np.nan)
            for row, place, (_, values) in zip(rows, places, traces, strict=True):
                row[place] = values[place]
            return steps, rows
        # A step that a rank logged twice gets two places: sort by the step, and then by which time it was.
        keys = [np.rec.fromarrays([steps, _occurrences(steps)]) for steps, _ in traces]
        merged, inverse = np.unique(np.concatenate(keys), return_inverse=True)
        rows = np.full((len(traces), len(merged)), np.nan)
        for row, own, (_, values) in zip(
            rows, np.split(inverse, np.cumsum([len(k) for k in keys])), traces, strict=False
        ):
            row[own] = values
        return np.ascontiguousarray(merged["f0"]), rows


def _occurrences(steps: Steps) -> Steps:
    order = np.argsort(steps, kind="stable")
    occurrences = np.empty_like(steps)
    occurrences[order] = np.arange(len(steps)) - np.searchsorted(steps[order], steps[order])
    return occurrences


@dataclass(frozen=True)
class Gathering:
    name: str
    by_rank: Mapping[int, float | tuple[float, ...] | str]
    calls: int

    def seen_as(self, look: Look) -> "Gathering":
        return dataclasses.replace(self, by_rank=look.choose(self.by_rank))

    def caption(self) -> str:
        return f"all_gather  ·  call {self.calls:,}"

    def warning(self) -> str:
        for rank, value in self.by_rank.items():
            if not isinstance(value, str) and not np.isfinite(value).all():
                return f"{'NaN' if np.isnan(value).any() else 'inf'} on rank {rank}"
        return ""

    def summary(self) -> str:
        shown = [brief(value) for value in list(self.by_rank.values())[:8]] + ["..."] * (len(self.by_rank) > 8)
        return f"{self.name}: [{', '.join(shown)}]"


def brief(value: float | tuple[float, ...] | str) -> str:
    if isinstance(value, tuple):
        return "[" + ", ".join([*map(brief, value[:4]), *["..."] * (len(value) > 4)]) + "]"
    return value if isinstance(value, str) else f"{value:.4g}"


def smooth(values: Values, smoothing: float) -> Values:
    """The mean of the last ``1 / (1 - smoothing)`` values. What is not finite stays in view, and spoils no others."""
    width = round(1 / (1 - smoothing))
    if width == 1:
        return values
    finite = np.isfinite(values)
    sums, counts = (np.convolve(part, np.ones(width))[: len(values)] for part in (np.where(finite, values, 0), finite))
    return np.where(finite, sums / np.maximum(counts, 1), values)


def thin(steps: NDArray[Any], values: Values, buckets: int) -> tuple[NDArray[Any], Values]:
    """About two points for each bucket, its lowest and its highest, so that no spike is lost."""
    width = len(values) // buckets
    if width < 3:
        return steps, values
    whole = len(values) // width * width
    starts = np.arange(0, len(values), width)
    extremes = []
    for choose, filler in ((np.argmin, np.inf), (np.argmax, -np.inf)):
        finite = values if np.isfinite(values.sum()) else np.where(np.isfinite(values), values, filler)
        rest = [choose(finite[whole:])] if whole < len(values) else []
        extremes.append(starts + np.append(choose(finite[:whole].reshape(-1, width), axis=1), rest).astype(np.int64))
    keep = np.unique(np.concatenate([[0, len(values) - 1], *extremes]))
    return steps[keep], values[keep]
