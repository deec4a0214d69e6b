"""Telling the user's code from everybody else's."""

import functools
import linecache
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType

import ipykernel
import IPython
import torch

import nbddp
from nbddp import _torch
from nbddp.wording import cell_names


def _folders(*files: str | None) -> tuple[str, ...]:
    return tuple(os.path.dirname(str(file)) + os.sep for file in files)


_MACHINERY = _folders(nbddp.__file__, IPython.__file__, ipykernel.__file__)
_LIBRARIES = (*_MACHINERY, *_folders(torch.__file__, os.__file__), sysconfig.get_path("purelib"), "<frozen", "<string>")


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


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def backward_hook() -> tuple[int, FrameType] | None:
    """The thread and frame of the user's code that autograd is running for the main thread, as it does on a GPU."""
    current = sys._current_frames()
    main = current.get(threading.main_thread().ident or 0)
    if main is None or main.f_code.co_name != _torch.BACKWARD_FUNCTION:
        return None
    pythons_own = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
    return next(((n, frame) for n, frame in current.items() if n not in pythons_own and users_site(frame)), None)


def working_site() -> str:
    """The line of the user's code that the cell is at."""
    hook = backward_hook()
    return users_site(hook[1] if hook else main_frame())


def users_site(frame: FrameType | None) -> str:
    """The innermost line of the user's code on this stack."""
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            return site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return ""


@functools.lru_cache(maxsize=1024)
def site(filename: str, line_number: int | None) -> str:
    source = linecache.getline(filename, line_number or 0).strip()
    return f"{cell_names(filename)}, line {line_number}" + (f": {source[:200]}" if source else "")
