"""The part of a DDP model's training state that must be equal on all its ranks, and sending it to another rank."""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbddp import _torch
from nbddp.rank.models import Model, Models, Progress
from nbddp.train.replicas import checksum
from nbddp.train.values import laid_out_like
from nbddp.train.world import collective_device, own_device

T = TypeVar("T")


class TrainingState:
    """A model's replicated parameters, and the optimizers, schedulers and scalers that go with them.

    Ranks match these by name. One that only some ranks have is left alone.
    """

    def __init__(self, model: Model, models: Models) -> None:
        self._parameters = model.parameters()
        places = {id(parameter): place for place, parameter in enumerate(self._parameters)}
        shares = {o: [places[id(p)] for p in parameters_of(o) if id(p) in places] for o in models.companions(Optimizer)}
        optimizers = [optimizer for optimizer, share in shares.items() if share]
        # Each rank has its own shard of such an optimizer's state, in an inner optimizer that only it has.
        sharded = [optimizer for optimizer in optimizers if hasattr(optimizer, "consolidate_state_dict")]
        self.has_sharded_optimizer = bool(sharded)
        self.optimizers = _named((f"{type(o).__name__} {_crc(shares[o])}", o) for o in sharded or optimizers)
        self._schedulers = _named(
            (f"{name} {type(scheduler).__name__}", scheduler)
            for name, optimizer in self.optimizers.items()
            for scheduler in models.companions(LRScheduler)
            if getattr(scheduler, "optimizer", None) is optimizer
        )
        self.scalers = _named(("scaler", s) for s in models.companions(torch.amp.GradScaler) if s.is_enabled())
        module = getattr(model.ref(), "module", None)
        self._progress = [progress for progress in models.companions(Progress) if progress.belongs_to(module)][-1:]
        counters = _named(("counter", counter) for progress in self._progress for counter in progress.counters())
        self._others: dict[str, Any] = {**self._schedulers, **self.scalers, **counters}
        mended = {id(parameter) for other in models.all() for parameter in other.parameters()}
        self.has_other_parameters = any(id(p) not in mended for o in optimizers for p in parameters_of(o))

    def schedule(self) -> int:
        return max((getattr(scheduler, "last_epoch", 0) for scheduler in self._schedulers.values()), default=0)

    def digests(self) -> dict[str, int]:
        """Of what a step or a schedule moves. Other state, a scheduler's best loss say, may differ harmlessly."""
        parts: dict[str, Any] = {"parameters": list(map(checksum, self._parameters))}
        parts |= {name: [float(g.get("lr") or 0) for g in o.param_groups] for name, o in self.optimizers.items()}
        parts |= {name: getattr(scheduler, "last_epoch", 0) for name, scheduler in self._schedulers.items()}
        parts |= {name: scaler.state_dict() for name, scaler in self.scalers.items()}
        parts["progress"] = [progress.place() for progress in self._progress]
        return {name: _crc(part) for name, part in parts.items()}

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
        from_gpu = set()

        def fill(slot: _Slot) -> torch.Tensor:
            tensor = torch.empty(slot.shape, dtype=slot.dtype, device=device)
            if tensor.numel():
                dist.recv(tensor.view(-1).view(torch.uint8), rank, group)
            tensor = tensor.cpu()  # the device may have no room for a second copy of everything
            if not slot.on_cpu:
                from_gpu.add(id(tensor))
            return tensor

        outline, layout = _torch.flatten(message[0])
        self._restore(_torch.unflatten([fill(x) if isinstance(x, _Slot) else x for x in outline], layout), from_gpu)

    def _collect(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: other.state_dict() for name, other in self._others.items()}
        for name, optimizer in self.optimizers.items():
            entries = [dict(optimizer.state.get(parameter, {})) for parameter in self._parameters]
            state[name] = entries, [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        return {"parameters": self._parameters, **state}

    @torch.no_grad()
    def _restore(self, state: Mapping[str, Any], from_gpu: set[int]) -> None:
        def placed(tree: Any) -> Any:
            leaves, layout = _torch.flatten(tree)
            return _torch.unflatten([x.to(own_device()) if id(x) in from_gpu else x for x in leaves], layout)

        for parameter, value in zip(self._parameters, state["parameters"], strict=True):
            parameter.copy_(value)
        for name in self.optimizers.keys() & state.keys():
            optimizer, (all_entries, all_settings) = self.optimizers[name], state[name]
            for parameter, entries in zip(self._parameters, all_entries, strict=True):
                optimizer.state.pop(parameter, None)
                if entries:
                    optimizer.state[parameter] = {k: laid_out_like(v, parameter) for k, v in placed(entries).items()}
            for group, settings in zip(optimizer.param_groups, all_settings, strict=False):
                group.update(placed(settings))
        for name, other in self._others.items():
            if name in state:
                other.load_state_dict(placed(state[name]))


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that follows in a message of its own."""

    shape: torch.Size
    dtype: torch.dtype
    on_cpu: bool


def _named(oldest_first: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Twins count from the newest: ranks may have freed different older ones, left by a cell run twice."""
    seen: Counter[str] = Counter()
    named = {}
    for name, value in reversed(list(oldest_first)):
        seen[name] += 1
        named[f"{name} #{seen[name]}"] = value
    return named


def _crc(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]
