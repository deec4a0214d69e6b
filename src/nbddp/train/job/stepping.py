"""One optimizer step: precision, accumulation and clipping."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from nbddp import _torch
from nbddp.errors import UsageError
from nbddp.train.batchnorm import CPUSyncBatchNorm
from nbddp.train.checkpoint.values import has_shards
from nbddp.train.entries import wrappers
from nbddp.train.parallel import parallelize
from nbddp.train.self_stepping import SelfStepping, self_stepping
from nbddp.train.world import own_device, world_size

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Step = Callable[[Any, Any], Any]


def prepare(model: nn.Module, sync_batchnorm: bool) -> nn.Module:
    """The model on this rank's device, wrapped unless it is already, or is alone."""
    if decentralized := self_stepping(model):
        stepped = {id(parameter) for wrapper in decentralized for parameter in wrapper.parameters()}
        if loose := [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in stepped]:
            raise UsageError(f"Job(model=): nothing would train {loose[0]}. Wrap the whole model, not a part of it.")
    elif not (list(wrappers(model)) or has_shards(model)):
        return parallelize(model, sync_batchnorm=sync_batchnorm) if world_size() > 1 else model.to(own_device())
    layers = [layer for layer in model.modules() if isinstance(layer, _torch.BatchNorm)]
    if sync_batchnorm and not all(isinstance(layer, nn.SyncBatchNorm | CPUSyncBatchNorm) for layer in layers):
        raise UsageError(
            "Job(sync_batchnorm=True): this model is wrapped already, so its layers cannot be changed. "
            "Pass the plain model, or wrap it with nbddp.parallelize(model, sync_batchnorm=True)."
        )
    return model


class Stepper:
    """Takes a job's optimizer steps for ``Loop``, with its precision, accumulation and clipping."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        step: Step,
        precision: str,
        clip_norm: float | None,
    ) -> None:
        self._model, self._optimizer, self._step, self._clip_norm = model, optimizer, step, clip_norm
        self._dtype, self._device = PRECISIONS[precision], own_device()
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=precision == "fp16")
        self._wrappers: list[nn.parallel.DistributedDataParallel | SelfStepping] = [
            *wrappers(model),
            *self_stepping(model),
        ]
        if optimizer is None:
            self.scaler = _wrappers_scaler(model, self.scaler)

    def apply(self, function: Step, batch: Any) -> Any:
        """``function(model, batch)``, on the device and at the job's precision."""
        mixed = self._dtype != torch.float32
        with torch.autocast(self._device.type, self._dtype) if mixed else contextlib.nullcontext():
            return function(self._model, _moved(batch, self._device))

    def loss(self, batch: Any) -> torch.Tensor:
        loss = self.apply(self._step, batch)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise UsageError(f"step(model, batch) must return the batch's mean loss as a tensor, and returned {found}.")
        return loss.reshape(())

    def train(self, batches: Iterator[Any], sizes: Sequence[int]) -> torch.Tensor:
        """Take one step on the next batches, as if they were one. Returns their mean loss."""
        (self._optimizer or self._model).zero_grad()
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for number, size in enumerate(sizes, 1):
            with self._reducing(number == len(sizes)):
                loss = self.loss(next(batches)) / (sum(sizes) / size)
                self.scaler.scale(loss).backward()
            total += loss.detach()
        if self._optimizer is not None:  # a decentralized model has stepped inside backward
            self._update(self._optimizer)
        return total

    def _update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._clip_norm is not None:
            self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self._model.parameters(), self._clip_norm)
        self.scaler.step(optimizer)
        self.scaler.update()

    @contextlib.contextmanager
    def _reducing(self, reduces: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for model in () if reduces else self._wrappers:
                stack.enter_context(model.no_sync())
            yield


def _wrappers_scaler(model: nn.Module, default: torch.amp.GradScaler) -> torch.amp.GradScaler:
    """The loss must be scaled by the very scaler with which a decentralized model unscales its gradients."""
    scalers = [wrapper.scaler for wrapper in self_stepping(model)]
    if not any(scalers) and not default.is_enabled():
        return default
    if len(scalers) > 1 or scalers[0] is None:
        raise UsageError(
            "To scale the loss, as fp16 needs, a job takes one DecentralizedDataParallel that has the scaler. "
            f"Wrap the whole model with scaler=torch.amp.GradScaler({own_device().type!r})."
        )
    return scalers[0]


def _moved(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: _moved(item, device) for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([_moved(item, device) for item in batch])
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(batch, **{name: _moved(getattr(batch, name), device) for name in fields})
    return batch
