"""A run's output, once what ranks print alike has been merged."""

import dataclasses
import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from nbddp.protocol.rank import Clear, Display
from nbddp.wording import ranges


class Line(NamedTuple):
    """Finished text, without its last newline."""

    stream: str
    text: str


@dataclass(frozen=True)
class Shown:
    """A rich output. Two are equal if they look the same."""

    look: int
    display: Display = field(compare=False)


class Output(NamedTuple):
    """One item, and the ranks that it came from."""

    ranks: tuple[int, ...]
    """Empty for a line of nbddp's own."""
    item: Line | Shown | Clear


def sent_bytes(text: str) -> int:
    """Its size in a Jupyter message, where a control character takes six bytes."""
    if text.isascii() and text.isprintable():
        return len(text)
    return len(json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace"))


@functools.lru_cache(maxsize=256)
def label(ranks: tuple[int, ...]) -> str:
    return f"[{text}] " if (text := ranges(ranks)) else ""


def as_text(output: Output) -> str:
    item = output.item
    assert not isinstance(item, Clear)
    text = item.text if isinstance(item, Line) else item.display.data.get("text/plain", "<rich output>")
    prefix = label(output.ranks)
    return prefix + text.replace("\n", "\n" + prefix)


def stream_of(output: Output) -> str:
    return output.item.stream if isinstance(output.item, Line) else "stdout"


def display_key(output: Output) -> str | None:
    """What a display that can be updated has in common with its updates."""
    own = output.item.display.display_id if isinstance(output.item, Shown) else None
    return own and f"{output.ranks[0]}-{own}"


def is_update(output: Output) -> bool:
    return isinstance(output.item, Shown) and output.item.display.update


def remember(history: list[Output], outputs: Iterable[Output]) -> bool:
    """Keep ``history`` as what the cell should show. Returns whether a rank has cleared its output."""
    cleared_before: dict[int, int] = {}
    updated: dict[str | None, Shown] = {}
    for output in outputs:
        if isinstance(output.item, Clear):
            cleared_before[output.ranks[0]] = len(history)
        elif isinstance(output.item, Shown) and output.item.display.update:
            updated[display_key(output)] = Shown(0, dataclasses.replace(output.item.display, update=False))
        else:
            updated.pop(display_key(output), None)
            history.append(output)
    if updated:
        history[:] = [Output(o.ranks, updated[own]) if (own := display_key(o)) in updated else o for o in history]
    if cleared_before:
        left = [tuple(r for r in o.ranks if at >= cleared_before.get(r, 0)) for at, o in enumerate(history)]
        history[:] = [Output(ranks, o.item) for ranks, o in zip(left, history, strict=True) if ranks or not o.ranks]
    return bool(cleared_before)
