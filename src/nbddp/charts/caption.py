"""A warning below a picture."""

import functools

import numpy as np
from matplotlib.font_manager import FontProperties, findfont
from PIL import Image, ImageDraw, ImageFont

from nbddp.charts.figure import SCALE, Pixels
from nbddp.charts.panels import ALARM

_FONT_PX, _LINE_PX, _INDENT_PX = 12, 17, 12


def with_caption(pixels: Pixels, text: str) -> Pixels:
    return np.vstack([pixels, _band(text, pixels.shape[1])]) if text else pixels


@functools.lru_cache(maxsize=1)
def _band(text: str, width: int) -> Pixels:
    lines, line_height = text.splitlines(), round(_LINE_PX * SCALE)
    band = Image.new("RGBA", (width, len(lines) * line_height), ALARM + "00")
    font = ImageFont.truetype(str(findfont(FontProperties())), _FONT_PX * SCALE)
    for row, line in enumerate(lines):
        ImageDraw.Draw(band).text((_INDENT_PX * SCALE, row * line_height), line, ALARM, font)
    return np.array(band)
