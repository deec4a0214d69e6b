"""Making batches whose random augmentation depends on the sample, not on who fetches it or on what came before."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate, get_worker_info

from nbddp.train import randomness
from nbddp.train.job import signals

_WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)
_NEVER_RANDOM = (TensorDataset, torch.Tensor, np.ndarray, list, tuple, range)


@dataclass(frozen=True)
class Order:
    """One batch. A sample's seed comes from the stream and its position."""

    stream: str
    positions: Sequence[int]
    indices: Sequence[int]


class _Orders:
    """The sampler of a ``Fetcher``'s loader, which yields whatever orders it was last given."""

    coming: Sequence[Order] = ()

    def __iter__(self) -> Iterator[Order]:
        return iter(self.coming)


class Fetcher:
    """Runs a second loader, with the first one's workers and options, whose indices are whole orders."""

    def __init__(self, front: DataLoader[Any]) -> None:
        self._orders = _Orders()
        self._start_worker = _WorkerStart(front.worker_init_fn)
        self._batches = _Batches(front.dataset, front.collate_fn, front.batch_size is not None)
        options = {name: getattr(front, name) for name in _WORKER_OPTIONS}
        self._loader = DataLoader(
            self._batches,
            None,
            sampler=self._orders,
            collate_fn=_as_it_is,
            worker_init_fn=self._start_worker,
            **options,
        )

    def fetch(self, orders: list[Order]) -> Iterator[Any]:
        self._orders.coming = orders
        return iter(self._loader)

    def fetch_here(self, order: Order) -> Any:
        return self._batches[order]

    def shield_workers(self) -> None:
        self._start_worker.shielded = True


@dataclass
class _WorkerStart:
    """A ``Fetcher``'s ``worker_init_fn``: it shields a job's workers from signals, and then calls the user's own."""

    users: Callable[[int], None] | None
    shielded: bool = False

    def __call__(self, worker: int) -> None:
        if self.shielded:
            signals.leave_to_parent()
        if self.users is not None:
            self.users(worker)


@contextlib.contextmanager
def workers_shielded(batches: Any) -> Iterator[None]:
    """Those that any other ``DataLoader`` starts within this."""
    if not (isinstance(batches, DataLoader) and batches.num_workers):
        yield
        return
    users, batches.worker_init_fn = batches.worker_init_fn, _WorkerStart(batches.worker_init_fn, shielded=True)
    try:
        yield
    finally:
        batches.worker_init_fn = users


class _Batches(Dataset[Any]):
    """Workers find this as ``get_worker_info().dataset``, so it passes attributes on to the user's."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool) -> None:
        vars(self)["_nbddp"] = dataset, collate, batched

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_nbddp":
            raise AttributeError(name)
        return getattr(self._nbddp[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._nbddp[0], name, value)

    def __len__(self) -> int:
        return len(self._nbddp[0])

    def __getitem__(self, order: Order) -> Any:
        dataset, collate, batched = self._nbddp
        if type(_innermost(dataset)) in _NEVER_RANDOM and collate is default_collate and batched:
            return collate([dataset[index] for index in order.indices])
        with contextlib.nullcontext() if get_worker_info() else randomness.preserved(gpu=False):
            samples = _samples(dataset, order, batched)
            return collate(samples if batched else samples[0])


def _samples(dataset: Any, order: Order, batched: bool) -> Any:
    if batched and getattr(_innermost(dataset), "__getitems__", None):
        randomness.seed(f"{order.stream} {order.positions[0]}")
        return dataset.__getitems__(list(order.indices))
    samples = []
    for position, index in zip(order.positions, order.indices, strict=True):
        randomness.seed(f"{order.stream} {position}")
        samples.append(dataset[index])
    return samples


def _innermost(dataset: Any) -> Any:
    return _innermost(dataset.dataset) if type(dataset) is Subset else dataset


def _as_it_is(batch: Any) -> Any:
    return batch
