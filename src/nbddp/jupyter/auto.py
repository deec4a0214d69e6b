"""Auto mode and ``%%local``: deciding, before IPython reads a cell, where it runs."""

import re
import sys

from nbddp import _ipykernel
from nbddp.jupyter import segments
from nbddp.jupyter.session import Session


def routing_call(code: str, first_line: int = 1) -> str:
    return f"get_ipython().magics_manager.registry['DDPMagics'].route({code!r}, {first_line})\n"


class Router:
    """An input transformer of IPython's, which turns a plain cell into a call of ``route`` in auto mode."""

    has_side_effects = True  # so IPython leaves it out when it only asks whether a cell is complete

    def __init__(self, session: Session) -> None:
        self._session = session

    def __call__(self, lines: list[str]) -> list[str]:
        at = segments.first_code(lines)
        if at is None:
            return lines
        is_routed = self._session.auto and self._is_users_own_cell()
        if is_routed and segments.begins_notebook("".join(lines)):
            self._session.end_auto()
            is_routed = False
        if re.fullmatch(r"%%local\s*(#.*)?\s*", lines[at]):
            rest = lines[at + 1 :]
            return rest if "".join(rest).startswith("%%") else ["\n"] * (at + 1) + rest  # blanks keep line numbers
        if re.match(r"\s*%%ddp\b", lines[at]):
            return [lines[at].strip() + "\n", *["\n"] * at, *lines[at + 1 :]]
        return [routing_call("".join(lines))] if is_routed else lines

    def _is_users_own_cell(self) -> bool:
        """Not code that a magic is running, nor a front end's own hidden request."""
        frame = sys._getframe()
        while frame.f_back is not None:
            frame = frame.f_back
            if frame.f_code.co_name == "run_code" and "IPython" in frame.f_code.co_filename:
                return False
        return not _ipykernel.is_hidden_request()
