"""Taking back what the forward passes did, in a step that is not finite."""

from collections import defaultdict

import torch
from torch import nn

CHOICES = ("stop", "skip", "continue")
_LARGEST_BUFFER = 1 << 20
"""Larger ones are masks and tables, which a forward pass leaves alone."""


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
