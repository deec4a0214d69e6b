"""What all panels share. Each keeps apart what moves with every value from the axes and labels, which seldom change."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.transforms import offset_copy

from nbddp.charts.data import SEPARATOR
from nbddp.charts.labels import shortened
from nbddp.charts.series import Values

# Okabe and Ito's colour-blind-safe palette, with a darker yellow, and a violet for its black, to show on any theme.
RANK_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#B8AD1E", "#8B6FD6")
INK = "#7d8590"
"""A grey that is legible on white and on black: pictures are transparent, since a kernel cannot know the theme."""
ALARM = "#e5484d"
LARGEST = 1e150

DPI = 96
LEFT_PX, RIGHT_PX, TOP_PX, TICKS_PX, ROW_PX = 60, 22, 48, 20, 14
"""The room around the axes. Below the ticks come rows: the legend's, and then the notes'."""
CHARACTER_PX = 6.0
_MOST_NOTE_ROWS = 6


def rank_colour(rank: int) -> str:
    return RANK_COLOURS[rank % len(RANK_COLOURS)]


def plain_text(text: str, longest: int) -> str:
    # matplotlib warns of each character that its font lacks, and warnings cannot be silenced for one thread.
    known = get_font(findfont(FontProperties())).get_charmap()
    return "".join(" " if not c.isprintable() else c if ord(c) in known else "?" for c in shortened(text, longest))


def note_rows(notes: Iterable[str], width_px: int) -> list[str]:
    columns = int((width_px - LEFT_PX) / CHARACTER_PX)
    return textwrap.wrap(SEPARATOR[1:-1].join(notes), columns, max_lines=_MOST_NOTE_ROWS, placeholder=" …")


class Panel(ABC):
    """The base of every chart in a figure: it draws the title, caption, warning and notes, and fits the value axis."""

    _WARNING_UP_PX = 10

    def __init__(self, axes: Axes, data: Any, width_px: int) -> None:
        self.axes, self._width_px = axes, width_px
        axes.set_facecolor("none")
        axes.grid(False)
        axes.tick_params(colors=INK, labelsize=8, length=0)
        for side, spine in axes.spines.items():
            spine.set(visible=side == "bottom", color=INK, alpha=0.5)
        self._text(0, 1, plain_text(data.name, (width_px - LEFT_PX) // 9), up_px=29, size=11, weight="bold")
        self._caption = self._text(0, 1, "", up_px=10, size=8.5)
        alarm: dict[str, Any] = {"size": 8.5, "weight": "bold", "color": ALARM, "ha": "right", "zorder": 10}
        self._warning = self._text(1, 1, "", up_px=self._WARNING_UP_PX, **alarm)
        self.moving: list[Artist] = [self._caption, self._warning]
        for row, text in enumerate(note_rows(data.notes, width_px), self.legend_rows(data, width_px) + 1):
            self._text(0, 0, plain_text(text, len(text)), up_px=3 - TICKS_PX - row * ROW_PX, size=7.5, style="italic")

    @classmethod
    def legend_rows(cls, data: Any, width_px: int) -> int:
        return 1

    @classmethod
    def layout(cls, data: Any) -> Hashable:
        """What a panel of this kind cannot change once it is made, besides its name and notes."""
        return tuple(data.by_rank)

    def update(self, data: Any, final: bool) -> bool:
        """Show ``data``. Returns whether anything but the ``moving`` artists has changed."""
        self._caption.set_text(data.caption)
        warning = data.warning()
        self._warning.set_text(warning and plain_text(warning, (self._width_px - LEFT_PX - RIGHT_PX) // 7))
        return self._show(data, final)

    @abstractmethod
    def _show(self, data: Any, final: bool) -> bool: ...

    def _text(self, x: float, y: float, text: str, up_px: float = 0, **style: Any) -> Text:
        style = {"color": INK, "parse_math": False, "usetex": False, **style}
        place = offset_copy(self.axes.transAxes, self.axes.get_figure(root=True), y=up_px / DPI)
        return self.axes.text(x, y, text, transform=place, **style)

    def _style_value_axis(self) -> None:
        self.axes.grid(True, axis="y", color=INK, alpha=0.18, linewidth=0.7)
        self.axes.set_axisbelow(True)
        self.axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        self.axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.6g}"))

    def _fit_values(self, values: Iterable[Values], tight: bool, shrink: bool = False) -> bool:
        """Move the limits only when the values leave them, or dwindle, and then with room to spare."""
        finite = np.concatenate([np.empty(0), *(v[np.isfinite(v)] for v in values)]).clip(-LARGEST, LARGEST)
        bottom, top = self.axes.get_ylim()
        if logarithmic := self.axes.get_yscale() == "log":
            finite, bottom, top = np.log10(finite[finite > 0]), np.log10(bottom), np.log10(top)
        low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 1.0)
        inside = bottom <= low and high <= top and not self.axes.get_autoscaley_on()
        if inside and not tight and not (shrink and 0 < high - low < (top - bottom) / 4):
            return False
        room = max(high - low, abs(high) * 1e-3) * (0.06 if tight else 0.25) or 0.5
        if logarithmic:
            self.axes.set_ylim(10 ** max(low - room, -200), 10 ** min(high + room, 200))
        else:
            self.axes.set_ylim(low - (room if low < 0 or low > room else low + room / 8), high + room)
        ticks = self.axes.yaxis.get_major_locator()()
        longest = max(map(len, self.axes.yaxis.get_major_formatter().format_ticks(list(ticks))), default=0)
        self.axes.tick_params("y", labelsize=min(8, 58 / max(longest, 1)))
        return True
