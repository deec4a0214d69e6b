"""The kernel that every collective passes: it notes the operation, and hands it to the group that works now."""

import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.protocol import ANY_SOURCE, Channel, Op
from nbddp.rank import frames
from nbddp.rank.failures import Released
from nbddp.rank.groups import Group, Groups
from nbddp.rank.ledger import Ledger
from nbddp.rank.signatures import Reader
from nbddp.rank.stop import Stopper
from nbddp.rank.vitals import VitalsMeter
from nbddp.rank.waits import Waits
from nbddp.train.world import own_device


class Interceptor:
    def __init__(self, rank: int, groups: Groups, ledger: Ledger, stopper: Stopper, vitals: VitalsMeter) -> None:
        self._vitals = vitals
        self._rank, self._groups, self._ledger, self._stopper = rank, groups, ledger, stopper
        self._comparing = threading.local()
        self.waits = Waits(groups, ledger)
        self.check_collectives = False

    def make_kernel(self, op_name: str, arguments: list[str], proceed: Callable[..., Any]) -> Callable[..., Any]:
        reader = Reader(op_name, arguments)
        at = reader.group_at

        def kernel(keys: Any, *args: Any) -> Any:
            group = self._groups.by_name.get(dist.ProcessGroup.unbox(args[at]).group_name)
            if group is None or getattr(self._comparing, "active", False):
                return proceed(keys, args)
            if self._stopper.gating and not self._groups.open_batches:
                self._stopper.at_collective()
            self._groups.refuse_if_cut(group.spec.name)
            on_nccl, caller = "nccl" in group.spec.backend and reader.on_gpu(args), _caller()
            op = self._issue(reader, group, args, on_nccl, caller)
            if on_nccl:
                self._await_connection(op, group)
                self._vitals.before_nccl()
            if self.check_collectives and not reader.is_message:
                self._compare(op, group, on_nccl)
            args = (*args[:at], group.boxed, *args[at + 1 :])
            if reader.name == "monitored_barrier":
                with self._ledger.waiting_for(op):
                    return self.waits.aside(op, lambda: proceed(keys, args))
            try:
                if op.on_stream and not self._groups.open_batches:
                    result = self._vitals.stalls.issue(lambda: proceed(keys, args), reader.is_async(args), caller)
                else:
                    result = proceed(keys, args)
            except BaseException:
                self._ledger.failed_groups.add(group.spec.name)
                raise
            if not on_nccl:  # there a wait returns at once, and asking after the work would be a CUDA call
                self._track(op, dist.Work.unbox(result[-1] if isinstance(result, tuple) else result), caller)
            return result

        return kernel

    def _issue(self, reader: Reader, group: Group, args: Sequence[Any], on_nccl: bool, caller: str) -> Op:
        channel, members = group.channel, group.spec.members
        if reader.is_message:
            peer = _global_rank(members, reader.peer(args))
            peer = ANY_SOURCE if peer is None else peer
            ends = (self._rank, peer) if reader.name == "send" else (peer, self._rank)
            channel = Channel("message", channel.group, ends, 0 if on_nccl else reader.tag(args))
        elif on_nccl and group.spec.backend != "nccl":
            channel = channel._replace(tag=1)  # a group with two backends keeps two sequences
        root = _global_rank(members, reader.root(args))
        site = frames.users_site(sys._getframe()) or frames.users_site(frames.main_frame())
        signature = reader.signature(args, root, strictly=self.check_collectives)
        # These are issued as asynchronous, but waited for at once, or, DDP's buckets, before backward returns.
        awaited = caller in (*_torch.WAITING_FUNCTIONS, "recv") or (_torch.current_backward() != -1 and not caller)
        on_stream = on_nccl and (awaited or not reader.is_async(args))
        return self._ledger.issue(channel, reader.name, signature, root, site, on_stream)

    def _track(self, op: Op, work: Any, caller: str) -> None:
        """A cut cannot end DDP's waits in C++, so ours comes just before each. For its buckets, see ``Groups.cut``."""
        self._ledger.track(op, work)
        if caller in _torch.WAITING_FUNCTIONS:
            work.wait()
        elif caller in ("", _torch.BACKWARD_FUNCTION) and _torch.current_backward() != -1 and _is_usage_map(op):
            _torch.when_backward_has_computed(work.wait)

    def _await_connection(self, op: Op, group: Group) -> None:
        """NCCL connects a group, and each pair that exchanges messages, at first use, and an abort cannot end that."""
        is_pair = op.channel.kind == "message" and not self._groups.open_batches
        members = tuple(sorted(op.channel.members)) if is_pair else group.spec.members
        if (key := f"{members[0]}-{members[1]}" if is_pair else "all") not in group.connected:
            with self._ledger.waiting_for(op._replace(root=None)):
                self._groups.meet(group.spec.name, f"connect/{group.spec.name}#{group.generation}/{key}", members)
            group.connected.add(key)

    def _compare(self, op: Op, group: Group, on_nccl: bool) -> None:
        with self._ledger.waiting_for(op._replace(root=None)):
            if not self._all_agree(op, group, on_nccl):
                raise Released(f"The ranks disagree about {op.signature}, so it was not run.")

    def _all_agree(self, op: Op, group: Group, on_nccl: bool) -> bool:
        own = torch.tensor([zlib.crc32(op.signature.encode())], device=own_device() if on_nccl else "cpu")
        everyone = [torch.empty_like(own) for _ in group.spec.members]
        self._comparing.active = True
        try:
            work = group.working.allgather([everyone], [own])
            if not on_nccl:
                self._ledger.track(op._replace(name=f"the check of {op.name}", root=None), work)
            work.wait()
        finally:
            self._comparing.active = False
        return len(set(torch.cat(everyone).tolist())) == 1


def _is_usage_map(op: Op) -> bool:
    """With ``find_unused_parameters``, DDP ends a backward pass by adding up who used which."""
    return op.signature.startswith("all_reduce(int32")


def _global_rank(members: Sequence[int], place: int | None) -> int | None:
    return members[place] if place is not None and 0 <= place < len(members) else None


def _caller() -> str:
    """The Python function that called into C++, which called the kernel through Dynamo's wrapper."""
    frame = sys._getframe(2).f_back
    return frame.f_code.co_name if frame else ""
