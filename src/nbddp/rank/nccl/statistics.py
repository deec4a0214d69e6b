"""Keeping BatchNorm's running statistics out of the way of an abort.

FSDP2 and SyncBatchNorm have collectives in the forward pass, which updates those statistics long before the step
boundary. So the GPU keeps a copy from the start of the last forward pass that it reached before any abort.
"""

import weakref

import torch
from torch import nn

from nbddp import _torch
from nbddp.train import aborts
from nbddp.train.adapters import adapter_for


class Statistics:
    """Copies BatchNorm's running statistics before a forward pass, for ``Worker`` to restore after an abort."""

    def __init__(self) -> None:
        self._layers: weakref.WeakKeyDictionary[nn.Module, list[nn.Module]] = weakref.WeakKeyDictionary()
        self._kept: weakref.WeakKeyDictionary[nn.Module, tuple[list[torch.Tensor], torch.Tensor]]
        self._kept = weakref.WeakKeyDictionary()

    def begin(self) -> None:
        self._layers.clear()
        self._kept.clear()

    def keep(self, model: nn.Module) -> None:
        """Before a forward pass."""
        if model not in self._layers:
            self._layers[model] = _layers_at_risk(model)
        training = [layer for layer in self._layers[model] if layer.training]
        buffers = [b for layer in training for b in (layer.running_mean, layer.running_var) if type(b) is torch.Tensor]
        if not buffers or not all(buffer.is_cuda for buffer in buffers) or _torch.is_capturing():
            return
        now = torch.cat(buffers)
        if model in self._kept and (old := self._kept[model][1]).shape == now.shape:
            is_aborted = aborts.when_reached(now.device)
            now = now if is_aborted is None else torch.where(is_aborted, old, now)
        self._kept[model] = buffers, now

    def forget(self) -> None:
        """All collectives so far are known to have completed."""
        if self._kept:
            self._kept.clear()

    def restore(self) -> None:
        for buffers, kept in self._kept.values():
            for buffer, values in zip(buffers, kept.split([len(buffer) for buffer in buffers]), strict=True):
                buffer.copy_(values)
        self._kept.clear()


def _layers_at_risk(model: nn.Module) -> list[nn.Module]:
    """The model itself is left out, or it would never be freed."""
    layers = [layer for layer in model.modules() if isinstance(layer, _torch.Norm) and layer is not model]
    is_at_risk = adapter_for(model).kind == "sharded" or any(isinstance(layer, nn.SyncBatchNorm) for layer in layers)
    return list(layers) if is_at_risk else []
