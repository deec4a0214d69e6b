"""``input()`` and the debugger on a rank, which has no terminal: the notebook asks the user for it."""

import bdb
import builtins
import getpass
import pdb
import queue
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from nbddp.errors import UsageError
from nbddp.protocol.rank import Answer, Ask
from nbddp.rank import frames
from nbddp.rank.patches.wrapping import around
from nbddp.rank.reporting.failures import NotFinite
from nbddp.wording import plain


class Prompter:
    """Replaces ``input``, ``getpass`` and ``breakpoint`` on a rank, so that they ask in the notebook."""

    def __init__(self, send: Callable[[Ask], None]) -> None:
        self._send = send
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._asked = 0
        around(builtins, "input", lambda _, prompt="": self._ask(prompt, password=False))
        around(getpass, "getpass", lambda _, prompt="Password: ", stream=None: self._ask(prompt, password=True))
        around(sys, "breakpointhook", _break)
        around(bdb.Bdb, "get_stack", _users_stack)

    def answer(self, answer: Answer) -> None:
        self._answers.put(answer)

    def _ask(self, prompt: str, password: bool) -> str:
        debugger = any(isinstance(frame.f_locals.get("self"), pdb.Pdb) for frame in _callers(depth=6))
        self._asked += 1
        self._send(Ask(self._asked, plain(prompt), password, debugger))
        while (answer := self._answers.get()).number != self._asked:
            pass  # it was for a question that Stop ended
        if answer.text is None:
            raise EOFError("This run has nobody to answer input().")
        return answer.text


def _callers(depth: int) -> list[Any]:
    return [frame for frame, _ in zip(frames.outwards(sys._getframe(2)), range(depth), strict=False)]


def _users_stack(get_stack: Callable[..., Any], /, *args: Any) -> tuple[list[tuple[FrameType, int]], int]:
    """What ``where`` lists and ``up`` climbs: from the cell inwards, without our frames and IPython's."""
    stack, current = get_stack(*args)
    files = [frame.f_code.co_filename for frame, _ in stack]
    first = next((at for at, file in enumerate(files) if frames.is_users(file)), len(files))
    kept = [at for at, file in enumerate(files) if at == current or (at >= first and not frames.is_machinery(file))]
    return ([stack[at] for at in kept], kept.index(current)) if stack else (stack, current)


class _Debugger(pdb.Pdb):
    """IPython runs each top-level statement as a module of its own. Step from one to the next, as in a script."""

    def __init__(self) -> None:
        super().__init__(nosigint=True, readrc=False)
        self._has_stopped = False

    def stop_here(self, frame: FrameType) -> bool:
        in_cell = not frames.is_machinery(frame.f_code.co_filename) and bool(frames.users_site(frame))
        return in_cell and super().stop_here(frame)

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        self._has_stopped = True
        super().interaction(frame, traceback)

    def user_call(self, frame: FrameType, argument_list: None) -> None:
        if frame.f_code.co_name != "<module>":
            super().user_call(frame, argument_list)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        if frame.f_code.co_name == "<module>" and self._has_stopped:
            self.set_step()
        else:
            super().user_return(frame, return_value)


def _break(*_: Any, **__: Any) -> None:
    caller = next(f for f in frames.outwards(sys._getframe()) if not frames.is_machinery(f.f_code.co_filename))
    _Debugger().set_trace(caller)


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
    while isinstance(error, NotFinite) and entries[1:] and not frames.is_users(entries[-1].tb_frame.f_code.co_filename):
        entries.pop()  # it was raised from inside torch's backward or step
    users = None
    for entry in reversed([e for e in entries if not frames.is_machinery(e.tb_frame.f_code.co_filename)] or entries):
        users = TracebackType(users, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    debugger = _Debugger()
    debugger.reset()
    debugger.interaction(None, users)
