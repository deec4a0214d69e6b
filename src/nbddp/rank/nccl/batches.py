"""NCCL's batches of operations, as in ``batch_isend_irecv``. They begin and end on a group, and skip the dispatcher.

A batch belongs to the thread that opened it. torch leaves it open if the code in it raises, and NCCL then quietly puts
that thread's later collectives into it, where they never run.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from nbddp import _torch
from nbddp.errors import UsageError
from nbddp.protocol.rank import Op
from nbddp.rank.collectives.groups import Groups
from nbddp.rank.collectives.ledger import Ledger
from nbddp.rank.nccl.backlog import Backlog


@dataclass
class OpenBatch:
    """A batch that has been started and not yet ended, with the operations put into it so far."""

    group: dist.ProcessGroup
    device: Any
    ops: list[Op] = field(default_factory=list)


class _OfThread(threading.local):
    """The batches that the current thread has open, innermost last."""

    def __init__(self) -> None:
        self.batches: list[OpenBatch] = []


class Batches:
    """Wraps torch's start and end of NCCL batches, to send them to the working group and close any left open."""

    def __init__(self, groups: Groups, ledger: Ledger, backlog: Backlog) -> None:
        self._groups, self._ledger, self._backlog = groups, ledger, backlog
        self.open = _OfThread()
        self.before_start: Callable[[], None] = lambda: None

    def start(self, start: Callable[..., None], group: dist.ProcessGroup, device: Any) -> None:
        """Stands around torch's start of a batch."""
        if self._groups.is_diverted():
            raise UsageError("A live cell cannot send a batch of operations. Try broadcast or all_gather.")
        self.before_start()
        self._groups.refuse_if_cut(group.group_name)
        start(self._groups.working(group), device)
        self.open.batches.append(OpenBatch(group, device))
        self._backlog.calls.append(None)

    def end(self, end: Callable[..., Any], group: dist.ProcessGroup, device: Any) -> Any:
        """Stands around torch's end of a batch, which is what launches its operations."""
        if not self.open.batches:
            return end(self._groups.working(group), device)
        batch, working = self.open.batches.pop(), self._groups.working(group)
        try:
            work = end(working, device)
        except dist.DistBackendError:
            _torch.close_failed_batch(working)
            self._ledger.failed_groups.add(group.group_name)
            self._groups.refuse_if_cut(group.group_name)
            raise
        finally:
            self._backlog.calls.pop()
        self._backlog.refuse_if_spoiled()
        if work is not None:
            self._ledger.track_on_stream(batch.ops, work)
        return work

    @contextlib.contextmanager
    def closing(self, manager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Stands around torch's context manager for a batch."""
        try:
            with manager(*args, **kwargs) as entered:
                yield entered
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Close what this thread has left open."""
        _torch.abandon_coalescing([(batch.group, batch.device) for batch in reversed(self.open.batches)])
