"""A background run's figures and other rich output, in places that were made before it had any."""

import base64
import html
import itertools
import time
from collections.abc import Sequence

from nbddp.jupyter.slot import Content, Slot
from nbddp.protocol.rank import Display
from nbddp.results.output import Output, Shown, label

_OWN_PLACES = 8
_BYTES_PER_S = 300_000


class Gallery:
    """The first few have a place each. The rest share one, as HTML, which is sent whole and so ever less often."""

    def __init__(self) -> None:
        self.slots = [Slot() for _ in range(_OWN_PLACES + 1)]
        self._rest: list[Display] = []
        self._may_send_at = 0.0

    def show(self, history: Sequence[Output], at_once: bool) -> None:
        rich = [(output.ranks, output.item.display) for output in history if isinstance(output.item, Shown)]
        for slot, own in itertools.zip_longest(self.slots[:_OWN_PLACES], rich[:_OWN_PLACES]):
            slot.show(*((dict(own[1].data), dict(own[1].metadata)) if own else ({}, {})))
        rest = [display for _, display in rich[_OWN_PLACES:]]
        if rest != self._rest and (at_once or time.monotonic() >= self._may_send_at):
            data, metadata = _together(rich[_OWN_PLACES:])
            self.slots[-1].show(data, metadata)
            self._rest, self._may_send_at = rest, time.monotonic() + len(data.get("text/html", "")) / _BYTES_PER_S


def _together(displays: Sequence[tuple[tuple[int, ...], Display]]) -> Content:
    if not displays:
        return {}, {}
    page = "".join(f"<div><pre>{label(ranks)}</pre>{_as_html(display)}</div>" for ranks, display in displays)
    text = "\n".join(label(ranks) + display.data.get("text/plain", "") for ranks, display in displays)
    return {"text/html": page, "text/plain": text}, {}


def _as_html(display: Display) -> str:
    data = display.data
    if "text/html" in data:
        return str(data["text/html"])
    for kind in ("image/png", "image/jpeg", "image/gif", "image/svg+xml"):
        if (image := data.get(kind)) is not None:
            raw = image.encode() if kind.endswith("xml") and isinstance(image, str) else image
            source = html.escape(raw if isinstance(raw, str) else base64.b64encode(raw).decode())
            width = display.metadata.get(kind, {}).get("width")
            sized = f' width="{html.escape(str(width))}"' if width else ""
            return f'<img src="data:{kind};base64,{source}"{sized}>'
    text = next((data[kind] for kind in ("text/markdown", "text/latex", "text/plain") if kind in data), "")
    return f"<pre>{html.escape(str(text))}</pre>"
