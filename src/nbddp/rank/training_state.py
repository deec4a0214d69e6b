"""The part of a DDP model's training state that must be equal on all its ranks, and sending it to another rank."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbddp import _torch
from nbddp.rank.models import Model, Models, Progress
from nbddp.train.replicas import checksum
from nbddp.train.world import collective_device, own_device


class TrainingState:
    """A model's replicated parameters, and the optimizers, schedulers and scalers that go with them."""

    def __init__(self, model: Model, models: Models) -> None:
        self._parameters = model.parameters()
        self._places = {id(parameter): place for place, parameter in enumerate(self._parameters)}
        newest: dict[Any, Optimizer] = {}  # a cell that was run twice leaves an older twin behind
        self.has_sharded_optimizer = False
        for optimizer in models.companions(Optimizer):
            places = tuple(self._places[id(p)] for p in _parameters_of(optimizer) if id(p) in self._places)
            if places:
                self.has_sharded_optimizer |= hasattr(optimizer, "consolidate_state_dict")
                newest[type(optimizer).__name__, places] = optimizer
        self.optimizers = [newest[key] for key in sorted(newest)]
        schedulers = [s for s in models.companions(LRScheduler) if hasattr(s, "optimizer")]
        self._schedulers = [s for o in self.optimizers for s in schedulers if s.optimizer is o]
        self.scalers = [s for s in models.companions(torch.amp.GradScaler) if s.is_enabled()]
        module = getattr(model.ref(), "module", None)
        self._progress = [progress for progress in models.companions(Progress) if progress.belongs_to(module)][-1:]
        self._counters = [counter for progress in self._progress for counter in progress.counters()]
        if self.has_sharded_optimizer:
            # Each rank has its own shard of the state, in an inner optimizer that only it has.
            self.optimizers = [o for o in self.optimizers if hasattr(o, "consolidate_state_dict")]

    def schedule(self) -> int:
        return sum(getattr(scheduler, "last_epoch", 0) for scheduler in self._schedulers)

    def digest(self) -> int:
        """Covers what a step or a schedule moves. Other state, a scheduler's best loss say, may differ harmlessly."""
        rates = [float(group.get("lr") or 0) for optimizer in self.optimizers for group in optimizer.param_groups]
        scales = [scaler.state_dict() for scaler in self.scalers]
        places = [self.schedule(), *(progress.place() for progress in self._progress)]
        return zlib.crc32(repr((list(map(checksum, self._parameters)), rates, places, scales)).encode())

    def send(self, rank: int, group: dist.ProcessGroup) -> None:
        leaves, layout = _torch.flatten(self._collect())
        outline = [_Slot(x.shape, x.dtype, x.is_cpu) if torch.is_tensor(x) else x for x in leaves]
        device = collective_device(group)
        dist.send_object_list([_torch.unflatten(outline, layout)], rank, group, device)
        for tensor in filter(torch.is_tensor, leaves):
            if tensor.numel():
                dist.send(tensor.detach().to(device).contiguous().reshape(-1).view(torch.uint8), rank, group)

    def receive(self, rank: int, group: dist.ProcessGroup) -> None:
        message: list[Any] = [None]
        device = collective_device(group)
        dist.recv_object_list(message, rank, group, device)

        def fill(slot: _Slot) -> torch.Tensor:
            tensor = torch.empty(slot.shape, dtype=slot.dtype, device=device)
            if tensor.numel():
                dist.recv(tensor.view(-1).view(torch.uint8), rank, group)
            return tensor.cpu()  # the device may have no room for a second copy of everything

        outline, layout = _torch.flatten(message[0], is_leaf=lambda x: isinstance(x, _Slot))
        leaves = [fill(x) if isinstance(x, _Slot) else x for x in outline]
        homes = {id(x): s.on_cpu for x, s in zip(leaves, outline, strict=True) if isinstance(s, _Slot)}
        self._restore(_torch.unflatten(leaves, layout), homes)

    def _collect(self) -> dict[str, Any]:
        return {
            "parameters": self._parameters,
            "optimizers": [self._collect_optimizer(optimizer) for optimizer in self.optimizers],
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers],
            "others": [other.state_dict() for other in (*self.scalers, *self._counters)],
        }

    def _collect_optimizer(self, optimizer: Optimizer) -> dict[str, Any]:
        return {
            "state": [dict(optimizer.state.get(parameter, {})) for parameter in self._parameters],
            "settings": [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups],
        }

    @torch.no_grad()
    def _restore(self, state: Mapping[str, Any], on_cpu: Mapping[int, bool]) -> None:
        def placed(tree: Any) -> Any:
            leaves, layout = _torch.flatten(tree)
            return _torch.unflatten([x if on_cpu.get(id(x), True) else x.to(own_device()) for x in leaves], layout)

        for parameter, value in zip(self._parameters, state["parameters"], strict=True):
            parameter.copy_(value)
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            for parameter, entries in zip(self._parameters, saved["state"], strict=True):
                optimizer.state.pop(parameter, None)
                if entries:
                    optimizer.state[parameter] = {k: _like(v, parameter) for k, v in placed(entries).items()}
            for group, settings in zip(optimizer.param_groups, saved["settings"], strict=True):
                group.update(placed(settings))
        for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(placed(saved))
        for other, saved in zip((*self.scalers, *self._counters), state["others"], strict=True):
            other.load_state_dict(saved)


class _Slot(NamedTuple):
    """Stands for a tensor that follows in a message of its own."""

    shape: torch.Size
    dtype: torch.dtype
    on_cpu: bool


def _like(value: Any, parameter: torch.Tensor) -> Any:
    """Fused optimizers need their state laid out as the parameter is, channels-last for one."""
    if torch.is_tensor(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]
