"""Charts as an ordinary output, which the .ipynb keeps, and as a widget that such an output stands in for."""

import base64
import html
import re
import secrets
from collections.abc import Sequence
from typing import Any

import ipywidgets

from nbddp.charts import figure
from nbddp.charts.figure import Picture
from nbddp.jupyter.slot import Content, Slot

_PLAIN = "tex2jax_ignore mathjax_ignore"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def output_of(pictures: Sequence[Picture], small: bool = True) -> Content:
    """Several are also given apart, to wrap in a narrow window, where one picture of them all would shrink."""
    pixels = figure.tile([picture.pixels for picture in pictures])
    png = figure.png(pixels, small) if len(pictures) > 1 else pictures[0].png
    data = {"image/png": _encoded(png), "text/plain": "\n".join(picture.summary for picture in pictures)}
    if len(pictures) > 1:
        data["text/html"] = f"<div>{_images(pictures)}</div>"
    height, width = (round(length / figure.SCALE) for length in pixels.shape[:2])
    return data, {"image/png": {"width": width, "height": height}}


def small_print(text: str) -> str:
    return f'<div class="{_PLAIN}" style="font-size: 12px; opacity: 0.7">{html.escape(text)}</div>'


def preformatted(text: str) -> str:
    style = "margin: 0; font-size: 12px; line-height: 1.3; white-space: pre-wrap"
    text = html.escape(_COLOUR.sub("", text))
    return text and f'<pre class="{_PLAIN}" style="{style}">{text}</pre>'


def show_in(image: ipywidgets.Image, picture: Picture) -> None:
    # A fixed size keeps the page still while a new picture loads.
    height, width = (round(length / figure.SCALE) for length in picture.pixels.shape[:2])
    image.layout.width, image.layout.height, image.value = f"{width}px", f"{height}px", picture.png


def new_image(png: bytes) -> ipywidgets.Image:
    return ipywidgets.Image(
        value=png, format="png", layout={"margin": "0", "max_width": "100%", "object_fit": "contain"}
    )


class StandIn:
    """An output that shows only where its widget does not: with the kernel gone, on GitHub, or while that loads.

    Only a widget goes on changing after a reload, and only an ordinary output is saved. So a cell has both, and the
    widget has a style sheet that hides the other.
    """

    def __init__(self, slot: Slot) -> None:
        self._slot, self._name = slot, f"nbddp-{secrets.token_hex(6)}"
        sheet = f"<style>.{self._name} {{ display: none }}</style>"
        self.hider = ipywidgets.HTML(sheet, layout={"display": "none"})

    def show(self, pictures: Sequence[Picture], note: str) -> None:
        data, metadata = output_of(pictures, small=False) if pictures else (dict[str, Any](), {})
        # In JupyterLab, this hides the bare "model not found" that the widget leaves in the output beside this one.
        own, output = f".jp-OutputArea-child:has(.{self._name})", ".jp-OutputArea-child"
        beside = f"{output}:has(+ {output} .{self._name}), {own} + {output}"
        dead = ".jp-OutputArea-output.jupyter-widgets:not(:has(*))"
        sheet = f"<style>:is({beside}) {dead} {{ display: none }}</style>"
        data["text/html"] = f'<div class="{self._name}">{sheet}{_images(pictures)}{small_print(note)}</div>'
        data["text/plain"] = "\n".join(filter(None, [data.get("text/plain"), note]))
        self._slot.show(data, metadata)


def _images(pictures: Sequence[Picture]) -> str:
    return "".join(
        f'<img src="data:image/png;base64,{_encoded(picture.png)}" alt="{html.escape(picture.summary)}" '
        f'width="{round(picture.pixels.shape[1] / figure.SCALE)}" '
        'style="display: inline-block; vertical-align: top; max-width: 100%; margin: 0; background: none">'
        for picture in pictures
    )


def _encoded(png: bytes) -> str:
    return base64.b64encode(png).decode()
