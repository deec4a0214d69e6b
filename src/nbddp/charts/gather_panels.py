"""The panels of a named ``all_gather``."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.ticker import FuncFormatter, MaxNLocator

from nbddp.charts.data import Gathering, brief, told_apart
from nbddp.charts.lines import MOST_LINES
from nbddp.charts.panel import (
    ALARM,
    INK,
    LARGEST,
    LEFT_PX,
    RANK_COLOURS,
    RIGHT_PX,
    ROW_PX,
    TICKS_PX,
    Panel,
    plain_text,
    rank_colour,
)
from nbddp.charts.series import Values
from nbddp.protocol.rank import Block

_MOST_TABLE_ROWS = 10


def panel_for(data: Gathering) -> type[Panel]:
    values = data.by_rank.values()
    if any(isinstance(value, str) for value in values):
        return TablePanel
    return HeatPanel if any(isinstance(value, tuple | Block) for value in values) else BarPanel


class BarPanel(Panel):
    """Draws a ``Gathering`` of numbers as one bar for each rank."""

    def __init__(self, axes: Axes, data: Gathering, width_px: int) -> None:
        super().__init__(axes, data, width_px)
        self._style_value_axis()
        ranks = list(data.by_rank)
        places = range(len(ranks))
        self._bars: Any
        if len(ranks) <= MOST_LINES:
            self._bars = axes.bar(places, 0, width=0.62, color=list(map(rank_colour, ranks)))
            self._labels = [axes.text(place, 0, "", color=INK, size=8, ha="center", va="bottom") for place in places]
            self.moving += [*self._bars, *self._labels]
        else:  # one artist, however many ranks
            edges = np.arange(len(ranks) + 1) - 0.5
            self._bars, self._labels = axes.stairs(np.zeros(len(ranks)), edges, fill=True, color=RANK_COLOURS[0]), []
            self.moving.append(self._bars)
        _label_ranks(axes.xaxis, ranks)

    def _show(self, data: Gathering, final: bool) -> bool:
        values = np.array(list(data.by_rank.values()), dtype=float)
        heights = np.where(np.isfinite(values), values, 0).clip(-LARGEST, LARGEST)
        if self._labels:
            texts = told_apart(values.tolist(), 3)
            size = min(8, 1.1 * (self._width_px - LEFT_PX - RIGHT_PX) / len(texts) / max(map(len, texts)))
            for bar, label, text, height in zip(self._bars, self._labels, texts, heights, strict=True):
                bar.set_height(height)
                label.set(y=max(height, 0), text=text, size=max(size, 6.5), rotation=0 if size >= 6.5 else 25)
        else:
            self._bars.set_data(heights)
        headroom = (heights.max(initial=0) - heights.min(initial=0)) * 0.08
        return self._fit_values([heights, np.array([0, heights.max(initial=0) + headroom])], tight=final, shrink=True)


class HeatPanel(Panel):
    """Draws a ``Gathering`` of vectors as a heat map, with one row for each rank. What is not finite is red."""

    def __init__(self, axes: Axes, data: Gathering, width_px: int) -> None:
        super().__init__(axes, data, width_px)
        blocks = _blocks(data)
        length, width = max(math.prod(block.shape) for block in blocks), max(block.width for block in blocks)
        rows, _ = _rows(blocks)
        place = (-0.5, rows.shape[1] * width - 0.5, len(rows) - 0.5, -0.5)
        style: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest", "extent": place}
        self._image = axes.imshow(rows, cmap=colormaps["viridis"], **style)
        self._alarms = axes.imshow(np.zeros((*rows.shape, 4)), **style)
        axes.set_xlim(-0.5, length - 0.5)
        axes.spines["bottom"].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(8 if length < 1000 else 4, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda at, _: f"{round(at):,}" if length < 1e6 else f"{at:.3g}"))
        _label_ranks(axes.yaxis, list(data.by_rank))
        self._scale = self._text(0, 0, "", up_px=3 - TICKS_PX - ROW_PX, size=8)
        self.moving += [self._image, self._alarms, self._scale]

    @classmethod
    def layout(cls, data: Gathering) -> Hashable:
        return tuple(data.by_rank), tuple(block.shape for block in _blocks(data))

    def _show(self, data: Gathering, final: bool) -> bool:
        blocks = _blocks(data)
        rows, is_bad = _rows(blocks)
        ends = np.concatenate([block.least + block.greatest for block in blocks])
        finite = ends[np.isfinite(ends)] if np.isfinite(ends).any() else np.zeros(1)
        self._image.set(data=rows, clim=(max(finite.min(), -LARGEST), min(finite.max(), LARGEST)))
        self._alarms.set_data(is_bad[..., None] * np.array(to_rgba(ALARM)))
        dark, bright = told_apart([float(finite.min()), float(finite.max())], 4)
        self._scale.set_text(f"dark {dark}  to  bright {bright}")
        return False


def notes_on_heat(data: Gathering) -> list[str]:
    longest = max(_blocks(data), key=lambda block: math.prod(block.shape))
    notes = [f"shape {list(longest.shape)}, flattened"] if len(longest.shape) > 1 else []
    return [*notes, f"a column shows the most extreme of {longest.width:,} values"] if longest.width > 1 else notes


def _blocks(data: Gathering) -> list[Block]:
    def block(value: Any) -> Block:
        numbers = value if isinstance(value, tuple) else (value,)
        return value if isinstance(value, Block) else Block((len(numbers),), 1, numbers, numbers)

    return list(map(block, data.by_rank.values()))


def _rows(blocks: Sequence[Block]) -> tuple[Values, Any]:
    """In each column the extreme that is further from the usual, and where one is not finite."""
    width = max(block.width for block in blocks)
    columns = -(-max(math.prod(block.shape) for block in blocks) // width)
    least, greatest = np.full((len(blocks), columns), np.inf), np.full((len(blocks), columns), -np.inf)
    is_there = np.zeros(least.shape, bool)
    with np.errstate(all="ignore"):
        for row, block in enumerate(blocks):  # a shorter vector has shorter stretches
            places = np.arange(len(block.least)) * block.width // width
            np.minimum.at(least[row], places, block.least)
            np.maximum.at(greatest[row], places, block.greatest)
            is_there[row, places] = True
        is_finite = np.isfinite(least) & np.isfinite(greatest)
        usual = np.median(least[is_finite] / 2 + greatest[is_finite] / 2) if is_finite.any() else 0
        extremes = np.where(greatest - usual >= usual - least, greatest, least).clip(-LARGEST, LARGEST)
    return np.where(is_finite, extremes, np.nan), is_there & ~is_finite


class TablePanel(Panel):
    """Shows a ``Gathering`` whose values are not all numbers, with a line or two of text for each rank."""

    def __init__(self, axes: Axes, data: Gathering, width_px: int) -> None:
        super().__init__(axes, data, width_px)
        axes.set_axis_off()
        ranks = list(data.by_rank)[:_MOST_TABLE_ROWS]
        self._cells, self._lines_each = {}, 2 if len(ranks) <= 5 else 1
        for row, rank in enumerate(ranks):
            y = 0.92 - row * min(0.2, 1.05 / len(ranks))
            self._text(0, y, f"rank {rank}", size=8.5, weight="bold", color=rank_colour(rank), va="top")
            self._cells[rank] = self._text(0.16, y, "", size=8.5, family="monospace", va="top")
        if len(data.by_rank) > len(ranks):
            self._text(0, 0, f"and {len(data.by_rank) - len(ranks)} more ranks", up_px=3 - TICKS_PX - ROW_PX, size=8)
        self.moving += self._cells.values()

    def _show(self, data: Gathering, final: bool) -> bool:
        for rank, cell in self._cells.items():
            text = plain_text(brief(data.by_rank[rank]), 46 * self._lines_each)
            cell.set_text(f"{text[:46]}\n{text[46:]}".strip())
        return False


def _label_ranks(axis: Any, ranks: Sequence[int]) -> None:
    places = range(0, len(ranks), -(-len(ranks) // MOST_LINES))
    axis.set_ticks(places, [f"rank {ranks[place]}" if len(ranks) <= MOST_LINES else ranks[place] for place in places])
