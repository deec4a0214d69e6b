"""Telling the user's code from everybody else's."""

import functools
import linecache
import os
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType, ModuleType

import ipykernel
import IPython
import torch

import nbddp
from nbddp import _python, _torch, decentralized, rank
from nbddp.protocol.rank import IN_BACKWARD
from nbddp.wording import cell_names


def folders_of(*modules: ModuleType) -> tuple[str, ...]:
    """For ``str.startswith``: each package's own folder, or the one that a plain module is in."""
    return tuple(os.path.dirname(str(module.__file__)) + os.sep for module in modules)


_MACHINERY = folders_of(nbddp, IPython, ipykernel)
_DECENTRALIZED = folders_of(decentralized)
_LIBRARIES = (*_MACHINERY, *folders_of(torch, os), sysconfig.get_path("purelib"), "<frozen", "<string>")
_PLUMBING = (
    *folders_of(rank),
    _torch.__file__,
    os.path.join(os.path.dirname(os.__file__), "contextlib"),
    *(
        os.path.join(os.path.dirname(torch.__file__), part)
        for part in ("_", "autograd", "utils", "distributed/distributed_c10d", "distributed/c10d_logger")
    ),
)
"""What every collective passes through."""


def is_machinery(filename: str) -> bool:
    """Ours, IPython's or ipykernel's."""
    return filename.startswith(_MACHINERY)


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES) and "site-packages" not in filename


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def backward_hook() -> tuple[int, FrameType] | None:
    """The thread and frame of the user's code that autograd is running for the main thread, as it does on a GPU."""
    current = _python.current_frames()
    main = current.get(threading.main_thread().ident or 0)
    if main is None or main.f_code.co_name != _torch.BACKWARD_FUNCTION:
        return None
    pythons_own = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
    return next(((n, frame) for n, frame in current.items() if n not in pythons_own and users_site(frame)), None)


def working_site() -> str:
    """The line of the user's code that the cell is at."""
    hook = backward_hook()
    return users_site(hook[1] if hook else _python.main_frame())


def users_site(frame: FrameType | None) -> str:
    """The innermost line of the user's code on this stack."""
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            return site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return ""


def issuing_site(frame: FrameType | None) -> str:
    """Of a collective, on whichever thread."""
    if own_site := call_site(frame):
        return own_site
    main_site = users_site(_python.main_frame())
    if _torch.current_backward() == -1:
        return main_site
    ours = (each for each in outwards(frame) if each.f_code.co_filename.startswith(_DECENTRALIZED))
    library = next((_library_site(f.f_code.co_filename, f.f_lineno, f.f_code.co_qualname) for f in ours), "")
    return main_site + library + IN_BACKWARD


def call_site(frame: FrameType | None) -> str:
    """``users_site`` of a collective, and under it the line of the library that issued it, if one did."""
    library = ""
    while frame is not None:
        filename = frame.f_code.co_filename
        if is_users(filename):
            return site(filename, frame.f_lineno) + library
        if not library and not _is_plumbing(filename):
            library = _library_site(filename, frame.f_lineno, frame.f_code.co_qualname)
        frame = frame.f_back
    return ""


@functools.lru_cache(maxsize=4096)
def _is_plumbing(filename: str) -> bool:
    return filename.startswith(_PLUMBING) or not filename.endswith(".py")


@functools.lru_cache(maxsize=1024)
def _library_site(filename: str, line_number: int | None, function: str) -> str:
    path = filename.rpartition("site-packages" + os.sep)[2].removeprefix(os.path.dirname(nbddp.__path__[0]) + os.sep)
    return f"\n      in {function} ({path}, line {line_number})"


@functools.lru_cache(maxsize=1024)
def site(filename: str, line_number: int | None) -> str:
    source = linecache.getline(filename, line_number or 0).strip()
    return f"{cell_names(filename)}, line {line_number}" + (f": {source[:200]}" if source else "")
