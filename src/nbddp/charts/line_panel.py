"""The panel of a logged metric."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.ticker import FuncFormatter, Locator, LogLocator, MaxNLocator
from matplotlib.transforms import offset_copy

from nbddp.charts.lines import MOST_LINES, Line, LineChart
from nbddp.charts.panel import (
    CHARACTER_PX,
    DPI,
    INK,
    LARGEST,
    LEFT_PX,
    RANK_COLOURS,
    RIGHT_PX,
    TICKS_PX,
    Panel,
    plain_text,
    rank_colour,
)
from nbddp.charts.series import Trace

_STYLES: dict[str, dict[str, Any]] = {
    "rank": {"linewidth": 1.0, "alpha": 0.9, "zorder": 3},
    "mean": {"linewidth": 2.6, "alpha": 0.45, "zorder": 2.5, "color": INK},
    "part": {"linewidth": 0.8, "alpha": 0.45, "zorder": 2.5},
    "main": {"linewidth": 1.4, "zorder": 3, "color": INK},
    "run": {"linewidth": 1.4, "zorder": 3},
}
_MOST_MARKS = 100
_HANDLE_PX = 34


class _LogTicks(LogLocator):
    """Powers of ten, or ordinary round numbers where the values span too little for those."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        if vmax > 100 * vmin:
            return LogLocator(numticks=5).tick_values(vmin, vmax)
        return (LogLocator(subs=(1, 2, 5), numticks=9) if vmax > 6 * vmin else MaxNLocator(4)).tick_values(vmin, vmax)


class _StepTicks(Locator):
    """As many as there is room to write in full, and none that would run over the picture's edge."""

    def __init__(self, axis_px: int) -> None:
        self._axis_px = axis_px

    def __call__(self) -> Any:
        assert self.axis is not None
        first, last = self.axis.get_view_interval()
        label_px = 7 * max(len(f"{end:,.0f}") for end in (first, last))
        bins = max(1, min(5, self._axis_px // (label_px + 16)))
        ticks = np.array(MaxNLocator(bins, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]).tick_values(first, last))
        return ticks[(last - ticks) / (last - first) * self._axis_px + RIGHT_PX >= label_px / 2]


class LinePanel(Panel):
    """Draws a ``LineChart``."""

    _WARNING_UP_PX = -14  # the caption leaves no room for it

    def __init__(self, axes: Axes, data: LineChart, width_px: int) -> None:
        super().__init__(axes, data, width_px)
        self._style_value_axis()
        if data.log_scale:
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.6g}"))
            axes.yaxis.set_major_locator(_LogTicks())
            axes.minorticks_off()
        axes.xaxis.set_major_locator(_StepTicks(width_px - LEFT_PX - RIGHT_PX))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{round(step):,}"))
        self._band = Polygon(np.zeros((1, 2)), color=RANK_COLOURS[4], alpha=0.35, linewidth=0.6)
        bands = [axes.add_artist(self._band)] if data.band else []
        self._lines = [axes.plot([], [], label=line.label, **_style_of(line, data))[0] for line in data.lines]
        self._raw = {
            at: axes.plot([], [], color=self._lines[at].get_color(), linewidth=0.7, alpha=0.2, zorder=2)[0]
            for at, line in enumerate(data.lines)
            if line.raw
        }
        self._marked: dict[str, tuple[tuple[int, ...], LineCollection]] = {}
        self.moving += [*bands, *self._lines, *self._raw.values()]
        self._add_legend([*bands, *self._lines], data)

    @classmethod
    def legend_rows(cls, data: LineChart, width_px: int) -> int:
        labels = _labels(data)
        return -(-len(labels) // _columns(labels, width_px))

    @classmethod
    def layout(cls, data: LineChart) -> Hashable:
        return tuple(_labels(data)), tuple((line.role, line.raw is None) for line in data.lines), data.log_scale

    def _add_legend(self, handles: Sequence[Any], data: LineChart) -> None:
        labels = [plain_text(label, len(label)) for label in _labels(data)]
        below = offset_copy(self.axes.transAxes, self.axes.get_figure(root=True), y=-TICKS_PX / DPI)
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": below}
        spacing: dict[str, Any] = {"handlelength": 1.1, "handletextpad": 0.5, "columnspacing": 1.2, "labelspacing": 0.3}
        spacing |= {"borderaxespad": 0, "borderpad": 0, "ncols": _columns(labels, self._width_px)}
        legend = self.axes.legend(handles, labels, frameon=False, fontsize=8, labelcolor=INK, **place, **spacing)
        for handle in legend.get_lines():
            handle.set_linewidth(2.5 if handle.get_linestyle() == "-" else 1.2)
        for text in legend.get_texts():
            text.set(parse_math=False, usetex=False)

    def _show(self, data: LineChart, final: bool) -> bool:
        for at, line in enumerate(data.lines):
            _set(self._lines[at], line.trace)
            if line.raw:
                _set(self._raw[at], line.raw)
        has_moved = self._fit_values(data.in_view, tight=final, shrink=True)
        if data.band:
            outline = np.concatenate([np.column_stack(data.band[1]), np.column_stack(data.band[2])[::-1]])
            outline = outline[np.isfinite(outline[:, 1])]
            outline[:, 1] = outline[:, 1].clip(*self.axes.get_ylim())  # on a log scale, 0 would tear it
            self._band.set_xy(outline if len(outline) else [[0, 1]])
        changes = [
            has_moved,
            self._fit_steps(*data.steps, final),
            self._mark("live cells", data.marks, linestyles=":", linewidths=0.9),
            self._mark("starts", data.starts, alpha=0.4, linewidths=0.8),
            self._mark("cursor", () if data.cursor is None else (data.cursor,), linestyles="--", linewidths=0.9),
        ]
        return any(changes)

    def _mark(self, kind: str, steps: tuple[int, ...], **style: Any) -> bool:
        left, right = self.axes.get_xlim()
        steps = tuple(step for step in steps if left <= step <= right)[-_MOST_MARKS:]
        shown, marks = self._marked.get(kind, ((), None))
        if steps == shown:
            return False
        if marks is None:
            marks = LineCollection([], colors=INK, transform=self.axes.get_xaxis_transform(), label=kind, **style)
            self.axes.add_collection(marks, autolim=False)
        marks.set_segments([[(step, 0), (step, 1)] for step in steps])
        self._marked[kind] = steps, marks
        return True

    def _fit_steps(self, first: float, last: float, tight: bool) -> bool:
        left, right = self.axes.get_xlim()
        if left <= first and last <= right and not tight and not self.axes.get_autoscalex_on():
            return False
        span = max(last - first, 1) if tight else max(1.6 * (last - first), 10)
        self.axes.set_xlim(first - span / 100, first + span * 1.01)
        return True


def _labels(data: LineChart) -> list[str]:
    return [*(data.band[:1] if data.band else ()), *(line.label for line in data.lines)]


def _columns(labels: Sequence[str], width_px: int) -> int:
    widths = [_HANDLE_PX + CHARACTER_PX * len(label) for label in labels]
    room_px = width_px - LEFT_PX + _HANDLE_PX / 2  # the last column needs no gap after it
    return len(labels) if sum(widths) <= room_px else max(1, int(room_px // (1.1 * max(widths))))


def _style_of(line: Line, data: LineChart) -> dict[str, Any]:
    style = {"color": rank_colour(line.number), **_STYLES[line.role]}
    if line.role == "run":
        style["linestyle"] = ("-", "--", ":")[line.number // MOST_LINES % 3]
    elif line.role == "main" and (data.band or len(data.lines) == 1):
        style["color"] = RANK_COLOURS[0]
    return style


def _set(line: Line2D, trace: Trace) -> None:
    """A point with no neighbour to be joined to would not show, so it gets a dot."""
    steps, values = trace
    shows = np.pad(np.isfinite(values), 1)
    dots = shows[1:-1] if len(steps) <= 20 else shows[1:-1] & ~shows[:-2] & ~shows[2:]
    values = np.where(np.isfinite(values), values.clip(-LARGEST, LARGEST), np.nan)
    line.set(data=(steps, values), marker="o" if dots.any() else "", markersize=3, markevery=np.flatnonzero(dots))
