"""The table of ranks."""

import html

from nbddp.protocol.client import RankStatus
from nbddp.wording import table

_COLUMNS = ("rank", "host", "pid", "device", "backend", "state")


class Status(tuple[RankStatus, ...]):
    """A row for each rank. It prints, and shows in a notebook, as a table."""

    note = ""
    """About the hosts: the time that is left, and any that is out of reach."""

    def _cells(self) -> list[list[str]]:
        return [["" if (value := getattr(row, name)) is None else str(value) for name in _COLUMNS] for row in self]

    def __repr__(self) -> str:
        return "\n".join([*table([_COLUMNS, *self._cells()]), *self.note.splitlines()])

    def _repr_pretty_(self, printer: object, _cycle: bool) -> None:
        printer.text(repr(self))  # type: ignore[attr-defined]

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(row("td", cells) for cells in self._cells())
        note = "".join(f'<div class="tex2jax_ignore">{html.escape(line)}</div>' for line in self.note.splitlines())
        head = row("th", list(_COLUMNS))
        return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>{note}'
