"""Turning an exception into a ``Failure`` that the notebook can show."""

import bdb
import re
import traceback
from collections.abc import Iterator
from typing import Literal

import torch
import torch.distributed as dist
from IPython.core.error import UsageError as MagicUsageError

from nbddp.protocol import Failure
from nbddp.rank import frames
from nbddp.wording import cell_names

_LONGEST_MESSAGE = 20_000
_GROUP_WORDS = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer|Application timeout caused pair closure"
    r"|NCCL communicator was aborted|nccl(Remote|System)Error|monitoredBarrier|\bReleased: "
)
_MEMORY_WORDS = re.compile(r"out of memory|allocate memory|_ALLOC_FAILED|Failed to CUDA [cm]alloc")
_DEVICE_WORDS = re.compile(r"CUDA|CUBLAS|CUDNN|cuDNN|NCCL|HIP error")


class Released(BaseException):
    """A collective that can never complete. Not an ``Exception``, so that a retry loop cannot spin on it."""

    @classmethod
    def by_abort(cls) -> "Released":
        return cls("A collective that this rank's GPU was waiting for has been aborted.")


def describe(error: BaseException) -> Failure | None:
    """``None`` for ``sys.exit(0)``, which only ends the cell."""
    if isinstance(error, SystemExit) and not error.code:
        return None
    chain = list(_chain(error))
    name, message = type(error).__name__, _message(error)
    users = [f for f in traceback.extract_tb(error.__traceback__) if frames.is_users(f.filename)]
    site = frames.site(users[-1].filename, users[-1].lineno) if users else ""
    # Lightning answers an interrupt with sys.exit(1).
    stopped = isinstance(error, KeyboardInterrupt | SystemExit) and any(isinstance(e, KeyboardInterrupt) for e in chain)
    if stopped or isinstance(error, bdb.BdbQuit):
        return Failure("interrupt", name, message, _format(error), site)
    ruined = any(_DEVICE_WORDS.search(_message(e)) for e in chain) and _device_is_ruined()
    kind: Literal["group", "error"] = "group" if not ruined and any(map(_comes_from_group, chain)) else "error"
    return Failure(
        kind, name, message, _format(error), site, ruined, error.name if isinstance(error, NameError) else None
    )


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(e, MemoryError | torch.OutOfMemoryError) or _MEMORY_WORDS.search(_message(e)) for e in _chain(error)
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _message(error: BaseException) -> str:
    try:
        return _shorten(str(error))
    except Exception:
        return "<str() of this exception failed>"


def _shorten(text: str) -> str:
    half = _LONGEST_MESSAGE // 2
    text = text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}\n[...]\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def _comes_from_group(error: BaseException) -> bool:
    if isinstance(error, Released | dist.DistNetworkError):
        return True
    return isinstance(error, RuntimeError) and bool(_GROUP_WORDS.search(_message(error)))


def _device_is_ruined() -> bool:
    """Errors such as a device-side assert are sticky: every later CUDA call in the process fails too."""
    if not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.current_stream().query()  # unlike a synchronize, this cannot wait behind a stuck collective
    except RuntimeError:
        return True
    return False


def _format(error: BaseException) -> str:
    if isinstance(error, MagicUsageError):
        return f"UsageError: {error}"
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not frames.is_machinery(frame.filename)]
        pending += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    return cell_names("".join(map(_shorten, report.format())).rstrip())
