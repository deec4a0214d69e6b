"""What a panel is drawn from: a metric's curves, several runs' side by side, or a gathered value."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nbddp.charts.series import Trace
from nbddp.protocol.rank import Block, GatheredValue
from nbddp.wording import numeral

SEPARATOR = "  ·  "


class BadValue(NamedTuple):
    """A NaN or an infinity."""

    step: int
    rank: int | None
    """``None`` in a mean whose parts are not known."""
    value: float

    def __str__(self) -> str:
        where = "in the mean" if self.rank is None else f"on rank {self.rank}"
        return f"{'NaN' if math.isnan(self.value) else self.value} {where} at step {self.step:,}"


@dataclass(frozen=True)
class Curves:
    """One metric's steps and values on each rank in one run, after those of the ``earlier`` runs that it continues."""

    name: str
    by_rank: Mapping[int, Trace]
    mean: Trace | None = None
    """Of a ``Job``, which logs the mean itself. ``by_rank`` may then be empty."""
    steps_per_s: float | None = None
    first_bad: BadValue | None = None
    marks: tuple[int, ...] = ()
    """The steps after which a live cell ran."""
    resumes: tuple[int, ...] = ()
    """The steps after which a ``Job`` was resumed."""
    restarts: int = 0
    """How often the logged steps went back to their beginning. Those here are counted on."""
    earlier: tuple["Curves", ...] = ()
    means: dict[tuple[int, ...], Trace] = field(default_factory=dict, init=False, repr=False)
    """Those that have been computed, by their ranks."""

    @property
    def runs(self) -> tuple["Curves", ...]:
        return *self.earlier, self

    @property
    def traces(self) -> Sequence[Trace]:
        """Those that were logged under this name."""
        return [self.mean] if self.mean else list(self.by_rank.values())

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for run in self.runs for rank in run.by_rank})

    @property
    def points(self) -> int:
        return sum(len(steps) for run in self.runs for steps, _ in run.traces)

    def extent(self) -> tuple[int, int]:
        """The first and the last step of all runs."""
        return self._extent

    @functools.cached_property
    def _extent(self) -> tuple[int, int]:
        series = [steps for run in self.runs for steps, _ in run.traces]
        return int(min(steps.min() for steps in series)), int(max(steps.max() for steps in series))

    def shifted(self, by: int) -> "Curves":
        if not by:
            return self
        return dataclasses.replace(
            self,
            by_rank={rank: (steps + by, values) for rank, (steps, values) in self.by_rank.items()},
            mean=self.mean and (self.mean[0] + by, self.mean[1]),
            first_bad=self.first_bad and self.first_bad._replace(step=self.first_bad.step + by),
            marks=tuple(step + by for step in self.marks),
            resumes=tuple(step + by for step in self.resumes),
        )

    def warning(self) -> str:
        return next((str(run.first_bad) for run in reversed(self.runs) if run.first_bad), "")

    def summary(self) -> str:
        return SEPARATOR.join(filter(None, [f"{self.name}: {caption(self.traces, self.steps_per_s)}", self.warning()]))


def first_bad(by_rank: Mapping[int, Trace], mean: Trace | None) -> BadValue | None:
    traces: list[tuple[int | None, Trace | None]] = [*by_rank.items(), (None, mean)]
    found = []
    for rank, trace in traces:
        if trace and len(trace[0]) and not math.isfinite(trace[1][at := np.isfinite(trace[1]).argmin()]):
            found.append(BadValue(int(trace[0][at]), rank, float(trace[1][at])))
    return min(found, key=lambda bad: bad.step, default=None)


def caption(traces: Sequence[Trace], steps_per_s: float | None) -> str:
    """The mean of their logged values at the last step that all have reached, but for any that is far behind."""
    furthest = max(steps[-1] for steps, _ in traces)
    near = [(steps, values) for steps, values in traces if furthest - steps[-1] <= max(100, (furthest - steps[0]) / 5)]
    step = min(steps[-1] for steps, _ in near)
    reached = [values[len(steps) - 1 - (steps[::-1] <= step).argmax()] for steps, values in near]
    with np.errstate(all="ignore"):
        latest = float(np.mean(reached))
    speed = [] if steps_per_s is None else [rate(steps_per_s)]
    return SEPARATOR.join([numeral(latest), f"step {step:,}", *speed])


def rate(steps_per_s: float) -> str:
    return f"{steps_per_s:,.0f} steps/s" if steps_per_s >= 10 else f"{steps_per_s:.2g} steps/s"


@dataclass(frozen=True)
class Comparison:
    """One metric of several runs, by their names."""

    name: str
    runs: Mapping[str, Curves]

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for curves in self.runs.values() for rank in curves.ranks})

    def extent(self) -> tuple[int, int]:
        firsts, lasts = zip(*(curves.extent() for curves in self.runs.values()), strict=True)
        return min(firsts), max(lasts)


@dataclass(frozen=True)
class Gathering:
    """Each rank's latest value in a named ``all_gather``, as a bar, heat or table panel draws it."""

    name: str
    by_rank: Mapping[int, GatheredValue]
    calls: int
    notes: tuple[str, ...] = ()

    @property
    def caption(self) -> str:
        return f"all_gather{SEPARATOR}call {self.calls:,}"

    def warning(self) -> str:
        for rank, value in self.by_rank.items():
            numbers = value.least + value.greatest if isinstance(value, Block) else value
            if isinstance(numbers, str):
                numbers = tuple(map(float, re.findall(r"(?<=[\[(: -])(?:nan|inf)(?=[,\])}])", numbers)))
            if not np.isfinite(numbers).all():
                return f"{'NaN' if np.isnan(numbers).any() else 'inf'} on rank {rank}"
        return ""

    def summary(self) -> str:
        values = list(self.by_rank.values())
        shown = told_apart(values[:8], 4) + (["..."] if len(values) > 8 else [])
        return SEPARATOR.join(filter(None, [f"{self.name}: [{', '.join(shown)}]", self.warning()]))


def brief(value: GatheredValue, digits: int = 4) -> str:
    if isinstance(value, Block):
        return f"{list(value.shape)} from {brief(np.min(value.least))} to {brief(np.max(value.greatest))}"
    if isinstance(value, tuple):
        more = ", ..." if len(value) > 4 else ""
        return f"[{', '.join(brief(number, digits) for number in value[:4])}{more}]"
    return value if isinstance(value, str) else numeral(value, digits)


def told_apart(values: Sequence[GatheredValue], fewest_digits: int) -> list[str]:
    """With as many digits as it takes for numbers that differ to look different."""
    numbers = {value for value in values if isinstance(value, float) and math.isfinite(value)}
    digits = next(n for n in range(fewest_digits, 18) if len({numeral(value, n) for value in numbers}) == len(numbers))
    return [brief(value, digits) for value in values]
