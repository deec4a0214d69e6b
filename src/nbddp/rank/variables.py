"""Moving variables into and out of this rank's namespace."""

import difflib
import sys
import weakref
from collections.abc import Mapping
from pathlib import PurePath
from types import FunctionType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nbddp.errors import UsageError
from nbddp.protocol import Committed, Fetch, Payload, Stage
from nbddp.rank.models.copying import ForRank
from nbddp.rank.models.registry import Models, parameters_of
from nbddp.rank.unwrapping import NeedsAllRanks, Unwrapper
from nbddp.train.adapters import adapters_in
from nbddp.train.entries import ModelEntry
from nbddp.transfer.pickling import pack, unpack

_CONSTANT = (int, float, str, bytes, tuple, type, FunctionType, PurePath, type(None))
_MODELS = "nbddp: models"


class Variables:
    def __init__(self, namespace: dict[str, Any], models: Models) -> None:
        self._namespace, self._models = namespace, models
        self._staged: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
        self._as_weights = False
        self._displaced: dict[str, tuple[nn.Module, weakref.ref[nn.Module]]] = {}
        """Models in training that a push has replaced, and with what. A push of weights puts them back."""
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

    def begin(self) -> None:
        self._displaced = {name: kept for name, kept in self._displaced.items() if self._is_still_displaced(name)}

    def stage(self, order: Stage) -> None:
        self._staged, self._as_weights = unpack(order.payload), order.as_weights
        for name, value in self._staged[0].items() if order.as_weights else ():
            if problem := ModelEntry(self._model_named(name)).misfit(weights_of(name, value)):
                raise UsageError(f"{name} does not fit the model of that name here: {problem}. Nothing was changed.")

    def commit(self, keep: bool) -> Committed:
        (values, borrowed), self._staged = self._staged, ({}, {})
        if not keep:
            return Committed()
        if self._as_weights:
            for name, value in values.items():
                model = self._namespace[name] = self._model_named(name)
                ModelEntry(model).restore(weights_of(name, value))
            return Committed()
        from_rank = values.pop(_MODELS, None)
        keys = tuple(self._models.adopt(model, key).key for model, key in from_rank or ())
        displaced = [name for name in values if from_rank is None and self._note_displaced(name, values)]
        # What a function brings along never replaces what this rank has made, or may have changed in place.
        stale = {name for name, value in self._constants.items() if self._namespace.get(name) is value}
        arrived = {
            name: value for name, value in borrowed.items() if name not in self._namespace or name in stale
        } | values
        self._namespace.update(arrived)
        self._constants = {name: self._constants[name] for name in stale - arrived.keys()}
        self._constants |= {name: value for name, value in arrived.items() if isinstance(value, _CONSTANT)}
        return Committed(keys, tuple(displaced))

    def _note_displaced(self, name: str, arrived: Mapping[str, Any]) -> bool:
        """Whether the old value is a model in training, and the new one has neither its wrapper nor an optimizer."""
        old = self._displaced[name][0] if self._is_still_displaced(name) else self._namespace.get(name)
        if not isinstance(old, nn.Module) or not isinstance(new := arrived[name], nn.Module):
            return False
        own, optimizers = set(old.parameters()), self._models.companions(Optimizer)
        is_stepped = any(not own.isdisjoint(parameters_of(optimizer)) for optimizer in optimizers)
        has_new_optimizer = any(isinstance(value, Optimizer) for value in arrived.values())
        if not adapters_in(old) and (has_new_optimizer or not is_stepped):
            return False
        self._displaced[name] = old, weakref.ref(new)
        return True

    def _is_still_displaced(self, name: str) -> bool:
        new = self._displaced[name][1]() if name in self._displaced else None
        return new is not None and new is self._namespace.get(name)

    def _model_named(self, name: str) -> nn.Module:
        model = self._displaced[name][0] if self._is_still_displaced(name) else self._namespace.get(name)
        if not isinstance(model, nn.Module):
            raise UsageError(f"--weights loads into a model that is here already, and {name} is none. Leave it out.")
        return model

    def fetch(self, order: Fetch) -> Payload | None:
        values = {name: self._look_up(name) for name in order.names}
        if not order.for_rank:
            try:
                payload = pack(values, reducer=Unwrapper(order.together, order.keep))
            except NeedsAllRanks:
                return None
            return payload if order.keep else None
        copier = ForRank(self._models, {name: self._namespace[name] for name in order.in_place})
        return pack({**values, _MODELS: copier}, reducer=copier.reduce, rehome=True)

    def _look_up(self, name: str) -> Any:
        if name not in self._namespace:
            similar = difflib.get_close_matches(name, self._namespace, n=1)
            hint = f"Did you mean {similar[0]}?" if similar else "%ddp %who lists the ranks' variables."
            raise UsageError(f"There is no variable {name}. {hint}")
        return self._namespace[name]


def weights_of(name: str, value: Any) -> Any:
    if not isinstance(value, nn.Module | Mapping):
        raise UsageError(f"--weights takes a model or its state_dict, and {name} is a {type(value).__name__}.")
    return ModelEntry(value).state() if isinstance(value, nn.Module) else value
