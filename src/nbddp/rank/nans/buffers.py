"""Keeping a model's buffers as the last good step left them, since a forward pass changes them before any update."""

from typing import Any

import torch
from torch import nn

from nbddp import _torch

_SMALL = 1 << 16
"""BatchNorm changes its statistics without a trace, so small buffers are copied at every step."""


class KeptBuffers:
    """Copies of one module's buffers. It must not hold the module, which is its key in a weak dictionary."""

    def __init__(self, module: nn.Module) -> None:
        self._places = [
            (None if owner is module else owner, name)
            for owner in module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if type(buffer) is torch.Tensor and buffer.layout is torch.strided and not buffer.is_inference()
        ]
        self._buffers: list[torch.Tensor | None] = []
        self._copies: list[torch.Tensor] = []
        self._versions: dict[int, int] = {}

    def keep(self, module: nn.Module) -> None:
        if not self._places:
            return
        buffers: list[Any] = [getattr(module if owner is None else owner, name, None) for owner, name in self._places]
        self._copies = self._copies or [torch.empty(0)] * len(buffers)
        targets, sources = [], []
        for place, (buffer, copy) in enumerate(zip(buffers, self._copies, strict=True)):
            if buffer is None:
                continue
            is_new = place >= len(self._buffers) or id(buffer) != id(self._buffers[place])
            if is_new or buffer.shape != copy.shape:
                self._copies[place], self._versions[place] = buffer.detach().clone(), _torch.version(buffer)
            elif buffer.numel() <= _SMALL or self._versions[place] != _torch.version(buffer):
                self._versions[place] = _torch.version(buffer)
                targets.append(copy)
                sources.append(buffer)
        self._buffers = buffers
        if targets:
            with torch.no_grad():
                _torch.foreach.copy_(targets, sources)

    def restore(self, module: nn.Module) -> None:
        for (owner, name), buffer, copy in zip(self._places, self._buffers, self._copies, strict=True):
            if buffer is not None and buffer.shape == copy.shape:
                buffer.detach().copy_(copy)
                setattr(module if owner is None else owner, name, buffer)
