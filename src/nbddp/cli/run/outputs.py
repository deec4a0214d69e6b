"""What a kernel's messages do to a notebook's cells, and how they show in a terminal."""

import re
import shutil
import sys
import time
from collections import defaultdict
from typing import Any

from nbddp.cli.notebook_file import CodeCell

_REPORT_EVERY_S = 10.0
_FIELDS = {
    "stream": ("name", "text"),
    "display_data": ("data", "metadata"),
    "execute_result": ("data", "metadata", "execution_count"),
    "error": ("ename", "evalue", "traceback"),
}


class Outputs:
    """Stores a kernel's output messages in the notebook's cells for ``NotebookRun``, and prints them."""

    def __init__(self) -> None:
        self._displays: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._cell: dict[str, Any] = {}
        self._clear_is_due = False
        self._terminal = _Terminal()

    def begin(self, cell: CodeCell) -> None:
        self._cell, self._clear_is_due = cell.stored, False
        self._terminal.write(f"--- cell {cell.number}\n", "stderr")

    def end(self) -> None:
        # A live line that has been wiped leaves an empty display.
        self._cell["outputs"] = [output for output in self._cell["outputs"] if output.get("data") != {}]
        self._terminal.settle()

    def take(self, kind: str, content: dict[str, Any]) -> None:
        display_id = (content.get("transient") or {}).get("display_id")
        if kind == "execute_input":
            self._cell["execution_count"] = content["execution_count"]
        elif kind == "clear_output":
            self._clear_is_due = content["wait"]
            if not content["wait"]:
                self._cell["outputs"] = []
        elif kind == "update_display_data":
            for output in self._displays[str(display_id)]:
                output.update(data=content["data"], metadata=content["metadata"])
        elif kind in _FIELDS:
            self._add({"output_type": kind} | {name: content[name] for name in _FIELDS[kind]}, display_id)
        self._show(kind, content, display_id)

    def _add(self, output: dict[str, Any], display_id: str | None) -> None:
        if self._clear_is_due:
            self._cell["outputs"], self._clear_is_due = [], False
        outputs = self._cell["outputs"]
        if "text" in output and outputs and outputs[-1].get("name") == output["name"]:
            earlier, newline, last_line = outputs[-1]["text"].rpartition("\n")
            # Of a progress bar, only the last drawing is kept.
            outputs[-1]["text"] = earlier + newline + re.sub(r"(?m)^.*\r(?=[^\n])", "", last_line + output["text"])
            return
        outputs.append(output)
        if display_id:
            self._displays[display_id].append(output)

    def _show(self, kind: str, content: dict[str, Any], display_id: str | None) -> None:
        text = content.get("data", {}).get("text/plain", "") if kind.endswith(("display_data", "result")) else ""
        if kind == "stream":
            self._terminal.write(content["text"], content["name"])
        elif kind == "error":
            self._terminal.write("\n".join(content["traceback"]) + "\n", "stderr")
        elif display_id:
            self._terminal.show_live(display_id, text)
        elif text:
            self._terminal.write(text + "\n", "stdout")


class _Terminal:
    """Displays that change are redrawn below the other output, or in a log file printed now and then."""

    def __init__(self) -> None:
        self._live: dict[str, str] = {}
        self._rows = 0
        self._mid_line = False
        self._reported_at = time.monotonic()

    def write(self, text: str, name: str) -> None:
        stream = sys.stderr if name == "stderr" else sys.stdout
        self._erase()
        text = text if stream.isatty() else re.sub(r"\x1b\[[0-9;]*m", "", text)
        print(text.encode(stream.encoding, "replace").decode(stream.encoding), end="", file=stream, flush=True)
        self._mid_line = not text.endswith("\n")
        self._draw()

    def show_live(self, display_id: str, text: str) -> None:
        self._live[display_id] = text
        self._erase()
        self._draw()
        if not sys.stderr.isatty() and self._lines() and time.monotonic() > self._reported_at + _REPORT_EVERY_S:
            self._reported_at = time.monotonic()
            self.write("".join(line + "\n" for line in self._lines()), "stderr")

    def settle(self) -> None:
        lines, self._live = self._lines(), {}
        self._erase()
        if lines or self._mid_line:
            self.write("\n" * self._mid_line + "".join(line + "\n" for line in lines), "stdout")

    def _lines(self) -> list[str]:
        return [line for text in self._live.values() for line in text.splitlines()]

    def _draw(self) -> None:
        if sys.stderr.isatty() and not self._mid_line:
            columns, rows = shutil.get_terminal_size()
            lines = [line[: columns - 1] for line in self._lines()[1 - rows :]]
            self._rows = len(lines)
            sys.stderr.writelines(f"{line}\x1b[0m\n" for line in lines)
            sys.stderr.flush()

    def _erase(self) -> None:
        rows, self._rows = self._rows, 0
        if rows:
            sys.stderr.write(f"\x1b[{rows}F\x1b[J")
            sys.stderr.flush()
