"""Reading from the stack whether an exception may be raised there from outside, as Stop and a release do."""

import linecache
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from nbddp import _torch, rank
from nbddp.rank import frames, patches

F = TypeVar("F", bound=Callable[..., Any])

_BOOKKEEPING, _PATCHES = frames.folders_of(rank), frames.folders_of(patches)
_TIDYING = ("__enter__", "__exit__", "__del__")
_STARTING_A_LOADER = DataLoader.__iter__.__code__  # as it is before our patch
_callers_of_users_code: set[tuple[str, str]] = set()


def calls_users_code(function: F) -> F:
    """Mark a function whose callees are not our bookkeeping, so that Stop may land in them. It wraps nothing."""
    _callers_of_users_code.add(_identity(function.__code__))
    return function


def inner_function_calls_users_code(function: F) -> F:
    """``calls_users_code`` for the one function that this one defines, where a decorator would run at every call."""
    (inner,) = (constant for constant in function.__code__.co_consts if isinstance(constant, CodeType))
    _callers_of_users_code.add(_identity(inner))
    return function


def _identity(code: CodeType) -> tuple[str, str]:
    """Not the code object itself, since Dynamo runs a rewritten copy of a function that it compiles."""
    return code.co_filename, code.co_qualname


def is_updating(innermost: FrameType) -> bool:
    """Whether the stack is inside ``optimizer.step()``, and not in the closure that it evaluates."""
    for frame in frames.outwards(innermost):
        code = frame.f_code
        if _torch.is_optimizer_step(code):
            return True
        takes_closure = "closure" in (*code.co_varnames, *code.co_freevars, *code.co_cellvars)
        line = linecache.getline(code.co_filename, frame.f_lineno or 0) if takes_closure else ""
        if frame is not innermost and "closure(" in line:
            return False
    return False


def is_bookkeeping(innermost: FrameType) -> bool:
    """Whether our own code is running, or something that it called."""
    for frame in frames.outwards(innermost):
        filename = frame.f_code.co_filename
        if frames.is_users(filename):
            return False
        if filename.startswith(_BOOKKEEPING) and not filename.startswith(_PATCHES):
            return frame is innermost or _identity(frame.f_code) not in _callers_of_users_code
    return False


def is_tidying(innermost: FrameType) -> bool:
    """Whether a library is entering or leaving a block, or reading from a worker. None of that reads a tensor."""
    code = innermost.f_code
    if frames.is_users(code.co_filename):
        return False
    in_destructor = any(frame.f_code.co_name == "__del__" for frame in frames.outwards(innermost))
    return code.co_name in _TIDYING or in_destructor or "importlib" in code.co_filename or _is_mid_message(innermost)


def is_delicate(innermost: FrameType) -> bool:
    """Places worth a short wait: an interrupt there could leave torch's modes, a lock or an import half done."""
    if not torch.is_grad_enabled():  # perhaps a hand-written parameter update
        return True
    for frame in frames.outwards(innermost):
        code = frame.f_code
        if code.co_name in _TIDYING or "importlib" in code.co_filename:
            return True
        if code.co_filename.endswith(("lr_scheduler.py", "grad_scaler.py")):
            return True
    return _is_mid_message(innermost) or frames.is_machinery(innermost.f_code.co_filename)


def _is_mid_message(innermost: FrameType) -> bool:
    """Half of a worker's message may have been read."""
    in_queue = any(f.f_code.co_filename.endswith("multiprocessing/queues.py") for f in frames.outwards(innermost))
    return in_queue and innermost.f_code.co_name != "select"


def retire_torn_loaders(innermost: FrameType) -> None:
    """A loader that is interrupted while it wakes its persistent workers would take their answers for batches."""
    for frame in frames.outwards(innermost):
        if frame.f_code is _STARTING_A_LOADER:
            _torch.retire_workers(frame.f_locals["self"])
