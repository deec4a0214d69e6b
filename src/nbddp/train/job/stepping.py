"""One optimizer step: precision, accumulation and clipping."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbddp.errors import UsageError
from nbddp.train.entries import wrappers
from nbddp.train.job.feeds import Portion
from nbddp.train.job.wrapping import Wrapping
from nbddp.train.numbers import are_finite
from nbddp.train.self_stepping import self_stepping
from nbddp.train.world import own_device, world_size

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Step = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Outcome:
    """What a step has given on this rank, before its update."""

    loss: float
    """Weighted so that the mean over the ranks is that over all their samples."""
    others: dict[str, tuple[float, int]]
    """Each summed over this rank's samples, and with the number of those."""
    has_finite_gradients: bool = True


class Stepper:
    """Takes a job's optimizer steps for ``Loop``, with its precision, accumulation and clipping."""

    def __init__(
        self,
        wrapping: Wrapping,
        optimizer: torch.optim.Optimizer | None,
        step: Step,
        precision: str,
        clip_norm: float | None,
    ) -> None:
        self._wrapping, self.optimizer, self._step, self._clip_norm = wrapping, optimizer, step, clip_norm
        self._dtype, self._device = PRECISIONS[precision], own_device()
        self._move()

    def renew(self) -> None:
        """The job may have been pushed to another kind of device."""
        if self._device.type != own_device().type:
            self._move()
        self._device = own_device()

    def _move(self) -> None:
        self._device = own_device()
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=self._dtype == torch.float16)
        if self.optimizer is None:
            self.scaler = _wrappers_scaler(self._model, self.scaler)

    @property
    def _model(self) -> nn.Module:
        return self._wrapping.model

    def apply(self, function: Step, batch: Any) -> Any:
        """``function(model, batch)``, on the device and at the job's precision."""
        mixed = self._dtype != torch.float32
        with torch.autocast(self._device.type, self._dtype) if mixed else contextlib.nullcontext():
            return function(self._model, _moved(batch, self._device))

    def outputs(self, batch: Any) -> tuple[torch.Tensor, dict[str, Any]]:
        """The loss, and what else ``step`` has returned, each as its mean."""
        result = self.apply(self._step, batch)
        others = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in others:
            raise UsageError(f"step(model, batch) returned a dict with {list(others)}. It needs a 'loss' too.")
        loss = others.pop("loss")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise UsageError(f"step(model, batch) must return the batch's mean loss as a tensor, and returned {found}.")
        return loss.reshape(()), {str(name): _mean(name, value) for name, value in others.items()}

    def train(self, portion: Portion, checks_gradients: bool, may_update: Callable[[Outcome], bool]) -> None:
        """Take one step on all ranks' batches, as if they were one."""
        if self.optimizer is not None:
            self.optimizer.zero_grad()
        self._model.zero_grad()  # the optimizer may lack some of its parameters, whose gradients are clipped too
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        others: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        for number, size in enumerate(portion.sizes, 1):
            is_last = number == len(portion.sizes)
            with self._reducing(is_last):
                loss, own = self.outputs(next(portion.batches))
                loss = loss / (portion.samples / world_size() / size if size else math.inf)
                total += loss.detach()
                for name, value in own.items() if size else ():
                    others[name].append((value, size))
                # A decentralized model steps inside backward, so only its loss can be looked at first.
                if is_last and self.optimizer is None and not may_update(Outcome(float(total), _sums(others))):
                    self._model.zero_grad()
                    return
                self.scaler.scale(loss).backward()
        if self.optimizer is not None:
            gradients = (own.grad for group in self.optimizer.param_groups for own in group["params"])
            if may_update(Outcome(float(total), _sums(others), not checks_gradients or are_finite(gradients))):
                self._update(self.optimizer)
            else:
                self.optimizer.zero_grad()

    def _update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._clip_norm is not None:
            self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self._model.parameters(), self._clip_norm)
        self.scaler.step(optimizer)
        self.scaler.update()

    @contextlib.contextmanager
    def _reducing(self, reduces: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            models: list[Any] = [] if reduces else [*wrappers(self._model), *self_stepping(self._model)]
            for model in models:
                stack.enter_context(model.no_sync())
            yield


def _mean(name: str, value: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(value, dtype=torch.float64).detach().mean()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"step(model, batch) returned a {type(value).__name__} as {name!r}. Beside the loss, it may return only "
            "numbers and tensors, whose means are charted."
        ) from None


def _sums(others: Mapping[str, list[tuple[Any, int]]]) -> dict[str, tuple[float, int]]:
    return {name: (sum(float(v) * n for v, n in parts), sum(n for _, n in parts)) for name, parts in others.items()}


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
