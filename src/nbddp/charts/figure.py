"""Panels as pictures: live ones that redraw only what moves, and a static figure of several."""

import dataclasses
import io
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

from nbddp.charts.data import Comparison, Curves, Gathering
from nbddp.charts.gather_panels import HeatPanel, notes_on_heat, panel_for
from nbddp.charts.line_panel import LinePanel
from nbddp.charts.lines import LineChart, chart_of
from nbddp.charts.look import Look
from nbddp.charts.panel import DPI, LEFT_PX, RIGHT_PX, ROW_PX, TICKS_PX, TOP_PX, Panel, note_rows

Size = tuple[int, int]
SMALL: Size = (440, 180)
"""A picture's width and the height of its axes, as shown. It has ``SCALE`` times as many pixels, to look sharp."""
LARGE: Size = (540, 250)
SCALE = 1.5
COLUMNS = 2
_NO_LAYOUT: Any = "none"  # whatever the user's rcParams say

Pixels = NDArray[np.uint8]
Data = Curves | Comparison | Gathering


@dataclass(frozen=True)
class Picture:
    """A panel as it was drawn, and the same in a line of text."""

    pixels: Pixels
    png: bytes
    summary: str


class _Plan:
    """The panel that some data needs, and the room that it takes."""

    def __init__(self, data: Data, look: Look, size: Size) -> None:
        self.shown: LineChart | Gathering
        self.kind: type[Panel]
        if isinstance(data, Gathering):
            chosen = dataclasses.replace(data, by_rank=look.choose(data.by_rank))
            self.kind = panel_for(chosen)
            notes = [look.note_on_ranks(data.by_rank), *(notes_on_heat(chosen) if self.kind is HeatPanel else ())]
            self.shown = dataclasses.replace(chosen, notes=tuple(filter(None, notes)))
        else:
            self.kind, self.shown = LinePanel, chart_of(data, look)
        self.width_px, self._axes_px = size
        rows = self.kind.legend_rows(self.shown, self.width_px) + len(note_rows(self.shown.notes, self.width_px))
        self.height_px = TOP_PX + self._axes_px + TICKS_PX + rows * ROW_PX + 8
        self.layout = self.kind, self.shown.name, self.shown.notes, self.kind.layout(self.shown)

    def add_to(self, figure: Figure, left_px: int = 0, top_px: int = 0) -> Panel:
        width, height = figure.get_size_inches() * DPI
        bottom_px, width_px = height - top_px - TOP_PX - self._axes_px, self.width_px - LEFT_PX - RIGHT_PX
        place = ((left_px + LEFT_PX) / width, bottom_px / height, width_px / width, self._axes_px / height)
        return self.kind(figure.add_axes(place), self.shown, self.width_px)


class LivePicture:
    """One panel. Axes and labels cost ten times what the lines do, so they are kept as pixels between frames."""

    def __init__(self, size: Size = SMALL) -> None:
        self._size = size
        self._layout: object = None
        self._background: object = None
        self._canvas: Any
        self._panel: Panel

    def draw(self, data: Data, look: Look, final: bool = False) -> Picture:
        plan = _Plan(data, look, self._size)
        if plan.layout != self._layout:
            inches = (plan.width_px + 0.01) / DPI, (plan.height_px + 0.01) / DPI  # Agg rounds down
            figure = Figure(inches, DPI * SCALE, facecolor="none", layout=_NO_LAYOUT)
            self._canvas, self._panel = FigureCanvasAgg(figure), plan.add_to(figure)
            self._layout, self._background = plan.layout, None
            for artist in self._panel.moving:
                artist.set_animated(True)
        if self._panel.update(plan.shown, final) or self._background is None:
            self._canvas.draw()
            self._background = self._canvas.copy_from_bbox(self._canvas.figure.bbox)
        else:
            self._canvas.restore_region(self._background)
        for artist in sorted(self._panel.moving, key=lambda artist: artist.get_zorder()):
            self._panel.axes.draw_artist(artist)
        pixels = np.array(self._canvas.buffer_rgba())
        return Picture(pixels, png(pixels, small=final), plan.shown.summary())


def png(pixels: Pixels, small: bool) -> bytes:
    """Pillow tries each of PNG's filters on each row, which takes longer than drawing the picture did."""
    height, width, _ = pixels.shape
    rows = np.hstack([np.zeros((height, 1), np.uint8), pixels.reshape(height, -1)])  # the zero means no filter
    header = struct.pack("!IIBBBBB", width, height, 8, 6, 0, 0, 0)  # 8-bit RGBA
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows.data, 4 if small else 1), b"IEND"]
    framed = (struct.pack("!I", len(chunk) - 4) + chunk + struct.pack("!I", zlib.crc32(chunk)) for chunk in chunks)
    return b"".join([b"\x89PNG\r\n\x1a\n", *framed])


def tile(pictures: Sequence[Pixels]) -> Pixels:
    """They are of one width."""
    width, rows = pictures[0].shape[1], _in_rows(pictures)
    tiled = np.zeros((sum(max(map(len, row)) for row in rows), width * len(rows[0]), 4), np.uint8)
    top = 0
    for row in rows:
        for column, pixels in enumerate(row):
            tiled[top : top + len(pixels), column * width : (column + 1) * width] = pixels
        top += max(map(len, row))
    return tiled


def _in_rows(items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[start : start + COLUMNS] for start in range(0, len(items), COLUMNS)]


class _ShowingFigure(Figure):
    """A static figure that a notebook displays as a picture, with or without pyplot."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        """A figure that was made without pyplot would otherwise show as text until pyplot is imported."""
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=DPI * SCALE)
        return file.getvalue(), {"width": round(self.get_figwidth() * DPI)}


def static_figure(panels: Sequence[Data], look: Look) -> Figure:
    size = LARGE if len(panels) == 1 else SMALL
    rows = _in_rows([_Plan(data, look, size) for data in panels])
    heights_px = [max(plan.height_px for plan in row) for row in rows]
    figure = _ShowingFigure((len(rows[0]) * size[0] / DPI, sum(heights_px) / DPI), DPI, layout=_NO_LAYOUT)
    for number, row in enumerate(rows):
        for column, plan in enumerate(row):
            plan.add_to(figure, column * size[0], sum(heights_px[:number])).update(plan.shown, final=True)
    return figure
