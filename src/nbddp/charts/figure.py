"""Panels as pictures: live ones that redraw only what moves, and a static figure of several."""

import io
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from nbddp.charts.data import Curves, Gathering
from nbddp.charts.panels import ComparisonPanel, Panel, layout_of

WIDTH_PX, HEIGHT_PX = 440, 270
"""As shown. The picture has ``SCALE`` times as many pixels, to look sharp on dense screens."""
SCALE = 1.5
COLUMNS = 2
_DPI = 96
_AXES = (0.135, 0.175, 0.835, 0.63)
_NO_LAYOUT: Any = "none"  # whatever the user's rcParams say

Pixels = NDArray[np.uint8]


class LivePicture:
    """One panel. Axes and labels cost ten times what the lines do, so they are kept as pixels between frames."""

    def __init__(self) -> None:
        self._figure = Figure((WIDTH_PX / _DPI, HEIGHT_PX / _DPI), _DPI * SCALE, facecolor="none", layout=_NO_LAYOUT)
        self._canvas: Any = FigureCanvasAgg(self._figure)
        self._layout: object = None
        self._background: object = None
        self._panel: Panel

    def draw(self, data: Curves | Gathering, final: bool = False) -> Pixels:
        if (layout := layout_of(data)) != self._layout:
            self._figure.clear()
            self._panel, self._layout, self._background = (
                layout[0](self._figure.add_axes(_AXES), data),
                layout,
                None,
            )
            for artist in self._panel.moving:
                artist.set_animated(True)
        if self._panel.update(data, final) or self._background is None:
            self._canvas.draw()
            self._background = self._canvas.copy_from_bbox(self._figure.bbox)
        else:
            self._canvas.restore_region(self._background)
        for artist in sorted(self._panel.moving, key=lambda artist: artist.get_zorder()):
            self._panel.axes.draw_artist(artist)
        return np.array(self._canvas.buffer_rgba())


def png(pixels: Pixels, quickly: bool) -> bytes:
    if quickly:
        return _unfiltered_png(pixels)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


def _unfiltered_png(pixels: Pixels) -> bytes:
    """Pillow tries each of PNG's filters on each row, which takes longer than drawing the picture did."""
    height, width, _ = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # a leading zero means no filter
    header = struct.pack("!IIBBBBB", width, height, 8, 6, 0, 0, 0)  # 8-bit RGBA
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows.data, 1), b"IEND"]
    framed = (struct.pack("!I", len(chunk) - 4) + chunk + struct.pack("!I", zlib.crc32(chunk)) for chunk in chunks)
    return b"".join([b"\x89PNG\r\n\x1a\n", *framed])


def tile(pictures: Sequence[Pixels]) -> Pixels:
    columns = min(COLUMNS, len(pictures))
    padded = [*pictures, *[np.zeros_like(pictures[0])] * (-len(pictures) % columns)]
    return np.vstack([np.hstack(padded[start : start + columns]) for start in range(0, len(padded), columns)])


class _ShowingFigure(Figure):
    """A static figure that a notebook displays as a picture, with or without pyplot."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        """A figure that was made without pyplot would otherwise show as text until pyplot is imported."""
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=_DPI * SCALE)
        return file.getvalue(), {"width": round(self.get_figwidth() * _DPI)}


def static_figure(panels: Sequence[Curves | Gathering]) -> Figure:
    columns = min(COLUMNS, len(panels))
    rows = -(-len(panels) // columns)
    figure = _ShowingFigure((columns * WIDTH_PX / _DPI, rows * HEIGHT_PX / _DPI), _DPI, layout=_NO_LAYOUT)
    left, bottom, width, height = _AXES
    for index, data in enumerate(panels):
        row, column = divmod(index, columns)
        place = ((column + left) / columns, (rows - 1 - row + bottom) / rows, width / columns, height / rows)
        layout_of(data)[0](figure.add_axes(place), data).update(data, final=True)
    return figure


def comparison_figure(metric: str, runs: Mapping[str, Curves]) -> Figure:
    figure = _ShowingFigure((1.7 * WIDTH_PX / _DPI, 1.2 * HEIGHT_PX / _DPI), _DPI, layout=_NO_LAYOUT)
    means = Curves(metric, {index: curves.spread()[:2] for index, curves in enumerate(runs.values())})
    ComparisonPanel(figure.add_axes((0.08, 0.1, 0.65, 0.7)), means, list(runs))
    return figure
