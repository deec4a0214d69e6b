"""Sharded tensors, which go through ``torch.distributed.checkpoint``."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbddp.errors import CheckpointError
from nbddp.train import coordination
from nbddp.train.checkpoint import hosts, storage
from nbddp.train.checkpoint.values import is_sharded


def write(path: Path, tensors: dict[str, torch.Tensor]) -> Path:
    """All ranks write a new folder beside ``path``."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.state_dict_saver import save

    folder = hosts.new_shared_folder(path)
    try:
        save(tensors, checkpoint_id=folder)
    except CheckpointException as error:
        coordination.on_first(lambda: storage.remove(folder))
        raise storage.not_written(path, next(iter(error.failures.values()))[0]) from None
    return folder


def read(folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    """Fill the tensors, however they are sharded now."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.state_dict_loader import load

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            load(tensors, checkpoint_id=folder, no_dist=not dist.is_initialized())
    except CheckpointException as error:
        raise CheckpointError(f"{folder} could not be read: {next(iter(error.failures.values()))[0]}") from None


def blank(note: dict[str, Any], live: torch.Tensor | None) -> torch.Tensor:
    """Room for a saved tensor: sharded as ``live`` is, or else whole."""
    if live is not None and is_sharded(live) and live.shape == note["shape"]:
        return torch.empty_like(live.detach(), dtype=note["dtype"])
    return torch.empty(note["shape"], dtype=note["dtype"], device="cpu")


def sharded_like(saved: Any, live: Any) -> Any:
    """This rank's part of a tensor that was saved whole."""
    if not is_sharded(live) or not isinstance(saved, torch.Tensor) or is_sharded(saved) or saved.shape != live.shape:
        return saved
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved, live.device_mesh, live.placements, src_data_rank=None)
