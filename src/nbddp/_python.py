"""Reaching into the interpreter: its stacks and its bytecode, which differ between its releases."""

import dis
import gc
import operator
import sys
from types import CodeType, FrameType
from typing import Any


def current_frames() -> dict[int, FrameType]:
    """``sys._current_frames``, which in Python 3.11 can deadlock the process (CPython's issue 106883).

    It holds the lock on the list of threads, and may start a garbage collection. If a destructor then lets go of the
    GIL, as a ``DataLoader``'s or a process group's does, a thread that starts or ends takes the GIL and waits for ever.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    steps: Any = (gc.disable, sys._current_frames, gc.enable)
    found: list[Any] = list(map(operator.call, steps))  # all in C, so no other thread finds collection turned off
    return dict(found[1])


def globals_read(code: CodeType) -> set[str]:
    """The global names that this code, or code within it, reads. At its top level, only before it assigns them."""
    read, assigned = set[str](), set[str]()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME":
            assigned.add(instruction.argval)
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL") and instruction.argval not in assigned:
            read.add(instruction.argval)
    inner = (globals_read(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return read | (set[str]().union(*inner) - assigned)


def modules_imported(code: CodeType) -> set[str]:
    """By this code or code within it. ``from a import b`` gives ``a`` and ``a.b``, as ``b`` may be a module."""
    found, module = set(), ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            found.add(module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            found.add(f"{module}.{instruction.argval}")
    return found.union(*(modules_imported(constant) for constant in code.co_consts if isinstance(constant, CodeType)))
