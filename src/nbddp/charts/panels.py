"""The panels. Each keeps apart what moves with every value from the axes and labels, which seldom change."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator

from nbddp.charts.data import Curves, Gathering, Values, brief, thin

# Okabe and Ito's colour-blind-safe palette, with a darker yellow, and a violet for its black, to show on any theme.
RANK_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#B8AD1E", "#8B6FD6")
INK = "#7d8590"
"""A grey that is legible on white and on black: pictures are transparent, since a kernel cannot know the theme."""
ALARM = "#e5484d"
MOST_LINES = len(RANK_COLOURS)
_BUCKETS = 200
_MOST_TABLE_ROWS = 10
_LARGEST = 1e150


def rank_colour(rank: int) -> str:
    return RANK_COLOURS[rank % MOST_LINES]


def plain_text(text: str, longest: int) -> str:
    # matplotlib warns of each character that its font lacks, and warnings cannot be silenced for one thread.
    known = get_font(findfont(FontProperties())).get_charmap()
    text = "".join(" " if not c.isprintable() else c if ord(c) in known else "?" for c in text[: longest + 1])
    return text if len(text) <= longest else text[: longest - 1] + "…"


class _LogTicks(LogLocator):
    """Powers of ten, or ordinary round numbers where the values span too little for those."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        return (LogLocator(numticks=5) if vmax > 30 * vmin else MaxNLocator(4)).tick_values(vmin, vmax)


class Panel(ABC):
    """The base of every chart in a figure: it draws the title, caption and warning, and fits the value axis."""

    def __init__(self, axes: Axes, data: Any) -> None:
        self.axes = axes
        axes.set_facecolor("none")
        axes.grid(False)
        axes.tick_params(colors=INK, labelsize=8, length=0)
        for side, spine in axes.spines.items():
            spine.set(visible=side == "bottom", color=INK, alpha=0.5)
        self._text(0, 1.17, plain_text(data.name, 44), size=11, weight="bold")
        self._caption = self._text(0, 1.055, "", size=8.5)
        self._warning = self._text(0.985, 0.9, "", size=9, weight="bold", color=ALARM, ha="right", zorder=10)
        self.moving: list[Artist] = [self._caption, self._warning]

    def update(self, data: Any, final: bool) -> bool:
        """Show ``data``. Returns whether anything but the ``moving`` artists has changed."""
        self._caption.set_text(data.caption())
        self._warning.set_text(data.warning())
        return self._show(data, final)

    @abstractmethod
    def _show(self, data: Any, final: bool) -> bool: ...

    def _text(self, x: float, y: float, text: str, **style: Any) -> Any:
        style = {"color": INK, "parse_math": False, "usetex": False, **style}
        return self.axes.text(x, y, text, transform=self.axes.transAxes, **style)

    def _style_value_axis(self) -> None:
        self.axes.grid(True, axis="y", color=INK, alpha=0.18, linewidth=0.7)
        self.axes.set_axisbelow(True)
        self.axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        self.axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.6g}"))

    def _fit_values(self, values: Iterable[Values], tight: bool, shrink: bool = False) -> bool:
        """Move the limits only when the values leave them, or dwindle, and then with room to spare."""
        finite = np.concatenate([v[np.isfinite(v)] for v in values]).clip(-_LARGEST, _LARGEST)
        bottom, top = self.axes.get_ylim()
        if logarithmic := self.axes.get_yscale() == "log":
            finite, bottom, top = np.log10(finite[finite > 0]), np.log10(bottom), np.log10(top)
        low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 1.0)
        inside = bottom <= low and high <= top and not self.axes.get_autoscaley_on()
        if inside and not tight and not (shrink and 0 < high - low < (top - bottom) / 4):
            return False
        room = max(high - low, abs(high) * 1e-4) * (0.06 if tight else 0.25) or 0.5
        if logarithmic:
            self.axes.set_ylim(10 ** max(low - room, -200), 10 ** min(high + room, 200))
        else:
            self.axes.set_ylim(low - (room if low < 0 or low > room else low + room / 8), high + room)
        return True


class LinePanel(Panel):
    """A line for each rank and one for their mean; or, for many ranks, the mean in a band from least to greatest."""

    _marked: frozenset[int] = frozenset()

    def __init__(self, axes: Axes, data: Curves) -> None:
        super().__init__(axes, data)
        self._style_value_axis()
        if data.log_scale:
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
            axes.yaxis.set_major_locator(_LogTicks())
            axes.minorticks_off()
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:,.0f}" if abs(x) < 1e6 else EngFormatter()(x)))
        self._lines: dict[int, Line2D] = {}
        self._band: Polygon | None = None
        if len(data.by_rank) > MOST_LINES:
            self._band = Polygon(np.zeros((1, 2)), color=RANK_COLOURS[4], alpha=0.35, linewidth=0.6)
            self._band.set_label(f"min to max of {len(data.by_rank)} ranks")
            self.moving.append(axes.add_patch(self._band))
        else:
            for rank in data.by_rank:
                label = f"rank {rank}" if len(data.by_rank) <= 4 else str(rank)
                (self._lines[rank],) = axes.plot([], [], color=rank_colour(rank), linewidth=1.0, alpha=0.9, label=label)
        self._mean = None
        if len(data.by_rank) > 1:
            colour = RANK_COLOURS[0] if self._band else INK
            (self._mean,) = axes.plot([], [], color=colour, linewidth=1.3, label="mean", zorder=3)
        self.moving += [*self._lines.values(), *filter(None, [self._mean])]
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0, -0.11), "borderaxespad": 0, "borderpad": 0}
        spacing: dict[str, Any] = {
            "ncols": MOST_LINES + 1,
            "handlelength": 1.1,
            "handletextpad": 0.5,
            "columnspacing": 1.2,
        }
        for handle in axes.legend(frameon=False, fontsize=8, labelcolor=INK, **place, **spacing).get_lines():
            handle.set_linewidth(2.5)

    def _show(self, data: Curves, final: bool) -> bool:
        drawn = [self._set(line, *data.by_rank[rank]) for rank, line in self._lines.items()]
        if self._mean is not None:
            steps, mean, least, greatest = data.spread()
            drawn.append(self._set(self._mean, steps, mean))
            if self._band is not None:
                edges = [thin(steps, edge, _BUCKETS) for edge in (least, greatest)]
                outline = np.concatenate([np.column_stack(edges[0]), np.column_stack(edges[1])[::-1]])
                self._band.set_xy(
                    outline[np.isfinite(outline[:, 1])] if np.isfinite(outline).all(1).any() else [[0, 0]]
                )
                drawn += edges
        moved = self._fit_values([values for _, values in drawn], tight=final) | self._mark(data.marks)
        return self._fit_steps(min(s.min() for s, _ in drawn), max(s.max() for s, _ in drawn), final) or moved

    def _mark(self, steps: tuple[int, ...]) -> bool:
        new, self._marked = set(steps) - self._marked, frozenset(steps)
        if new:
            across = self.axes.get_xaxis_transform()
            lines = [[(step, 0), (step, 1)] for step in new]
            marks = LineCollection(lines, colors=INK, linewidths=0.9, linestyles=":", transform=across)
            self.axes.add_collection(marks, autolim=False)
        return bool(new)

    def _set(self, line: Line2D, steps: Any, values: Values) -> tuple[Any, Values]:
        steps, values = thin(steps, values, _BUCKETS)
        line.set(data=(steps, values), marker="o" if len(steps) <= 20 else "", markersize=3)
        return steps, values

    def _fit_steps(self, first: float, last: float, tight: bool) -> bool:
        left, right = self.axes.get_xlim()
        if left <= first and last <= right and not tight and not self.axes.get_autoscalex_on():
            return False
        span = max(last - first, 1) if tight else max(1.6 * (last - first), 10)
        self.axes.set_xlim(first - span / 100, first + span * 1.01)
        return True


class ComparisonPanel(LinePanel):
    """A line for each run. ``data`` has the runs' means in the place of ranks' values."""

    def __init__(self, axes: Axes, data: Curves, names: Sequence[str]) -> None:
        Panel.__init__(self, axes, data)
        self._style_value_axis()
        self._mean = self._band = None
        self._lines = {}
        for index in data.by_rank:
            style = ("-", "--", ":")[index // MOST_LINES % 3]
            (self._lines[index],) = axes.plot([], [], style, color=rank_colour(index), linewidth=1.4)
        labels = [plain_text(name, 30) for name in names]
        legend = axes.legend(
            self._lines.values(),
            labels,
            frameon=False,
            fontsize=8,
            labelcolor=INK,
            loc="upper left",
            bbox_to_anchor=(1, 1),
        )
        for text in legend.get_texts():
            text.set(parse_math=False, usetex=False)
        self._caption.set_text("mean over ranks, by step")
        self._show(data, final=True)


class BarPanel(Panel):
    """Draws a ``Gathering`` of numbers as one bar for each rank."""

    def __init__(self, axes: Axes, data: Gathering) -> None:
        super().__init__(axes, data)
        self._style_value_axis()
        ranks, few = list(data.by_rank), len(data.by_rank) <= MOST_LINES
        self._bars: Any
        if few:
            self._bars = axes.bar(ranks, 0, width=0.62, color=list(map(rank_colour, ranks)))
            self._labels = [axes.text(rank, 0, "", color=INK, size=8, ha="center", va="bottom") for rank in ranks]
            axes.set_xticks(ranks, [f"rank {rank}" for rank in ranks])
            self.moving += [*self._bars, *self._labels]
        else:  # one artist, however many ranks
            self._bars = axes.stairs(
                np.zeros(len(ranks)), np.arange(len(ranks) + 1) - 0.5, fill=True, color=RANK_COLOURS[0]
            )
            self._labels = []
            _label_ranks(axes.xaxis, ranks)
            self.moving.append(self._bars)

    def _show(self, data: Gathering, final: bool) -> bool:
        values = np.array(list(data.by_rank.values()), dtype=float)
        heights = np.where(np.isfinite(values), values, 0).clip(-_LARGEST, _LARGEST)
        if self._labels:
            for bar, label, value, height in zip(self._bars, self._labels, values, heights, strict=True):
                bar.set_height(height)
                label.set(y=max(height, 0), text=f"{value:.3g}")
        else:
            self._bars.set_data(heights)
        headroom = (heights.max(initial=0) - heights.min(initial=0)) * 0.08
        return self._fit_values([heights, np.array([0, heights.max(initial=0) + headroom])], tight=final, shrink=True)


class HeatPanel(Panel):
    """Draws a ``Gathering`` of vectors as a heat map, with one row for each rank."""

    def __init__(self, axes: Axes, data: Gathering) -> None:
        super().__init__(axes, data)
        rows = self._rows(data)
        self._image = axes.imshow(rows, aspect="auto", interpolation="nearest", cmap=colormaps["viridis"])
        axes.spines["bottom"].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        _label_ranks(axes.yaxis, list(data.by_rank))
        self._scale = self._text(0, -0.2, "", size=8)
        self.moving += [self._image, self._scale]

    @staticmethod
    def _rows(data: Gathering) -> Values:
        vectors = [np.atleast_1d(value) for value in data.by_rank.values()]
        rows = np.full((len(vectors), max(map(len, vectors))), np.nan)
        for row, vector in zip(rows, vectors, strict=True):
            row[: len(vector)] = vector
        return rows

    def _show(self, data: Gathering, final: bool) -> bool:
        rows = self._rows(data)
        finite = rows[np.isfinite(rows)] if np.isfinite(rows).any() else np.zeros(1)
        self._image.set(data=rows, clim=(finite.min(), finite.max()))
        self._scale.set_text(f"dark {finite.min():.4g}  to  bright {finite.max():.4g}")
        return False


class TablePanel(Panel):
    """Shows a ``Gathering`` whose values are not all numbers, with one line of text for each rank."""

    def __init__(self, axes: Axes, data: Gathering) -> None:
        super().__init__(axes, data)
        axes.set_axis_off()
        ranks = list(data.by_rank)[:_MOST_TABLE_ROWS]
        self._cells = {}
        for row, rank in enumerate(ranks):
            y = 0.9 - row * min(0.14, 1.1 / len(ranks))
            self._text(0, y, f"rank {rank}", size=8.5, weight="bold", color=rank_colour(rank))
            self._cells[rank] = self._text(0.16, y, "", size=8.5, family="monospace")
        if len(data.by_rank) > len(ranks):
            self._text(0, -0.21, f"and {len(data.by_rank) - len(ranks)} more ranks", size=8)
        self.moving += self._cells.values()

    def _show(self, data: Gathering, final: bool) -> bool:
        for rank, cell in self._cells.items():
            cell.set_text(plain_text(brief(data.by_rank[rank]), 46))
        return False


def _label_ranks(axis: Any, ranks: Sequence[int]) -> None:
    places = range(0, len(ranks), -(-len(ranks) // MOST_LINES))
    axis.set_ticks(places, [f"rank {ranks[place]}" if len(ranks) <= MOST_LINES else ranks[place] for place in places])


def layout_of(data: Curves | Gathering) -> tuple[type[Panel], tuple[int, ...], int]:
    """The kind of panel that ``data`` needs, and whatever else a panel cannot change once it is made."""
    ranks = tuple(data.by_rank)
    if isinstance(data, Curves):
        return LinePanel, ranks, data.log_scale
    values = data.by_rank.values()
    if any(isinstance(value, str) for value in values):
        return TablePanel, ranks, 0
    width = max(len(value) if isinstance(value, tuple) else 0 for value in values)
    return HeatPanel if width else BarPanel, ranks, width
