"""Moving variables into and out of this rank's namespace."""

import difflib
import sys
import weakref
from collections.abc import Collection, Mapping
from pathlib import PurePath
from types import FunctionType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbddp.errors import UsageError
from nbddp.protocol.rank import Committed, Fetch, Payload, Stage
from nbddp.rank.models import followers
from nbddp.rank.models.copying import ForRank
from nbddp.rank.models.registry import Models, parameters_of
from nbddp.rank.safe_points import calls_users_code
from nbddp.rank.shell.unwrapping import NeedsAllRanks, Unwrapper
from nbddp.train.adapters import adapters_in
from nbddp.train.entries import Entry, entry_for
from nbddp.transfer.pickling import pack, unpack

_CONSTANT = (int, float, str, bytes, tuple, type, FunctionType, PurePath, type(None))
_TRAINING = (nn.Module, Optimizer, LRScheduler)
_MODELS = "nbddp: models"


class Variables:
    """Carries out pushes, pulls and ``cluster.call`` on this rank's namespace, for ``Worker``."""

    def __init__(self, namespace: dict[str, Any], models: Models) -> None:
        self._namespace, self._models = namespace, models
        self._staged: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
        self._as_weights = False
        self._displaced: dict[str, tuple[Any, weakref.ref[Any]]] = {}
        """What a push has taken out of training, and what it put there. A push of weights puts the old ones back."""
        self._constants: dict[str, Any] = {}
        """What has been pushed and cannot have changed since."""
        self._pushed: dict[str, int] = {}
        """The id of each value that has come from the notebook, and is still under its name."""

    @calls_users_code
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
        self._pushed = {name: own for name, own in self._pushed.items() if id(self._namespace.get(name, self)) == own}

    def as_pushed(self, names: Collection[str]) -> set[str]:
        """Those of them that this rank has not assigned since they were pushed."""
        return self._pushed.keys() & names

    @calls_users_code
    def stage(self, order: Stage) -> None:
        self._staged, self._as_weights = unpack(order.payload), order.as_weights
        for name, value in self._staged[0].items() if order.as_weights else ():
            if problem := self._entry_named(name, value).misfit(weights_of(name, value)):
                raise UsageError(f"{name} does not fit the one of that name here: {problem}. Nothing was changed.")

    def staged_names(self) -> Collection[str]:
        return self._staged[0].keys()

    def commit(self, keep: bool) -> Committed:
        (values, borrowed), self._staged = self._staged, ({}, {})
        if not keep:
            return Committed()
        if self._as_weights:
            for name, value in values.items():
                entry = self._entry_named(name, value)
                entry.restore(weights_of(name, value))
                self._namespace[name] = entry.target
            return Committed(displaced=tuple(filter(self._is_still_displaced, self._displaced)))
        from_rank = values.pop(_MODELS, None)
        keys = tuple(self._models.adopt(model, key).key for model, key in from_rank or ())
        displaced = self._displaced_by(values) if from_rank is None else []
        self._displaced |= {name: (self._own(name), weakref.ref(values[name])) for name in displaced}
        # What a function brings along never replaces what this rank has made, or may have changed in place.
        stale = {name for name, value in self._constants.items() if self._namespace.get(name) is value}
        arrived = {
            name: value for name, value in borrowed.items() if name not in self._namespace or name in stale
        } | values
        self._namespace.update(arrived)
        self._pushed |= {name: id(value) for name, value in arrived.items()} if from_rank is None else {}
        self._constants = {name: self._constants[name] for name in stale - arrived.keys()}
        self._constants |= {name: value for name, value in arrived.items() if isinstance(value, _CONSTANT)}
        return Committed(keys, tuple(displaced))

    def _displaced_by(self, arrived: Mapping[str, Any]) -> list[str]:
        """The models, optimizers and schedulers that are in training here, and whose new values would not be."""

        def replaced(kind: type) -> dict[str, Any]:
            return {n: new for n, new in arrived.items() if isinstance(new, kind) and isinstance(self._own(n), kind)}

        stepped = {parameter for each in self._models.companions(Optimizer) for parameter in parameters_of(each)}
        has_optimizer = any(isinstance(value, Optimizer) for value in arrived.values())
        names = [
            name
            for name in replaced(nn.Module)
            if adapters_in(old := self._own(name)) or not (has_optimizer or stepped.isdisjoint(old.parameters()))
        ]
        if optimizers := replaced(Optimizer):
            kept = [v for n, v in arrived.items() if n not in names and not isinstance(v, Optimizer | LRScheduler)]
            in_use = {tensor for value in kept for tensor in followers.tensors_in(value, set())}
            names += [name for name, new in optimizers.items() if in_use.isdisjoint(parameters_of(new))]
        tied = {id(value) for name, value in arrived.items() if name not in names}
        return names + [name for name, new in replaced(LRScheduler).items() if id(new.optimizer) not in tied]

    def _own(self, name: str) -> Any:
        return self._displaced[name][0] if self._is_still_displaced(name) else self._namespace.get(name)

    def _is_still_displaced(self, name: str) -> bool:
        new = self._displaced[name][1]() if name in self._displaced else None
        return new is not None and new is self._namespace.get(name)

    def _entry_named(self, name: str, pushed: Any) -> Entry:
        own, kinds = self._own(name), tuple(kind for kind in _TRAINING if isinstance(pushed, kind))
        if not isinstance(own, kinds or _TRAINING) or not (entry := entry_for(name, own)):
            raise UsageError(
                f"--weights loads into a model, optimizer or scheduler that is here already, and {name} is none of "
                "that kind. Leave it out."
            )
        return entry

    @calls_users_code
    def fetch(self, order: Fetch) -> Payload | None:
        values = dict(zip(order.names, map(self._look_up, order.names), strict=True))
        if not order.for_rank:
            try:
                payload = pack(values, reducer=Unwrapper(order.together, order.keep))
            except NeedsAllRanks:
                return None
            return payload if order.keep else None
        copier = ForRank(self._models, {name: self._namespace[name] for name in order.in_place})
        return pack({**values, _MODELS: copier}, reducer=copier.reduce, rehome=True)

    @calls_users_code
    def _look_up(self, name: str) -> Any:
        if not name.isidentifier():
            return eval(compile(name, "<pulled>", "eval"), self._namespace)
        if name not in self._namespace:
            similar = difflib.get_close_matches(name, self._namespace, n=1)
            hint = f"Did you mean {similar[0]}?" if similar else "%ddp %who lists the ranks' variables."
            raise UsageError(f"There is no variable {name}. {hint}")
        return self._namespace[name]


def weights_of(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, _TRAINING) and (entry := entry_for(name, value)):
        return entry.state()
    kinds = "a model, an optimizer, a scheduler or the state_dict of one"
    raise UsageError(f"--weights takes {kinds}, and {name} is a {type(value).__name__}.")
