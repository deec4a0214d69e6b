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
    """One logged metric's steps and values on each rank, as a line panel draws them."""

    name: str
    by_rank: Mapping[int, tuple[Steps, Values]]
    steps_per_s: float | None = None
    first_bad: tuple[int, int, float] | None = None
    """The step, rank and value of the first NaN or infinity."""
    log_scale: bool = False
    marks: tuple[int, ...] = ()
    """The steps after which a live cell ran."""

    def seen_as(self, look: Look) -> "Curves":
        by_rank = {rank: (s, smooth(v, look.smoothing)) for rank, (s, v) in look.choose(self.by_rank).items()}
        return dataclasses.replace(self, by_rank=by_rank, log_scale=look.log_scale)

    def table(self, world_size: int) -> tuple[Steps, Values]:
        """All steps, ascending, and a column of values for each rank."""
        steps, places = self._aligned(only_shared_prefix=False)
        table = np.full((len(steps), world_size), np.nan)
        for rank, (place, values) in zip(self.by_rank, places, strict=True):
            table[place, rank] = values
        return steps, table

    def spread(self) -> tuple[Steps, Values, Values, Values]:
        """Steps, and the mean, least and greatest value at each. It ends where the slowest rank has come to."""
        steps, places = self._aligned(only_shared_prefix=True)
        mean, counts = np.zeros(len(steps)), np.zeros(len(steps), np.int32)
        least, greatest = np.full((2, len(steps)), np.nan)
        with np.errstate(all="ignore"):
            for place, values in places:
                known = ~np.isnan(values)
                mean[place] += values if known.all() else np.where(known, values, 0)
                counts[place] += known
                least[place], greatest[place] = np.fmin(least[place], values), np.fmax(greatest[place], values)
            mean /= counts
        return steps, mean, least, greatest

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

    def _aligned(self, only_shared_prefix: bool) -> tuple[Steps, list[tuple[slice | Steps, Values]]]:
        """Steps, and for each rank that has logged, its places among them and its values there."""
        traces = list(self.by_rank.values())
        longest = max((steps for steps, _ in traces), key=len)
        if all(np.array_equal(steps, longest[: len(steps)]) for steps, _ in traces):
            length = min(len(steps) for steps, _ in traces) if only_shared_prefix else len(longest)
            if (longest[1:] >= longest[:-1]).all():
                return longest[:length], [(slice(min(length, len(v))), v[:length]) for _, v in traces]
        # A step gets as many places as the rank that logged it most often needs.
        everyone = np.sort(np.concatenate([steps for steps, _ in traces]), kind="stable")
        distinct = everyone[np.append(True, everyone[1:] != everyone[:-1])]
        widths = np.zeros(len(distinct), np.int64)
        found = [_find(steps, distinct) for steps, _ in traces]
        for at, occurrences in found:
            np.maximum.at(widths, at, occurrences + 1)
        starts = np.cumsum(widths) - widths
        places = [starts[at] + occurrences for at, occurrences in found]
        return np.repeat(distinct, widths), [(place, v) for place, (_, v) in zip(places, traces, strict=True)]


def _find(steps: Steps, distinct: Steps) -> tuple[Steps, Steps]:
    """Where each step is in ``distinct``, and how often it has come before."""
    order = np.argsort(steps, kind="stable")
    ascending, count = steps[order], np.arange(len(steps))
    at, occurrences = np.empty((2, len(steps)), np.int64)
    at[order] = np.searchsorted(distinct, ascending)
    occurrences[order] = count - np.maximum.accumulate(count * np.append(True, ascending[1:] != ascending[:-1]))
    return at, occurrences


@dataclass(frozen=True)
class Gathering:
    """Each rank's latest value in a named ``all_gather``, as a bar, heat or table panel draws it."""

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
        shown = [brief(value) for value in list(self.by_rank.values())[:8]]
        if len(self.by_rank) > 8:
            shown.append("...")
        return f"{self.name}: [{', '.join(shown)}]"


def brief(value: float | tuple[float, ...] | str) -> str:
    if isinstance(value, tuple):
        more = ", ..." if len(value) > 4 else ""
        return f"[{', '.join(map(brief, value[:4]))}{more}]"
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
