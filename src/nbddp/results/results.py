"""Where each run's metrics are kept, in a notebook and in a kept cluster's supervisor alike."""

from dataclasses import dataclass, field

from nbddp.protocol.client import RunHeader
from nbddp.results.history import History
from nbddp.results.metrics import Metrics, Runs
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
                self.history._by_name[each.name] = run.whole(each)
            if metric:
                self.metrics._by_name[metric.name], self.history._latest_names = metric, run.logged
                if named:
                    named.add(metric)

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
    """A run takes its name from an earlier one only once it logs, and gives it back if it fails."""

    def __init__(self, runs: Runs, name: str, run_id: str) -> None:
        self._runs, self._name, self._own = runs, name, Metrics(run_id)
        self._earlier: Metrics | None = runs._by_name.setdefault(name, self._own)

    def add(self, metric: LoggedMetric) -> None:
        self._own._by_name[metric.name] = metric
        if self._earlier is not None:
            self._runs._by_name[self._name] = self._own

    def end(self, has_failed: bool) -> str:
        earlier, self._earlier = self._earlier, None
        if not (has_failed and earlier and self._own) or earlier._run_id == self._own._run_id:  # it may be a replay
            return ""
        aside = f"{self._name} (failed)"
        self._runs._by_name |= {self._name: earlier, aside: self._own}
        return f"The earlier run keeps the name {self._name!r}. This one is kept as {aside!r}."
