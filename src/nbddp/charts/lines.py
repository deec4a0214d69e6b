"""From curves and the user's choices to the few hundred points and the words that a line panel draws."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nbddp.charts import series
from nbddp.charts.data import SEPARATOR, Comparison, Curves, caption
from nbddp.charts.labels import shortened_apart
from nbddp.charts.look import Look
from nbddp.charts.series import Trace, Values
from nbddp.wording import count, numeral

MOST_LINES = 8
_BUCKETS = 200
_LONGEST_RUN_NAME = 56
_NOTHING: Trace = np.empty(0, np.int64), np.empty(0)

Role = Literal["rank", "mean", "part", "main", "run"]
"""A rank and, behind it, the ranks' mean; a rank behind a ``main`` line, which is a mean; or a run among others."""


@dataclass(frozen=True)
class Line:
    """One line of a chart, thinned. If it is smoothed, ``raw`` is drawn faintly beside it."""

    label: str
    role: Role
    number: int
    """The rank, or the run's place, which gives it its colour."""
    trace: Trace
    raw: Trace | None = None


@dataclass(frozen=True)
class LineChart:
    """All that a ``LinePanel`` shows."""

    name: str
    lines: Sequence[Line]
    steps: tuple[float, float]
    caption: str
    warning_text: str
    notes: tuple[str, ...]
    """Each way in which it is not simply all that was logged."""
    in_view: Sequence[Values]
    """What the value axis must have room for."""
    log_scale: bool
    band: tuple[str, Trace, Trace] | None = None
    marks: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    cursor: int | None = None

    def warning(self) -> str:
        return self.warning_text

    def summary(self) -> str:
        return SEPARATOR.join(filter(None, [f"{self.name}: {self.caption}", self.warning_text, *self.notes]))


def window(data: Curves | Comparison, look: Look) -> tuple[float, float]:
    """The first and the last step to show. Negative ones count from the end, unless such steps were logged."""
    first, last = data.extent()
    low, high = (end + last + 1 if end < 0 <= first else end for end in look.steps)
    return min(max(low, first), last + 1), max(min(high, last), first - 1)


def chart_of(data: Curves | Comparison, look: Look) -> LineChart:
    look = dataclasses.replace(look, steps=window(data, look))
    chart = _of_one(data, look) if isinstance(data, Curves) else _of_several(data, look)
    runs = data.runs if isinstance(data, Curves) else [run for curves in data.runs.values() for run in curves.runs]
    notes = [f"smoothed over {look.width} values; the raw ones are faint"] if look.width > 1 else []
    notes.append(look.note_on_ranks(data.ranks))
    if any(run.restarts for run in runs):
        notes.append("the logged steps start again, and are counted on here")
    values = np.concatenate([_NOTHING[1], *chart.in_view])
    log_scale = look.log_scale and bool((values > 0).any())
    if look.log_scale and (values <= 0).any():
        notes.append(
            "the log scale leaves out values of 0 or less" if log_scale else "no log scale: nothing is above 0"
        )
    return dataclasses.replace(chart, notes=tuple(filter(None, [*notes, *chart.notes])), log_scale=log_scale)


def values_at(data: Curves | Comparison, look: Look, step: int) -> tuple[int, dict[str, float]]:
    """The logged step that is nearest to this one, and each line's value there, as it was logged."""
    if isinstance(data, Comparison):
        traces = {name: _mean(curves, look) for name, curves in data.runs.items()}
    else:
        traces = {f"rank {rank}": _own(data, rank) for rank in _chosen(data, look)}
        traces |= {"mean": _mean(data, look)} if len(traces) != 1 or _is_of_job(data, look) else {}
    # Of a step that was logged twice, the later counts.
    places = {label: len(steps) - 1 - np.abs(steps[::-1] - step).argmin() for label, (steps, _) in traces.items()}
    nearest = min((traces[label][0][at] for label, at in places.items()), key=lambda found: abs(found - step))
    found = {label: float(traces[label][1][at]) for label, at in places.items() if traces[label][0][at] == nearest}
    return int(nearest), found


def _of_one(curves: Curves, look: Look) -> LineChart:
    ranks, is_of_job = _chosen(curves, look), _is_of_job(curves, look)
    lines, band = [], None
    if len(ranks) > MOST_LINES:
        spreads = [series.spread(traces) for run in curves.runs if (traces := [*look.choose(run.by_rank).values()])]
        edges = [(each.steps, each.least) for each in spreads], [(each.steps, each.greatest) for each in spreads]
        least, greatest = (_thinned(_within(series.joined(edge), look)) for edge in edges)
        band = f"min to max of {len(ranks)} ranks", least, greatest
    else:
        for rank in ranks:
            label = f"rank {rank}" if len(ranks) <= 4 else str(rank)
            lines.append(_line(label, "part" if is_of_job else "rank", rank, _own(curves, rank), look))
    if is_of_job or len(ranks) > 1:
        lines.append(_line("mean", "main" if is_of_job or band else "mean", 0, _mean(curves, look), look))
    starts = [int(min(steps[0] for steps, _ in run.traces)) for run in curves.runs]
    drawn = [*(line.raw or line.trace for line in lines), *(band[1:] if band else ())]
    in_view, notes = _without_diverged_runs(drawn, starts)
    return LineChart(
        curves.name,
        lines,
        look.steps,
        _caption(curves, look),
        curves.warning(),
        notes,
        in_view,
        look.log_scale,
        band,
        tuple(step for run in curves.runs for step in run.marks),
        (*starts[1:], *(step for run in curves.runs for step in run.resumes)),
        look.cursor,
    )


def _of_several(comparison: Comparison, look: Look) -> LineChart:
    labels = shortened_apart(list(comparison.runs), _LONGEST_RUN_NAME)
    runs = dict(zip(labels, comparison.runs.values(), strict=True))
    lines = [_line(label, "run", n, _mean(curves, look), look) for n, (label, curves) in enumerate(runs.items())]
    drawn = [(line.raw or line.trace)[1] for line in lines]
    beyond = series.diverged(drawn)
    notes = tuple(f"{labels[number]} leaves the chart, and reaches {_peak(drawn[number])}" for number in beyond)
    in_view = [values for number, values in enumerate(drawn) if number not in beyond]
    spoilt = [f"{label}: {curves.warning()}" for label, curves in runs.items() if curves.warning()]
    warning = spoilt[0] + (f", and {count(len(spoilt) - 1, 'more run')}" if spoilt[1:] else "") if spoilt else ""
    title = "mean over ranks, by step"
    return LineChart(
        comparison.name, lines, look.steps, title, warning, notes, in_view, look.log_scale, cursor=look.cursor
    )


def _without_diverged_runs(drawn: Sequence[Trace], starts: Sequence[int]) -> tuple[list[Values], tuple[str, ...]]:
    """The latest run is always in view, however it goes."""
    steps, values = series.joined([_NOTHING, *drawn])
    if len(starts) == 1 or sorted(starts) != starts:
        return [values], ()
    order = np.argsort(steps, kind="stable")
    runs = np.split(values[order], np.searchsorted(steps[order], starts[1:]))
    beyond = [number for number in series.diverged(runs) if number < len(runs) - 1]
    notes = tuple(f"the run from step {starts[n]:,} leaves the chart, and reaches {_peak(runs[n])}" for n in beyond)
    return [own for number, own in enumerate(runs) if number not in beyond], notes


def _peak(values: Values) -> str:
    return numeral(max(values[np.isfinite(values)], key=abs), 3)


def _chosen(curves: Curves, look: Look) -> list[int]:
    return list(look.choose(dict.fromkeys(curves.ranks)))


def _is_of_job(curves: Curves, look: Look) -> bool:
    """A job's mean is of all ranks, so it is left out when only some are asked for."""
    return any(run.mean for run in curves.runs) and _chosen(curves, look) == curves.ranks


def _own(curves: Curves, rank: int) -> Trace:
    return series.joined([run.by_rank[rank] for run in curves.runs if rank in run.by_rank])


def _logged(curves: Curves, look: Look) -> list[Sequence[Trace]]:
    """For each run that has any, the traces of which the mean is taken."""
    ranks, is_of_job = _chosen(curves, look), _is_of_job(curves, look)
    runs = [run.traces if is_of_job else [run.by_rank[r] for r in ranks if r in run.by_rank] for run in curves.runs]
    return [traces for traces in runs if traces]


def _mean(curves: Curves, look: Look) -> Trace:
    return series.joined([series.mean(own) for own in _logged(curves, look)])


def _caption(curves: Curves, look: Look) -> str:
    steps_per_s = curves.steps_per_s if look.steps[1] == curves.extent()[1] else None
    for traces in reversed(_logged(curves, look)):
        if shown := [own for trace in traces if len((own := _within(trace, look))[0])]:
            return caption(shown, steps_per_s)
    return "nothing was logged at these steps"


def _line(label: str, role: Role, number: int, trace: Trace, look: Look) -> Line:
    raw = _within(trace, look)
    if look.width == 1 or not len(raw[0]):
        return Line(label, role, number, _thinned(raw))
    inside = _inside(trace, look)
    needed = slice(max(0, int(inside.argmax()) - look.width), len(inside) - int(inside[::-1].argmax()))
    smoothed = _within((trace[0][needed], series.smooth(trace[1][needed], look.width)), look)
    return Line(label, role, number, _thinned(smoothed), _thinned(raw))


def _inside(trace: Trace, look: Look) -> NDArray[np.bool_]:
    return (trace[0] >= int(look.steps[0])) & (trace[0] <= int(look.steps[1]))


def _within(trace: Trace, look: Look) -> Trace:
    inside = _inside(trace, look)
    return trace if inside.all() else (trace[0][inside], trace[1][inside])


def _thinned(trace: Trace) -> Trace:
    """With a gap wherever the steps go back."""
    steps, values = series.thin(*trace, _BUCKETS)
    back = np.flatnonzero(steps[1:] < steps[:-1]) + 1
    return np.insert(steps, back, steps[back]), np.insert(values, back, np.nan)
