"""Evidence that two ranks' parameters were equal at some point, cheap enough to take at every step."""

import zlib
from collections import defaultdict
from collections.abc import Sequence

import torch

_NUMBERS_PER_TENSOR = 256

Sample = list[torch.Tensor] | None
"""Numbers from every tensor, on the tensors' own device. ``None`` if they are of a kind that cannot be sampled."""


class Sampler:
    """Takes samples of some tensors, with one kernel and no wait for a GPU."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._is_possible = all(type(t.data) is torch.Tensor and t.layout is torch.strided for t in tensors)
        self._addresses: list[int] = []
        self._slices: list[list[torch.Tensor]] = []

    def take(self) -> Sample:
        if not self._is_possible:
            return None
        # After `p.data = other` a slice shows the old memory, and after offloading it shows memory that is gone.
        addresses = [tensor.data_ptr() for tensor in self._tensors]
        if addresses != self._addresses:
            self._addresses, self._slices = addresses, _slices(self._tensors)
        return [torch.cat(alike) for alike in self._slices]


def digest(sample: Sample) -> int | None:
    if sample is None:
        return None
    return zlib.crc32(b"".join(numbers.cpu().view(torch.uint8).numpy().tobytes() for numbers in sample))


def _slices(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """From the middle of each, as the first rows of an embedding may never change."""
    alike = defaultdict(list)
    for tensor in tensors:
        stored = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
        size = min(tensor.numel(), stored) if tensor.data_ptr() else 0
        if (length := min(size, _NUMBERS_PER_TENSOR)) > 0:
            start = tensor.storage_offset() + (size - length) // 2
            alike[tensor.device, tensor.dtype].append(tensor.detach().as_strided((length,), (1,), start))
    return list(alike.values())
