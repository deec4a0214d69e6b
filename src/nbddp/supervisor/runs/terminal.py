"""Just enough of a terminal to tell finished lines from progress bars that are still being redrawn."""

import re

LONGEST_LINE = 10_000
_MOST_OPEN_ROWS = 40
_CONTROLS = re.compile(r"(\r|\n|\x08|\x1b\[[0-9]*[AK]|\x1b\[\?25[hl])")
_OVERWRITTEN = re.compile(r"\r[^\r\n\x08\x1b]++(?=\r[^\r\n\x08\x1b])")
_UNFINISHED_CONTROL = re.compile(r"\x1b(\[[0-9?]{0,8})?$")


class Screen:
    """The rows of one rank's stream that may still be written over."""

    def __init__(self) -> None:
        self._rows = [""]
        self._row = 0
        self._at_start = False
        self._cursor_hidden = False
        self._unparsed = ""

    def write(self, text: str) -> list[str]:
        """Returns the lines that this has finished."""
        text, self._unparsed = self._unparsed + text, ""
        if unfinished := _UNFINISHED_CONTROL.search(text[-12:]):
            text, self._unparsed = text[: -len(unfinished[0])], unfinished[0]
        if self._row < len(self._rows) - 1 or any(control in text for control in "\r\x08\x1b"):
            for part in filter(None, _CONTROLS.split(_OVERWRITTEN.sub("", text))):
                self._apply(part)
        else:
            self._add_plain(*text.split("\n"))
        # rich hides the cursor for as long as it may come back to the rows above it.
        finished = max(0, self._row - _MOST_OPEN_ROWS) if self._cursor_hidden else self._row
        lines, self._rows, self._row = self._rows[:finished], self._rows[finished:], self._row - finished
        return lines

    def open_lines(self) -> list[str]:
        return [row for row in self._rows if row.strip()]

    def close(self) -> list[str]:
        lines = self.open_lines()
        self._rows, self._row = [""], 0
        return lines

    def _add_plain(self, first: str, *rest: str) -> None:
        """What ``_apply`` would do with plain lines at the bottom, in one go."""
        if first:
            self._apply(first)
        if rest:
            self._rows += map(shorten, rest)
            self._row, self._at_start = self._row + len(rest), not rest[-1]

    def _apply(self, part: str) -> None:
        rows = self._rows
        if part == "\n":
            self._row, self._at_start = self._row + 1, True
            if self._row == len(rows):
                rows.append("")
        elif part == "\r":
            self._at_start = True
        elif part == "\x08":
            rows[self._row] = rows[self._row][:-1]
        elif not _CONTROLS.fullmatch(part):
            # Text after a carriage return replaces the row: bars pad themselves, and columns mean little with colours.
            row = part if self._at_start else rows[self._row] + part
            rows[self._row], self._at_start = shorten(row), False
        elif part.endswith("A"):
            self._row = max(0, self._row - int(part[2:-1] or 1))
        elif part.endswith("K"):
            if self._at_start or part == "\x1b[2K":
                rows[self._row] = ""
        else:
            self._cursor_hidden = part.endswith("l")


def shorten(text: str, longest: int = LONGEST_LINE) -> str:
    half = longest // 2
    return text if len(text) <= longest else f"{text[:half]} [...] {text[-half + 7 :]}"
