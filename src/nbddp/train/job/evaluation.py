"""Measuring a model on every sample once, and leaving no trace on it."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from nbddp.errors import UsageError
from nbddp.train import coordination, gather, randomness, reduce
from nbddp.train.checkpoint.values import has_shards, is_sharded
from nbddp.train.data import EvaluationLoader
from nbddp.train.entries import wrappers
from nbddp.train.job.feeds import with_company
from nbddp.train.self_stepping import self_stepping
from nbddp.train.world import own_rank, world_size


def evaluate(
    model: nn.Module, batches: Any, measure: Callable[[Any], Mapping[str, Any]], is_called_off: Callable[[], bool]
) -> dict[str, float] | None:
    """The mean over all samples of what ``measure`` gives for each batch, or ``None`` if any rank called it off."""
    sums: dict[str, list[tuple[torch.Tensor, int]]] = defaultdict(list)
    is_own = isinstance(batches, EvaluationLoader)
    with _averaged(model), _untouched(model), torch.no_grad():
        sized = _own(batches, has_shards(model), is_called_off) if is_own else _foreign(batches, is_called_off)
        for batch, size in sized:
            values = measure(batch)
            for name, value in values.items() if size else ():
                sums[name].append((torch.as_tensor(value, dtype=torch.float64).mean() * size, size))
    own = {name: [(float(total), size) for total, size in parts] for name, parts in sums.items()}
    reports = coordination.from_each((is_called_off(), own))
    if any(called_off for called_off, _ in reports):
        return None
    names = dict.fromkeys(name for _, own in reports for name in own)
    if not names:
        raise UsageError("Job(val=): the loader gave no batch. Can it be read only once?")
    parts = {name: [part for _, own in reports for part in own.get(name, ())] for name in names}
    return {name: reduce.exact_sum([s for s, _ in own]) / sum(n for _, n in own) for name, own in parts.items()}


def _own(batches: EvaluationLoader, has_shards: bool, is_called_off: Callable[[], bool]) -> Iterator[tuple[Any, int]]:
    """Each batch, and how many samples it counts for."""
    sizes, gathered = batches.sizes(own_rank()), gather.calls
    for number, batch in enumerate(batches):
        yield batch, sizes[number]
        if is_called_off() and not has_shards and gather.calls == gathered:
            return
    if (has_shards or gather.calls != gathered) and len(sizes) < len(batches.sizes(0)):
        yield batches.first_sample(), 0  # the others' last step needs this rank's shards, or its part of a gather


def _foreign(batches: Iterable[Any], is_called_off: Callable[[], bool]) -> Iterator[tuple[Any, int]]:
    iterator = iter(batches)
    while not any(flag for (flag,) in coordination.numbers_from_each([is_called_off()])):
        step, sizes = with_company(list(itertools.islice(iterator, 1)), 1)
        if not step:
            return
        yield step[0], sizes[own_rank()][0]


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
