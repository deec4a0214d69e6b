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
from nbddp.train.world import own_device


class Interceptor:
    def __init__(self, rank: int, groups: Groups, ledger: Ledger, stopper: Stopper) -> None:
        self._rank, self._groups, self._ledger, self._stopper = rank, groups, ledger, stopper
        self._comparing = threading.local()
        self.check_collectives = False

    def make_kernel(self, op_name: str, arguments: list[str], proceed: Callable[..., Any]) -> Callable[..., Any]:
        reader = Reader(op_name, arguments)
        at = reader.group_at

        def kernel(keys: Any, *args: Any) -> Any:
            group = self._groups.by_name.get(dist.ProcessGroup.unbox(args[at]).group_name)
            if group is None or getattr(self._comparing, "active", False):
                return proceed(keys, args)
            if self._stopper.gating:
                self._stopper.at_collective()
            self._groups.refuse_if_cut(group.spec.name)
            on_nccl = "nccl" in group.spec.backend and reader.on_gpu(args)
            op = self._issue(reader, group, args, on_nccl)
            if not reader.is_message and (self.check_collectives or (on_nccl and not group.connected)):
                self._await_members(op, group, on_nccl)
            args = (*args[:at], group.boxed, *args[at + 1 :])
            if reader.name == "monitored_barrier":
                with self._ledger.waiting_for(op):
                    return proceed(keys, args)
            try:
                result = proceed(keys, args)
            except BaseException:
                self._ledger.failed_groups.add(group.spec.name)
                raise
            if not on_nccl:  # there a wait returns at once, and asking after the work would be a CUDA call
                work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
                self._ledger.track(op, work, _caller())
            return result

        return kernel

    def _issue(self, reader: Reader, group: Group, args: Sequence[Any], on_nccl: bool) -> Op:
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
        if _torch.current_backward() != -1:
            self._ledger.backward_groups.add(channel.group)
        signature = reader.signature(args, root, shapes=self.check_collectives)
        return self._ledger.issue(channel, reader.name, signature, root, site, on_nccl and not reader.is_async(args))

    def _await_members(self, op: Op, group: Group, on_nccl: bool) -> None:
        with self._ledger.waiting_for(op._replace(root=None)):
            if on_nccl and not group.connected:
                # Connecting blocks until all members do it, and an abort cannot end that.
                name = group.spec.name
                self._groups.meet(name, f"connect/{name}#{group.generation}", group.spec.members)
                group.connected = True
            if self.check_collectives and not self._all_agree(op, group, on_nccl):
                raise Released(f"The ranks disagree about {op.signature}, so it was not run.")

    def _all_agree(self, op: Op, group: Group, on_nccl: bool) -> bool:
        own = torch.tensor([zlib.crc32(op.signature.encode())], device=own_device() if on_nccl else "cpu")
        everyone = [torch.empty_like(own) for _ in group.spec.members]
        self._comparing.active = True
        try:
            group.working.allgather([everyone], [own]).wait()
        finally:
            self._comparing.active = False
        return len(set(torch.cat(everyone).tolist())) == 1

    def wait(self, wait: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands around ``Work.wait``."""
        op = self._ledger.op_of(work)
        if op is None:
            return wait(work, *args, **kwargs)
        try:
            with self._ledger.waiting_for(op):
                return wait(work, *args, **kwargs)
        finally:
            self._ledger.untrack(work)


def _global_rank(members: Sequence[int], place: int | None) -> int | None:
    return members[place] if place is not None and 0 <= place < len(members) else None


def _caller() -> str:
    """The Python function that called into C++, which called the kernel through Dynamo's wrapper."""
    frame = sys._getframe(2).f_back
    return frame.f_code.co_name if frame else ""
