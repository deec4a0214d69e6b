"""Moving variables into and out of this rank's namespace."""

import difflib
import sys
from pathlib import PurePath
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbddp import _torch
from nbddp.decentralized import DecentralizedDataParallel
from nbddp.errors import UsageError
from nbddp.protocol import Fetch, Payload
from nbddp.rank.models import Models
from nbddp.rank.unwrapping import NeedsAllRanks, Unwrapper
from nbddp.train.world import own_device
from nbddp.transfer.pickling import pack, unpack

_CONSTANT = (int, float, str, bytes, tuple, type, FunctionType, PurePath, type(None))
_MODELS = "nbddp: models"


class Variables:
    def __init__(self, namespace: dict[str, Any], models: Models) -> None:
        self._namespace, self._models = namespace, models
        self._staged: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
        self._constants: dict[str, Any] = {}
        """What has been pushed and cannot have changed since."""

    def call(self, payload: Payload) -> Payload:
        values, _ = unpack(payload)
        function = values["function"]
        scope = getattr(function, "__globals__", None)
        if scope is not None and scope is not getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None):
            # It came by value, with the globals that the notebook has. Any others, such as `rank`, are ours.
            scope.update(self._namespace | scope)
        return pack({"the result": function(*values["args"], **values["kwargs"])}, reducer=Unwrapper(together=True))

    def stage(self, payload: Payload) -> None:
        self._staged = unpack(payload)

    def commit(self, keep: bool) -> tuple[str, ...]:
        """Returns the keys of the wrapped models that have arrived from another rank."""
        (values, borrowed), self._staged = self._staged, ({}, {})
        if not keep:
            return ()
        keys = []
        for model, key, builtin_hook in values.pop(_MODELS, ()):
            self._models.adopt(model, key).builtin_hook = builtin_hook
            keys.append(key)
        # What a function brings along never replaces what this rank has made, or may have changed in place.
        stale = {name for name, value in self._constants.items() if self._namespace.get(name) is value}
        arrived = {
            name: value for name, value in borrowed.items() if name not in self._namespace or name in stale
        } | values
        self._namespace.update(arrived)
        self._constants = {name: self._constants[name] for name in stale - arrived.keys()}
        self._constants |= {name: value for name, value in arrived.items() if isinstance(value, _CONSTANT)}
        return tuple(keys)

    def fetch(self, order: Fetch) -> Payload | None:
        values = {name: self._look_up(name) for name in order.names}
        if not order.for_rank:
            try:
                payload = pack(values, reducer=Unwrapper(order.together, order.keep))
            except NeedsAllRanks:
                return None
            return payload if order.keep else None
        copier = _Copier(self._models)
        return pack({**values, _MODELS: copier}, reducer=copier.reduce, rehome=True)

    def _look_up(self, name: str) -> Any:
        if name not in self._namespace:
            similar = difflib.get_close_matches(name, self._namespace, n=1)
            hint = f"Did you mean {similar[0]}?" if similar else "%ddp %who lists the ranks' variables."
            raise UsageError(f"There is no variable {name}. {hint}")
        return self._namespace[name]


class _Copier:
    """Reduces values for another rank. Pickled last, it becomes the list of the wrapped models that it met."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._met: list[tuple[Any, str, Any]] = []
        self._optimizers: list[torch.optim.Optimizer] = []

    def reduce(self, value: Any) -> Any:
        if value is self:
            copied = {key for _, key, _ in self._met}
            if any(m.key not in copied for optimizer in self._optimizers for m in self._models.stepped_by(optimizer)):
                raise UsageError(
                    "An optimizer or scheduler copied without its model would train a copy of the weights that nobody "
                    "uses. Name them in one command: %ddp_copy model optimizer scheduler"
                )
            return list, (self._met,)
        if isinstance(value, torch.Tensor) and hasattr(value, "placements"):
            raise UsageError(
                "A sharded model cannot be copied: the lost rank's shards went with it. "
                "Build the model again on all ranks, and load a checkpoint."
            )
        if hasattr(value, "consolidate_state_dict") and isinstance(value, torch.optim.Optimizer):
            raise UsageError("A sharded optimizer cannot be copied. Copy the model, and make a new one on all ranks.")
        if isinstance(value, dist.ProcessGroup):
            return _find_group, (value.group_name,)
        if isinstance(value, DistributedDataParallel) and (model := self._models.of(value)):
            self._met.append((value, model.key, model.builtin_hook))
            return object.__new__, (type(value),), _torch.ddp_state(value), None, None, _revive_ddp
        if isinstance(value, DecentralizedDataParallel) and (model := self._models.of(value)):
            self._met.append((value, model.key, None))
        if isinstance(value, torch.optim.Optimizer):
            self._optimizers.append(value)
        return NotImplemented


def _find_group(name: str) -> dist.ProcessGroup:
    if name not in _torch.listed_groups():
        raise UsageError("It uses a process group that this rank is not in. Copy from a rank of this rank's group.")
    return _torch.listed_groups()[name]


def _revive_ddp(model: DistributedDataParallel, state: dict[str, Any]) -> None:
    """The reducer comes afterwards, when all ranks rebuild theirs together."""
    vars(model).update(state)
    if model.device_ids:
        model.device_ids, model.output_device = [own_device().index], own_device().index
