"""The dashboard's controls, and its strip of ranks."""

import html
from collections.abc import Callable

import ipywidgets

from nbddp import _ipykernel, _ipywidgets
from nbddp.charts.data import Look
from nbddp.charts.panels import ALARM, MOST_LINES, rank_colour
from nbddp.client.run import FollowedRun
from nbddp.errors import UsageError
from nbddp.results.timing import as_html, legend
from nbddp.wording import parse_ranges, size

_MOST_IN_STRIP = 16


class Controls:
    """Smoothing, scale, ranks and Stop. They are heard during a cell, where the kernel allows it."""

    def __init__(self, stop: Callable[[], None]) -> None:
        tight = {"description_width": "initial"}
        self._smoothing = ipywidgets.FloatSlider(
            0, min=0, max=0.99, step=0.01, description="Smoothing", style=tight, layout={"width": "270px"}
        )
        self._log_scale = ipywidgets.Checkbox(description="Log scale", indent=False, layout={"width": "100px"})
        self._shown = ipywidgets.Text(
            description="Ranks", placeholder="all, or 0,2-3", style=tight, layout={"width": "170px"}
        )
        button = ipywidgets.Button(description="Stop", icon="stop", layout={"width": "80px"})
        button.on_click(lambda _: stop())
        self._inputs = [self._smoothing, self._log_scale, self._shown, button]
        self.box = ipywidgets.Box(self._inputs, layout={"flex_flow": "row wrap", "grid_gap": "0 12px"})
        _ipykernel.hear_while_busy(widget.model_id for widget in self._inputs)

    def grey_out_if_unheard(self) -> None:
        is_deaf = not _ipykernel.hears_now()
        for widget in self._inputs:
            widget.disabled = is_deaf

    def look(self) -> Look:
        try:
            ranks = frozenset(parse_ranges(self._shown.value, "Ranks"))
        except UsageError:  # empty, "all", or half typed
            ranks = frozenset()
        return Look(self._smoothing.value, self._log_scale.value, ranks)

    def close(self) -> None:
        _ipykernel.forget(widget.model_id for widget in self._inputs)
        for widget in (*self._inputs, self.box):
            _ipywidgets.close(widget)


def strip(run: FollowedRun) -> str:
    """A chip for each rank. Where there are too many, those that are not simply running come first."""
    rates, timing = run.metrics.steps_per_s(), run.moment.timing
    ranks = sorted(sorted(run.ranks, key=lambda rank: run.moment.state_of(rank) == "running")[:_MOST_IN_STRIP])
    chips = []
    for rank in ranks:
        facts = [run.moment.state_of(rank)]
        if rank in rates:
            facts.append(f"{rates[rank]:,.0f} steps/s" if rates[rank] >= 10 else f"{rates[rank]:.2g} steps/s")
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
        chips.append(f'<div style="grid-column: 1 / -1; color: {ALARM}">{as_html(timing.verdict)}</div>')
    grid = "display: grid; grid-template-columns: repeat(auto-fill, minmax(290px, 1fr)); gap: 3px 12px"
    return f'<div style="{grid}; max-width: 880px; font-size: 12px; line-height: 1.4">{"".join(chips)}</div>'
