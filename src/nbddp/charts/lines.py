"""From curves and the user's choices to the few hundred points and the words that a line panel draws."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nbddp.charts import series
from nbddp.charts.data import SEPARATOR, Comparison, Curves, caption, first_bad
from nbddp.charts.labels import shortened_apart
from nbddp.charts.look import Look
from nbddp.charts.series import Trace, Values
from nbddp.wording import count, numeral

MOST_LINES = 8
_BUCKETS = 200
_LONGEST_RUN_NAME = 56
_LOSS = re.compile(r"loss|err|mse|mae|nll|ppl|perplex|norm|dist", re.IGNORECASE)
_FAR_ON_LOG_SCALE = 1e4
_NOTHING: Trace = np.empty(0, np.int64), np.empty(0)

Role = Literal["rank", "mean", "part", "main", "run"]
"""A rank and, behind it, the ranks' mean; a rank behind a ``main`` line, which is a mean; or a run among others."""


@dataclass(frozen=True)
class Line:
    """One line of a chart, thinned. ``raw`` is drawn faintly, if it is smoothed or steps were done again."""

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
    if any(line.raw and not series.is_ascending(line.raw[0]) for line in chart.lines):
        notes.append("where steps were logged again, the earlier values are faint")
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
        traces = {name: _mean(curves, look) for name, curves in _with_chosen_ranks(data, look).items()}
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
    in_view, notes = _without_diverged_runs(curves.name, drawn, starts, look)
    return LineChart(
        curves.name,
        lines,
        look.steps,
        _caption(curves, look),
        _warning(curves, ranks, look),
        notes,
        in_view,
        look.log_scale,
        band,
        tuple(step for run in curves.runs for step in run.marks),
        (*starts[1:], *(step for run in curves.runs for step in run.resumes)),
        look.cursor,
    )


def _of_several(comparison: Comparison, look: Look) -> LineChart:
    names = list(comparison.runs)
    labels = dict(zip(names, shortened_apart(names, _LONGEST_RUN_NAME), strict=True))
    shown = _with_chosen_ranks(comparison, look)
    runs = {labels[name]: curves for name, curves in shown.items()}
    lines = [_line(labels[name], "run", names.index(name), _mean(own, look), look) for name, own in shown.items()]
    drawn = [(line.raw or line.trace)[1] for line in lines]
    wholes = [series.thin(*_mean(curves, look), _BUCKETS)[1] for curves in runs.values()]
    beyond = _beyond_view(comparison.name, wholes, drawn, look)
    notes = tuple(f"{lines[n].label} leaves the chart, and reaches {_peak(drawn[n])}" for n in beyond)
    notes += tuple(f"{labels[name]} has none of those ranks" for name in names if name not in shown)
    in_view = [values for number, values in enumerate(drawn) if number not in beyond]
    spoilt = [f"{label}: {curves.warning()}" for label, curves in runs.items() if curves.warning()]
    warning = spoilt[0] + (f", and {count(len(spoilt) - 1, 'more run')}" if spoilt[1:] else "") if spoilt else ""
    title = "mean over ranks, by step"
    return LineChart(
        comparison.name, lines, look.steps, title, warning, notes, in_view, look.log_scale, cursor=look.cursor
    )


def _with_chosen_ranks(comparison: Comparison, look: Look) -> Mapping[str, Curves]:
    return {name: own for name, own in comparison.runs.items() if look.ranks & set(own.ranks)} or comparison.runs


def _beyond_view(name: str, wholes: Sequence[Values], shown: Sequence[Values], look: Look) -> list[int]:
    """The runs that have diverged, going by their whole curves, and that are far from the others at these steps."""
    diverged = series.diverged(wholes, is_loss=bool(_LOSS.search(name)))
    scale = max((abs(series.peak(own)) for number, own in enumerate(shown) if number not in diverged), default=0)
    far = _FAR_ON_LOG_SCALE if look.log_scale else 4
    return [number for number in diverged if scale and abs(series.peak(shown[number])) / far > scale]


def _warning(curves: Curves, ranks: Sequence[int], look: Look) -> str:
    """In a range of steps, of the first that is in it."""
    if look.steps != curves.extent():
        shown = {rank: _within(_own(curves, rank), look) for rank in ranks}
        return str(first_bad(shown, None) or curves.warning())
    return curves.warning()


def _without_diverged_runs(
    name: str, drawn: Sequence[Trace], starts: Sequence[int], look: Look
) -> tuple[list[Values], tuple[str, ...]]:
    """The latest run is always in view, however it goes."""
    steps, values = series.joined([_NOTHING, *drawn])
    if len(starts) == 1 or sorted(set(starts)) != starts:
        return [values], ()
    order = np.argsort(steps, kind="stable")
    runs = np.split(values[order], np.searchsorted(steps[order], starts[1:]))
    beyond = [number for number in _beyond_view(name, runs, runs, look) if number < len(runs) - 1]
    notes = tuple(f"the run from step {starts[n]:,} leaves the chart, and reaches {_peak(runs[n])}" for n in beyond)
    return [own for number, own in enumerate(runs) if number not in beyond], notes


def _peak(values: Values) -> str:
    return numeral(series.peak(values), 3)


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
    if (ranks := tuple(_chosen(curves, look))) not in curves.means:
        curves.means.clear()
        curves.means[ranks] = series.joined([series.mean(own) for own in _logged(curves, look)])
    return curves.means[ranks]


def _caption(curves: Curves, look: Look) -> str:
    steps_per_s = curves.steps_per_s if look.steps[1] == curves.extent()[1] else None
    for traces in reversed(_logged(curves, look)):
        if shown := [own for trace in traces if len((own := _within(trace, look))[0])]:
            return caption(shown, steps_per_s)
    return "nothing was logged at these steps"


def _line(label: str, role: Role, number: int, trace: Trace, look: Look) -> Line:
    raw = shown = _within(trace, look)
    if not series.is_ascending(trace[0]):
        stands = series.standing(trace[0])
        trace = trace[0][stands], trace[1][stands]
        shown = _within(trace, look)
    if look.width == 1 or not len(shown[0]):
        return Line(label, role, number, _thinned(shown), _thinned(raw) if len(raw[0]) > len(shown[0]) else None)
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
