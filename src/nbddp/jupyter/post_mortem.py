"""Sending ``%debug`` and ``%pdb on`` to the rank that raised. The notebook's own traceback has only our frames."""

import sys
from typing import Any

from nbddp.errors import NbddpError, RankError, Stopped
from nbddp.jupyter.session import Session


def debug_on_ranks(session: Session) -> None:
    shell: Any = session.shell
    in_notebook = shell.debugger

    def debugger(force: bool = False) -> None:
        error, is_automatic = getattr(sys, "last_value", None), sys.exception() is not None
        is_ours = isinstance(error, NbddpError | Stopped) or (error is None and session.auto)
        if not is_ours:
            in_notebook(force)
        elif (force or shell.call_pdb) and (isinstance(error, RankError) or not is_automatic):
            try:
                session._cluster().debug()
            except NbddpError as refusal:
                if not is_automatic:
                    raise
                print(refusal, file=sys.stderr)  # the cell's own error is being shown

    shell.debugger = debugger
