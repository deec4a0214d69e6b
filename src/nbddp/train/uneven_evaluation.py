"""Letting one rank evaluate a DDP model on a batch that the other ranks do not have."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_DDP: Any = DistributedDataParallel
_will_sync = _DDP.will_sync_module_buffers
_was_due: dict[DistributedDataParallel, bool] = {}


@contextlib.contextmanager
def ddp_forward_alone() -> Iterator[None]:
    """Keep DDP from broadcasting buffers, which would wait for ever for the other ranks."""
    _DDP.will_sync_module_buffers = _only_in_training
    try:
        yield
    finally:
        end()


def end() -> None:
    """Also called at the next training step or evaluation, as a caller that counts batches never finishes the loop."""
    _DDP.will_sync_module_buffers = _will_sync
    while _was_due:  # a forward pass changes this flag, and the other ranks have not made one
        model, was_due = _was_due.popitem()
        model.require_forward_param_sync = was_due


def _only_in_training(model: DistributedDataParallel) -> bool:
    if model.module.training and torch.is_grad_enabled():
        end()
        return bool(_will_sync(model))
    _was_due.setdefault(model, model.require_forward_param_sync)
    return False
