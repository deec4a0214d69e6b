"""Auto mode and ``%%local``: deciding, before IPython reads a cell, where it runs."""

import re
import sys
from collections.abc import Iterator
from itertools import groupby

from nbddp import _ipykernel
from nbddp.jupyter.session import Session

_OWN_MAGIC = re.compile(
    r"\?{0,2}(%%?ddp\w*|\w+\s*=\s*%ddp_check|%%local|%(load|reload|unload)_ext\s+nbddp|%config\s+DDPMagics)\b"
)
_ONCE_ONLY = re.compile(r"([%!](pip|conda|mamba|uv))\b")  # ranks would race each other


def stays_local(line: str) -> bool:
    return bool(_OWN_MAGIC.match(line) or _ONCE_ONLY.match(line)) or line.strip() in ("exit", "quit")


def segments(cell: str) -> Iterator[tuple[bool, int, str]]:
    """Runs of lines: whether they stay in the notebook, the first one's number, and their text."""
    numbered = enumerate(cell.splitlines(keepends=True), 1)
    for local, group in groupby(numbered, lambda pair: stays_local(pair[1])):
        numbers, lines = zip(*group, strict=True)
        code = [place for place, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")]
        if code:
            yield local, numbers[code[0]], "".join(lines[code[0] :])


def first_code(lines: list[str]) -> int | None:
    """Comments may stand above a cell magic."""
    return next((place for place, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), None)


class Router:
    """An input transformer of IPython's, which turns a plain cell into a call of ``route`` in auto mode."""

    has_side_effects = True  # so IPython leaves it out when it only asks whether a cell is complete

    def __init__(self, session: Session) -> None:
        self._session = session

    def __call__(self, lines: list[str]) -> list[str]:
        at = first_code(lines)
        if at is None:
            return lines
        if re.fullmatch(r"%%local\s*(#.*)?\s*", lines[at]):
            rest = lines[at + 1 :]
            return rest if "".join(rest).startswith("%%") else ["\n"] * (at + 1) + rest  # blanks keep line numbers
        if re.match(r"\s*%%ddp\b", lines[at]):
            return [lines[at].strip() + "\n", *["\n"] * at, *lines[at + 1 :]]
        if not self._session.auto or not self._is_users_own_cell():
            return lines
        if lines[at].startswith("%%writefile"):
            return lines[at:]
        if "".join(lines).strip() == "%debug":
            return ["%ddp_debug\n"]
        return [f"get_ipython().magics_manager.registry['DDPMagics'].route({''.join(lines)!r})\n"]

    def _is_users_own_cell(self) -> bool:
        """Not code that a magic is running, nor a front end's own hidden request."""
        frame = sys._getframe()
        while frame.f_back is not None:
            frame = frame.f_back
            if frame.f_code.co_name == "run_code" and "IPython" in frame.f_code.co_filename:
                return False
        return not _ipykernel.is_hidden_request()
