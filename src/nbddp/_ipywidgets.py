"""What differs between ipywidgets 7 and 8."""

from typing import Any

import ipywidgets


def view_of(widget: ipywidgets.Widget) -> dict[str, Any]:
    """The output that shows a widget. In ipywidgets 7 a widget displays itself, and has no such bundle to give."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view}


def close(widget: ipywidgets.Widget) -> None:
    """With the parts that are widgets of their own."""
    for part in (getattr(widget, "style", None), widget.layout, widget):
        if part is not None:
            part.close()
