"""A place in a cell's output that can be filled again later, from any cell or thread."""

import secrets
from typing import Any

from IPython.display import publish_display_data

Content = tuple[dict[str, Any], dict[str, Any]]
"""An output's data and metadata."""


class Slot:
    """One display with an id of its own, which is updated only when its content changes."""

    def __init__(self) -> None:
        self._id = secrets.token_hex(8)
        self._content: Content = ({}, {})
        self.is_placed = False

    def place(self) -> None:
        """Put it at the end of the cell's output, as it is."""
        self.is_placed = True
        publish_display_data(*self._content, transient={"display_id": self._id})

    def show(self, data: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        content = data, metadata or {}
        if content != self._content:
            self._content = content
            if self.is_placed:
                publish_display_data(*content, transient={"display_id": self._id}, update=True)
            else:
                self.place()

    def show_text(self, text: str) -> None:
        self.show({"text/plain": text} if text else {})
