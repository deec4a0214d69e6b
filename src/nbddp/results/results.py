"""Where each run's metrics are kept, in a notebook and in a kept cluster's supervisor alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nbddp.protocol.client import RunHeader, RunOutcome
from nbddp.results.history import History, WholeMetric
from nbddp.results.metrics import Metric, Metrics, Runs
from nbddp.results.run_metrics import LoggedMetric, Origin, RunMetrics


@dataclass
class Results:
    """A notebook's ``history`` and ``runs`` outlast its clusters."""

    metrics: Metrics = field(default_factory=Metrics)
    history: History = field(default_factory=History)
    runs: Runs = field(default_factory=Runs)

    def begin(self, header: RunHeader, world_size: int) -> RunMetrics:
        named = None if header.name is None else _Named(self.runs, header.name, header.id)

        def keep(run: RunMetrics, metric: LoggedMetric | None) -> None:
            if run.models and run.logged and (metric is None or len(run.logged) == 1):
                self.history._add(header.id, run)
            for each in [metric] if metric else run.logged.values():
                self.history._show(run.whole(each))
            if metric:
                self.metrics._by_name[metric.name], self.history._latest_names = metric, run.logged
            if named:
                named.add([metric] if metric else list(run.logged.values()), run.whole)

        run = RunMetrics(world_size)
        run.on_news = keep
        if named:
            run.on_end = named.end
        return run

    def latest_or_named(self) -> set[Origin]:
        metrics = [metric for holder in (self.metrics, *self.runs.values()) for metric in holder.values()]
        return {metric._origin for metric in metrics if isinstance(metric, LoggedMetric)}

    def in_history(self) -> set[Origin]:
        return self.history._held()


class _Named:
    """A run takes its name from an earlier one only once it logs. If it then fails or is stopped, both are kept."""

    def __init__(self, runs: Runs, name: str, run_id: str) -> None:
        self._runs, self._name, self._own = runs, name, Metrics(run_id)
        self._earlier: Metrics | None = runs._by_name.setdefault(name, self._own)

    def add(self, logged: Sequence[LoggedMetric], whole: Callable[[LoggedMetric], Metric]) -> None:
        for metric in logged:
            self._own._by_name[metric.name], own = metric, whole(metric)
            earlier = self._earlier._by_name.get(metric.name) if self._earlier else None
            if isinstance(own, WholeMetric) and earlier and earlier is not metric and own._continues(earlier):
                self._own._wholes[metric.name] = own
        if logged and self._earlier is not None:
            self._runs._by_name[self._name] = self._own

    def end(self, outcome: RunOutcome) -> str:
        earlier, self._earlier = self._earlier, None
        if not (earlier and self._own) or earlier._run_id == self._own._run_id:  # it may be a replay
            return ""
        if isinstance(outcome.error, KeyboardInterrupt) and not self._own._wholes:
            self._runs._by_name[aside := f"{self._name} (earlier)"] = earlier
            return f"This run has taken the name {self._name!r}. The earlier one is kept as {aside!r}."
        if not outcome.has_failed:
            return ""
        aside = f"{self._name} (failed)"
        self._runs._by_name |= {self._name: earlier, aside: self._own}
        return f"The earlier run keeps the name {self._name!r}. This one is kept as {aside!r}."
