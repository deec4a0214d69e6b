"""The live charts of one run, and what a reloaded page or a saved notebook shows of it."""

import math
import time
from collections import deque
from collections.abc import Callable

import ipywidgets

from nbddp import _ipykernel, _ipywidgets
from nbddp.charts.figure import Picture
from nbddp.charts.look import Look
from nbddp.client.run import FollowedRun
from nbddp.jupyter import pictures
from nbddp.jupyter.controls import RunControls, strip
from nbddp.jupyter.painter import MOST_PANELS, Budget, Painter
from nbddp.jupyter.slot import Slot
from nbddp.results.run_metrics import Key

_FRAME_S = 0.4
_STOPPING_S = 2.0
"""For this long after Stop, the last picture is likely to be next, and a live one would only delay it."""
_AFTER_STOP_S = 0.4
"""Past this, a run that was stopped gets no new panel, and the others keep their axes."""
_STAND_IN_S = 15.0
_MOST_LEFT_OPEN = 3
_left_open: deque[ipywidgets.Widget] = deque()
"""The latest dashboards. A page that was reloaded during a run still shows these, and not the saved picture."""
_HINT = "%ddp_plot opens a closer look."


class Dashboard:
    """Shown as widgets, or as one updating image. Either way it ends as a plain image, which the .ipynb keeps.

    A run that logs nothing has one too, which is empty unless a page is reloaded.
    """

    def __init__(self, run: FollowedRun, main: Slot, second: Slot, widgets: bool, in_background: bool) -> None:
        self._run, self._main, self._second, self._in_background = run, main, second, in_background
        self._has_widgets = widgets
        self._widgets: _Widgets | None = None
        self._painter, self._budget = Painter(run.metrics), Budget()
        self._began_at = time.monotonic()
        self._frame_at = self._stand_in_at = -math.inf
        self._stood_in_for: list[bytes] | None = None

    def update(self, text: Callable[[], str]) -> None:
        """``text`` gives the end of the output, which Jupyter no longer adds to the cell of a reloaded page."""
        now = time.monotonic()
        is_stopping = bool(self._run.stop_times) and now < self._run.stop_times[0] + _STOPPING_S
        if now < self._frame_at + _FRAME_S or is_stopping:
            return
        self._frame_at = now
        self._budget.accrue()
        if self._has_widgets and not self._widgets:
            self._widgets = _Widgets(self._run, self._second, self._in_background or _ipykernel.hears_while_busy())
        look = self._look()
        for key, is_urgent in self._painter.stale(look):
            if is_urgent or self._budget.left_s > 0:
                with self._budget.spending():
                    self._show(key, self._painter.draw(key, look, final=False))
        if self._widgets:
            self._widgets.refresh(text)
            self._main.show(*self._widgets.content)
            with self._budget.spending():
                self._renew_stand_in(self._widgets, now)
            if not self._in_background:
                _ipykernel.say_busy_again()

    def close(self, text: str) -> str:
        """Returns what the user should know of charts that were left out."""
        is_late = self._painter.finish(self._look(), _AFTER_STOP_S if self._run.stop_times else math.inf)
        drawn, entries = self._painter.pictures, self._run.metrics.entries()
        self._main.show(*(pictures.output_of(list(drawn.values()), small=not is_late) if drawn else ({}, {})))
        has_hint = self._has_widgets and self._run.metrics.logged
        self._second.show({"text/html": pictures.small_print(_HINT), "text/plain": _HINT} if has_hint else {})
        if self._widgets:
            self._widgets.end(drawn, text)
        if len(entries) == len(drawn):
            return ""
        others = "Draw others with nbddp.current_cluster().metrics.plot(name)."
        lines = [f"The first {len(drawn)} of {len(entries):,} charts. {others}"]
        return "\n".join([*self._run.metrics.warnings_after(len(drawn)), *lines])

    def _look(self) -> Look:
        return self._widgets.controls.look() if self._widgets and self._widgets.controls else Look()

    def _show(self, key: Key, picture: Picture) -> None:
        if self._widgets:
            self._widgets.show(key, picture)
        else:
            data, metadata = pictures.output_of(list(self._painter.pictures.values()), small=False)
            lines = [data["text/plain"], *self._run.metrics.warnings_after(MOST_PANELS)]
            self._main.show(data | {"text/plain": "\n".join(lines)}, metadata)

    def _renew_stand_in(self, widgets: "_Widgets", now: float) -> None:
        """Often while the run is young, and at once for a new chart."""
        drawn = list(self._painter.pictures.values())
        is_due = now > self._stand_in_at + min(_STAND_IN_S, max(2, (now - self._began_at) / 2))
        was, pngs = self._stood_in_for, [picture.png for picture in drawn]
        if was is None or len(was) != len(pngs) or (is_due and was != pngs):
            self._stand_in_at, self._stood_in_for = now, pngs
            widgets.stand_in.show(drawn, _stand_in_note(self._in_background or _ipykernel.hears_while_busy()))


def _stand_in_note(is_back_after_reload: bool) -> str:
    note = f"As of {time.strftime('%H:%M:%S')}, before the end. %ddp_status shows what became of this run."
    if is_back_after_reload:
        return note
    return (
        f"{note} This kernel answers a reloaded page only once the cell has ended, or is interrupted. "
        "A run with %%ddp --background stays in view."
    )


class _Widgets:
    """The live dashboard: controls, an image for each chart, the strip, and after a reload the latest output."""

    def __init__(self, run: FollowedRun, stand_in_slot: Slot, has_controls: bool) -> None:
        self._run, self._page = run, _ipywidgets.latest_page()
        self.stand_in = pictures.StandIn(stand_in_slot)
        self.controls = RunControls(run.stop) if has_controls else None
        self._strip, self._text = ipywidgets.HTML(), ipywidgets.HTML()
        self._images: dict[Key, ipywidgets.Image] = {}
        self._charts = ipywidgets.Box(layout={"flex_flow": "row wrap", "align_items": "flex-start"})
        above = [self.controls.box] if self.controls else []
        self._body = ipywidgets.VBox([*above, self._charts, self._strip, self._text], layout={"display": "none"})
        self._whole = ipywidgets.VBox([self.stand_in.hider, self._body])
        self.content = _ipywidgets.output_of(self._whole, "nbddp dashboard")

    def show(self, key: Key, picture: Picture) -> None:
        if key not in self._images:
            self._images[key] = pictures.new_image(picture.png)
        pictures.show_in(self._images[key], picture)
        self._charts.children = list(self._images.values())

    def refresh(self, text: Callable[[], str]) -> None:
        was_reloaded = _ipywidgets.latest_page() is not self._page
        if self._images or was_reloaded:
            self._body.layout.display = None
            self._strip.value = strip(self._run, self._run.metrics.warnings_after(MOST_PANELS))
        if was_reloaded:
            self._text.value = pictures.preformatted(text())
        if self.controls:
            self.controls.refresh(has_charts=bool(self._images))

    def end(self, drawn: dict[Key, Picture], text: str) -> None:
        for key, picture in drawn.items():
            self.show(key, picture)
        self._text.value = pictures.preformatted(f"{text}\n{self._run.ending or 'The run has finished.'}".strip())
        self._body.children, self._body.layout.display = [self._charts, self._text], None
        _ipywidgets.close(self._strip)
        if self.controls:
            self.controls.close()
        _left_open.append(self._whole)
        if len(_left_open) > _MOST_LEFT_OPEN:
            _ipywidgets.close(_left_open.popleft())
