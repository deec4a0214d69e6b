"""Putting together what the ranks have logged for the same step, since a tracked run is one for all of them."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from nbddp.protocol.rank import Points, mean_of

_FIRST_WAIT_S = 5.0
"""For a rank that has never logged this name."""
_LONGEST_WAIT_S = 60.0
_MOST_RANKS_APART = 8


@dataclass
class Row:
    """One name's values at one step."""

    name: str
    step: int
    time_s: float
    """By the wall clock."""
    is_part: bool
    """They are the ranks' own values of a mean that a ``Job`` logs under this name."""
    is_past: bool
    """A resumed job logs it again."""
    by_rank: dict[int, float] = field(default_factory=dict)

    def values(self) -> dict[str, float]:
        """By the key under which each is tracked: the mean, and each rank's or else the extremes."""
        own = list(self.by_rank.values())
        values = {} if self.is_part else {self.name: sum(own) / len(own)}
        if len(own) > _MOST_RANKS_APART:
            return values | {f"{self.name}/min": min(own), f"{self.name}/max": max(own)}
        if len(own) > 1:
            return values | {f"{self.name}/rank{rank}": value for rank, value in sorted(self.by_rank.items())}
        return values


class RowMerger:
    """Each name's rows come out in the order in which they were begun."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._waiting: dict[str, deque[Row]] = defaultdict(deque)
        self._lacking: dict[tuple[str, int], dict[int, deque[Row]]] = defaultdict(dict)
        """By name and step, then by rank: the rows that it has yet to fill, as a step may be logged many times."""
        self._open: dict[tuple[str, int], deque[Row]] = defaultdict(deque)
        self._loggers: dict[str, set[int]] = defaultdict(set)
        self._resumed_after: dict[str, int] = {}

    def add(self, rank: int, points: Points, time_s: float) -> None:
        self._resumed_after |= {name: job.step for name, job in points.afresh.items()}
        for name, part in points.parts():
            self._loggers[name].add(rank)
            shown, past = mean_of(name), self._resumed_after.get(name, -math.inf)
            for step, value in zip(points.steps[part], points.values[part], strict=True):
                rows, by_rank = self._open[name, step], self._lacking[name, step]
                lacking = by_rank[rank] if rank in by_rank else by_rank.setdefault(rank, rows.copy())
                if not lacking:
                    row = Row(shown or name, step, time_s, shown is not None, step <= past)
                    for queue in (rows, self._waiting[name], *by_rank.values()):
                        queue.append(row)
                lacking.popleft().by_rank[rank] = value

    def take(self, now: float) -> Iterator[Row]:
        """Those that no further rank is likely to add to."""
        for name, waiting in self._waiting.items():
            while waiting and self._is_due(waiting[0], len(self._loggers[name]), now):
                row = waiting.popleft()
                key = name, row.step
                for queue in (self._open[key], *self._lacking[key].values()):
                    if queue and queue[0] is row:
                        queue.popleft()
                if not self._open[key]:
                    del self._open[key], self._lacking[key]
                yield row

    def _is_due(self, row: Row, loggers: int, now: float) -> bool:
        wait_s = _FIRST_WAIT_S if len(row.by_rank) == loggers else _LONGEST_WAIT_S
        return len(row.by_rank) == self._ranks or now > row.time_s + wait_s
