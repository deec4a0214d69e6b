"""What users read logged points through: ``cluster.metrics``, ``cluster.history`` and ``cluster.runs``."""

import csv
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbddp.charts import lines, series
from nbddp.charts.data import Comparison, Curves
from nbddp.charts.look import Look, RankList, StepRange
from nbddp.charts.series import Steps, Trace, Values
from nbddp.errors import UsageError
from nbddp.wording import name_ranks

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


class Metric(ABC):
    """One name's points."""

    def __init__(self, name: str, world_size: int) -> None:
        self.name, self._world_size = name, world_size

    @property
    def steps(self) -> Steps:
        """Shape ``(steps,)``, ascending. A step that was logged twice is there twice."""
        return series.table(list(self._by_rank().values()))[0]

    @property
    def values(self) -> Values:
        """Shape ``(steps, ranks)``, with NaN where a rank logged nothing."""
        by_rank = self._by_rank()
        columns = series.table(list(by_rank.values()))[1]
        if len(by_rank) == self._world_size:
            return columns
        table = np.full((len(columns), self._world_size), np.nan)
        table[:, list(by_rank)] = columns
        return table

    def __repr__(self) -> str:
        by_rank = self._by_rank()
        points = sum(len(values) for _, values in by_rank.values())
        return f"<Metric {self.name!r}: {points:,} points from {len(by_rank)} of {self._world_size} ranks>"

    @abstractmethod
    def _by_rank(self) -> Mapping[int, Trace]:
        """As they were logged, in the order of the ranks."""

    @abstractmethod
    def _curves(self) -> Curves:
        """As they are drawn."""


class Metrics(Mapping[str, Metric]):
    """Metrics by name. Each comes from the latest run that logged that name."""

    def __init__(self, run_id: str | None = None) -> None:
        self._run_id = run_id
        """If they are all of one run."""
        self._wholes: dict[str, Metric] = {}
        """If it trained on where the last run of its name had ended: the model's whole curves, for charts."""
        self._by_name: dict[str, Metric] = {}

    def __getitem__(self, name: str) -> Metric:
        if name not in self._by_name:
            raise KeyError(f"No run has logged {name!r}. The metrics so far: {list(self._by_name)}")
        return self._by_name[name]

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._by_name))

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"<Metrics: {', '.join(self) or 'none yet'}>"

    def plot(
        self, *names: str, steps: StepRange = None, smooth: float = 0, log: bool = False, ranks: RankList = None
    ) -> "Figure":
        """A matplotlib figure with a chart for each metric named, or for all.

        ``steps`` is the first and the last to show, or a range; ``(-50, None)`` is the last fifty. ``smooth=0.95``
        draws the mean of the last 20 values, and ``log`` gives a log scale.
        """
        if not self:
            raise UsageError("Nothing has been logged yet. Call nbddp.log(loss=loss) on the ranks.")
        return _figure([self[name]._curves() for name in names or self], Look.of(steps, smooth, log, ranks))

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

    def _whole(self, name: str) -> Metric:
        return self._wholes.get(name) or self[name]

    def _all_traces(self) -> Iterator[tuple[str, int, Steps, Values]]:
        for name, metric in self.items():
            for rank, (steps, values) in metric._by_rank().items():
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

    def plot(
        self,
        metric: str,
        *names: str,
        steps: StepRange = None,
        smooth: float = 0,
        log: bool = False,
        ranks: RankList = None,
    ) -> "Figure":
        """One metric's mean over the ranks, a line for each run named, or for all. Options as in ``metrics.plot``."""
        runs = {name: metrics._whole(metric)._curves() for name, metrics in self._having(metric, names).items()}
        return _figure([Comparison(metric, runs)], Look.of(steps, smooth, log, ranks))

    def _having(self, metric: str, names: Sequence[str]) -> dict[str, Metrics]:
        """Of the runs named, or of all, those that logged it. There is at least one."""
        if not self:
            raise UsageError("No run has been kept yet. Start a cell with %%ddp --name NAME")
        for name in names:
            if name not in self:
                raise UsageError(f"No run is named {name}. The kept runs: {', '.join(self)}")
        chosen = {name: self[name] for name in names or self}
        if not any(metric in metrics for metrics in chosen.values()):
            logged = ", ".join(dict.fromkeys(name for metrics in chosen.values() for name in metrics)) or "nothing"
            raise UsageError(f"These runs have no metric {metric}. They logged {logged}.")
        return {name: metrics for name, metrics in chosen.items() if metric in metrics}


def refuse_empty(panels: Sequence[Curves | Comparison], look: Look) -> None:
    """Choices that no panel can meet are a mistake."""
    logged = {rank for data in panels for rank in data.ranks}
    if missing := look.ranks - logged:
        others = f"It has values from {name_ranks(logged)}." if logged else "It is a mean over all ranks."
        raise UsageError(f"{panels[0].name} has nothing from {name_ranks(missing)}. {others}")
    if all(first > last for first, last in (lines.window(data, look) for data in panels)):
        first, last = panels[0].extent()
        raise UsageError(f"{panels[0].name} has nothing at those steps. It goes from step {first:,} to {last:,}.")


def _figure(panels: Sequence[Curves | Comparison], look: Look) -> "Figure":
    from nbddp.charts.figure import static_figure

    refuse_empty(panels, look)
    return static_figure(panels, look)
