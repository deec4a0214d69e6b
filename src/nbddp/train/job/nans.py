"""Seeing that a step is not finite before its update, and taking back what its forward passes did."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from nbddp.train.checkpoint.values import is_sharded

CHOICES = ("stop", "skip", "continue")
_LARGEST_BUFFER = 1 << 20
"""Larger ones are masks and tables, which a forward pass leaves alone."""


def are_finite(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Of this rank's parts. It waits for the device once."""
    own = [_local(tensor) for tensor in tensors if tensor is not None and not nn.parameter.is_lazy(tensor)]
    numbers = [tensor for tensor in own if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex())]
    return math.isfinite(nn.utils.get_total_norm(numbers, math.inf))


def _local(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if is_sharded(tensor):
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    return tensor.coalesce().values() if tensor.is_sparse else tensor


class Buffers:
    """A model's buffers as they were before a step. BatchNorm's statistics take in a NaN during the forward pass."""

    def __init__(self, model: nn.Module) -> None:
        kinds = defaultdict(list)
        for buffer in model.buffers():
            is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_quantized
            if is_plain and buffer.numel() <= _LARGEST_BUFFER:
                kinds[buffer.device, buffer.dtype].append(buffer.detach())
        self._copies = [(own, torch.cat([buffer.reshape(-1) for buffer in own])) for own in kinds.values()]

    def put_back(self) -> None:
        for buffers, flat in self._copies:
            for buffer, values in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
                buffer.copy_(values.view(buffer.shape))
