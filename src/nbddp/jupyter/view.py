"""Showing a run in a notebook: text as ordinary streams, rich output, a live region, and the dashboard."""

import secrets
from itertools import groupby
from typing import TYPE_CHECKING

from IPython.display import publish_display_data

from nbddp.cluster.run import Run
from nbddp.cluster.textview import as_text, label, print_outputs
from nbddp.cluster.transcript import Output, Shown

if TYPE_CHECKING:
    from nbddp.jupyter.dashboard import Dashboard

_MOST_MOVES = 100
_WIDGET = "application/vnd.jupyter.widget-view+json"
_DISPLAY_PREFIX = secrets.token_hex(4)


class NotebookView:
    _is_warm = False

    def __init__(self, widgets: bool) -> None:
        self._widgets = widgets
        self._dashboard: Dashboard | None = None
        self._live = _LiveRegion()

    def update(self, run: Run) -> None:
        self._show_output(run)
        if dashboard := self._dashboard_of(run):
            dashboard.update()
        elif not NotebookView._is_warm:  # the first run is a start-up, with nothing to do but wait
            from nbddp.jupyter.dashboard import warm_up

            NotebookView._is_warm = True
            warm_up()

    def close(self, run: Run) -> None:
        self._show_output(run)
        if dashboard := self._dashboard_of(run):
            dashboard.close()

    def _dashboard_of(self, run: Run) -> "Dashboard | None":
        if self._dashboard is None and run.board.versions():
            from nbddp.jupyter.dashboard import Dashboard

            self._dashboard = Dashboard(run.board, self._widgets)
        return self._dashboard

    def _show_output(self, run: Run) -> None:
        final, changing = run.take_output()
        for is_rich, outputs in groupby(final, lambda output: isinstance(output.item, Shown)):
            if is_rich:
                _show_rich(list(outputs))
            else:
                print_outputs(outputs)
        self._live.show("\n".join(filter(None, [*map(as_text, changing), run.status])), buried=bool(final))


def _show_rich(outputs: list[Output]) -> None:
    # Of many updates to one display, only the last would be seen.
    latest = {(o.ranks, o.item.display.display_id): o for o in outputs if isinstance(o.item, Shown)}
    for output in outputs:
        assert isinstance(output.item, Shown)
        display = output.item.display
        if display.update and latest[output.ranks, display.display_id] is not output:
            continue
        if _WIDGET in display.data:
            print(f"{label(output.ranks)}A widget made on a rank cannot be shown: {display.data['text/plain'][:80]}")
            continue
        if not display.update:
            print(label(output.ranks).rstrip(), flush=True)
        own_id = (
            {"display_id": f"{_DISPLAY_PREFIX}-{output.ranks[0]}-{display.display_id}"} if display.display_id else None
        )
        publish_display_data(dict(display.data), dict(display.metadata), transient=own_id, update=display.update)


class _LiveRegion:
    """Text that is redrawn in place, below the rest of the output, and that leaves nothing behind."""

    def __init__(self) -> None:
        self._id: str | None = None
        self._text = ""
        self._buried = False
        self._moves = 0

    def show(self, text: str, buried: bool) -> None:
        self._buried |= buried
        if self._id and text and self._buried and self._moves < _MOST_MOVES:
            self._publish("", update=True)
            self._id, self._moves = None, self._moves + 1
        if self._id is None and text:
            self._id, self._buried = secrets.token_hex(8), False
            self._publish(text, update=False)
        elif self._id and text != self._text:
            self._publish(text, update=True)

    def _publish(self, text: str, update: bool) -> None:
        self._text = text
        publish_display_data({"text/plain": text} if text else {}, transient={"display_id": self._id}, update=update)
