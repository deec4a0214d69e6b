"""Showing a run as plain text, in a script, a test or a terminal."""

import shutil
import sys
import time
from collections.abc import Iterable
from itertools import groupby

from nbddp.client.run import FollowedRun
from nbddp.errors import Detached, Stopped
from nbddp.protocol.rank import Clear
from nbddp.results.output import Output, as_text, stream_of

_REPORT_EVERY_S = 10.0
_MOST_SUMMARIES = 12


def print_outputs(outputs: Iterable[Output], notices_to: str = "stderr") -> None:
    outputs = (output for output in outputs if not isinstance(output.item, Clear))
    for stream, group in groupby(outputs, stream_of):
        file = getattr(sys, notices_to if stream == "notice" else stream)
        print("\n".join(map(as_text, group)), file=file, flush=True)


def summaries(run: FollowedRun) -> list[str]:
    shown = [run.metrics.data(key).summary() for key in run.metrics.entries()[:_MOST_SUMMARIES]]
    return [*shown, *run.metrics.warnings_after(_MOST_SUMMARIES)]


class TextView:
    """On a terminal, bars and metrics are redrawn in place. Elsewhere they are printed now and then."""

    def __init__(self, in_background: bool = False) -> None:
        self._in_background = in_background
        self._live_rows = 0
        self._status = ""
        self._reported_at = time.monotonic()

    def open(self, run: FollowedRun) -> None:
        pass

    def update(self, run: FollowedRun) -> None:
        final, changing = run.take_output()
        self._erase()
        print_outputs(final)
        due = time.monotonic() - self._reported_at >= _REPORT_EVERY_S
        if not self._in_background and sys.stderr.isatty() and not run.question:
            self._draw([*map(as_text, changing), *summaries(run), *run.status.splitlines()])
        elif due or _gist(run.status) not in ("", _gist(self._status)):
            progress = [*map(as_text, changing), *summaries(run)] if due else []
            self._reported_at, self._status = time.monotonic(), run.status
            for line in filter(None, [*progress, run.status]):
                print(line, file=sys.stderr, flush=True)

    def close(self, run: FollowedRun) -> None:
        self._erase()
        print_outputs(run.take_output()[0])
        for line in summaries(run):
            print(line)
        if (
            self._in_background and run.error and not isinstance(run.error, Stopped | Detached)
        ):  # nobody may wait for it
            print(f"{run.header.label} failed. {type(run.error).__name__}: {run.error}", file=sys.stderr, flush=True)

    def _draw(self, lines: list[str]) -> None:
        columns, rows = shutil.get_terminal_size()
        lines = lines[-(rows - 1) :]
        print("".join(line[: columns - 1] + "\x1b[0m\n" for line in lines), end="", file=sys.stderr, flush=True)
        self._live_rows = len(lines)

    def _erase(self) -> None:
        if self._live_rows:
            print(f"\x1b[{self._live_rows}A\x1b[J", end="", file=sys.stderr, flush=True)
            self._live_rows = 0


def _gist(status: str) -> str:
    """A status less its numbers, so that a ticking clock is not news."""
    return "".join(character for character in status if not character.isdigit())
