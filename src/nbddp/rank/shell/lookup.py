"""Answering the notebook's editor about this rank's namespace, even while a cell runs."""

import builtins
import functools
import inspect
import json
import keyword
import os
import re
import threading
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.tokenutil import token_at_cursor
from torch import nn

from nbddp.protocol.rank import Found, LookUp, LookUpKind

_MOST_COMPLETIONS = 500
_LONGEST_CALL = 2000
_STRING_OR_COMMENT = re.compile(r"""'[^'\n]*'|"[^"\n]*"|#.*""")
_CLOSED = re.compile(r"[(\[{][^()\[\]{}]*[)\]}]")


class Lookups:
    """Answers the editor's requests for completion and help, from the live objects in this rank's namespace."""

    def __init__(self, shell: InteractiveShell, send: Callable[[Found], None]) -> None:
        self._shell, self._send = shell, send
        self._looking = threading.Lock()
        self._answers: dict[LookUpKind, Callable[[LookUp], Any]] = {
            "complete": self._complete,
            "inspect": self._inspect,
            "exists": self._exists,
            "folder": _folder,
            "variable": lambda request: [os.environ.get(request.code)],
        }
        shell.Completer.use_jedi = False  # we have the live objects, and jedi takes seconds over torch

    def start(self, request: LookUp) -> None:
        # In a thread of its own, since a property of the user's can take any time, and Stop must still be heard.
        if self._looking.acquire(blocking=False):
            threading.Thread(target=self._answer, args=(request,), name="nbddp-lookup", daemon=True).start()

    def _answer(self, request: LookUp) -> None:
        try:
            value = self._answers[request.kind](request)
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
        if dotted and (dotted[0] or self._keywords(before)) and not re.match(r"\s*(import|from|%|!)", line):
            owner, start = dotted[1].rstrip("."), dotted[2]
            names = [] if owner else [f"{name}=" for name in self._keywords(before) if name.startswith(start)]
            names += sorted({name for name in self._names(owner) if name.startswith(start)})
            return start, [name for name in names if start or not name.startswith("_")][:_MOST_COMPLETIONS]
        with provisionalcompleter():
            found = list(self._shell.Completer.completions(before, len(before)))[:_MOST_COMPLETIONS]
        first = min((completion.start for completion in found), default=len(before))
        return before[first:], [before[first : completion.start] + completion.text for completion in found]

    def _names(self, owner: str) -> list[str]:
        if not owner:
            return [*self._shell.user_ns, *dir(builtins), *keyword.kwlist]
        return dir(self._value(owner))

    def _value(self, dotted: str) -> Any:
        """IPython's own completer will not look through a module's __getattr__, as in `model.module.`."""
        first, *attributes = dotted.split(".")
        return functools.reduce(getattr, attributes, ChainMap(self._shell.user_ns, vars(builtins))[first])

    def _keywords(self, before: str) -> list[str]:
        """Of the call whose next argument is being typed, less those that have been given."""
        code = _STRING_OR_COMMENT.sub(lambda found: "" if found[0][0] == "#" else "''", before)
        while (flatter := _CLOSED.sub("''", code)) != code:
            code = flatter
        call = re.search(r"(?<![\w.'])([^\W\d][\w.]*)\(((?:[^(\[{]*,)?)\s*\w*$", code[-_LONGEST_CALL:])
        try:
            names = _parameters(self._value(call[1])) if call else []
        except (KeyError, AttributeError):
            return []
        given = re.findall(r"(\w+)\s*=(?!=)", call[2]) if call else []
        return [name for name in names if name not in given]


def _parameters(function: Any) -> list[str]:
    if isinstance(function, nn.Module):
        function = function.forward
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # torch's builtins have theirs in the first lines of their help
        return re.findall(r"(\w+)(?:: \w+)?=", (inspect.getdoc(function) or "").partition("\n\n")[0])
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def _folder(request: LookUp) -> str | None:
    """Where this rank works, unless its host lacks the folder that the request names."""
    return os.getcwd() if os.path.isdir(request.code or os.curdir) else None
