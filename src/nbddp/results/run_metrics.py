"""Taking in what one run logs and gathers."""

import itertools
import math
import threading
import time
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from nbddp.charts import series
from nbddp.charts.data import Curves, Gathering, first_bad
from nbddp.charts.series import Steps, Trace, Values
from nbddp.protocol.client import RunOutcome
from nbddp.protocol.rank import Charted, Gathered, Mark, Points, Redrawn, Trained, mean_of
from nbddp.results.metrics import Metric
from nbddp.results.traces import GrowingTrace, Rate

Key = tuple[type, str]
"""``Points`` or ``Gathered``, and a name."""
_MOST_WARNINGS = 5


@dataclass(eq=False)
class Origin:
    """What a metric knows of its run. It must not hold the run itself, or its points would wait for the collector."""

    world_size: int
    own_values: dict[str, "LoggedMetric"] = field(default_factory=dict)
    """The ranks' parts in a job's means."""
    has_ended: bool = False

    def now(self) -> float:
        """A run that has ended is not stalled, and keeps the pace of its last points."""
        return -math.inf if self.has_ended else time.monotonic()


class LoggedMetric(Metric):
    """One name's points from one run. The connection's thread adds to it while others read."""

    def __init__(self, name: str, origin: Origin, job: Redrawn | None = None) -> None:
        super().__init__(name, origin.world_size)
        self._origin, self._job, self._is_numbered, self._has_bad = origin, job, False, False
        self._traces: dict[int, GrowingTrace] = {}
        self._adding = threading.Lock()
        self._marks: tuple[int, ...] = ()

    def _add(self, rank: int, steps: Steps, values: Values, time_s: float) -> Rate:
        is_past = math.isnan(time_s) or (self._job is not None and steps[-1] <= self._job.step)
        with self._adding:
            trace = self._traces.get(rank) or self._traces.setdefault(rank, GrowingTrace(int(steps[0])))
            trace.extend(steps, values, None if is_past else time_s)
            return trace.rate

    def _mark(self, mark: Mark) -> None:
        step = mark.step if mark.name else int(max(steps[-1] for steps, _ in self._curves().traces))
        self._marks += (step,)

    def _steps_per_s(self) -> float | None:
        with self._adding:
            return self._traces[min(self._traces)].rate.steps_per_s(self._origin.now())

    def _by_rank(self) -> Mapping[int, Trace]:
        with self._adding:
            return {rank: trace.read() for rank, trace in sorted(self._traces.items())}

    def _own_values(self) -> Mapping[int, Trace]:
        """If it is a job's mean: each rank's part in it."""
        own = self._origin.own_values.get(self._job.own(self.name)) if self._job else None
        return own._by_rank() if own else {}

    def _curves(self, own_values: Mapping[int, Trace] | None = None) -> Curves:
        by_rank, mean, restarts = dict(self._by_rank()), None, 0
        if self._job and list(by_rank) == [0] and self._world_size > 1:
            own_values = self._own_values() if own_values is None else own_values
            mean, by_rank = by_rank[0], {rank: series.without_redone(*own) for rank, own in own_values.items()}
        elif self._is_numbered:
            for rank, (steps, values) in by_rank.items():
                steps, own_restarts = series.counted_on(steps)
                by_rank[rank], restarts = (steps, values), max(restarts, own_restarts)
        bad = first_bad(by_rank, mean) if self._has_bad else None
        resumes = (self._job.step,) if self._job and self._job.step else ()
        return Curves(self.name, by_rank, mean, self._steps_per_s(), bad, self._marks, resumes, restarts)

    def _replay(self) -> Iterator[tuple[int, Points | Mark]]:
        afresh = {self.name: self._job} if self._job else {}
        numbered = frozenset([self.name] if self._is_numbered else [])
        for rank, (steps, values) in self._by_rank().items():
            arrays = array("q", steps.tobytes()), array("d", values.tobytes())
            yield rank, Points({self.name: len(steps)}, *arrays, math.nan, afresh, numbered)
            afresh = {}
        yield from ((0, Mark(self.name, step)) for step in self._marks)


class RunMetrics:
    """What one run has logged and gathered, in the order of first appearance. ``Results`` sets the callbacks."""

    def __init__(self, world_size: int) -> None:
        self.origin = Origin(world_size)
        self.logged: dict[str, LoggedMetric] = {}
        self.models: dict[str, None] = {}
        """What the ranks call those that it trains."""
        self._gathered: dict[str, dict[int, Gathered]] = {}
        self._versions: dict[Key, int] = {}
        self._busiest: dict[int, Rate] = {}
        self.on_news: Callable[[RunMetrics, LoggedMetric | None], None] = lambda *_: None
        """Of a metric, or with ``None`` of a model."""
        self.on_end: Callable[[RunOutcome], str] = lambda _: ""
        self.whole: Callable[[LoggedMetric], Metric] = lambda metric: metric
        """A metric of this run, after what it continues."""

    def add(self, rank: int, event: Charted) -> None:
        match event:
            case Points():
                self._add_points(rank, event)
            case Gathered():
                self._gathered.setdefault(event.name, {})[rank] = event
                self._note_change((Gathered, event.name))
            case Trained():
                self.models[event.model] = None
                self.on_news(self, None)
            case Mark():
                for name in [name for name in self.logged if event.name in (None, name)]:
                    self.logged[name]._mark(event)
                    self._note_change((Points, name))

    def _add_points(self, rank: int, points: Points) -> None:
        steps, values = np.frombuffer(points.steps, np.int64), np.frombuffer(points.values, np.float64)
        all_finite, now = np.isfinite(values).all(), time.monotonic()
        for name, part in points.parts():
            holder = self.logged if mean_of(name) is None else self.origin.own_values
            known = None if name in points.afresh else holder.get(name)
            origin = self.origin if holder is self.logged else Origin(self.origin.world_size)
            metric = known or LoggedMetric(name, origin, points.afresh.get(name))
            metric._is_numbered |= name in points.numbered
            rate = metric._add(rank, steps[part], values[part], points.time_s)
            metric._has_bad |= not all_finite and not np.isfinite(values[part]).all()
            busiest = self._busiest.setdefault(rank, rate)
            if rate is not busiest and rate.points_per_s(now) > 1.2 * busiest.points_per_s(now):
                self._busiest[rank] = rate
            holder[name] = metric
            if holder is self.logged:
                if known is None:
                    self.on_news(self, metric)
                self._note_change((Points, name))

    def _note_change(self, key: Key) -> None:
        self._versions[key] = self._versions.get(key, 0) + 1

    def end(self, outcome: RunOutcome) -> str:
        """Returns what the user should know of where its metrics are kept."""
        self.origin.has_ended = True
        return self.on_end(outcome)

    def replay(self) -> Iterator[tuple[int, Charted]]:
        """Events that give an empty one all that this holds."""
        yield from ((0, Trained(model)) for model in self.models)
        for kind, name in self._versions:
            yield from self.logged[name]._replay() if kind is Points else self._gathered[name].items()
        for metric in self.origin.own_values.values():
            yield from metric._replay()

    def steps_per_s(self) -> dict[int, float]:
        """By rank, going by the metric that it logs most often."""
        rates = {rank: rate.steps_per_s(self.origin.now()) for rank, rate in self._busiest.copy().items()}
        return {rank: rate for rank, rate in rates.items() if rate is not None}

    def entries(self) -> list[Key]:
        return list(self._versions)

    def version(self, key: Key) -> object:
        """It changes when the entry's chart does."""
        is_stalled = key[0] is Points and self.logged[key[1]]._steps_per_s() == 0
        return self._versions[key], is_stalled, len(self.models)

    def warnings_after(self, shown: int) -> list[str]:
        """Of NaNs and infinities in the entries that there is no room to show."""
        hidden = (key for key in self.entries()[shown:] if key[0] is Gathered or self.logged[key[1]]._has_bad)
        found = (f"{key[1]}: {warning}" for key in hidden if (warning := self.data(key).warning()))
        lines = list(itertools.islice(found, _MOST_WARNINGS + 1))
        return lines if len(lines) <= _MOST_WARNINGS else [*lines[:-1], "Further metrics are not finite either."]

    def data(self, key: Key, whole: bool = False) -> Curves | Gathering:
        kind, name = key
        if kind is Points:
            return (self.whole(self.logged[name]) if whole else self.logged[name])._curves()
        entry = self._gathered[name].copy()
        return Gathering(name, {r: entry[r].value for r in sorted(entry)}, min(g.calls for g in entry.values()))
