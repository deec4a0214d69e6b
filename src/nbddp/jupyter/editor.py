"""Completion, inspection and hints from the ranks' namespace."""

import re
import sys
from typing import Any

from IPython.core.completer import Completion
from IPython.core.interactiveshell import ExecutionResult

from nbddp import _ipykernel
from nbddp.jupyter.segments import Place, place_of
from nbddp.jupyter.session import Session


class Editor:
    """Sends Tab and Shift-Tab to a rank where the code under the cursor would run there."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def install(self) -> None:
        # Not through a matcher of IPython's: before 8.6 one neither sees the whole cell nor silences the others.
        shell: Any = self._session.shell
        shell.events.register("post_run_cell", self._suggest_pull)
        if kernel := getattr(shell, "kernel", None):
            self._complete_locally, kernel.do_complete = kernel.do_complete, self._complete_in_kernel
            self._inspect_locally, kernel.do_inspect = kernel.do_inspect, self._inspect
        else:
            self._complete_locally, shell.Completer.completions = (
                shell.Completer.completions,
                self._complete_in_terminal,
            )

    def _code_for_ranks(self, cell: str, cursor: int) -> tuple[str, int] | None:
        """The code under the cursor, and the cursor in it, if the ranks would run it."""
        start = cell.rfind("\n", 0, cursor) + 1
        if magic := re.match(r"\s*(%ddp|%ddp_pull|%ddp_copy)\s", cell[start:cursor]):
            return cell[start + magic.end() :], cursor - start - magic.end()
        if header := re.match(r"(\s*#.*\n)*\s*%%ddp\b.*\n", cell):
            return (cell[header.end() :], cursor - header.end()) if cursor >= header.end() else None
        is_local = place_of(cell[start:]) is Place.NOTEBOOK or re.match(r"(\s*#.*\n)*\s*%%local", cell)
        in_auto = self._session.auto and not is_local
        return (cell, cursor) if in_auto and not cell[start:cursor].startswith("%d") else None

    def _completions(self, code: str, cursor: int) -> tuple[int, list[str]] | None:
        """Where the text to replace begins, and what with. ``None`` if the code is the notebook's."""
        place, cluster = self._code_for_ranks(code, cursor), self._session.live_cluster()
        if place is None or cluster is None:
            return None
        fragment, texts = cluster.look_up("complete", *place) or ("", [])
        return cursor - len(fragment), texts

    def _complete_in_kernel(self, code: str, cursor_pos: int | None) -> Any:
        end = len(code) if cursor_pos is None else cursor_pos
        if (found := self._completions(code, end)) is None:
            return self._complete_locally(code, cursor_pos)
        start, texts = found
        metadata = {
            "_jupyter_types_experimental": [{"start": start, "end": end, "text": t, "type": "ranks"} for t in texts]
        }
        return {"status": "ok", "matches": texts, "cursor_start": start, "cursor_end": end, "metadata": metadata}

    def _complete_in_terminal(self, text: str, offset: int) -> Any:
        if (found := self._completions(text, offset)) is None:
            return self._complete_locally(text, offset)
        return (Completion(found[0], offset, each, type="ranks") for each in found[1])

    def _inspect(self, code: str, cursor_pos: int, detail_level: int = 0, *args: Any, **kwargs: Any) -> Any:
        place, cluster = self._code_for_ranks(code, cursor_pos), self._session.live_cluster()
        if place is None or cluster is None:
            return self._inspect_locally(code, cursor_pos, detail_level, *args, **kwargs)
        found = cluster.look_up("inspect", *place, detail_level)
        data = {"text/plain": found["text/plain"]} if found else {}
        return {"status": "ok", "found": bool(found), "data": data, "metadata": {}}

    def _suggest_pull(self, result: ExecutionResult | None) -> None:
        if _ipykernel.is_hidden_request():
            return
        error, cluster = result and result.error_in_exec, self._session.live_cluster()
        if isinstance(error, NameError) and error.name and cluster and cluster.look_up("exists", error.name):
            advice = f"To copy it: %ddp_pull {error.name}. To run this cell there, start it with %%ddp"
            print(f"The ranks have a variable {error.name}. {advice}", file=sys.stderr)
