"""Handing operations to NCCL, alone or as a graph's replay, so that none that is aborted seems to have worked."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.protocol.rank import Op
from nbddp.rank.boundary import StepBoundary
from nbddp.rank.collectives.groups import Group, Groups
from nbddp.rank.collectives.ledger import Ledger
from nbddp.rank.collectives.signatures import Reader
from nbddp.rank.collectives.waits import Waits
from nbddp.rank.nccl.backlog import Backlog
from nbddp.rank.nccl.batches import Batches
from nbddp.rank.nccl.connections import WHOLE_GROUP, Connections
from nbddp.rank.nccl.graphs import Graphs
from nbddp.rank.reporting.vitals import VitalsMeter
from nbddp.rank.stop import Stopper
from nbddp.rank.timing.timer import StepTimer
from nbddp.train import aborts


class Launches:
    """Launches NCCL operations for ``Interceptor`` and ``Shortcuts``, and raises if their group has been cut."""

    def __init__(
        self,
        groups: Groups,
        ledger: Ledger,
        waits: Waits,
        stopper: Stopper,
        vitals: VitalsMeter,
        boundary: StepBoundary,
        backlog: Backlog,
        graphs: Graphs,
        timer: StepTimer,
    ) -> None:
        self._groups, self._ledger, self._stopper, self._vitals = groups, ledger, stopper, vitals
        self._boundary, self._backlog, self.graphs, self._timer = boundary, backlog, graphs, timer
        self._connections = Connections(groups, ledger, waits)
        self.batches = Batches(groups, ledger, backlog)

    def launch(self, group: Group, op: Op, call: Callable[[], Any], is_awaited: bool = True) -> Any:
        """Make ``call``, which launches ``op``. If it ``is_awaited``, the current stream then waits for it."""
        backlog, name = self._backlog, group.spec.name
        backlog.queued += 1
        backlog.calls.append(None)
        try:
            self._groups.refuse_if_cut(name)  # after the line above, so that a seal sees either the call or no launch
            self._vitals.before_nccl()
            if WHOLE_GROUP not in group.connected or op.channel.kind == "message":
                result = self._connections.call(group, op, call, in_batch=bool(self.batches.open.batches))
            elif is_awaited and not self.batches.open.batches:
                result = self._timer.holding_up_stream(call)
            else:
                result = call()
        except BaseException:
            self._ledger.failed_groups.add(name)
            self._groups.refuse_if_cut(name)
            raise
        finally:
            backlog.calls.pop()
        backlog.refuse_if_spoiled()  # an aborted barrier returns as if all had come
        if _torch.current_backward() != -1:
            self._boundary.on_collective_in_backward()
        return result

    def dispatch(
        self, group: Group, op: Op, reader: Reader, args: Sequence[Any], call: Callable[[], Any], caller: str
    ) -> Any:
        """Launch an operation that came through the dispatcher. ``caller`` is the Python function that it came from."""
        batches = self.batches.open.batches
        if reader.is_uneven(args):
            call = functools.partial(_closing_own_batch, call, group.working)
        if caller in _torch.WAITING_FUNCTIONS and reader.is_async(args):
            is_target = op.name == "broadcast" and op.root != self._groups.rank
            call = functools.partial(_awaited, call, reader.first_tensor(args) if is_target else None)
            return self.launch(group, op, call)
        result = self.launch(group, op, call, is_awaited=not reader.is_async(args))
        if batches:
            batches[-1].ops.append(op)
        elif op.on_stream == "starts":
            self._ledger.track_on_stream([op], _torch.work_of(result))
        return result

    def replay(self, replay: Callable[..., None], graph: torch.cuda.CUDAGraph) -> None:
        """Stands around a graph's replay."""
        captured, backlog = self.graphs.to_replay(graph), self._backlog
        if captured.ops and self._stopper.gating:
            self._stopper.at_collective()
        optimizers = list(filter(None, (reference() for reference in captured.optimizers)))
        for optimizer in optimizers:
            self._boundary.before_replayed_update(optimizer)
        backlog.calls.append(None)
        try:
            for op in captured.ops:
                self._groups.refuse_if_cut(op.channel.group)
            for op in captured.ops:
                self._ledger.issue(op.channel, op.name, op.signature, op.root, op.site, op.on_stream)
                backlog.queued += 1
                self._vitals.before_nccl()
            replay(graph)
        finally:
            backlog.calls.pop()
        for optimizer in optimizers:
            self._boundary.after_replayed_update(optimizer)
        backlog.refuse_if_spoiled()


def _awaited(call: Callable[[], Any], received: torch.Tensor | None) -> Any:
    """The caller's own wait comes next, in C++, where it cannot be seen.

    DDP then copies what it has ``received`` into the model's buffers. After an abort that is their old values.
    """
    old = None if received is None else received.clone()
    result = call()
    _torch.work_of(result).wait()
    if received is not None and old is not None and (is_aborted := aborts.when_reached(received.device)) is not None:
        torch.where(is_aborted, old.detach(), received.detach(), out=received.detach())
    return result


def _closing_own_batch(call: Callable[[], Any], group: dist.ProcessGroup) -> Any:
    """For tensors of unequal sizes, torch makes a batch of its own, in C++."""
    try:
        return call()
    except dist.DistBackendError:
        _torch.close_failed_batch(group)
        raise
