"""Completion, inspection and hints from the ranks' namespace."""

import re
import sys
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher
from IPython.core.interactiveshell import ExecutionResult

from nbddp.jupyter.auto import stays_local
from nbddp.jupyter.session import Session


class Editor:
    def __init__(self, session: Session) -> None:
        self._session = session

    def install(self) -> None:
        shell = self._session.shell

        @context_matcher(identifier="nbddp", priority=100)  # type: ignore[untyped-decorator,unused-ignore]
        def on_the_ranks(context: CompletionContext) -> Any:
            return self._complete(context)

        shell.Completer.custom_matchers.append(on_the_ranks)
        shell.events.register("post_run_cell", self._suggest_pull)
        if kernel := getattr(shell, "kernel", None):
            self._inspect_locally, kernel.do_inspect = kernel.do_inspect, self._inspect

    def _code_for_ranks(self, cell: str, cursor: int) -> tuple[str, int] | None:
        """The code under the cursor, and the cursor in it, if the ranks would run it."""
        start = cell.rfind("\n", 0, cursor) + 1
        if magic := re.match(r"\s*(%ddp|%ddp_pull|%ddp_copy)\s", cell[start:cursor]):
            return cell[start + magic.end() :], cursor - start - magic.end()
        if header := re.match(r"\s*%%ddp\b.*\n", cell):
            return (cell[header.end() :], cursor - header.end()) if cursor >= header.end() else None
        in_auto = self._session.auto and not stays_local(cell[start:]) and not cell.lstrip().startswith("%%local")
        return (cell, cursor) if in_auto and not cell[start:cursor].startswith("%d") else None

    def _complete(self, context: CompletionContext) -> dict[str, Any]:
        lines = context.full_text.splitlines(keepends=True)
        cursor = sum(map(len, lines[: context.cursor_line])) + context.cursor_position
        place, cluster = self._code_for_ranks(context.full_text, cursor), self._session.live_cluster()
        if place is None or cluster is None:
            return {"completions": []}
        fragment, texts = cluster._look_up("complete", *place) or ("", [])
        return {"completions": list(map(SimpleCompletion, texts)), "matched_fragment": fragment, "suppress": True}

    def _inspect(self, code: str, cursor_pos: int, detail_level: int = 0, *args: Any, **kwargs: Any) -> Any:
        place, cluster = self._code_for_ranks(code, cursor_pos), self._session.live_cluster()
        if place is None or cluster is None:
            return self._inspect_locally(code, cursor_pos, detail_level, *args, **kwargs)
        found = cluster._look_up("inspect", *place, detail_level)
        data = {"text/plain": found["text/plain"]} if found else {}
        return {"status": "ok", "found": bool(found), "data": data, "metadata": {}}

    def _suggest_pull(self, result: ExecutionResult | None) -> None:
        error, cluster = result and result.error_in_exec, self._session.live_cluster()
        if isinstance(error, NameError) and error.name and cluster and cluster._look_up("exists", error.name):
            advice = f"To copy it: %ddp_pull {error.name}. To run this cell there, start it with %%ddp"
            print(f"The ranks have a variable {error.name}. {advice}", file=sys.stderr)
