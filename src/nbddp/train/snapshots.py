"""Reading a few numbers from a GPU without waiting for it, at the cost of one copy.

They are copied into a slot of pinned memory that holds a NaN of our own. When that has gone, they have arrived. So the
reporter's thread needs no CUDA call to ask, which would break a graph's capture, or block while the GPU is stuck.
Freeing pinned memory is such a call too, so slots are used again and never freed.
"""

from collections import defaultdict, deque
from typing import NamedTuple

import torch

_SLOTS_AT_ONCE = 256
_NOT_YET = {
    torch.float16: b"\xa5\x7f",
    torch.bfloat16: b"\xa5\x7f",
    torch.float32: b"\xa5\x5a\xa5\x7f",
    torch.float64: b"\xa5\x5a\xa5\x5a\xa5\x5a\xf5\x7f",
}
"""A NaN that no arithmetic gives."""


class _PinnedSlot(NamedTuple):
    """The pinned memory that a ``Snapshot`` is copied into, and the mark that it holds until the copy arrives."""

    tensor: torch.Tensor
    memory: memoryview
    not_yet: bytes

    def has_arrived(self) -> bool:
        width = self.tensor.itemsize
        memory, mark = self.memory.tobytes(), self.not_yet[:width]
        return all(memory[at : at + width] != mark for at in range(0, len(memory), width))


_free: defaultdict[tuple[torch.dtype, int], deque[_PinnedSlot]] = defaultdict(deque)


class Snapshot:
    """The values of a vector or a single number at this point of the program. One thread at a time may ask."""

    __slots__ = ("_free", "_slot", "_values")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._slot: _PinnedSlot | None = None
        if tensor.requires_grad:
            tensor = tensor.detach()
        if not tensor.is_cuda:
            self._values: list[float] | None = tensor.double().reshape(-1).tolist()
            return
        if tensor.dtype not in _NOT_YET or tensor.dim() > 1:
            tensor = tensor.double().reshape(-1)
        kind = tensor.dtype, tensor.numel()
        self._values, self._free = None, _free[kind]
        if not self._free:
            self._free.extend(_new_slots(*kind))
        self._slot = self._free.pop()
        self._slot.tensor.copy_(tensor, non_blocking=True)

    def __del__(self) -> None:
        if self._slot is not None and not self.ready():
            _unread.append((self._slot, self._free))

    def ready(self) -> bool:
        slot = self._slot
        if slot is not None and slot.has_arrived():
            self._values, self._slot = slot.tensor.tolist(), None
            _give_back(slot, self._free)
        return self._values is not None

    def read(self) -> list[float]:
        if not self.ready():
            torch.cuda.synchronize()
            self.ready()
        return self._values or []


_unread: deque[tuple[_PinnedSlot, deque[_PinnedSlot]]] = deque()
"""Slots whose snapshot went before the GPU had written to them."""


def _give_back(slot: _PinnedSlot, free: deque[_PinnedSlot]) -> None:
    slot.memory[:] = slot.not_yet
    free.append(slot)


def _new_slots(dtype: torch.dtype, length: int) -> list[_PinnedSlot]:
    while _unread and _unread[0][0].has_arrived():
        _give_back(*_unread.popleft())
    if _free[dtype, length]:
        return []
    not_yet = _NOT_YET[dtype] * length
    with torch.inference_mode(False):
        block = torch.empty(_SLOTS_AT_ONCE, length, dtype=dtype, device="cpu", pin_memory=True)
        memory, tensors = block.view(-1).view(torch.uint8).numpy().data, block.unbind()
    memory[:] = not_yet * _SLOTS_AT_ONCE
    width = len(not_yet)
    return [_PinnedSlot(tensor, memory[n * width : (n + 1) * width], not_yet) for n, tensor in enumerate(tensors)]
