"""The live charts of one run."""

import base64
import contextlib
import ctypes
import time
from collections import deque
from typing import Any

import ipywidgets
import numpy as np

from nbddp import _ipykernel, _ipywidgets
from nbddp.charts import figure
from nbddp.charts.data import Curves, Look
from nbddp.client.run import FollowedRun
from nbddp.jupyter.controls import Controls, strip
from nbddp.jupyter.slot import Slot

MOST_PANELS = 12
_FRAME_S = 0.4
_CORE_SHARE = 0.06  # under a tenth, which leaves some for taking in the points and sending the pictures
_MOST_CREDIT_S = 0.25
_STOPPING_S = 2.0
"""For this long after Stop, the last picture is likely to be next, and a live one would only delay it."""
_AFTER_STOP_S = 0.4
"""Past this, a run that was stopped gets no new panel, and the others keep their axes."""
_MOST_LEFT_OPEN = 3
_left_open: deque[list[ipywidgets.Widget]] = deque()
"""The latest dashboards' widgets. A page that was reloaded during a run still shows these, and not the image."""


def warm_up() -> None:
    """Load the fonts and fill matplotlib's caches, so that a run's first picture does not wait for them."""
    figure.png(figure.LivePicture().draw(Curves("loss", {0: (np.arange(2), np.ones(2))})), quickly=True)


def _return_freed_memory() -> None:
    """glibc would keep the arrays that drawing has done with, which for a long run outweigh its points."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Dashboard:
    """Shown as widgets, or as one updating image. Either way it ends as a plain image, which the .ipynb keeps."""

    def __init__(self, run: FollowedRun, slot: Slot, widgets: bool, in_background: bool) -> None:
        self._run, self._slot = run, slot
        has_controls = in_background or _ipykernel.hears_while_busy()
        self._widgets = _Widgets(run, has_controls) if widgets else None
        self._pictures: dict[Any, figure.LivePicture] = {}
        self._pixels: dict[Any, figure.Pixels] = {}
        self._drawn: dict[Any, tuple[int, Look]] = {}
        """What each panel shows, the one that was drawn longest ago first."""
        self._credit_s, self._frame_at = _MOST_CREDIT_S, time.monotonic() - _FRAME_S

    def update(self) -> None:
        now = time.monotonic()
        is_stopping = bool(self._run.stop_times) and now < self._run.stop_times[0] + _STOPPING_S
        if now < self._frame_at + _FRAME_S or is_stopping:
            return
        self._credit_s = min(_MOST_CREDIT_S, self._credit_s + (now - self._frame_at) * _CORE_SHARE)
        self._frame_at, look = now, self._look()
        wanted = {key: (version, look) for key, version in list(self._run.metrics.versions().items())[:MOST_PANELS]}
        order = [*(key for key in wanted if key not in self._drawn), *self._drawn]
        for key in (key for key in order if self._drawn.get(key) != wanted[key]):
            if self._credit_s <= 0:
                break
            began_s, began_at = time.thread_time(), time.monotonic()
            self._drawn.pop(key, None)
            self._drawn[key] = wanted[key]
            self._draw(key, look, final=False)
            self._slot.show(*(self._widgets.bundle if self._widgets else self._image(quickly=True)))
            # Where drawing had to wait for a core, the ranks wait for drawing. So that counts too, up to as much again.
            self._credit_s -= min(time.monotonic() - began_at, 2 * (time.thread_time() - began_s))
        if self._widgets:
            self._widgets.strip.value = strip(self._run)
            if self._widgets.controls:
                self._widgets.controls.grey_out_if_unheard()

    def close(self) -> str:
        """Returns what the user should know of charts that were left out."""
        keys, look = list(self._run.metrics.versions()), self._look()
        if self._widgets and not self._drawn:
            self._widgets.close()
            self._widgets = None
        began_s, is_late = time.thread_time(), False
        for key in keys[:MOST_PANELS]:
            if key in self._pixels or not is_late:
                self._draw(key, look, final=not is_late)
            is_late = bool(self._run.stop_times) and time.thread_time() - began_s > _AFTER_STOP_S
        self._slot.show(*self._image(quickly=is_late))
        if self._widgets:
            self._widgets.close()
        _return_freed_memory()
        if len(keys) == len(self._pixels):
            return ""
        return (
            f"The first {len(self._pixels)} of {len(keys):,} charts. "
            "Draw others with nbddp.current_cluster().metrics.plot(name)."
        )

    def _look(self) -> Look:
        return self._widgets.controls.look() if self._widgets and self._widgets.controls else Look()

    def _draw(self, key: Any, look: Look, final: bool) -> None:
        picture = self._pictures.get(key) or self._pictures.setdefault(key, figure.LivePicture())
        self._pixels[key] = picture.draw(self._run.metrics.data(key).seen_as(look), final)
        if self._widgets:
            self._widgets.show(key, figure.png(self._pixels[key], quickly=True))

    def _image(self, quickly: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        pixels = figure.tile(list(self._pixels.values()))
        height, width = (round(length / figure.SCALE) for length in pixels.shape[:2])
        text = "\n".join(self._run.metrics.data(key).summary() for key in self._pixels)
        bundle = {"image/png": base64.b64encode(figure.png(pixels, quickly)).decode(), "text/plain": text}
        return bundle, {"image/png": {"width": width, "height": height}}


class _Widgets:
    """The live dashboard: controls, an image for each chart, and the strip."""

    def __init__(self, run: FollowedRun, has_controls: bool) -> None:
        self.controls = Controls(run.stop) if has_controls else None
        self.strip = ipywidgets.HTML()
        self._images: dict[Any, ipywidgets.Image] = {}
        self._charts = ipywidgets.Box(layout={"flex_flow": "row wrap"})
        above = [self.controls.box] if self.controls else []
        self._whole = ipywidgets.VBox([*above, self._charts, self.strip])
        self.bundle = {**_ipywidgets.view_of(self._whole), "text/plain": "nbddp dashboard"}, dict[str, Any]()

    def show(self, key: Any, png: bytes) -> None:
        if key in self._images:
            self._images[key].value = png
            return
        # A fixed size keeps the page still while a new picture loads.
        size = {"width": f"{figure.WIDTH_PX}px", "height": f"{figure.HEIGHT_PX}px", "margin": "0"}
        self._images[key] = ipywidgets.Image(value=png, format="png", layout=size)
        self._charts.children = list(self._images.values())

    def close(self) -> None:
        self._whole.children = [self._charts]
        if self.controls:
            self.controls.close()
        _ipywidgets.close(self.strip)
        _left_open.append([self._whole, self._charts, *self._images.values()])
        if len(_left_open) > _MOST_LEFT_OPEN:
            for widget in _left_open.popleft():
                _ipywidgets.close(widget)
