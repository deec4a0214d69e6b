"""What differs between ipywidgets 7 and 8."""

from typing import Any

import ipywidgets


def output_of(widget: ipywidgets.Widget, text: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The output that shows a widget. In ipywidgets 7 a widget displays itself, and has no such bundle to give."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view, "text/plain": text}, {}


def latest_page() -> object:
    """It changes whenever a page that has been loaded asks for the kernel's widgets."""
    return ipywidgets.Widget._control_comm


def close(widget: ipywidgets.Widget) -> None:
    """With its children, and the parts that are widgets of their own."""
    for child in getattr(widget, "children", ()):
        close(child)
    for part in (getattr(widget, "style", None), widget.layout, widget):
        if part is not None:
            part.close()
