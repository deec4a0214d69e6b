"""The live charts of one run."""

import base64
import time
from typing import Any

import ipywidgets
import numpy as np
from IPython.display import DisplayHandle

from nbddp.charts import figure
from nbddp.charts.data import Curves
from nbddp.cluster.metrics import Board

MOST_PANELS = 12
_FRAME_S = 0.4
_CORE_SHARE = 0.06  # under a tenth, which leaves some for taking in the points and sending the pictures
_MOST_CREDIT_S = 0.25


def warm_up() -> None:
    """Load the fonts and fill matplotlib's caches, so that a run's first picture does not wait for them."""
    figure.png(figure.LivePicture().draw(Curves("loss", {0: (np.arange(2), np.ones(2))})), quickly=True)


class Dashboard:
    """Shown as widgets, or as one updating image. Either way it ends as a plain image, which the .ipynb keeps."""

    def __init__(self, board: Board, widgets: bool) -> None:
        self._board = board
        self._box = ipywidgets.Box(layout={"flex_flow": "row wrap"}) if widgets else None
        self._handle: DisplayHandle | None = None
        self._pictures: dict[Any, figure.LivePicture] = {}
        self._pixels: dict[Any, figure.Pixels] = {}
        self._images: dict[Any, ipywidgets.Image] = {}
        self._drawn: dict[Any, int] = {}
        """Each panel's version on screen, the one that was drawn longest ago first."""
        self._credit_s, self._frame_at = _MOST_CREDIT_S, time.monotonic() - _FRAME_S

    def update(self) -> None:
        now = time.monotonic()
        if now < self._frame_at + _FRAME_S:
            return
        self._credit_s = min(_MOST_CREDIT_S, self._credit_s + (now - self._frame_at) * _CORE_SHARE)
        self._frame_at = now
        versions = dict(list(self._board.versions().items())[:MOST_PANELS])
        order = [*(key for key in versions if key not in self._drawn), *self._drawn]
        for key in (key for key in order if self._drawn.get(key) != versions[key]):
            if self._credit_s <= 0:
                break
            began_s = time.thread_time()
            self._drawn.pop(key, None)
            self._drawn[key] = versions[key]
            self._draw(key)
            self._credit_s -= time.thread_time() - began_s

    def close(self) -> None:
        keys = list(self._board.versions())
        for key in keys[:MOST_PANELS]:
            self._pixels[key] = self._picture(key).draw(self._board.data(key), final=True)
        self._show_image(quickly=False)
        for widget in filter(None, [self._box, *self._images.values()]):
            widget.layout.close()
            widget.close()
        if len(keys) > MOST_PANELS:
            print(f"The first {MOST_PANELS} of {len(keys):,} charts. Draw others with cluster.metrics.plot(name).")

    def _picture(self, key: Any) -> figure.LivePicture:
        return self._pictures.get(key) or self._pictures.setdefault(key, figure.LivePicture())

    def _draw(self, key: Any) -> None:
        pixels = self._pixels[key] = self._picture(key).draw(self._board.data(key))
        if self._box is None:
            self._show_image(quickly=True)
        elif key in self._images:
            self._images[key].value = figure.png(pixels, quickly=True)
        else:
            # A fixed size keeps the page still while a new picture loads.
            size = {"width": f"{figure.WIDTH_PX}px", "height": f"{figure.HEIGHT_PX}px", "margin": "0"}
            self._images[key] = ipywidgets.Image(value=figure.png(pixels, quickly=True), format="png", layout=size)
            self._box.children = list(self._images.values())
            if self._handle is None:
                self._publish({**self._box._repr_mimebundle_(), "text/plain": "nbddp dashboard"}, {})

    def _show_image(self, quickly: bool) -> None:
        pixels = figure.tile(list(self._pixels.values()))
        height, width = (round(length / figure.SCALE) for length in pixels.shape[:2])
        text = "\n".join(self._board.data(key).summary() for key in self._pixels)
        bundle = {"image/png": base64.b64encode(figure.png(pixels, quickly)).decode(), "text/plain": text}
        self._publish(bundle, {"image/png": {"width": width, "height": height}})

    def _publish(self, bundle: dict[str, Any], metadata: dict[str, Any]) -> None:
        if self._handle is None:
            self._handle = DisplayHandle()
            self._handle.display(bundle, raw=True, metadata=metadata)
        else:
            self._handle.update(bundle, raw=True, metadata=metadata)
