"""Digests of tensors, computed on their own device. They add integers, so any device gives the same."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from nbddp.train.snapshots import Snapshot

_BLOCKS, _BLOCK = 64, 8
_MOST_IN_TOTAL = 16
_MOST_OF_A_BATCH = 1 << 16
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_EXACT = (1 << 52) - 1


def is_readable(tensor: torch.Tensor | None) -> bool:
    """FSDP and offloading free the memory under a tensor, and reading it then is a crash."""
    if tensor is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    is_plain = (tensor.is_cpu or tensor.is_cuda) and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj())
    return is_plain and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


class Digests:
    """One for each tensor, from numbers all over it. That of a tensor which cannot be read is 0."""

    def __init__(self, tensors: Sequence[torch.Tensor | None]) -> None:
        self._count = len(tensors)
        alike: dict[object, list[tuple[int, torch.Tensor]]] = defaultdict(list)
        for place, tensor in enumerate(tensors):
            if tensor is not None and is_readable(tensor):
                part = _spread(tensor.detach())
                alike[part.device, part.dtype, part.shape].append((place, part))
        sums: dict[torch.device, tuple[list[int], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
        for group in alike.values():
            places, parts = sums[group[0][1].device]
            places += (place for place, _ in group)
            parts.append(_bits(torch.stack([part for _, part in group]).reshape(len(group), -1)).sum(1))
        self._snapshots = [(places, Snapshot(torch.cat(parts))) for places, parts in sums.values()]

    def ready(self) -> bool:
        return all(snapshot.ready() for _, snapshot in self._snapshots)

    def read(self) -> list[float]:
        found = {place: own for places, each in self._snapshots for place, own in zip(places, each.read(), strict=True)}
        return [found.get(place, 0.0) for place in range(self._count)]

    def total(self) -> float | None:
        return sum(self.read()) if self._snapshots else None


def of_some(tensors: Iterable[torch.Tensor | None]) -> Digests:
    """Of a few, from all through the list, for their ``total``."""
    present = [tensor for tensor in tensors if tensor is not None]
    return Digests(present[:: len(present) // _MOST_IN_TOTAL + 1])


def of_batch(tensor: torch.Tensor) -> Snapshot:
    """Unlike a weight, a batch may be mostly zeros, or the same numbers in other places. So each place counts."""
    tensor = tensor.detach()
    while tensor.numel() > _MOST_OF_A_BATCH:
        rows = _MOST_OF_A_BATCH * len(tensor) // tensor.numel()
        tensor = tensor[:rows] if rows else tensor[0]
    bits = _bits(tensor.clone(memory_format=torch.contiguous_format).reshape(-1))
    places = torch.arange(1, len(bits) + 1, device=bits.device)
    return Snapshot((bits * places * places).sum() & _EXACT)


def _spread(tensor: torch.Tensor) -> torch.Tensor:
    """Short blocks, since each costs a miss in the cache."""
    size = min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset())
    if size <= _BLOCKS * _BLOCK:
        return tensor.as_strided((size,), (1,))
    return tensor.as_strided((_BLOCKS, _BLOCK), ((size - _BLOCK) // (_BLOCKS - 1), 1))


def _bits(contiguous: torch.Tensor) -> torch.Tensor:
    return contiguous.view(_INTEGERS[min(contiguous.itemsize, 4)])
