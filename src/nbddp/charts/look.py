"""The choices that a chart is drawn with, whether from the controls, ``%ddp_plot`` or ``plot``."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from nbddp.errors import UsageError
from nbddp.wording import name_ranks, parse_ranges

T = TypeVar("T")
StepRange = range | slice | tuple[int | None, int | None] | str | None
RankList = int | str | Iterable[int] | None


@dataclass(frozen=True)
class Look:
    """The default shows all that was logged, as it was."""

    smoothing: float = 0.0
    log_scale: bool = False
    ranks: frozenset[int] = frozenset()
    """Empty for all."""
    steps: tuple[float, float] = (-math.inf, math.inf)
    """The first and the last that are shown."""
    cursor: int | None = None

    @classmethod
    def of(cls, steps: StepRange = None, smooth: Any = 0.0, log: bool = False, ranks: RankList = None) -> Self:
        """From a user's arguments."""
        if not (isinstance(smooth := smooth or 0.0, numbers.Real) and 0 <= float(smooth) < 1):
            raise UsageError(f"smooth {smooth!r}: expected 0 or more, and below 1. For a mean of 20 values, try 0.95")
        chosen = () if ranks is None or (isinstance(ranks, str) and ranks == "all") else parse_ranges(ranks, "ranks")
        return cls(float(smooth), bool(log), frozenset(chosen), _ends_of(steps))

    @property
    def width(self) -> int:
        """How many values each smoothed one is the mean of."""
        return round(1 / (1 - self.smoothing))

    def choose(self, by_rank: Mapping[int, T]) -> Mapping[int, T]:
        return {rank: value for rank, value in by_rank.items() if rank in self.ranks} or by_rank

    def note_on_ranks(self, logged: Iterable[int]) -> str:
        """What a chart must say, if these ranks have values."""
        logged = set(logged)
        missing, shown = self.ranks - logged, self.ranks & logged
        notes = [f"nothing from {name_ranks(missing)}"] if missing else []
        if missing and not shown:
            notes.append("so all are shown")
        elif shown and shown != logged:
            notes.append(f"only {name_ranks(shown)}")
        return ", ".join(notes)


def _ends_of(steps: Any) -> tuple[float, float]:
    ends = (None, None) if steps is None else steps
    if re.fullmatch(r" *-\d+ *", str(steps)):
        ends = int(steps), None
    elif isinstance(steps, range | slice) and isinstance(steps.stop, numbers.Real | None) and steps.step in (None, 1):
        ends = steps.start, None if steps.stop is None else steps.stop - 1  # type: ignore[operator,unused-ignore]
    elif isinstance(steps, str) and (match := re.fullmatch(r" *(-?\d[\d_]*)? *(?::|-|,|\.\.) *(-?\d[\d_]*)? *", steps)):
        ends = tuple(end and int(end.replace("_", "")) for end in match.groups())
    if isinstance(ends, tuple | list) and len(ends) == 2 and all(isinstance(end, numbers.Real | None) for end in ends):
        first, last = -math.inf if ends[0] is None else ends[0], math.inf if ends[1] is None else ends[1]
        if first <= last or last < 0:
            return first, last
    raise UsageError(
        f"steps {steps!r}: expected the first and the last. Try (100, 200) or 100:200, or -50: for the last fifty."
    )
