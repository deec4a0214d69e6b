"""A rank's part in ``%ddp_copy``.

A model, optimizer, scheduler or scaler that the target has built already is filled in place, so all that refers to it
stays tied to it. Anything else is pickled, and where it refers to one of those it arrives tied to the target's own.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbddp import _torch
from nbddp.audits import Holding, Holdings
from nbddp.errors import UsageError
from nbddp.protocol import rank as p
from nbddp.rank.models import followers
from nbddp.rank.models.broadcasting import broadcast
from nbddp.rank.models.registry import Models, parameters_of
from nbddp.rank.models.trainings import crc
from nbddp.rank.models.updates import Updates
from nbddp.train.adapters import adapters_in
from nbddp.train.checkpoint.values import is_sharded
from nbddp.train.entries import entry_for, is_sharded_optimizer
from nbddp.train.world import own_device
from nbddp.transfer.classes import main_namespace

_TRAINING = (nn.Module, nn.Parameter, Optimizer, LRScheduler, torch.amp.GradScaler)


class Copier:
    """Does this rank's part of ``%ddp_copy``: it lists the training objects here, and sends or fills their state."""

    def __init__(self, rank: int, models: Models, updates: Updates, namespace: Mapping[str, Any]) -> None:
        self._rank, self._models, self._updates, self._namespace = rank, models, updates, namespace

    def survey(self, names: Collection[str]) -> Holdings:
        found = {n: value for n, value in followers.variables(self._namespace).items() if isinstance(value, _TRAINING)}
        inner = {id(x) for value in found.values() if isinstance(value, nn.Module) for x in value.parameters()}
        found = {n: x for n, x in found.items() if n in names or not (_is_stateless(x) or id(x) in inner)}
        holders: dict[int, dict[str, int]] = {}
        for name, value in found.items():
            for place, piece in enumerate(_pieces(value)):
                holders.setdefault(id(piece), {})[name] = place
        optimizers = [value for value in found.values() if isinstance(value, Optimizer)]
        stepped = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        known = [*optimizers, *stepped, *(parameter.grad for parameter in stepped if parameter.is_leaf)]
        trained = stepped or [parameter for model in self._models.all() for parameter in model.parameters()]
        others = [self._namespace[name] for name in names if name in self._namespace and name not in found]
        held = (tensor for value in others for tensor in followers.tensors_in(value, set()))
        mirrors = followers.mirroring(self._namespace, trained, [*known, *trained]).keys() - found.keys()
        return Holdings(
            inside=tuple(sorted({name for tensor in held for name in holders.get(id(tensor), ())})),
            missing=frozenset(name for name in names if name not in self._namespace),
            training={name: self._describe(value, holders, optimizers) for name, value in found.items()},
            followers=(*mirrors, *followers.counters(self._namespace)) if found else (),
        )

    def _describe(self, value: Any, holders: Mapping[int, dict[str, int]], optimizers: list[Optimizer]) -> Holding:
        needs, outline, is_unfilled = list[dict[str, int]](), list[Any](), False
        if isinstance(value, Optimizer):
            needs = [holders.get(id(parameter), {}) for parameter in parameters_of(value)]
            outline = [[parameter.shape for parameter in group["params"]] for group in value.param_groups]
        elif isinstance(value, LRScheduler):
            needs = [holders.get(id(value.optimizer), {})]
        elif isinstance(value, torch.amp.GradScaler):
            needs = [holders[id(each)] for each in optimizers if self._updates.of(each).scaler() is value]
        else:
            wrappings = [model.adapter.wrapping() for model in self._wrappers(value)]
            outline = [*map(_outline, _pieces(value)), *wrappings]
            is_unfilled = any(model.is_unfilled for model in self._wrappers(value))
        return Holding(
            outline=crc([type(value).__name__, outline]),
            needs=tuple({frozenset(names) for names in needs if names}),
            is_unfilled=is_unfilled,
            refusal=_refusal(value),
            hooks=Counter(_hooks(value)),
        )

    def _wrappers(self, value: Any) -> list[Any]:
        modules = value.modules() if isinstance(value, nn.Module) else ()
        return [model for module in modules if (model := self._models.of(module))]

    def fill(self, order: p.Fill) -> tuple[str, ...]:
        """All ranks take part. Returns the keys of the wrappers among what was filled."""
        is_target = self._rank in order.targets
        values = [self._namespace[name] for name in order.names] if is_target or self._rank == order.source else []
        inner = {id(piece) for value in values for piece in _pieces(value)[1:]}
        outermost = {id(value): value for value in values if id(value) not in inner}
        entries = [entry for value in outermost.values() if (entry := entry_for("", value))]
        stepped = [x for value in values if isinstance(value, Optimizer) for x in parameters_of(value)]
        wrappers = [model for value in outermost.values() for model in self._wrappers(value)]
        state = {
            "entries": [entry.live_state() for entry in entries],
            "parameters in no variable": [x.detach() for x in stepped if id(x) not in inner and id(x) not in outermost],
            "keys": [model.key for model in wrappers],
        }
        for model in wrappers if is_target else ():
            model.is_unfilled = True  # until all of it has arrived
        state = broadcast(state, order.source, order.targets)
        if not is_target:
            return ()
        for entry, own in zip(entries, state["entries"], strict=True):
            entry.take(own)
            if isinstance(entry.target, Optimizer):
                self._updates.of(entry.target).spoilage = ""
        return tuple(self._models.adopt(m.ref(), key).key for m, key in zip(wrappers, state["keys"], strict=True))


class ForRank:
    """Reduces values for another rank. Pickled last, it becomes the list of the wrapped models that it met."""

    def __init__(self, models: Models, in_place: Mapping[str, Any]) -> None:
        self._models = models
        self._theirs = {id(x): (name, n) for name, value in in_place.items() for n, x in enumerate(_pieces(value))}
        self._met: list[tuple[Any, str]] = []
        self._optimizers: list[Optimizer] = []

    def reduce(self, value: Any) -> Any:
        if value is self:
            copied = {key for _, key in self._met}
            own = [x for optimizer in self._optimizers for x in parameters_of(optimizer) if id(x) not in self._theirs]
            if any(model.key not in copied for model in self._models.holding(own)):
                raise UsageError(
                    "An optimizer or scheduler copied without its model would train a copy of the weights that nobody "
                    "uses. Name them in one command: %ddp_copy model optimizer scheduler"
                )
            return list, (self._met,)
        if id(value) in self._theirs:
            return _own_piece, self._theirs[id(value)]
        if isinstance(value, torch.Tensor | Optimizer) and (refusal := _refusal(value)):
            raise UsageError(refusal)
        if isinstance(value, dist.ProcessGroup):
            return _find_group, (value.group_name,)
        if isinstance(value, Optimizer):
            self._optimizers.append(value)
        if isinstance(value, nn.Module) and (model := self._models.of(value)):
            self._met.append((value, model.key))
            if isinstance(value, DistributedDataParallel):
                return object.__new__, (type(value),), _torch.ddp_state(value), None, None, _revive_ddp
        return NotImplemented


def _pieces(value: Any) -> list[Any]:
    """It, and all in it that something else could refer to."""
    return [*value.modules(), *value.parameters(), *value.buffers()] if isinstance(value, nn.Module) else [value]


def _own_piece(name: str, place: int) -> Any:
    return _pieces(main_namespace()[name])[place]


def _outline(piece: Any) -> Any:
    if not torch.is_tensor(piece) or nn.parameter.is_lazy(piece):
        return type(piece).__name__
    return piece.shape, piece.dtype


def _is_stateless(value: Any) -> bool:
    """A loss, say."""
    return isinstance(value, nn.Module) and next(value.parameters(), None) is None


def _refusal(value: Any) -> str:
    if is_sharded(value) or (isinstance(value, nn.Module) and adapters_in(value, "sharded")):
        return (
            "A sharded model cannot be copied: the lost rank's shards went with it. "
            "Build the model again on all ranks, and load a checkpoint."
        )
    if isinstance(value, Optimizer) and is_sharded_optimizer(value):
        return "A sharded optimizer cannot be copied. Copy the model, and make a new optimizer on all ranks."
    return ""


def _hooks(value: Any) -> Iterator[str]:
    """The place of each."""
    named = [*value.named_modules(), *value.named_parameters()] if isinstance(value, nn.Module) else [("", value)]
    for path, piece in named:
        yield from [path] * _torch.count_hooks(piece)


def _find_group(name: str) -> dist.ProcessGroup:
    if name not in _torch.listed_groups():
        raise UsageError("It uses a process group that this rank is not in. Copy from a rank of this rank's group.")
    return _torch.listed_groups()[name]


def _revive_ddp(model: DistributedDataParallel, state: dict[str, Any]) -> None:
    """The reducer comes afterwards, when all ranks rebuild theirs together."""
    vars(model).update(state)
    if model.device_ids:
        model.device_ids, model.output_device = [own_device().index], own_device().index
