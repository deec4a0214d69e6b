"""Wrapping a model for data-parallel training."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbddp import _torch
from nbddp.errors import UsageError
from nbddp.train.batchnorm import synchronize_batchnorm
from nbddp.train.self_stepping import self_stepping
from nbddp.train.world import ensure_group, own_device


def parallelize(module: nn.Module, *, sync_batchnorm: bool = False, **ddp_options: Any) -> DistributedDataParallel:
    """Move ``module`` to this rank's device and wrap it in ``DistributedDataParallel``.

    Every rank must call this, and all start from rank 0's weights. With ``sync_batchnorm``, BatchNorm layers take
    their statistics over all ranks' batches, on the CPU too. ``ddp_options`` go to the wrapper.
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"parallelize takes a torch.nn.Module, not {module!r}. Try parallelize(Net()).")
    if self_stepping(module):
        raise UsageError("This model is decentralized, and takes its own steps. For DDP, parallelize a fresh module.")
    ensure_group()
    if isinstance(module, DistributedDataParallel):
        # `model = parallelize(model)` in a cell that is run twice. Two wrappers would reduce every gradient twice.
        _torch.detach_reducer(module)
        module = module.module
    device = own_device()
    if sync_batchnorm:
        module = synchronize_batchnorm(module, device, ddp_options.get("process_group"))
    if device.type == "cuda":
        ddp_options.setdefault("device_ids", [device.index])
    return DistributedDataParallel(module.to(device), **ddp_options)
