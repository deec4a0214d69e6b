"""Giving each rank its share of a dataset."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from nbddp.errors import UsageError
from nbddp.train.world import own_rank, world_size

_training_samplers: weakref.WeakValueDictionary[str, "_TrainingSampler"] = weakref.WeakValueDictionary()
"""The newest of each description, which is how ranks recognise each other's."""


def loader(dataset: Any, batch_size: int, *, train: bool = True, seed: int = 0, **options: Any) -> DataLoader[Any]:
    """A ``DataLoader`` over this rank's share of ``dataset``, with ``batch_size`` samples a rank.

    For training, the data is shuffled afresh each time that it is iterated, and padded with repeats so that all ranks
    get the same number of batches. With ``train=False`` every sample comes exactly once, in order.
    """
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise UsageError("loader shares out a dataset by index, so it needs one with __len__ and __getitem__.")
    for name in options.keys() & {"sampler", "batch_sampler"}:
        raise UsageError(f"loader makes its own sampler. To pass {name}=, use a plain DataLoader.")
    if not train and (options.get("drop_last") or options.get("shuffle")):
        raise UsageError("loader(train=False) gives every sample once, in order. Leave out drop_last and shuffle.")
    rank, size, shuffle = own_rank(), world_size(), options.pop("shuffle", True)
    # Workers are seeded from this, so ranks that share a global seed still augment differently.
    entropy = np.random.SeedSequence([seed % 2**64, rank]).generate_state(1, np.uint64)
    options.setdefault("generator", torch.Generator().manual_seed(int(entropy[0])))
    if not train:
        return _EvaluationLoader(dataset, batch_size, sampler=_EvaluationSampler(dataset, size, rank), **options)
    sampler = _TrainingSampler(dataset, size, rank, shuffle, seed)
    _training_samplers[f"{type(dataset).__name__} {len(dataset)} {batch_size} {seed}"] = sampler
    return DataLoader(dataset, batch_size, sampler=sampler, **options)


def epochs() -> dict[str, int]:
    return {description: sampler.epoch for description, sampler in _training_samplers.items()}


def catch_up(furthest: dict[str, int]) -> None:
    """Ranks that have begun different numbers of epochs would shuffle differently, and their shares would overlap."""
    for description, sampler in _training_samplers.items():
        sampler.epoch = max(sampler.epoch, furthest.get(description, 0))


class _TrainingSampler(DistributedSampler[int]):
    def __iter__(self) -> Iterator[int]:
        indices = super().__iter__()
        self.epoch += 1
        yield from indices


class _EvaluationSampler(DistributedSampler[int]):
    """A ``DistributedSampler`` so that Lightning leaves it in place."""

    def __iter__(self) -> Iterator[int]:
        return iter(self.share(self.rank))

    def __len__(self) -> int:
        return len(self.share(self.rank))

    def share(self, rank: int) -> range:
        return range(rank, len(self.dataset), self.num_replicas)  # type: ignore[arg-type]


class _EvaluationLoader(DataLoader[Any]):
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches, sampler = super().__iter__(), self.sampler
        if isinstance(sampler, _EvaluationSampler):
            on_every_rank = -(-len(sampler.share(sampler.num_replicas - 1)) // (self.batch_size or 1))
            yield from itertools.islice(batches, on_every_rank)
        for batch in batches:
            with _ddp_forward_alone():
                yield batch


@contextlib.contextmanager
def _ddp_forward_alone() -> Iterator[None]:
    """Keep DDP from broadcasting buffers, which would wait for ever for the ranks that have no such batch."""
    will_sync: Any = DistributedDataParallel.will_sync_module_buffers
    due: dict[DistributedDataParallel, bool] = {}

    def only_in_training(model: DistributedDataParallel) -> bool:
        if model.module.training and torch.is_grad_enabled():
            return bool(will_sync(model))
        due.setdefault(model, model.require_forward_param_sync)
        return False

    DistributedDataParallel.will_sync_module_buffers = only_in_training  # type: ignore[method-assign,assignment,unused-ignore]
    try:
        yield
    finally:
        DistributedDataParallel.will_sync_module_buffers = will_sync  # type: ignore[method-assign]
        for model, was_due in due.items():  # a forward pass changes this, and the other ranks have not made one
            model.require_forward_param_sync = was_due
