"""Reducing distributed objects to what they are in a process that has no process group."""

from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from nbddp import _torch
from nbddp.decentralized import DecentralizedDataParallel
from nbddp.decentralized.engine import living
from nbddp.errors import UsageError
from nbddp.train import sink

_ACCELERATES = ("forward", "_original_forward")


class NeedsAllRanks(UsageError):
    """Raised by ``Unwrapper`` for a value that holds shards, which one rank cannot gather alone."""


def _same(value: Any) -> Any:
    return value


def _tell_of_replica(module: torch.nn.Module) -> None:
    if any(own.module is module and own.network.has_peers and own.equal_at != own.steps for own in living()):
        sink.notify(
            "This is one rank's own replica of a decentralized model. For the mean of all, first call the wrapper's "
            "global_avg() on the ranks."
        )


class Unwrapper:
    """Reduces distributed objects to plain ones as they are pickled for the notebook.

    With ``together``, all ranks are pickling the same value, and so can gather its shards as they meet them.
    """

    def __init__(self, together: bool, keep: bool = True) -> None:
        self._together, self._keep = together, keep

    def __call__(self, value: Any) -> Any:
        if isinstance(value, DistributedDataParallel | DecentralizedDataParallel):
            return _same, (value.module,)
        if self._keep and isinstance(value, torch.nn.Module):
            _tell_of_replica(value)
        if (original := _torch.compiled_original(value)) is not None:
            return _same, (original,)
        if isinstance(value, FSDPModule) or _torch.is_under_sharding(value):
            cls, state = _torch.without_sharding(value)
            return object.__new__, (cls,), state
        if isinstance(value, torch.nn.Module) and "_original_forward" in vars(value):  # Accelerate's mixed precision
            return object.__new__, (type(value),), {k: v for k, v in vars(value).items() if k not in _ACCELERATES}
        if isinstance(value, DTensor):
            if not self._together:
                raise NeedsAllRanks
            whole = value.full_tensor().detach()
            whole = whole.cpu() if self._keep else torch.empty(0)
            if isinstance(value, torch.nn.Parameter):
                return torch.nn.Parameter, (whole, value.requires_grad)
            return _same, (whole,)
        return NotImplemented
