"""The two collectives that come by the hundred in a step, taken straight from Python to NCCL.

A Python kernel in the dispatcher costs more than the collective itself, mostly to box its arguments. So a plain,
synchronous ``all_reduce`` or ``all_gather_into_tensor`` on a connected group is noted here, and skips the dispatcher.
Any other call takes the usual way, as do all calls while a profiler or a dispatch mode is looking.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.rank import frames
from nbddp.rank.collectives.groups import Group, Groups
from nbddp.rank.collectives.interceptor import Interceptor
from nbddp.rank.collectives.ledger import Ledger
from nbddp.rank.collectives.signatures import plain_signature
from nbddp.rank.nccl.connections import WHOLE_GROUP
from nbddp.rank.nccl.launches import Launches


class Shortcuts:
    """Wraps ``ProcessGroup``'s all-reduce and all-gather, to send plain calls to NCCL without the dispatcher."""

    def __init__(self, groups: Groups, ledger: Ledger, launches: Launches, interceptor: Interceptor) -> None:
        self._groups, self._ledger, self._launches, self._interceptor = groups, ledger, launches, interceptor

    def all_reduce(self, usual: Callable[..., Any], handle: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and type(args[1]) is dist.AllreduceOptions and type(args[0]) is list and len(args[0]) == 1:
            tensor, options = args[0][0], args[1]
            if group := self._group_for(handle, tensor, options):
                reduce_op = _torch.reduce_op_number(options)
                signature = plain_signature("all_reduce", tensor.dtype, tensor.numel(), reduce_op)
                return self._launch(group, "all_reduce", signature, functools.partial(group.nccl.allreduce, *args))
        return usual(handle, *args, **kwargs)

    def all_gather(self, usual: Callable[..., Any], handle: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 3 and type(args[0]) is torch.Tensor and (group := self._group_for(handle, *args[1:])):
            signature = plain_signature("all_gather", args[1].dtype, args[1].numel(), None)
            gather = getattr(group.nccl, _torch.ALL_GATHER_INTO_TENSOR)
            return self._launch(group, "all_gather", signature, functools.partial(gather, *args))
        return usual(handle, *args, **kwargs)

    def _group_for(self, handle: dist.ProcessGroup, tensor: Any, options: Any) -> Group | None:
        is_plain = type(tensor) is torch.Tensor and tensor.is_cuda and tensor.layout is torch.strided
        if not is_plain or tensor.requires_grad or options.asyncOp or self._interceptor.has_more_to_do():
            return None
        group = self._groups.by_name.get(handle.group_name)
        return group if group and WHOLE_GROUP in group.connected and not _torch.is_dispatch_observed() else None

    def _launch(self, group: Group, name: str, signature: str, call: Callable[[], Any]) -> Any:
        site = frames.issuing_site(sys._getframe(3))
        op = self._ledger.issue(group.gpu_channel, name, signature, None, site, "blocks")
        return self._launches.launch(group, op, call)
