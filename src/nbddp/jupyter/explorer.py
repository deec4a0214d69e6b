"""``%ddp_plot``: a close look at a model's curve, or at several runs' side by side."""

import dataclasses
import html
from collections import deque
from collections.abc import Sequence
from typing import Any

import ipywidgets

from nbddp import _ipywidgets
from nbddp.charts import lines
from nbddp.charts.data import Comparison, Curves
from nbddp.charts.figure import LARGE, LivePicture
from nbddp.charts.look import Look
from nbddp.errors import UsageError
from nbddp.jupyter import pictures
from nbddp.jupyter.controls import TIGHT, LookControls, row_of
from nbddp.jupyter.slot import Slot
from nbddp.results.history import History, is_same_curve
from nbddp.results.metrics import Metric, Metrics, Runs, refuse_empty

_MOST_OPEN = 10
_open: deque[ipywidgets.Widget] = deque()
_ALL = "all"


class Sources:
    """What ``%ddp_plot [METRIC] [NAME...]`` can show: the runs named, or else the history and all named runs."""

    def __init__(self, history: History, runs: Runs, words: Sequence[str]) -> None:
        self._history, self._runs = history, runs
        self._known: dict[Metric, Curves] = {}
        everything = [history, *runs.values()]
        if not any(everything):
            raise UsageError(
                "Nothing has been logged yet. Call nbddp.log(loss=loss) on the ranks. To compare runs, give each a "
                "%%ddp --name NAME"
            )
        is_run = bool(words) and words[0] in runs and not any(words[0] in metrics for metrics in everything)
        self._names = list(words if is_run else words[1:])
        holders: list[Metrics] = [runs[name] for name in self._names if name in runs] or everything
        self.metrics = list(dict.fromkeys(name for metrics in holders for name in metrics))
        latest = [name for name in history._latest_names if name in self.metrics] or self.metrics or ["loss"]
        self.first = words[0] if words and not is_run else "loss" if "loss" in latest else latest[0]
        for name in (name for name in self._names if name not in runs and name in history):
            raise UsageError(f"%ddp_plot shows one metric at a time, and {name} is a second. Choose it in the menu.")
        if self._names:
            runs._having(self.first, self._names)
        elif self.first not in self.metrics:
            raise UsageError(f"The runs have no metric {self.first}. They logged {', '.join(self.metrics)}.")

    def of(self, metric: str) -> dict[str, Metrics]:
        """By the label of each. The history is left out where it would only repeat a named run."""
        named = {name: self._runs[name] for name in self._names or self._runs if metric in self._runs[name]}
        if self._names or metric not in self._history:
            return named
        others = {"history": self._history, "last run": self._history._strays}
        for label, metrics in others.items():
            if metric in metrics and not any(
                is_same_curve(own._whole(metric), metrics[metric]) for own in named.values()
            ):
                named[f"({label})" if label in named else label] = metrics
        return named

    def data(self, metric: str, label: str | None = None) -> Curves | Comparison:
        sources = self.of(metric)
        if label is not None or len(sources) == 1:
            return self._curves(sources[next(iter(sources)) if label is None else label]._whole(metric))
        return Comparison(metric, {name: self._curves(metrics._whole(metric)) for name, metrics in sources.items()})

    def _curves(self, metric: Metric) -> Curves:
        """The same object for as long as no point has come, since that remembers its means."""
        curves, known = metric._curves(), self._known.get(metric)
        if known is None or known.points != curves.points:
            self._known = {own: kept for own, kept in self._known.items() if own.name == metric.name} | {metric: curves}
        return self._known[metric]


def explore(sources: Sources, look: Look, widgets: bool) -> None:
    data = sources.data(sources.first)
    refuse_empty([data], look)
    if widgets:
        Explorer(sources, data, look)
    else:
        Slot().show(*pictures.output_of([LivePicture(LARGE).draw(data, look, final=True)]))


class Explorer:
    """Shows itself in the cell that makes it. The saved notebook has the picture that was drawn last."""

    def __init__(self, sources: Sources, data: Curves | Comparison, look: Look) -> None:
        self._sources, self._picture, self._is_redrawing = sources, LivePicture(LARGE), False
        narrow = {"style": TIGHT, "layout": {"width": "260px"}}
        wide = {"style": TIGHT, "layout": {"width": "100%", "max_width": f"{LARGE[0]}px", "margin": "2px 0"}}
        self._metric = ipywidgets.Dropdown(options=sources.metrics, value=sources.first, description="Metric", **narrow)
        self._run = ipywidgets.Dropdown(description="Runs", **narrow)
        self._looks = LookControls(look)
        self._steps = ipywidgets.IntRangeSlider(description="Steps", continuous_update=False, **wide)
        self._at = ipywidgets.IntSlider(description="At step", continuous_update=False, **wide)
        self._image, self._values = pictures.new_image(b""), ipywidgets.HTML()
        self._offer_runs()
        self._offer_steps(data)
        first, last = lines.window(data, look)
        self._steps.value = int(first), int(last)
        self._at.value, self._has_cursor = int(last), False

        self._stand_in = pictures.StandIn(Slot())
        rows = [row_of([self._metric, self._run]), row_of(self._looks.inputs), self._steps, self._at]
        whole = ipywidgets.VBox([self._stand_in.hider, *rows, self._image, self._values])
        self._draw(data)
        Slot().show(*_ipywidgets.output_of(whole, "With a kernel, %ddp_plot has controls here."))
        for widget in (self._metric, self._run, self._steps, self._at, *self._looks.inputs):
            widget.observe(self._on_change, "value")
        _open.append(whole)
        if len(_open) > _MOST_OPEN:
            _ipywidgets.close(_open.popleft())

    def _on_change(self, change: Any) -> None:
        if self._is_redrawing:  # one control has moved another
            return
        self._is_redrawing = True
        try:
            self._has_cursor |= change["owner"] is self._at
            self._offer_runs()
            data = self._sources.data(self._metric.value, self._run.value[0] if self._run.value else None)
            self._offer_steps(data)
            self._draw(data)
        finally:
            self._is_redrawing = False

    def _offer_runs(self) -> None:
        labels, chosen = list(self._sources.of(self._metric.value)), self._run.value
        options = ((_ALL, ()), *((label, (label,)) for label in labels))
        if options != self._run.options:
            self._run.options = options
            self._run.value = chosen if chosen and chosen[0] in labels else ()
        self._run.layout.display = None if len(labels) > 1 else "none"

    def _offer_steps(self, data: Curves | Comparison) -> None:
        """An end that was at its limit follows that, as the curve grows or another is chosen."""
        (first, last), (low, high), steps = data.extent(), self._steps.value, self._steps
        if (first, last) != (steps.min, steps.max):
            low, high = first if low == steps.min else low, last if high == steps.max else high
            for slider in (steps, self._at):
                slider.max = max(slider.max, last)
                slider.min, slider.max = first, last
            steps.value = (low, high) if low <= high and low <= last and first <= high else (first, last)

    def _draw(self, data: Curves | Comparison) -> None:
        first, last = self._steps.value
        self._at.value = min(max(self._at.value, first), last)
        look = dataclasses.replace(self._looks.look(), steps=(first, last))
        step, values = lines.values_at(data, look, self._at.value)
        picture = self._picture.draw(data, dataclasses.replace(look, cursor=step if self._has_cursor else None), True)
        pictures.show_in(self._image, picture)
        self._values.value = _table(step, values)
        self._stand_in.show([picture], "")


def _table(step: int, values: dict[str, float]) -> str:
    cells = (f"<div><b>{html.escape(label)}</b> {value!r}</div>" for label, value in values.items())
    style = f"display: flex; flex-wrap: wrap; gap: 0 18px; max-width: {LARGE[0]}px; font-size: 12px; line-height: 1.5"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">At step {step:,}: {"".join(cells)}</div>'
