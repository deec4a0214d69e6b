"""Giving each rank its share of a dataset."""

import functools
import itertools
import math
import numbers
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from nbddp.errors import UsageError
from nbddp.train import epochs, uneven_evaluation
from nbddp.train.fetching import Fetcher, Order
from nbddp.train.world import own_rank, world_size


def loader(
    dataset: Any, batch_size: int, *, train: bool = True, seed: int = 0, weights: Any = None, **options: Any
) -> DataLoader[Any]:
    """A ``DataLoader`` over this rank's share of ``dataset``, with ``batch_size`` samples a rank.

    For training, the data is shuffled afresh each time that it is iterated, and padded with repeats so that all ranks
    get the same number of batches. With a weight for each sample, an epoch is as many draws by weight as there are
    samples. With ``train=False`` every sample comes exactly once, in order. Random augmentation is seeded by sample, so
    it is the same with any number of workers, and after a checkpoint.
    """
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise UsageError(
            "loader shares out a dataset by index, so it needs one with __len__ and __getitem__. "
            "For a stream, use a plain DataLoader, which a Job takes too."
        )
    for name in options.keys() & {"sampler", "batch_sampler"}:
        raise UsageError(f"loader makes its own sampler. To pass {name}=, use a plain DataLoader.")
    if not train and (options.get("drop_last") or options.get("shuffle")):
        raise UsageError("loader(train=False) gives every sample once, in order. Leave out drop_last and shuffle.")
    if not isinstance(seed, numbers.Integral):
        raise UsageError(f"loader(seed={seed!r}): all ranks must shuffle alike, by one whole number. Try seed=0")
    seed, rank, size, shuffle = int(seed), own_rank(), world_size(), options.pop("shuffle", True)
    if weights is not None and not (train and shuffle):
        raise UsageError("loader(weights=) draws samples at random. Leave out train=False and shuffle=False.")
    options.setdefault("generator", torch.Generator().manual_seed(_workers_seed(seed, rank)))
    if not train:
        return EvaluationLoader(
            dataset, batch_size, sampler=_EvaluationSampler(dataset, size, rank, seed=seed), **options
        )
    sampler = _TrainingSampler(dataset, size, rank, shuffle, seed)
    sampler.shares = None if weights is None else _running_shares(weights, len(dataset))
    sampler.key = epochs.register(sampler, f"{type(dataset).__name__} {len(dataset)} {batch_size} {seed}")
    batches, caller = TrainingLoader(dataset, batch_size, sampler=sampler, **options), sys._getframe(1)
    batches.origin = f"{caller.f_code.co_filename}:{caller.f_lineno} {id(dataset)} {seed}" if shuffle else None
    return batches


def _workers_seed(seed: int, rank: int) -> int:
    """So that ranks that share a global seed still augment differently."""
    return int(np.random.SeedSequence([seed % 2**64, rank]).generate_state(1, np.uint64)[0])


def _running_shares(weights: Any, samples: int) -> torch.Tensor:
    """For each sample, the share of all weight that it and the earlier ones have."""
    try:
        own = weights if isinstance(weights, torch.Tensor) else np.array(weights, np.float64)
        own = torch.as_tensor(own).detach().to("cpu", torch.float64)
    except (TypeError, ValueError):
        raise UsageError(f"loader(weights=) takes a number for each sample, not a {type(weights).__name__}.") from None
    if own.shape != (samples,):
        raise UsageError(
            f"loader(weights=) has shape {list(own.shape)}, and the dataset {samples:,} samples. "
            "For a weight for each class, try weights=class_weights[labels]"
        )
    totals = own.cumsum(0)
    if not (samples and (own >= 0).all() and 0 < totals[-1] < math.inf):
        raise UsageError("loader(weights=): each must be finite and at least 0, and one at least above 0.")
    return totals / totals[-1]


class _OwnSampler(DistributedSampler[int]):
    """One that has been pushed or copied serves the rank that it has come to."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if dist.is_initialized() or "WORLD_SIZE" not in os.environ:  # else this is a loader's worker
            self.rank, self.num_replicas = own_rank(), world_size()
            self.num_samples = -(-len(self.dataset) // self.num_replicas)  # type: ignore[arg-type]
            self.total_size = self.num_samples * self.num_replicas


class _TrainingSampler(_OwnSampler):
    """A ``DistributedSampler`` that moves to the next epoch by itself, so users need no ``set_epoch``."""

    shares: torch.Tensor | None = None
    key: str | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.key = self.key and epochs.register_copy(self, self.key)

    def __iter__(self) -> Iterator[int]:
        order = self.order(self.epoch)
        self.epoch += 1
        yield from (order[at % len(order)] for at in range(self.rank, self.total_size, self.num_replicas))

    def order(self, epoch: int) -> list[int]:
        """Of all ranks' samples together."""
        if self.shares is None:
            whole = DistributedSampler[int](self.dataset, 1, 0, self.shuffle, self.seed)
            whole.set_epoch(epoch)
            return list(whole)
        generator = torch.Generator().manual_seed(self.seed + epoch)
        draws = torch.rand(len(self.shares), generator=generator, dtype=torch.float64, device="cpu")
        return torch.searchsorted(self.shares.cpu(), draws, right=True).tolist()


class _EvaluationSampler(_OwnSampler):
    """Gives each sample to exactly one rank. It is a ``DistributedSampler`` so that Lightning leaves it in place."""

    def __iter__(self) -> Iterator[int]:
        return iter(self.share(self.rank))

    def __len__(self) -> int:
        return len(self.share(self.rank))

    def share(self, rank: int) -> range:
        return range(rank, len(self.dataset), self.num_replicas)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Place:
    """How far a ``TrainingLoader`` has come, which checkpoints save and restore."""

    epoch: int
    samples: int = 0
    """How many all ranks together have had, which means the same at any world size."""


class _SeededLoader(DataLoader[Any]):
    """To frameworks, a plain loader with a ``DistributedSampler``. Its batches come from a ``Fetcher``."""

    sampler: Any

    @functools.cached_property
    def fetcher(self) -> Fetcher:
        return Fetcher(self)

    def __getstate__(self) -> dict[str, Any]:
        """Less its workers, which are this process's."""
        own = {name: value for name, value in vars(self).items() if name != "fetcher"}
        return own | {"_senders_rank": getattr(self.sampler, "rank", None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        sender, sampler, generator = vars(self).pop("_senders_rank", None), self.sampler, self.generator
        has_moved = isinstance(sampler, _OwnSampler) and sender not in (None, sampler.rank)
        if has_moved and generator and generator.initial_seed() == _workers_seed(sampler.seed, sender):
            generator.manual_seed(_workers_seed(sampler.seed, sampler.rank))

    def _batches(self, positions: range) -> list[range]:
        size = self.batch_size or 1
        batches = [positions[start : start + size] for start in range(0, len(positions), size)]
        return [batch for batch in batches if len(batch) == size or not self.drop_last]


class TrainingLoader(_SeededLoader):
    """What ``nbddp.loader`` returns for training: equal shares for all ranks, and resumable within an epoch."""

    _reached: Place | None = None
    """Set from the start of an iteration until it has run out."""
    _resumes_at: Place | None = None
    origin: str | None = None
    """Where it was made, and of what."""
    latest_epoch: ClassVar[tuple[str | None, int]] = (None, 0)

    def place(self) -> Place:
        return self._resumes_at or self._reached or Place(self.sampler.epoch)

    def go_to(self, place: Place) -> None:
        """Make the next iteration the rest of that epoch."""
        self._resumes_at, self._reached, self.sampler.epoch = place, None, place.epoch

    def coming_sizes(self) -> list[int]:
        """The sizes of the next iteration's batches, which are the same on every rank."""
        return [len(batch) for batch in self._batches(self._positions(self._start()))]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not isinstance(self.sampler, _TrainingSampler):  # a framework has made a copy with a sampler of its own
            yield from super().__iter__()
            return
        start = self._reached = self._start()
        self._warn_if_made_for_each_epoch(start)
        self._resumes_at, self.sampler.epoch = None, start.epoch + 1
        batches, shuffled = self._batches(self._positions(start)), self.sampler.order(start.epoch)
        stream = f"{self.sampler.seed} train {start.epoch}"
        orders = [Order(stream, batch, [shuffled[at % len(shuffled)] for at in batch]) for batch in batches]
        samples = start.samples
        for number, batch in enumerate(self.fetcher.fetch(orders)):
            samples += len(batches[number]) * self.sampler.num_replicas
            self._reached = Place(start.epoch, samples)
            yield batch
        self._reached = None

    def _warn_if_made_for_each_epoch(self, start: Place) -> None:
        if self.origin and not self._resumes_at and TrainingLoader.latest_epoch == (self.origin, start.epoch):
            advice = "Make it once, before the loop over epochs, or pass seed=epoch."
            warnings.warn(f"This nbddp.loader is new, so it repeats the last one's order. {advice}", stacklevel=3)
        TrainingLoader.latest_epoch = self.origin, start.epoch

    def _start(self) -> Place:
        resumes = self._resumes_at
        return resumes if resumes and resumes.epoch == self.sampler.epoch else Place(self.sampler.epoch)

    def _positions(self, start: Place) -> range:
        """This rank's positions in the epoch's order. Those past its end are the padding."""
        ranks = self.sampler.num_replicas
        each = max(0, -(-(len(self.sampler.dataset) - start.samples) // ranks))
        return range(start.samples + self.sampler.rank, start.samples + each * ranks, ranks)


class EvaluationLoader(_SeededLoader):
    """What ``nbddp.loader(train=False)`` returns: every sample once, so ranks' shares may differ in size."""

    def sizes(self, rank: int) -> list[int]:
        return [len(batch) for batch in self._batches(self.sampler.share(rank))]

    def first_sample(self) -> Any:
        """A batch of one, for a rank that must keep the others company."""
        return self.fetcher.fetch_here(self._order(range(1)))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        uneven_evaluation.end()
        sampler = self.sampler
        batches: Iterator[Any]
        if isinstance(sampler, _EvaluationSampler):
            batches = self.fetcher.fetch([self._order(batch) for batch in self._batches(sampler.share(sampler.rank))])
            yield from itertools.islice(batches, len(self.sizes(sampler.num_replicas - 1)))
        else:
            batches = super().__iter__()
        for batch in batches:
            with uneven_evaluation.ddp_forward_alone():
                yield batch

    def _order(self, indices: range) -> Order:
        return Order(f"{self.sampler.seed} evaluate", indices, indices)
