"""Reading from the stack whether an exception may be raised there from outside, as Stop and a release do."""

import linecache
import os
from types import FrameType

import torch
from torch.utils.data import DataLoader

from nbddp import _torch
from nbddp.rank import frames

_OWN_FOLDER = os.path.dirname(__file__) + os.sep
_ENTRY_POINTS = frozenset({"_attempt", "execute", "call", "stage", "fetch", "_run_user_work", "evaluate_and_wait"})
"""Functions of ours that call the user's code."""
_PATCHES_FOLDER = _OWN_FOLDER + "patches"
_TIDYING = ("__enter__", "__exit__", "__del__")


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
        if filename.startswith(_OWN_FOLDER) and not filename.startswith(_PATCHES_FOLDER):
            return frame is innermost or frame.f_code.co_name not in _ENTRY_POINTS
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
        if frame.f_code is DataLoader.__iter__.__code__:
            _torch.retire_workers(frame.f_locals["self"])
