"""Checking that the replicas of a model are equal."""

import zlib
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbddp import _torch
from nbddp.errors import NbddpError, UsageError
from nbddp.features import Feature
from nbddp.train.self_stepping import SelfStepping
from nbddp.train.world import world_size
from nbddp.wording import count, name_ranks

_FOLD_WIDTH = 1024
_FOLD_ROWS = 8192
_MOST_NAMED = 10


def check_replicas(model: nn.Module) -> None:
    """Raise if the parameters of ``model`` differ between ranks, by as little as one bit.

    Every rank of the model's group must call this. Buffers, and parameters that DDP was told to ignore, differ on
    purpose and are left out.
    """
    _torch.require(Feature.CHECK_REPLICAS)
    model = _torch.compiled_original(model) or model
    if isinstance(model, DistributedDataParallel):
        group, parameters = model.process_group, _torch.replicated_parameters(model)
    else:
        group, parameters = None, dict(model.named_parameters())
    if any(hasattr(parameter, "placements") for parameter in parameters.values()):
        raise UsageError("check_replicas: this model is sharded, so its ranks hold different parameters on purpose.")
    if world_size() == 1:
        return
    ranks = dist.get_process_group_ranks(group)
    checksums: list[Any] = [None] * len(ranks)
    dist.all_gather_object(checksums, {name: checksum(p) for name, p in parameters.items()}, group=group)
    differences = []
    for name in dict.fromkeys(name for own in checksums for name in own):
        camps = defaultdict(list)
        for rank, own in zip(ranks, checksums, strict=True):
            camps[own.get(name)].append(rank)
        if len(camps) > 1:
            differences.append(f"  {name}: " + " against ".join(map(name_ranks, camps.values())))
    if differences:
        lines = differences[:_MOST_NAMED]
        if len(differences) > _MOST_NAMED:
            lines.append("  ...")
        advice = "To go on from rank 0's: for p in model.parameters(): dist.broadcast(p.data, 0)"
        if isinstance(model, SelfStepping):
            advice = "Decentralized replicas differ on purpose, and model.consensus_distance() says by how much."
        raise NbddpError("\n".join([f"The replicas differ in {count(len(differences), 'parameter')}:", *lines, advice]))


def checksum(tensor: torch.Tensor) -> int:
    """A checksum of a tensor's bits. A large one is first folded into row and column sums on its own device."""
    flat = tensor.detach().to_dense().reshape(-1)
    # Not contiguous(), which leaves a tensor of one element with whatever stride it has.
    data = (flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)
    total = zlib.crc32(repr((tensor.shape, tensor.dtype)).encode())
    foldable = 0 if data.storage_offset() % 2 else len(data) // (2 * _FOLD_WIDTH) * (2 * _FOLD_WIDTH)
    parts = [data[foldable:].clone()]  # numpy() forbids a storage ever to be resized again
    if foldable:
        for block in data[:foldable].view(torch.int16).view(-1, _FOLD_WIDTH).split(_FOLD_ROWS):
            wide = block.int()
            parts += [wide.sum(0, dtype=torch.int32), wide.sum(1, dtype=torch.int32)]
    for part in parts:
        total = zlib.crc32(part.cpu().numpy().tobytes(), total)
    return total
