"""Showing a run in a notebook: text as ordinary streams, rich output, a live region, and the dashboard."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING

from IPython.display import clear_output, publish_display_data

from nbddp.client.run import FollowedRun
from nbddp.client.textview import print_outputs
from nbddp.jupyter.gallery import Gallery
from nbddp.jupyter.slot import Slot
from nbddp.protocol.rank import Clear
from nbddp.results.output import (
    Line,
    Output,
    Shown,
    as_text,
    display_key,
    is_update,
    label,
    remember,
    sent_bytes,
    stream_of,
)

if TYPE_CHECKING:
    from nbddp.jupyter.dashboard import Dashboard

_LONG_S = 2.0
"""A run that logs nothing gets its empty dashboard after this long, so that a reload can bring its Stop back."""
_LINES_AFTER_RELOAD = 10
_MOST_MOVES = 100
_BACKGROUND_LINES = 200
_BACKGROUND_REFRESH_S = 0.5
# Jupyter's server drops output beyond 1,000 messages or 1 MB a second, and we send ten times a second.
_REDRAWN_BYTES_PER_S = 300_000
_REDRAWN_MESSAGES_PER_S = 200
_MOST_STREAM_CHANGES = 30
_MOST_DISPLAY_UPDATES = 20
_DISPLAY_PREFIX = secrets.token_hex(4)


class _ViewWithCharts:
    """A chart that cannot be drawn costs the charts, and not the text."""

    _in_background = False

    def __init__(self, widgets: bool) -> None:
        self._widgets, self._began_at = widgets, time.monotonic()
        self._dashboard: Dashboard | None = None
        self._charts = Slot(), Slot()
        self._history: list[Output] = []
        self._has_failed = False

    def open(self, run: FollowedRun) -> None:
        pass

    def _update_charts(self, run: FollowedRun) -> None:
        is_long = self._widgets and bool(run.header.label) and time.monotonic() > self._began_at + _LONG_S
        try:
            if not self._has_failed and (dashboard := self._dashboard_of(run, even_if_empty=is_long)):
                dashboard.update(lambda: self._latest_text(run))
        except Exception as error:
            self._give_up_charts(error)

    def _close_charts(self, run: FollowedRun) -> str:
        try:
            return dashboard.close(self._latest_text(run)) if (dashboard := self._dashboard_of(run)) else ""
        except Exception as error:
            self._give_up_charts(error)
            return ""

    def _give_up_charts(self, error: Exception) -> None:
        self._has_failed = True
        self._charts[0].show_text(_no_charts(error))
        self._charts[1].show({})

    def _dashboard_of(self, run: FollowedRun, even_if_empty: bool = False) -> "Dashboard | None":
        if self._dashboard is None and (even_if_empty or run.metrics.entries()):
            from nbddp.jupyter.dashboard import Dashboard

            self._dashboard = Dashboard(run, *self._charts, self._widgets, self._in_background)
        return self._dashboard

    def _latest_text(self, run: FollowedRun) -> str:
        lines = [as_text(output) for output in self._history[-_LINES_AFTER_RELOAD:] if isinstance(output.item, Line)]
        return "\n".join(filter(None, [*lines, _live_text(run, run.moment.live_lines)]))


class NotebookView(_ViewWithCharts):
    """Of a run whose cell waits for it."""

    _is_warm = False

    def __init__(self, widgets: bool) -> None:
        super().__init__(widgets)
        self._updates: dict[str | None, Output] = {}
        """The latest for each display, the one that has waited longest first."""
        self._is_stale, self._may_redraw_at = False, 0.0
        self._live, self._live_is_buried, self._moves = Slot(), False, 0

    def update(self, run: FollowedRun) -> None:
        self._show_output(run)
        self._send_updates(_MOST_DISPLAY_UPDATES)
        self._update_charts(run)
        if not NotebookView._is_warm:  # the first run is a start-up, with nothing to do but wait
            from nbddp.jupyter.painter import warm_up

            NotebookView._is_warm = True
            with contextlib.suppress(Exception):  # the first chart will say what is wrong
                warm_up()

    def close(self, run: FollowedRun) -> None:
        self._may_redraw_at = 0
        self._show_output(run)
        self._send_updates(len(self._updates))
        if note := self._close_charts(run):
            print(note)

    def _show_output(self, run: FollowedRun) -> None:
        final, changing = run.take_output()
        self._is_stale |= remember(self._history, final)
        for output in final:
            if is_update(output):
                self._updates[_display_id(output)] = output
            elif self._updates:
                self._updates.pop(_display_id(output), None)
        if not self._is_stale:
            _show([output for output in final if not is_update(output)])
        elif time.monotonic() >= self._may_redraw_at:
            self._redraw()
        self._live_is_buried |= bool(final)
        text = _live_text(run, changing)
        if text and self._live.is_placed and self._live_is_buried and self._moves < _MOST_MOVES:
            self._live.show_text("")  # it belongs below the rest, where the user is looking
            self._live, self._moves = Slot(), self._moves + 1
        self._live_is_buried &= self._live.is_placed
        self._live.show_text(text)

    def _send_updates(self, most: int) -> None:
        for own_id in list(self._updates)[:most]:
            _publish(self._updates.pop(own_id))

    def _redraw(self) -> None:
        """Jupyter can only clear the whole cell, so put back what the other ranks have shown."""
        charts = [slot for slot in self._charts if slot.is_placed]
        clear_output(wait=bool(self._history or charts))
        for slot in charts:
            slot.place()
        messages = _show(self._history)
        size = sum(sent_bytes(o.item.text) for o in self._history if isinstance(o.item, Line))
        size += sum(len(str(o.item.display.data)) for o in self._history if isinstance(o.item, Shown))
        self._live, self._is_stale = Slot(), False
        self._may_redraw_at = time.monotonic() + size / _REDRAWN_BYTES_PER_S + messages / _REDRAWN_MESSAGES_PER_S


class BackgroundView(_ViewWithCharts):
    """A cell that has ended can gain no outputs in every front end, so its places are made at the start."""

    _in_background = True

    def __init__(self, widgets: bool) -> None:
        super().__init__(widgets)
        self._text, self._gallery, self._refreshed_at = Slot(), Gallery(), 0.0

    def open(self, run: FollowedRun) -> None:
        # A run that this notebook has attached to has output already, and the cell can still take all of it.
        earlier = run.take_output()[0] if run.is_replayed else []
        self._history = [output for output in earlier if display_key(output)]
        _show([output for output in earlier if not (display_key(output) or isinstance(output.item, Clear))])
        self._text.show_text(_IN_BACKGROUND)
        self.place(with_text=False)

    def place(self, with_text: bool = True) -> None:
        """In the cell that is running, too. It goes on changing wherever it is."""
        for slot in [*([self._text] if with_text else []), *self._charts, *self._gallery.slots]:
            slot.place()

    def update(self, run: FollowedRun) -> None:
        self._update_charts(run)
        if time.monotonic() > self._refreshed_at + _BACKGROUND_REFRESH_S:
            remember(self._history, run.take_output()[0])
            asking = run.question and f"Rank {run.question.rank} waits for input. %ddp_wait asks you."
            self._refresh(run, asking or _IN_BACKGROUND)

    def close(self, run: FollowedRun) -> None:
        remember(self._history, run.take_output()[0])
        self._refresh(run, "\n".join(filter(None, [self._close_charts(run), run.ending])))

    def _refresh(self, run: FollowedRun, last_words: str) -> None:
        every_line = [output for output in self._history if isinstance(output.item, Line)]
        lines = list(map(as_text, every_line[-_BACKGROUND_LINES:]))
        warnings = [warning.text for warning in run.moment.warnings if warning.text not in lines]
        earlier = f"[{len(every_line) - len(lines):,} earlier lines]" if len(every_line) > len(lines) else ""
        changing = _live_text(run, run.moment.live_lines)
        self._text.show_text("\n".join(filter(None, [*warnings, earlier, *lines, changing, last_words])))
        self._gallery.show(self._history, at_once=run.is_done())
        self._refreshed_at = time.monotonic()


# A page that is reloaded keeps this line after the run's end, so it must be true then too.
_IN_BACKGROUND = "Started in the background. %ddp_status shows how it goes, %ddp_wait joins it, and %ddp_stop stops it."


def _no_charts(error: Exception) -> str:
    return (
        f"The charts could not be drawn: {type(error).__name__}: {error}\n"
        "The run is not affected, and its points are in nbddp.current_cluster().metrics"
    )


def _live_text(run: FollowedRun, changing: Iterable[Output]) -> str:
    return "\n".join(filter(None, [*map(as_text, changing), run.status]))


def _display_id(output: Output) -> str | None:
    key = display_key(output)
    return key and f"{_DISPLAY_PREFIX}-{key}"


def _show(outputs: list[Output]) -> int:
    """Returns about how many messages that took."""
    messages, in_turn = 0, _stream_changes(outputs) <= _MOST_STREAM_CHANGES
    for is_rich, group in groupby(outputs, lambda output: isinstance(output.item, Shown)):
        if is_rich:
            for output in group:
                print(label(output.ranks).rstrip(), flush=True)
                _publish(output)
                messages += 2
        else:
            # Each change of stream costs a message. So where there are many, stdout goes first, as in a plain cell.
            lines = list(group)
            if not in_turn:
                lines.sort(key=stream_of, reverse=True)
            print_outputs(lines, notices_to=notice_stream())
            messages += _stream_changes(lines)
    return messages


def notice_stream() -> str:
    """A notebook paints stderr red. Under ``nbddp run`` the reader is a terminal, as for a script."""
    return "stderr" if os.environ.get("NBDDP_RUN") else "stdout"


def _stream_changes(outputs: list[Output]) -> int:
    return sum(1 for _ in groupby(outputs, stream_of))


def _publish(output: Output) -> None:
    assert isinstance(output.item, Shown)
    display, own_id = output.item.display, _display_id(output)
    transient = {"display_id": own_id} if own_id else None
    publish_display_data(dict(display.data), dict(display.metadata), transient=transient, update=display.update)
