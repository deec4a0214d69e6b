"""What the ranks do together before the first step: agree on the model and the topology, and start from rank 0's."""

import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from nbddp.decentralized.exchange import dense_strides
from nbddp.decentralized.topology import Topology, own_node_size
from nbddp.errors import UsageError
from nbddp.train import coordination
from nbddp.train.checkpoint.values import has_shards
from nbddp.train.entries import wrappers
from nbddp.train.world import collective_device, world_size
from nbddp.wording import count, name_ranks

_wrapped = WeakIdKeyDictionary()
"""The modules, and their parts, that have been inside a wrapper."""


def check_module(module: nn.Module) -> None:
    if list(wrappers(module)) or has_shards(module):
        raise UsageError("This model is wrapped in DDP or sharded, so its gradients are reduced. Pass a plain module.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise UsageError("This model has lazy parameters, whose size is not known. Run one batch through it first.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise UsageError("This model has no parameter that requires a gradient, so there is nothing to train.")


def choose_topology(given: Any, node_size: int | None) -> Topology:
    size = world_size()
    by_rank, nodes = coordination.from_each(own_node_size() if node_size is None else node_size), list[int]()
    while sum(nodes) < size:  # nodes may differ in size, and each rank knows only its own
        nodes.append(by_rank[sum(nodes)])
    if isinstance(given, type) and issubclass(given, Topology):
        return given(None, size, nodes)
    if not isinstance(given, Topology):
        return Topology(given, size, nodes)
    if given.world_size != size:
        raise UsageError(
            f"This topology is for {count(given.world_size, 'rank')}, and there are {size}. "
            f"Make it with world_size={size}."
        )
    return given


def check_ranks_agree(module: nn.Module, topology: Topology, bucket_size_in_mb: float) -> None:
    """Messages of different sizes would abort gloo, and different layouts would mix the wrong elements."""
    own = {"the topology": f"{topology.name} ({zlib.crc32(topology.matrices.tobytes()):08x})"}
    own["bucket_size_in_mb"] = f"{bucket_size_in_mb:g}"
    for place, (name, tensor) in enumerate([*module.named_parameters(), *module.named_buffers()]):
        layout = f"trained, with strides {dense_strides(tensor)}" if tensor.requires_grad else "not trained"
        own[name] = f"tensor {place}, {tensor.dtype}{list(tensor.shape)}, {layout}"
    first, *others = coordination.from_each(own)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise UsageError(
                    f"The ranks disagree on {name}: it is {first.get(name, 'absent')} on rank 0, and "
                    f"{other.get(name, 'absent')} on rank {rank}. Wrap the same model in the same way on all ranks."
                )


@torch.no_grad()
def take_first_ranks_weights(module: nn.Module) -> None:
    replicas = {id(each) for part in module.modules() if part in _wrapped for each in part.parameters(recurse=False)}
    for part in module.modules():
        _wrapped[part] = True
    loses_replica = False
    for tensor in (*module.parameters(), *module.buffers()) if world_size() > 1 else ():
        if tensor.layout == torch.strided and tensor.numel():
            shared = torch.empty(tensor.shape, dtype=tensor.dtype, device=collective_device()).copy_(tensor)
            dist.broadcast(shared.view(-1).view(torch.uint8), 0)
            if not torch.equal(tensor, shared := shared.to(tensor.device)):  # an expanded buffer cannot be written
                tensor.copy_(shared)
                loses_replica |= id(tensor) in replicas
    if losers := [rank for rank, loses in enumerate(coordination.from_each(loses_replica)) if loses]:
        coordination.warn(
            f"This module was trained decentralized before. All ranks now start from rank 0's replica, and what "
            f"{name_ranks(losers)} had is gone. To start from the mean, call model.global_avg() before wrapping again."
        )
