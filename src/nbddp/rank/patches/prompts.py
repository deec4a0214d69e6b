"""``input()`` and the debugger on a rank, which has no terminal: the notebook asks the user for it."""

import builtins
import getpass
import pdb
import queue
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from nbddp.errors import UsageError
from nbddp.protocol import Answer, Ask
from nbddp.rank import frames
from nbddp.rank.patches.wrapping import around

_NOT_STEPPED_INTO = ["nbddp.*", "IPython.*", "ipykernel.*", "traitlets.*"]


class Prompter:
    def __init__(self, send: Callable[[Ask], None]) -> None:
        self._send = send
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._asked = 0
        around(builtins, "input", lambda _, prompt="": self._ask(str(prompt), password=False))
        around(getpass, "getpass", lambda _, prompt="Password: ", stream=None: self._ask(prompt, password=True))
        around(sys, "breakpointhook", _break)

    def answer(self, answer: Answer) -> None:
        self._answers.put(answer)

    def _ask(self, prompt: str, password: bool) -> str:
        debugger = any(isinstance(frame.f_locals.get("self"), pdb.Pdb) for frame in _callers(depth=6))
        self._asked += 1
        self._send(Ask(self._asked, prompt, password, debugger))
        while (answer := self._answers.get()).number != self._asked:
            pass  # it was for a question that Stop ended
        if answer.text is None:
            raise EOFError("This run has nobody to answer input().")
        return answer.text


def _callers(depth: int) -> list[Any]:
    return [frame for frame, _ in zip(frames.outwards(sys._getframe(2)), range(depth), strict=False)]


def _debugger() -> pdb.Pdb:
    return pdb.Pdb(skip=_NOT_STEPPED_INTO, nosigint=True, readrc=False)


def _break(*_: Any, **__: Any) -> None:
    caller = next(f for f in frames.outwards(sys._getframe()) if not frames.is_machinery(f.f_code.co_filename))
    _debugger().set_trace(caller)


def post_mortem(error: BaseException | None) -> None:
    if error is None:
        raise UsageError(
            "There is no error to debug. A traceback is kept until a model is next made or run, "
            "and not at all after running out of memory, since it holds tensors."
        )
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    users = None
    for entry in reversed([e for e in entries if not frames.is_machinery(e.tb_frame.f_code.co_filename)] or entries):
        users = TracebackType(users, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    debugger = _debugger()
    debugger.reset()
    debugger.interaction(None, users)
