"""Reaching into the interpreter: its stacks and its bytecode, which differ between its releases."""

import ctypes
import dis
import gc
import itertools
import operator
import sys
import threading
from functools import partial
from types import CodeType, FrameType
from typing import Any


def current_frames() -> dict[int, FrameType]:
    """The other threads' stacks, safe to walk in Python 3.11 too.

    There, making the object for another thread's frame may start a garbage collection. If a destructor then lets go of
    the GIL, as a tensor's does, the frame may return meanwhile, which is a crash. Within ``_current_frames`` it is also
    a deadlock with any thread that starts or ends (CPython's issue 106883). So all are made now, with collection off.

    The caller's own stack is left out. With it the result would be in a reference cycle, and would keep every thread's
    variables, such as a step's activations, until the next collection.
    """
    every = sys._current_frames() if sys.version_info >= (3, 12) or not gc.isenabled() else _with_collection_off()
    del every[threading.get_ident()]
    return every


def _with_collection_off() -> dict[int, FrameType]:
    taken: list[dict[int, FrameType]] = []
    frames: list[FrameType] = []
    steps: Any = (
        gc.disable,
        partial(taken.extend, map(operator.call, [sys._current_frames])),
        partial(frames.extend, itertools.chain.from_iterable(map(dict.values, taken))),
        partial(frames.extend, filter(None, map(operator.attrgetter("f_back"), frames))),  # it reads what it adds
        gc.enable,
    )
    list(map(operator.call, steps))  # with no bytecode in between, so no other thread or fork finds collection off
    frames.clear()
    return taken.pop()


def main_frame() -> FrameType | None:
    """The main thread's. On that thread itself it begins above the caller, which may so keep it in a variable."""
    if threading.current_thread() is threading.main_thread():
        return sys._getframe(1).f_back
    return current_frames().get(threading.main_thread().ident or 0)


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


def globals_assigned(code: CodeType) -> set[str]:
    """By this code itself, and not by the functions that it defines."""
    return {each.argval for each in dis.get_instructions(code) if each.opname in ("STORE_NAME", "STORE_GLOBAL")}


def assign_local(frame: FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # until then, that is only a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def modules_imported(code: CodeType) -> set[str]:
    """By this code or code within it. ``from a import b`` gives ``a`` and ``a.b``, as ``b`` may be a module."""
    found, module = set(), ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            found.add(module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            found.add(f"{module}.{instruction.argval}")
    return found.union(*(modules_imported(constant) for constant in code.co_consts if isinstance(constant, CodeType)))
