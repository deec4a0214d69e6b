"""Evidence that two ranks' parameters were equal at some point, cheap enough to take at every step."""

import zlib
from collections import defaultdict
from collections.abc import Sequence

import torch

_NUMBERS_PER_TENSOR = 256

Sample = list[torch.Tensor] | None
"""Numbers from every tensor, on the tensors' own device. ``None`` if they are of a kind that cannot be sampled."""
Layout = list[list[tuple[int, int]]]
"""For each part of a sample: the place in the list of each tensor that is in it, and how many numbers it has there."""


class Sampler:
    """Takes samples of some tensors, with one kernel and no wait for a GPU."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._is_possible = all(type(t.data) is torch.Tensor and t.layout is torch.strided for t in tensors)
        self._addresses: list[int] = []
        self._slices: list[list[torch.Tensor]] = []
        self.layout: Layout = []

    def take(self) -> Sample:
        if not self._is_possible:
            return None
        # After `p.data = other` a slice shows the old memory, and after offloading it shows memory that is gone.
        addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        if addresses != self._addresses:
            self._addresses, groups = addresses, _slices(self._tensors)
            self._slices = [list(group.values()) for group in groups]
            self.layout = [[(place, len(own)) for place, own in group.items()] for group in groups]
        return list(map(torch.cat, self._slices))


def digest(sample: Sample) -> int | None:
    if sample is None:
        return None
    return zlib.crc32(b"".join(numbers.cpu().view(torch.uint8).numpy().tobytes() for numbers in sample))


def pieces(sample: Sample, layout: Layout, tensors: int) -> list[torch.Tensor | None]:
    """What each tensor has in a sample."""
    found: dict[int, torch.Tensor] = {}
    for numbers, group in zip(sample or (), layout, strict=False):
        places, lengths = zip(*group, strict=True)
        if len(numbers) == sum(lengths):
            found.update(zip(places, numbers.split(lengths), strict=True))
    return [found.get(place) for place in range(tensors)]


def _slices(tensors: Sequence[torch.Tensor]) -> list[dict[int, torch.Tensor]]:
    """From the middle of each, as the first rows of an embedding may never change."""
    alike: dict[object, dict[int, torch.Tensor]] = defaultdict(dict)
    for place, tensor in enumerate(tensors):
        stored = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
        size = min(tensor.numel(), stored) if tensor.data_ptr() else 0
        if (length := min(size, _NUMBERS_PER_TENSOR)) > 0:
            start = tensor.storage_offset() + (size - length) // 2
            alike[tensor.device, tensor.dtype][place] = tensor.detach().as_strided((length,), (1,), start)
    return list(alike.values())
