"""The dashboard's controls, and its strip of ranks."""

import html
from collections.abc import Callable, Sequence

import ipywidgets

from nbddp import _ipykernel, _ipywidgets
from nbddp.charts.data import rate
from nbddp.charts.lines import MOST_LINES
from nbddp.charts.look import Look
from nbddp.charts.panel import ALARM, rank_colour
from nbddp.client.run import FollowedRun
from nbddp.errors import UsageError
from nbddp.results.timing import as_html, legend
from nbddp.wording import parse_ranges, ranges, size

TIGHT = {"description_width": "initial"}
_MOST_IN_STRIP = 16


class LookControls:
    """Smoothing, scale and ranks, as the dashboard and the explorer both have them."""

    def __init__(self, look: Look) -> None:
        self._smoothing = ipywidgets.FloatSlider(
            look.smoothing,
            min=0,
            max=max(0.99, look.smoothing),
            step=0.01,
            continuous_update=False,
            description="Smoothing",
            style=TIGHT,
            layout={"width": "270px"},
        )
        self._log_scale = ipywidgets.Checkbox(
            look.log_scale, description="Log scale", indent=False, layout={"width": "100px"}
        )
        self._ranks = ipywidgets.Text(
            ranges(look.ranks), description="Ranks", placeholder="all, or 0,2-3", style=TIGHT, layout={"width": "170px"}
        )
        self.inputs = [self._smoothing, self._log_scale, self._ranks]

    def look(self) -> Look:
        text, ranks, is_understood = self._ranks.value.strip(), frozenset[int](), True
        if text.lower() not in ("", "all"):
            try:
                ranks = frozenset(parse_ranges(text, "Ranks"))
            except UsageError:
                is_understood = False
        self._ranks.description = "Ranks" if is_understood else "Ranks? (all)"
        return Look(self._smoothing.value, self._log_scale.value, ranks)


class RunControls(LookControls):
    """With Stop. They are heard during a cell, where the kernel allows it."""

    def __init__(self, stop: Callable[[], None]) -> None:
        super().__init__(Look())
        self._stop = ipywidgets.Button(description="Stop", icon="stop", layout={"width": "80px"})
        self._stop.on_click(lambda _: stop())
        self.box = row_of([*self.inputs, self._stop])
        _ipykernel.hear_while_busy(widget.model_id for widget in self.box.children)

    def refresh(self, has_charts: bool) -> None:
        is_deaf = not _ipykernel.hears_now()
        for widget in self.box.children:
            widget.disabled = is_deaf
        for widget in self.inputs:
            widget.layout.display = None if has_charts else "none"

    def close(self) -> None:
        _ipykernel.forget(widget.model_id for widget in self.box.children)
        _ipywidgets.close(self.box)


def row_of(widgets: Sequence[ipywidgets.Widget]) -> ipywidgets.Box:
    return ipywidgets.Box(widgets, layout={"flex_flow": "row wrap", "grid_gap": "0 12px"})


def strip(run: FollowedRun, warnings: Sequence[str]) -> str:
    """A chip for each rank. Where there are too many, those that are not simply running come first."""
    rates, timing = run.metrics.steps_per_s(), run.moment.timing
    ranks = sorted(sorted(run.ranks, key=lambda rank: run.moment.state_of(rank) == "running")[:_MOST_IN_STRIP])
    chips = []
    for rank in ranks:
        facts = [run.moment.state_of(rank)]
        if rank in rates:
            facts.append(rate(rates[rank]))
        if vitals := run.moment.vitals.get(rank):
            facts.append(size(vitals.memory_bytes) if vitals.gpu_bytes is None else f"GPU {size(vitals.gpu_bytes)}")
            if vitals.gpu_percent is not None:
                facts.append(f"{vitals.gpu_percent}% busy")
        colour = rank_colour(rank) if len(run.ranks) <= MOST_LINES else "transparent"
        chips.append(
            f'<div style="border-left: 3px solid {colour}; padding-left: 6px"><b>rank {rank}</b> '
            f'<span style="opacity: 0.7">{html.escape(" · ".join(facts))}</span>'
            f"{timing.bar(rank, 6) if timing else ''}</div>"
        )
    if len(run.ranks) > len(ranks):
        chips.append(f"<div>and {len(run.ranks) - len(ranks)} more</div>")
    if timing:
        chips.append(f'<div style="grid-column: 1 / -1; opacity: 0.8">{legend()}</div>')
    if timing and timing.cause:
        chips.append(f'<div style="grid-column: 1 / -1; font-weight: 600">{as_html(timing.verdict)}</div>')
    chips += [f'<div style="grid-column: 1 / -1; color: {ALARM}">{html.escape(text)}</div>' for text in warnings]
    grid = "display: grid; grid-template-columns: repeat(auto-fill, minmax(290px, 1fr)); gap: 3px 12px"
    style = f"{grid}; max-width: 880px; font-size: 12px; line-height: 1.4"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(chips)}</div>'
