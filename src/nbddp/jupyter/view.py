"""Showing a run in a notebook: text as ordinary streams, rich output, a live region, and the dashboard."""

import dataclasses
import secrets
import time
from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING

from IPython.display import clear_output, publish_display_data

from nbddp.cluster.run import Run
from nbddp.cluster.textview import as_text, label, print_outputs
from nbddp.cluster.transcript import Line, Output, Shown
from nbddp.jupyter.slot import Slot
from nbddp.protocol import Clear

if TYPE_CHECKING:
    from nbddp.jupyter.dashboard import Dashboard

_MOST_MOVES = 100
_BACKGROUND_LINES = 200
_BACKGROUND_REFRESH_S = 0.5
_REDRAWN_CHARACTERS_PER_S = 300_000
_DISPLAY_PREFIX = secrets.token_hex(4)


class _ViewWithCharts:
    def __init__(self, widgets: bool) -> None:
        self._widgets = widgets
        self._dashboard: Dashboard | None = None
        self._charts = Slot()

    def _update_charts(self, run: Run) -> None:
        if dashboard := self._dashboard_of(run):
            dashboard.update()

    def _close_charts(self, run: Run) -> str:
        self._widgets &= self._dashboard is not None
        return dashboard.close() if (dashboard := self._dashboard_of(run)) else ""

    def _dashboard_of(self, run: Run) -> "Dashboard | None":
        if self._dashboard is None and run.board.versions():
            from nbddp.jupyter.dashboard import Dashboard

            self._dashboard = Dashboard(run, self._charts, self._widgets)
        return self._dashboard


class NotebookView(_ViewWithCharts):
    _is_warm = False

    def __init__(self, widgets: bool) -> None:
        super().__init__(widgets)
        self._history: list[Output] = []
        self._is_stale, self._may_redraw_at = False, 0.0
        self._live, self._live_is_buried, self._moves = Slot(), False, 0

    def update(self, run: Run) -> None:
        self._show_output(run)
        self._update_charts(run)
        if not NotebookView._is_warm:  # the first run is a start-up, with nothing to do but wait
            from nbddp.jupyter.dashboard import warm_up

            NotebookView._is_warm = True
            warm_up()

    def close(self, run: Run) -> None:
        self._may_redraw_at = 0
        self._show_output(run)
        if note := self._close_charts(run):
            print(note)

    def _show_output(self, run: Run) -> None:
        final, changing = run.take_output()
        self._is_stale |= _remember(self._history, final)
        if not self._is_stale:
            _show(final)
        elif time.monotonic() >= self._may_redraw_at:
            self._redraw()
        self._live_is_buried |= bool(final)
        text = _live_text(run, changing)
        if text and self._live.is_placed and self._live_is_buried and self._moves < _MOST_MOVES:
            self._live.show_text("")  # it belongs below the rest, where the user is looking
            self._live, self._moves = Slot(), self._moves + 1
        self._live_is_buried &= self._live.is_placed
        self._live.show_text(text)

    def _redraw(self) -> None:
        """Jupyter can only clear the whole cell, so put back what the other ranks have shown."""
        clear_output(wait=bool(self._history) or self._charts.is_placed)
        if self._charts.is_placed:
            self._charts.place()
        _show(self._history)
        characters = sum(len(o.item.text) for o in self._history if isinstance(o.item, Line))
        characters += sum(len(str(o.item.display.data)) for o in self._history if isinstance(o.item, Shown))
        self._live, self._is_stale = Slot(), False
        self._may_redraw_at = time.monotonic() + characters / _REDRAWN_CHARACTERS_PER_S


class BackgroundView(_ViewWithCharts):
    """A cell that has ended can gain no outputs in every front end, so its places are made at the start."""

    def __init__(self, widgets: bool) -> None:
        super().__init__(widgets)
        self._history: list[Output] = []
        self._text, self._rich, self._refreshed_at = Slot(), Slot(), 0.0
        self._text.show_text(_RUNNING)
        self._charts.place()
        self._rich.place()

    def update(self, run: Run) -> None:
        self._update_charts(run)
        if time.monotonic() > self._refreshed_at + _BACKGROUND_REFRESH_S:
            question = run.prompts.next()
            self._refresh(run, f"Rank {question.rank} waits for input. %ddp_wait asks you." if question else _RUNNING)

    def close(self, run: Run) -> None:
        ending = f"{type(run.error).__name__}: {run.error}" if run.error else ""
        self._refresh(run, "\n".join(filter(None, [self._close_charts(run), ending])))

    def _refresh(self, run: Run, last_words: str) -> None:
        final, changing = run.take_output()
        _remember(self._history, final)
        lines = [as_text(output) for output in self._history[-_BACKGROUND_LINES:] if isinstance(output.item, Line)]
        earlier = [f"[{len(self._history) - _BACKGROUND_LINES:,} earlier lines]"] * (
            len(self._history) > _BACKGROUND_LINES
        )
        self._text.show_text("\n".join(filter(None, [*earlier, *lines, _live_text(run, changing), last_words])))
        rich = next((o.item.display for o in reversed(self._history) if isinstance(o.item, Shown)), None)
        self._rich.show(dict(rich.data) if rich else {}, dict(rich.metadata) if rich else {})
        self._refreshed_at = time.monotonic()


_RUNNING = "Running in the background. %ddp_wait joins it, and %ddp_stop stops it."


def _live_text(run: Run, changing: Iterable[Output]) -> str:
    return "\n".join(filter(None, [*map(as_text, changing), run.status]))


def _display_id(output: Output) -> str | None:
    own = output.item.display.display_id if isinstance(output.item, Shown) else None
    return own and f"{_DISPLAY_PREFIX}-{output.ranks[0]}-{own}"


def _remember(history: list[Output], outputs: Iterable[Output]) -> bool:
    """Keep ``history`` as what the cell should show. Returns whether a rank has cleared its output."""
    cleared = False
    for output in outputs:
        if isinstance(output.item, Clear):
            others = ((tuple(rank for rank in o.ranks if rank not in output.ranks), o) for o in history)
            history[:] = [Output(ranks, o.item) for ranks, o in others if ranks or not o.ranks]
            cleared = True
        elif isinstance(output.item, Shown) and output.item.display.update:
            fresh = Shown(0, dataclasses.replace(output.item.display, update=False))
            history[:] = [Output(o.ranks, fresh) if _display_id(o) == _display_id(output) else o for o in history]
        else:
            history.append(output)
    return cleared


def _show(outputs: list[Output]) -> None:
    latest = {_display_id(output): output for output in outputs}  # of many updates to one display, only it is seen
    for is_rich, group in groupby(outputs, lambda output: isinstance(output.item, Shown)):
        if not is_rich:
            print_outputs(group)
            continue
        for output in group:
            assert isinstance(output.item, Shown)
            display, own_id = output.item.display, _display_id(output)
            if not display.update:
                print(label(output.ranks).rstrip(), flush=True)
            elif latest[own_id] is not output:
                continue
            transient = {"display_id": own_id} if own_id else None
            publish_display_data(dict(display.data), dict(display.metadata), transient=transient, update=display.update)
