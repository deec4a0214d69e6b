"""Sending one rank's state to others, into the tensors that they have, a bucket at a time."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.train.world import collective_device, own_device

_BUCKET_BYTES = 32 << 20


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor, whose bytes follow."""

    shape: torch.Size
    dtype: torch.dtype
    is_cpu: bool

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def broadcast(state: Any, source: int, targets: Sequence[int]) -> Any:
    """All ranks call this. A target gets the source's ``state``, a tree of tensors and plain values.

    Each tensor is written into the one at the same place in the target's own ``state``, if that is of the same kind.
    """
    rank, device = dist.get_rank(), collective_device()
    own = _torch.leaves_by_path(state) if rank == source or rank in targets else {}
    outline = [_torch.map_leaves(_slot, state) if rank == source else None]
    dist.broadcast_object_list(outline, source, device=device)
    slots = {path: leaf for path, leaf in _torch.leaves_by_path(outline[0]).items() if isinstance(leaf, _Slot)}
    if rank in targets:
        own = {path: own[path] if _slot_of(own.get(path)) == slot else _empty(slot) for path, slot in slots.items()}
    tensors = [own.get(path) for path in slots]

    @functools.lru_cache(maxsize=1)
    def memory(number: int) -> torch.Tensor:
        """A copy, if the tensor is not contiguous."""
        return cast(torch.Tensor, tensors[number]).detach().contiguous().view(-1).view(torch.uint8)

    for pieces in _buckets([slot.nbytes for slot in slots.values()]):
        lengths = [end - start for _, start, end in pieces]
        if rank == source:
            bucket = torch.cat([memory(number)[start:end].to(device) for number, start, end in pieces])
        else:
            bucket = torch.empty(sum(lengths), dtype=torch.uint8, device=device)
        dist.broadcast(bucket, source)
        if bucket.is_cuda:
            torch.cuda.current_stream().synchronize()
            dist.broadcast(bucket.new_zeros(1), source)  # an aborted broadcast raises nothing, but the next one does
        for (number, start, end), received in zip(pieces, bucket.split(lengths), strict=True):
            if rank in targets and (tensor := tensors[number]) is not None:
                memory(number)[start:end] = received
                if not tensor.is_contiguous() and end == len(memory(number)):
                    tensor.detach().copy_(memory(number).view(tensor.dtype).view(tensor.shape))
    if rank not in targets:
        return None
    filled = iter(tensors)
    return _torch.map_leaves(lambda leaf: next(filled) if isinstance(leaf, _Slot) else leaf, outline[0])


def _slot_of(leaf: Any) -> _Slot | None:
    return _Slot(leaf.shape, leaf.dtype, leaf.is_cpu) if torch.is_tensor(leaf) and not leaf.is_sparse else None


def _slot(leaf: Any) -> Any:
    """A sparse tensor, as SGD's momentum for an embedding is, travels in the outline."""
    return _slot_of(leaf) or (leaf.cpu() if torch.is_tensor(leaf) else leaf)


def _empty(slot: _Slot) -> torch.Tensor:
    return torch.empty(slot.shape, dtype=slot.dtype, device="cpu" if slot.is_cpu else own_device())


def _buckets(sizes: list[int]) -> Iterator[list[tuple[int, int, int]]]:
    """Each is a list of pieces: a tensor's number, and a range of its bytes."""
    pieces, room = [], _BUCKET_BYTES
    for number, size in enumerate(sizes):
        start = 0
        while start < size:
            end = min(size, start + room)
            pieces.append((number, start, end))
            start, room = end, room - (end - start)
            if room == 0:
                yield pieces
                pieces, room = [], _BUCKET_BYTES
    if pieces:
        yield pieces
