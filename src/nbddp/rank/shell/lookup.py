"""Answering the notebook's editor about this rank's namespace, even while a cell runs."""

import builtins
import json
import keyword
import re
import threading
from collections.abc import Callable
from typing import Any

from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.tokenutil import token_at_cursor

from nbddp.protocol.rank import Found, LookUp

_MOST_COMPLETIONS = 500


class Lookups:
    """Answers the editor's requests for completion and help, from the live objects in this rank's namespace."""

    def __init__(self, shell: InteractiveShell, send: Callable[[Found], None]) -> None:
        self._shell, self._send = shell, send
        self._looking = threading.Lock()
        shell.Completer.use_jedi = False  # we have the live objects, and jedi takes seconds over torch

    def start(self, request: LookUp) -> None:
        # In a thread of its own, since a property of the user's can take any time, and Stop must still be heard.
        if self._looking.acquire(blocking=False):
            threading.Thread(target=self._answer, args=(request,), name="nbddp-lookup", daemon=True).start()

    def _answer(self, request: LookUp) -> None:
        try:
            value = {"complete": self._complete, "inspect": self._inspect, "exists": self._exists}[request.kind](
                request
            )
            value = json.loads(json.dumps(value))  # none of the user's own types may leave this process
        except Exception:  # the user's objects may raise anything, and the editor then has nothing to offer
            value = None
        self._looking.release()
        self._send(Found(request.id, value))

    def _exists(self, request: LookUp) -> bool:
        return request.code in self._shell.user_ns

    def _inspect(self, request: LookUp) -> Any:
        return self._shell.object_inspect_mime(token_at_cursor(request.code, request.cursor), request.detail)

    def _complete(self, request: LookUp) -> tuple[str, list[str]]:
        """The text before the cursor that is to be replaced, and what with."""
        before = request.code[: request.cursor]
        line = before.rpartition("\n")[2]
        dotted = re.search(r"""(?<![\w.'")\]/%])((?:[^\W\d]\w*\.)*)([^\W\d]\w*|)$""", line)
        if dotted and dotted[0] and not re.match(r"\s*(import|from|%|!)", line):
            owner, start = dotted[1].rstrip("."), dotted[2]
            names = sorted({name for name in self._names(owner) if name.startswith(start)})
            return start, [name for name in names if start or not name.startswith("_")][:_MOST_COMPLETIONS]
        with provisionalcompleter():
            found = list(self._shell.Completer.completions(before, len(before)))[:_MOST_COMPLETIONS]
        first = min((completion.start for completion in found), default=len(before))
        return before[first:], [before[first : completion.start] + completion.text for completion in found]

    def _names(self, owner: str) -> list[str]:
        if not owner:
            return [*self._shell.user_ns, *dir(builtins), *keyword.kwlist]
        # IPython's own completer will not look through a module's __getattr__, as in `model.module.`.
        value = self._shell.user_ns[owner.partition(".")[0]]
        for attribute in owner.split(".")[1:]:
            value = getattr(value, attribute)
        return dir(value)
