"""Measuring a model on every sample once, and leaving no trace on it."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from nbddp.train import coordination, randomness, reduce
from nbddp.train.checkpoint.values import has_shards, is_sharded
from nbddp.train.data import EvaluationLoader
from nbddp.train.entries import wrappers
from nbddp.train.self_stepping import self_stepping
from nbddp.train.world import own_rank, world_size


def evaluate(
    model: nn.Module,
    batches: EvaluationLoader,
    measure: Callable[[Any], Mapping[str, Any]],
    is_called_off: Callable[[], bool],
) -> dict[str, float] | None:
    """The mean over all samples of what ``measure`` gives for each batch, or ``None`` if any rank called it off."""
    sizes, sharded = batches.sizes(own_rank()), has_shards(model)
    sums: dict[str, list[torch.Tensor]] = defaultdict(list)
    with _averaged(model), _untouched(model), torch.no_grad():
        for number, batch in enumerate(batches):
            for name, value in measure(batch).items():
                sums[name].append(torch.as_tensor(value, dtype=torch.float64).mean() * sizes[number])
            if is_called_off() and not sharded:
                break
        if sharded and len(sizes) < len(batches.sizes(0)):
            measure(batches.first_sample())  # the others' forward pass needs this rank's shards
    reports = coordination.from_each((is_called_off(), {name: list(map(float, own)) for name, own in sums.items()}))
    if any(called_off for called_off, _ in reports):
        return None
    samples = len(batches.sampler.dataset)
    names = dict.fromkeys(name for _, own in reports for name in own)
    return {name: reduce.exact_sum([s for _, own in reports for s in own.get(name, ())]) / samples for name in names}


@contextlib.contextmanager
def _averaged(model: nn.Module) -> Iterator[None]:
    """Of decentralized replicas, it is the mean that counts."""
    with contextlib.ExitStack() as stack:
        for wrapper in self_stepping(model):
            stack.enter_context(wrapper.averaged())
        yield


@contextlib.contextmanager
def _untouched(model: nn.Module) -> Iterator[None]:
    """Inside, it is in eval mode with rank 0's buffers, which are the ones that a checkpoint shows."""
    modes = {module: module.training for module in model.modules()}
    syncs = {ddp: getattr(ddp, "require_forward_param_sync", True) for ddp in wrappers(model)}
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not is_sharded(buffer)]
    try:
        for ddp in syncs:
            ddp.require_forward_param_sync = False
        for buffer, _ in buffers if world_size() > 1 else ():
            dist.broadcast(shared := buffer.detach().contiguous(), 0)
            buffer.detach().copy_(shared)
        model.eval()
        with randomness.preserved():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        for ddp, sync in syncs.items():
            ddp.require_forward_param_sync = sync
        for buffer, own in buffers:
            buffer.detach().copy_(own)
        for module in modes:
            if hasattr(module, "reshard"):
                module.reshard()  # type: ignore[operator]
