"""Turning an exception into a ``Failure`` that the notebook can show."""

import bdb
import dataclasses
import dis
import os
import re
import traceback
from collections.abc import Iterator

import torch
import torch.distributed as dist
from IPython.core.error import UsageError as MagicUsageError

from nbddp.protocol.evidence import NanReport
from nbddp.protocol.rank import Failure, Missing
from nbddp.rank import frames
from nbddp.wording import cell_names, plain

_LONGEST_MESSAGE = 20_000
_MOST_WORDS = 50
_GROUP_WORDS = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer|Application timeout caused pair closure"
    r"|NCCL communicator was aborted|nccl(Remote|System)Error|monitoredBarrier"
)
_MEMORY_WORDS = re.compile(r"out of memory|allocate memory|_ALLOC_FAILED|Failed to CUDA [cm]alloc")
_UNSOUND = {"torch/distributed/pipelining/": "pipeline schedule"}
_DEVICE_WORDS = re.compile(r"CUDA|CUBLAS|CUDNN|cuDNN|NCCL|HIP error")


class Released(BaseException):
    """A collective that can never complete. Not an ``Exception``, so that a retry loop cannot spin on it."""

    @classmethod
    def by_abort(cls) -> "Released":
        return cls("A collective that this rank's GPU was waiting for has been aborted.")


class NotFinite(BaseException):
    """What ``--stop-on-nan`` raises. Not an ``Exception``, so that a loop which skips bad batches cannot hide it."""

    def __init__(self, report: NanReport) -> None:
        super().__init__(report.text)
        self.report = report


def describe(error: BaseException) -> Failure | None:
    """``None`` for ``sys.exit(0)``, which only ends the cell."""
    if isinstance(error, SystemExit) and not error.code:
        return None
    chain = list(_chain(error))
    stack = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in stack if frames.is_users(frame.filename)]
    own = handled_error(error)
    failure = Failure(
        "error",
        type(error).__name__,
        _message(error),
        _format(error),
        frames.site(users[-1].filename, users[-1].lineno) if users else "",
        handled=describe(own) if own else None,
        unsound=next((name for frame in stack for part, name in _UNSOUND.items() if part in frame.filename), ""),
    )
    if nan := next((e.report for e in chain if isinstance(e, NotFinite)), None):
        return dataclasses.replace(failure, nan=nan, handled=None)
    # Lightning answers an interrupt with sys.exit(1).
    stopped = isinstance(error, KeyboardInterrupt | SystemExit) and any(isinstance(e, KeyboardInterrupt) for e in chain)
    if stopped or isinstance(error, bdb.BdbQuit):
        return dataclasses.replace(failure, kind="interrupt")
    ruined = any(_DEVICE_WORDS.search(_message(e)) for e in chain) and _device_is_ruined()
    if not ruined and any(map(_comes_from_group, chain)):
        return dataclasses.replace(failure, kind="group", is_guess=not any(map(_is_released, chain)))
    missing_name = error.name if isinstance(error, NameError) else None
    missing = tuple(dict.fromkeys(each for link in chain for each in _missing(link)))
    return dataclasses.replace(failure, ruined_device=ruined, missing_name=missing_name, missing=missing, handled=None)


def _missing(error: BaseException) -> list[Missing]:
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        folder = "a folder that has been deleted"
    if isinstance(error, ModuleNotFoundError) and error.name:
        return [Missing("module", plain(error.name).partition(".")[0], folder)]
    if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_variable = codes[-1:] == [type(os.environ).__getitem__.__code__]
        return [Missing("variable", plain(error.args[0]), folder)] if is_variable else []
    if not isinstance(error, OSError):
        return []
    if isinstance(error.filename, str | os.PathLike):
        paths = [plain(str(error.filename)), os.path.dirname(error.filename)]  # the second, if it was to be written
    else:  # many libraries name it only in their message
        paths = re.findall(r"[\w./-]*[\w/]", _message(error))[:_MOST_WORDS]
    return [
        Missing("file", path, folder) for path in paths if path and not (os.path.isabs(path) or os.path.exists(path))
    ]


def handled_error(error: BaseException) -> BaseException | None:
    """The user's own error, if it was in its handler or in a ``finally`` that a cut or Stop came."""
    oldest_first = list(_chain(error))[::-1]
    first = next((n for n, e in enumerate(oldest_first) if _comes_from_group(e) or type(e) is KeyboardInterrupt), 0)
    own = oldest_first[first - 1] if first else None
    return own if own and is_users_own(own) else None


def is_users_own(error: BaseException) -> bool:
    """Not one that torch or we raise and catch again inside a collective, and not the end of an iterator."""
    has_users_frame = any(frames.is_users(f.f_code.co_filename) for f, _ in traceback.walk_tb(error.__traceback__))
    return has_users_frame and isinstance(error, Exception) and not isinstance(error, StopIteration)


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
        return _shorten(plain(str(error)))
    except Exception:
        return "<str() of this exception failed>"


def _shorten(text: str) -> str:
    half = _LONGEST_MESSAGE // 2
    text = text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}\n[...]\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def _is_released(error: BaseException) -> bool:
    """Through C++, it may have become a ``RuntimeError`` that quotes it."""
    return isinstance(error, Released) or (isinstance(error, RuntimeError) and "Released: " in _message(error))


def _comes_from_group(error: BaseException) -> bool:
    if _is_released(error):
        return True
    sounds_so = isinstance(error, dist.DistNetworkError) or bool(_GROUP_WORDS.search(_message(error)))
    return isinstance(error, RuntimeError) and sounds_so and not is_from_raise_statement(error)


def is_from_raise_statement(error: BaseException) -> bool:
    """gloo's and NCCL's errors come out of a call into C++."""
    innermost = error.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    return bool(innermost and dis.opname[innermost.tb_frame.f_code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS")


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
