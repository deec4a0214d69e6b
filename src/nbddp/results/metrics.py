"""Every point that the ranks have logged."""

import csv
import math
import os
import threading
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nbddp.charts.data import Curves, Gathering
from nbddp.errors import UsageError
from nbddp.protocol.rank import Gathered, Mark, Points

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

_RATE_WINDOW_S = 5.0


class _Column:
    """An array that grows at its end. Views of it stay valid, so readers need no copy."""

    def __init__(self, dtype: type) -> None:
        self._data: NDArray[Any] = np.empty(0, dtype)
        self.length = 0

    def extend(self, values: NDArray[Any]) -> None:
        end = self.length + len(values)
        if end > len(self._data):
            grown = np.empty(end + end // 8, self._data.dtype)
            grown[: self.length] = self._data[: self.length]
            self._data = grown
        self._data[self.length : end] = values
        self.length = end

    def view(self) -> NDArray[Any]:
        view = self._data[: self.length]
        view.flags.writeable = False
        return view


class _Trace:
    """One metric on one rank. Steps take no memory while they count up one by one, and else four bytes if they fit."""

    def __init__(self, first_step: int) -> None:
        self._first_step = first_step
        self._steps: _Column | None = None
        self.values = _Column(np.float64)
        self.progress: list[tuple[float, int]] = []
        """Recent pairs of a time and the step reached by then."""

    def extend(self, steps: NDArray[np.int64], values: NDArray[np.float64], time_s: float) -> None:
        start = self._first_step + self.values.length
        if self._steps is not None or steps.tobytes() != np.arange(start, start + len(steps)).tobytes():
            self._keep(steps)
        self.values.extend(values)
        self.progress.append((time_s, int(steps[-1])))
        while len(self.progress) > 2 and time_s - self.progress[1][0] > _RATE_WINDOW_S:
            del self.progress[0]

    def _keep(self, steps: NDArray[np.int64]) -> None:
        if self._steps is None or self._steps.view().dtype == np.int32:
            fits = max(abs(self._first_step) + self.values.length, np.abs(steps).max()) < 2**31
            if self._steps is None or not fits:
                earlier, self._steps = self.steps(), _Column(np.int32 if fits else np.int64)
                self._steps.extend(earlier)
        self._steps.extend(steps)

    def steps_per_s(self) -> float | None:
        (began_s, first), (ended_s, last) = self.progress[0], self.progress[-1]
        return (last - first) / (ended_s - began_s) if last > first and ended_s > began_s else None

    def steps(self) -> NDArray[np.int64]:
        if self._steps is None:
            return np.arange(self._first_step, self._first_step + self.values.length)
        return self._steps.view().astype(np.int64, copy=False)


class Metric:
    """One name's points from one run."""

    def __init__(self, name: str, world_size: int) -> None:
        self.name, self._world_size = name, world_size
        self._traces: dict[int, _Trace] = {}
        self._adding = threading.Lock()
        self._first_bad: tuple[int, int, float] | None = None
        self._points = 0
        self._marks: tuple[int, ...] = ()

    @property
    def steps(self) -> NDArray[np.int64]:
        """Shape ``(steps,)``, ascending. A step that was logged twice is there twice."""
        return self._curves().table(self._world_size)[0]

    @property
    def values(self) -> NDArray[np.float64]:
        """Shape ``(steps, ranks)``, with NaN where a rank logged nothing."""
        return self._curves().table(self._world_size)[1]

    def __repr__(self) -> str:
        return f"<Metric {self.name!r}: {self._points:,} points from {len(self._traces)} of {self._world_size} ranks>"

    def _add(self, rank: int, steps: NDArray[np.int64], values: NDArray[np.float64], time_s: float) -> None:
        with self._adding:
            trace = self._traces.get(rank) or self._traces.setdefault(rank, _Trace(int(steps[0])))
            trace.extend(steps, values, time_s)
            self._points += len(values)

    def _note_first_bad(self, rank: int, steps: NDArray[np.int64], values: NDArray[np.float64]) -> None:
        at = np.isfinite(values).argmin()
        if not math.isfinite(values[at]) and (self._first_bad is None or (steps[at], rank) < self._first_bad[:2]):
            self._first_bad = int(steps[at]), rank, float(values[at])

    def _mark(self, mark: Mark) -> None:
        with self._adding:
            self._marks += (mark.step if mark.name else max(trace.progress[-1][1] for trace in self._traces.values()),)

    def _replay(self) -> Iterator[tuple[int, Points | Mark]]:
        for rank, trace in self._traces.items():
            steps, values = array("q", trace.steps().tobytes()), array("d", trace.values.view().tobytes())
            yield rank, Points({self.name: len(values)}, steps, values, trace.progress[-1][0])
        yield from ((0, Mark(self.name, step)) for step in self._marks)

    def _rates(self) -> dict[int, float]:
        with self._adding:
            return {rank: rate for rank, trace in self._traces.items() if (rate := trace.steps_per_s())}

    def _curves(self) -> Curves:
        with self._adding:
            traces = sorted(self._traces.items())
            return Curves(
                self.name,
                {rank: (trace.steps(), trace.values.view()) for rank, trace in traces},
                steps_per_s=traces[0][1].steps_per_s(),
                first_bad=self._first_bad,
                marks=self._marks,
            )


class Metrics(Mapping[str, Metric]):
    """Metrics by name. Each comes from the latest run that logged that name."""

    def __init__(self) -> None:
        self._by_name: dict[str, Metric] = {}

    def __getitem__(self, name: str) -> Metric:
        if name not in self._by_name:
            raise KeyError(f"No run has logged {name!r}. The metrics so far: {list(self._by_name)}")
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._by_name))

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"<Metrics: {', '.join(self) or 'none yet'}>"

    def plot(self, *names: str) -> "Figure":
        """A matplotlib figure with a chart for each metric named, or for all."""
        from nbddp.charts.figure import static_figure

        if not self:
            raise UsageError("Nothing has been logged yet. Call nbddp.log(loss=loss) on the ranks.")
        return static_figure([self[name]._curves() for name in names or self])

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write a row for each point, with the columns ``metric``, ``step``, ``rank`` and ``value``."""
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["metric", "step", "rank", "value"])
            for name, rank, steps, values in self._all_traces():
                # A spreadsheet would run a name that starts like a formula.
                text = "'" + name if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
                writer.writerows((text, s, rank, v) for s, v in zip(steps.tolist(), values.tolist(), strict=True))

    def to_pandas(self) -> "pandas.DataFrame":
        """The same table as ``to_csv`` writes."""
        try:
            import pandas
        except ImportError:
            raise UsageError("to_pandas needs pandas. Try %pip install pandas, or use to_csv.") from None
        parts = [pandas.DataFrame({"metric": n, "step": s, "rank": r, "value": v}) for n, r, s, v in self._all_traces()]
        if not parts:
            return pandas.DataFrame(columns=["metric", "step", "rank", "value"])
        return pandas.concat(parts, ignore_index=True)

    def _all_traces(self) -> Iterator[tuple[str, int, NDArray[np.int64], NDArray[np.float64]]]:
        for name, metric in self.items():
            for rank, (steps, values) in metric._curves().by_rank.items():
                yield name, rank, steps, values


class Runs(Mapping[str, Metrics]):
    """The metrics of the runs that were given a name."""

    def __init__(self) -> None:
        self._by_name: dict[str, Metrics] = {}

    def __getitem__(self, name: str) -> Metrics:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._by_name))

    def __len__(self) -> int:
        return len(self._by_name)

    def _begin(self, name: str) -> Metrics:
        """In place of any earlier run of this name."""
        metrics = self._by_name[name] = Metrics()
        return metrics

    def plot(self, metric: str, *names: str) -> "Figure":
        """A matplotlib figure of one metric's mean over the ranks, a line for each run named, or for all."""
        from nbddp.charts.figure import comparison_figure

        if not self:
            raise UsageError("No run has been kept yet. Start a cell with %%ddp --name NAME")
        for name in names:
            if name not in self:
                raise UsageError(f"No run is named {name}. The kept runs: {', '.join(self)}")
        chosen = {name: self[name] for name in names or self}
        if not any(metric in metrics for metrics in chosen.values()):
            logged = ", ".join(dict.fromkeys(name for metrics in chosen.values() for name in metrics)) or "nothing"
            raise UsageError(f"These runs have no metric {metric}. They logged {logged}.")
        return comparison_figure(metric, {n: m[metric]._curves() for n, m in chosen.items() if metric in m})


class RunMetrics:
    """What one run has logged and gathered, in the order of first appearance."""

    def __init__(self, world_size: int, kept: Sequence[Metrics] = ()) -> None:
        self._world_size, self._kept = world_size, kept
        self._entries: dict[tuple[type, str], Metric | dict[int, Gathered]] = {}
        self._versions: dict[tuple[type, str], int] = {}

    def add(self, rank: int, event: Points | Gathered | Mark) -> None:
        if isinstance(event, Mark):
            self._add_mark(event)
            return
        if isinstance(event, Points):
            self._add_points(rank, event)
            return
        key = Gathered, event.name
        if isinstance(entry := self._entries.get(key), dict):
            entry[rank] = event
        else:
            self._entries[key] = {rank: event}
        self._versions[key] = self._versions.get(key, 0) + 1

    def _add_mark(self, mark: Mark) -> None:
        for key, entry in self._entries.items():
            if isinstance(entry, Metric) and mark.name in (None, entry.name):
                entry._mark(mark)
                self._versions[key] += 1

    def _add_points(self, rank: int, points: Points) -> None:
        steps, values = np.frombuffer(points.steps, np.int64), np.frombuffer(points.values, np.float64)
        all_finite = np.isfinite(values).all()
        for name, part in points.parts():
            entry = self._entries.get(key := (Points, name))
            metric = (
                entry if isinstance(entry, Metric) and name not in points.afresh else Metric(name, self._world_size)
            )
            metric._add(rank, steps[part], values[part], points.time_s)
            if not all_finite:
                metric._note_first_bad(rank, steps[part], values[part])
            if metric is not entry:
                self._entries[key] = metric
                for metrics in self._kept:
                    metrics._by_name[name] = metric
            self._versions[key] = self._versions.get(key, 0) + 1

    def is_in(self, holders: Iterable[Metrics]) -> bool:
        """Whether any of them still has one of its metrics."""
        own = [entry for entry in self._entries.values() if isinstance(entry, Metric)]
        return any(metrics._by_name.get(metric.name) is metric for metrics in holders for metric in own)

    def replay(self) -> Iterator[tuple[int, Points | Gathered | Mark]]:
        """Events that give an empty one all that this holds."""
        for entry in self._entries.values():
            yield from entry._replay() if isinstance(entry, Metric) else entry.items()

    def steps_per_s(self) -> dict[int, float]:
        """By rank, going by the first metric."""
        return next((entry._rates() for entry in list(self._entries.values()) if isinstance(entry, Metric)), {})

    def versions(self) -> dict[tuple[type, str], int]:
        """A number for each entry that changes when the entry does."""
        return self._versions.copy()

    def data(self, key: tuple[type, str]) -> Curves | Gathering:
        entry = self._entries[key]
        if isinstance(entry, Metric):
            return entry._curves()
        entry = entry.copy()  # the connection's thread goes on adding to it
        return Gathering(key[1], {r: entry[r].value for r in sorted(entry)}, min(g.calls for g in entry.values()))


def for_new_run(world_size: int, name: str | None, metrics: Metrics, runs: Runs) -> RunMetrics:
    """What it takes in appears in ``metrics`` too, and with a name in ``runs``."""
    return RunMetrics(world_size, [metrics] if name is None else [metrics, runs._begin(name)])
