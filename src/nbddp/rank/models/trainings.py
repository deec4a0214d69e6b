"""What is audited and repaired as one: an optimizer with all that goes with it, or a model that is updated by hand."""

import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from nbddp import _torch
from nbddp.rank.models.registry import Model, Models, Progress, parameters_of
from nbddp.rank.models.updates import Part, Tracked, Updates, place_of, schedulers_of
from nbddp.train.entries import OptimizerEntry, entry_for, is_sharded_optimizer

T = TypeVar("T")


class Training:
    """What is audited and repaired as one: an optimizer with all that goes with it, or a model updated by hand.

    Ranks match the objects in it by name. One that only some ranks have is left alone.
    """

    def __init__(self, optimizer: Optimizer | None, tracked: Tracked, models: Models) -> None:
        self.optimizer, self.tracked, self.parts = optimizer, tracked, tracked.parts
        self.schedulers = schedulers_of(tracked)
        inner = [part.model.adapter.inner for part in self.parts if part.model]
        self._progress = [p for p in models.companions(Progress) if any(map(p.belongs_to, inner))][-1:]
        self.scalers = [scaler for scaler in models.companions(torch.amp.GradScaler) if scaler.is_enabled()]
        """A rank that was cut in its first step has not shown yet which of them is this optimizer's."""

    def companions(self) -> dict[str, Any]:
        counters = [counter for progress in self._progress for counter in progress.counters()]
        return with_twins_numbered((type(each).__name__, each) for each in [*self.schedulers, *self.scalers, *counters])

    def schedule(self) -> int:
        return max(map(place_of, self.schedulers), default=0)

    def counters(self) -> int:
        scaler = self.tracked.scaler()
        return crc([scaler and scaler.state_dict(), [progress.place() for progress in self._progress]])

    def state(self, parts: Collection[str]) -> dict[str, Any]:
        """Its tensors are the live ones."""
        parameters = self._parameters(parts)
        state: dict[str, Any] = {"parameters": [parameter.detach() for parameter in parameters]}
        if self.optimizer is not None:
            own = [] if is_sharded_optimizer(self.optimizer) else parameters
            state["optimizer"] = OptimizerEntry(self.optimizer, own).live_state()
        entries = {name: entry_for(name, value) for name, value in self.companions().items()}
        return state | {name: entry.live_state() for name, entry in entries.items() if entry}

    def take(self, state: Mapping[str, Any], parts: Collection[str], other_scalers: Collection[object]) -> None:
        """The parameters have been written in place already."""
        if self.optimizer is not None:
            own = [] if is_sharded_optimizer(self.optimizer) else self._parameters(parts)
            OptimizerEntry(self.optimizer, own).take(state["optimizer"])
        for name, value in self.companions().items():
            if name in state and value not in other_scalers and (entry := entry_for(name, value)):
                entry.take(state[name])

    def _parameters(self, parts: Collection[str]) -> list[torch.Tensor]:
        return [parameter for part in self.parts if part.key in parts for parameter in part.parameters]


def trainings(models: Models, updates: Updates, namespace: Mapping[str, Any]) -> dict[str, Training]:
    """By a key that is the same on every rank."""
    optimizers = [optimizer for optimizer in models.companions(Optimizer) if parameters_of(optimizer)]
    # Each rank has its own shard of ZeRO's state, in an inner optimizer that only it has.
    inner = {id(getattr(optimizer, "optim", None)) for optimizer in optimizers if is_sharded_optimizer(optimizer)}
    found, stepped = [], set[Model | None]()
    for optimizer in optimizers:
        tracked = updates.of(optimizer)
        wrappers = [part.model for part in tracked.parts]
        stepped.update(wrappers)
        if id(optimizer) not in inner and not any(m and m.adapter.kind == "decentralized" for m in wrappers):
            shares = [(part.key, len(part.parameters)) for part in tracked.parts if part.model]
            key = f"{type(optimizer).__name__} {shares or name_of(optimizer, namespace)}"
            found.append((key, Training(optimizer, tracked, models)))
    for model in models.all():
        if model not in stepped and model.parameters() and model.adapter.kind != "decentralized":
            tracked = Tracked()
            tracked.parts = [Part(model.key, model, list(model.parameters()))]
            found.append((model.key, Training(None, tracked, models)))
    return with_twins_numbered(found)


def name_of(value: object, namespace: Mapping[str, Any]) -> str:
    """The variable that holds it, if one does."""
    for name, held in list(namespace.items()):
        if not name.startswith("_") and (held is value or _torch.compiled_original(held) is value):
            return name
    return ""


def with_twins_numbered(oldest_first: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Twins count from the newest: ranks may have freed different older ones, left by a cell run twice."""
    seen: Counter[str] = Counter()
    named = {}
    for name, value in reversed(list(oldest_first)):
        seen[name] += 1
        named[f"{name} #{seen[name]}"] = value
    return named


def crc(value: object) -> int:
    return zlib.crc32(repr(value).encode())
