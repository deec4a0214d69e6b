"""A model's whole curves: those of the runs that trained it, end to end."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from nbddp.charts import series
from nbddp.charts.data import Curves
from nbddp.charts.series import Trace
from nbddp.results.metrics import Metric, Metrics
from nbddp.results.run_metrics import LoggedMetric, Origin, RunMetrics

MOST_MODELS = 32


class History(Metrics):
    """Metrics by name, each over all the runs that trained one model: the latest to have logged it."""

    def __init__(self) -> None:
        super().__init__()
        self._runs_of: dict[str, dict[str, RunMetrics]] = {}
        """For each rank's name for a model: the runs by id, oldest first. Those of one model are one object."""
        self._models: list[dict[str, RunMetrics]] = []
        """The one that was trained last comes last."""
        self._strays = Metrics()
        """What has been logged since, under the name of a model's curve, by a run that trained nothing."""
        self._latest_names: Collection[str] = ()
        """Those of the latest run that logged."""

    def _add(self, run_id: str, run: RunMetrics) -> None:
        """Once it has both a metric and a model. A run that is replayed again takes its own place."""
        runs = next((self._runs_of[model] for model in run.models if model in self._runs_of), {})
        runs[run_id] = run
        for model in run.models:
            self._runs_of.setdefault(model, runs)
        run.whole = lambda metric: WholeMetric(metric, runs)
        self._models = [*(other for other in self._models if other is not runs), runs]
        if len(self._models) > MOST_MODELS:
            oldest = self._models.pop(0)
            self._runs_of = {model: own for model, own in self._runs_of.items() if own is not oldest}

    def _show(self, metric: Metric) -> None:
        """Neither an evaluation nor a typo takes the place of a model's curve."""
        if isinstance(self._by_name.get(metric.name), WholeMetric) and not isinstance(metric, WholeMetric):
            self._strays._by_name[metric.name] = metric
        else:
            self._by_name[metric.name] = metric
            self._strays._by_name.pop(metric.name, None)

    def _held(self) -> set[Origin]:
        latest = [metric for metric in self._by_name.values() if isinstance(metric, WholeMetric)]
        models = {id(runs): runs for runs in [*self._models, *(metric._runs for metric in latest)]}
        return {run.origin for runs in models.values() for run in runs.values()}


class WholeMetric(Metric):
    """One name's points in a run, after those of the earlier runs of its model.

    Steps that were counted go on from where the last run's ended. Steps that were given stay.
    """

    def __init__(self, last: LoggedMetric, runs: Mapping[str, RunMetrics]) -> None:
        super().__init__(last.name, last._world_size)
        self._last, self._runs = last, runs

    def _by_rank(self) -> Mapping[int, Trace]:
        traces, end = defaultdict(list), -1
        for part, _ in self._parts():
            shift = 0 if part._is_numbered else end + 1
            for rank, (steps, values) in part._by_rank().items():
                traces[rank].append((steps + shift, values))
                end = max(end, int(steps.max()) + shift)
        return {rank: series.joined(traces[rank]) for rank in sorted(traces)}

    def _curves(self) -> Curves:
        runs: list[Curves] = []
        end = -1
        for part, redrawn in self._parts():
            curves = _with_its_past(part, redrawn)
            first, last = curves.extent()
            is_counted = not part._is_numbered or (curves.restarts and runs)
            shift = max(0, end + 1 - first) if is_counted else 0
            runs.append(curves.shifted(shift))
            end = max(end, last + shift)
        return dataclasses.replace(runs[-1], earlier=tuple(runs[:-1]))

    def _continues(self, earlier: Metric) -> bool:
        return any(run.logged.get(self.name) is earlier for run in list(self._runs.values()))

    def _parts(self) -> list[tuple[LoggedMetric, list[LoggedMetric]]]:
        """Each that counts, with the earlier runs of the same job, whose steps it has logged again."""
        earlier = []
        for run in list(self._runs.values()):
            if run.origin is self._last._origin:
                break
            if self.name in run.logged:
                earlier.append(run.logged[self.name])
        parts: dict[object, tuple[LoggedMetric, list[LoggedMetric]]] = {}
        for part in [*earlier, self._last]:
            key = part._job.folder if part._job else part
            before = parts.pop(key, None)
            parts[key] = part, [*before[1], before[0]] if before else []
        return list(parts.values())


def is_same_curve(one: Metric, other: Metric) -> bool:
    def parts(metric: Metric) -> Sequence[Metric]:
        return [part for part, _ in metric._parts()] if isinstance(metric, WholeMetric) else [metric]

    return parts(one) == parts(other)


def _with_its_past(part: LoggedMetric, redrawn: Sequence[LoggedMetric]) -> Curves:
    """A job's file has only the mean, so the ranks' own values and the earlier resumes come from its earlier runs."""
    own: dict[int, list[Trace]] = defaultdict(list)
    resumes: list[int] = []
    for run in [*redrawn, part]:
        if run._job:
            step = run._job.step
            resumes = [*(earlier for earlier in resumes if earlier < step), step]
            for traces in own.values():
                traces[:] = [(steps[steps <= step], values[steps <= step]) for steps, values in traces]
            for rank, trace in run._own_values().items():
                own[rank].append(trace)
    joined = {rank: series.joined(own[rank]) for rank in sorted(own)}
    curves = part._curves({rank: trace for rank, trace in joined.items() if len(trace[0])})
    return dataclasses.replace(curves, resumes=tuple(filter(None, resumes)))
