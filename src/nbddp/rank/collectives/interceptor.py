"""The kernel that every collective passes: it notes the operation, and hands it to the group that works now."""

import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.protocol.rank import ANY_SOURCE, Channel, OnStream, Op
from nbddp.rank import frames
from nbddp.rank.collectives.groups import Group, Groups
from nbddp.rank.collectives.ledger import Ledger
from nbddp.rank.collectives.signatures import Reader, plain_signature
from nbddp.rank.collectives.waits import Waits
from nbddp.rank.nccl.launches import Launches
from nbddp.rank.reporting.failures import Released
from nbddp.rank.stop import Stopper
from nbddp.train.world import own_device

_FROM_AUTOGRAD = ("", _torch.BACKWARD_FUNCTION)
"""The caller of a collective that C++ issues in a backward pass: on a GPU's thread, and on the main one."""


class Interceptor:
    """Makes the dispatcher kernels that record each collective, let Stop in, and send it to the working group."""

    def __init__(self, groups: Groups, ledger: Ledger, stopper: Stopper, waits: Waits, nccl: Launches) -> None:
        self._groups, self._ledger, self._stopper, self._waits, self._nccl = groups, ledger, stopper, waits, nccl
        self._comparing = threading.local()
        self.check_collectives = False
        self.on_issue: Callable[[], None] = lambda: None
        self.on_operands: Callable[[str, list[torch.Tensor]], None] | None = None

    def has_more_to_do(self) -> bool:
        """Whether a collective just now needs more than to be noted and launched."""
        nccl = self._nccl
        return bool(self._is_watched() or nccl.batches.open.batches or nccl.graphs.capturing())

    def _is_watched(self) -> bool:
        return bool(self.check_collectives or self.on_operands or self._stopper.gating or self._groups.twins)

    def make_kernel(self, op_name: str, arguments: list[str], proceed: Callable[..., Any]) -> Callable[..., Any]:
        reader = Reader(op_name, arguments)
        at = reader.group_at
        may_be_bucket = reader.name == "all_reduce"

        def kernel(keys: Any, *args: Any) -> Any:
            caller = _caller()
            is_bucket = may_be_bucket and caller in _FROM_AUTOGRAD and _torch.current_backward() != -1
            if is_bucket and (result := self._reduce_bucket_on_gloo(args[0], args[at])):
                return result
            if (twins := self._groups.twins) and self._groups.is_diverted():
                own = self._groups.by_name.get(dist.ProcessGroup.unbox(args[at]).group_name)
                return (
                    twins.issue(reader, own.spec.name, own.spec.members, args, proceed) if own else proceed(keys, args)
                )
            if self._stopper.gating:
                self._stopper.before_clean_up()  # first, since the group may be formed again meanwhile
            self.on_issue()
            if self.on_operands:
                self.on_operands(reader.name, reader.operands(args))
            group = self._groups.by_name.get(dist.ProcessGroup.unbox(args[at]).group_name)
            if group is None or getattr(self._comparing, "active", False):
                return proceed(keys, args)
            on_nccl = group.nccl is not None and reader.on_gpu(args)
            captured = self._nccl.graphs.capturing() if on_nccl else None
            if self._stopper.gating and not self._nccl.batches.open.batches and not captured:
                self._stopper.at_collective()
            self._groups.refuse_if_cut(group.spec.name)
            args = (*args[:at], group.boxed, *args[at + 1 :])
            described = self._describe(reader, group, args, on_nccl, caller, is_bucket)
            if captured:  # it is issued at each replay
                captured.ops.append(Op(described[0], 0, *described[1:]))
                return proceed(keys, args)
            op = self._ledger.issue(*described)
            if self.check_collectives and not reader.is_message:
                self._compare(op, group, on_nccl)
            if on_nccl:
                return self._nccl.dispatch(group, op, reader, args, lambda: proceed(keys, args), caller)
            if reader.name == "monitored_barrier":
                with self._ledger.waiting_for(op):
                    return self._waits.aside(op, lambda: proceed(keys, args))
            try:
                result = proceed(keys, args)
            except BaseException:
                self._ledger.failed_groups.add(group.spec.name)
                raise
            self._track(op, _torch.work_of(result), caller)
            return result

        return kernel

    def _reduce_bucket_on_gloo(self, tensors: list[torch.Tensor], boxed: Any) -> Any:
        """The operator's result, or ``None`` if this needs the usual way, whose second dispatch costs 0.05 ms."""
        group, bucket = self._groups.by_name.get(dist.ProcessGroup.unbox(boxed).group_name), tensors[0]
        is_plain = bucket.is_cpu and bucket.dtype is not torch.int32  # see _is_usage_map
        if not (group and group.gloo and is_plain) or self._is_watched() or _torch.is_dispatch_observed():
            return None
        self.on_issue()
        self._groups.refuse_if_cut(group.spec.name)
        site = frames.issuing_site(sys._getframe(2))
        op = self._ledger.issue(group.channel, "all_reduce", _bucket_signature(bucket), None, site)
        try:
            work = group.gloo.allreduce(tensors)
        except BaseException:
            self._ledger.failed_groups.add(group.spec.name)
            raise
        self._ledger.track(op, work)
        return tensors, work.boxed()

    def _describe(
        self, reader: Reader, group: Group, args: Sequence[Any], on_nccl: bool, caller: str, is_bucket: bool
    ) -> tuple[Channel, str, str, int | None, str, OnStream]:
        """The arguments of ``Ledger.issue``."""
        channel, members = group.gpu_channel if on_nccl else group.channel, group.spec.members
        if reader.is_message:
            peer = _global_rank(members, reader.peer(args))
            peer = ANY_SOURCE if peer is None else peer
            ends = (self._groups.rank, peer) if reader.name == "send" else (peer, self._groups.rank)
            channel = Channel("message", channel.group, ends, 0 if on_nccl else reader.tag(args))
        site = frames.issuing_site(sys._getframe(2))
        if is_bucket and not self.check_collectives:
            root, signature = None, _bucket_signature(args[0][0])
        else:
            root = _global_rank(members, reader.root(args))
            signature = reader.signature(args, root, strictly=self.check_collectives)
        on_stream: OnStream = ""
        if on_nccl:
            # These are issued as asynchronous, but waited for at once, or, DDP's buckets, before backward returns.
            awaited = caller in _torch.WAITING_FUNCTIONS or (_torch.current_backward() != -1 and not caller)
            on_stream = "blocks" if awaited or not reader.is_async(args) else "starts"
        return channel, reader.name, signature, root, site, on_stream

    def _track(self, op: Op, work: Any, caller: str) -> None:
        """A cut cannot end DDP's waits in C++, so ours comes just before each. For its buckets, see ``Groups.cut``."""
        self._ledger.track(op, work)
        if caller in _torch.WAITING_FUNCTIONS:
            work.wait()
        elif caller in _FROM_AUTOGRAD and _is_usage_map(op) and _torch.current_backward() != -1:
            _torch.when_backward_has_computed(work.wait)

    def _compare(self, op: Op, group: Group, on_nccl: bool) -> None:
        with self._ledger.waiting_for(op._replace(root=None)):
            if not self._all_agree(op, group, on_nccl):
                raise Released(f"The ranks disagree about {op.signature}, so it was not run.")

    def _all_agree(self, op: Op, group: Group, on_nccl: bool) -> bool:
        own = torch.tensor([zlib.crc32(op.signature.encode())], device=own_device() if on_nccl else "cpu")
        everyone = [torch.empty_like(own) for _ in group.spec.members]

        def gather() -> Any:
            self._comparing.active = True
            try:
                return group.working.allgather([everyone], [own])
            finally:
                self._comparing.active = False

        work = self._nccl.launch(group, op, gather, is_awaited=False) if on_nccl else gather()
        if not on_nccl:
            self._ledger.track(op._replace(name=f"the check of {op.name}", root=None), work)
        work.wait()
        return len(set(torch.cat(everyone).tolist())) == 1


def _bucket_signature(bucket: torch.Tensor) -> str:
    """DDP always sums, and to ask the dispatcher's argument for that is slow."""
    return plain_signature("all_reduce", bucket.dtype, bucket.numel(), _torch.number_of_sum())


def _is_usage_map(op: Op) -> bool:
    """With ``find_unused_parameters``, DDP ends a backward pass by adding up who used which."""
    return op.signature.startswith("all_reduce(int32")


def _global_rank(members: Sequence[int], place: int | None) -> int | None:
    return members[place] if place is not None and 0 <= place < len(members) else None


def _caller() -> str:
    """The Python function that called into C++, which called the kernel through a wrapper."""
    frame = sys._getframe(2).f_back
    return frame.f_code.co_name if frame else ""
