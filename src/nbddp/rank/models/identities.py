"""Telling which model a run trains, so that its chart can continue that of earlier runs."""

import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from nbddp.protocol.rank import Trained
from nbddp.rank.boundary import Backward
from nbddp.rank.checks.optimizers import leaves_of
from nbddp.rank.models.registry import Models, parameters_of

_MOST_MEMBERS = 100
_MOST_A_RUN = 64
"""Optimizers and wrappers. A loop may make a new one in each step."""


class Identities:
    """A model is the same one as long as any of its trained layers is, whatever wraps or steps it now.

    It remembers layers and optimizers, and not parameters: torch refuses to convert one that has a weak reference.
    """

    def __init__(self, models: Models, namespace: Mapping[str, Any], report: Callable[[Trained], None]) -> None:
        self._models, self._namespace, self._report = models, namespace, report
        self._known = WeakIdKeyDictionary()
        self.begin()

    def begin(self) -> None:
        self._seen, self._left, self._passes = WeakIdKeyDictionary(), _MOST_A_RUN, 0
        self._latest: Callable[[], Optimizer | None] = lambda: None

    def after_update(self, optimizer: Optimizer) -> None:
        if self._latest() is optimizer:
            return
        self._latest = weakref.ref(optimizer)
        if self._is_new(optimizer):
            self._note([optimizer, *self._layers_of(parameters_of(optimizer))])

    def at_end_of_step(self, done: int) -> None:
        """For wrapped models whose update is by hand, or compiled."""
        if done.bit_count() == 1:
            for model in self._models.all():
                if model.activity.trained and not model.activity.steps and self._is_new(model):
                    self._note(self._layers_of(own for own in model.parameters() if own.requires_grad))

    def before_backward(self, backward: Backward) -> None:
        """For a model with neither a wrapper nor a torch optimizer."""
        self._passes += 1
        if self._passes == 1 and not any(model.mid_step for model in self._models.all()):
            leaves = leaves_of(backward.outputs)
            if not self._models.optimizers_of(leaves):
                self._note(self._layers_of(leaves))

    def _is_new(self, holder: object) -> bool:
        if not self._left or holder in self._seen:
            return False
        self._seen[holder], self._left = True, self._left - 1
        return True

    def _layers_of(self, parameters: Iterable[torch.Tensor]) -> list[object]:
        wanted = set(map(id, parameters))
        candidates = [*(model.ref() for model in self._models.all()), *_with_members(list(self._namespace.values()))]
        roots: dict[int, Any] = {id(value): value for value in candidates if _is_module(value)}
        layers = (layer for root in roots.values() for layer in nn.Module.modules(root))
        return [layer for layer in layers if not wanted.isdisjoint(map(id, nn.Module.parameters(layer, False)))]

    def _note(self, parts: list[object]) -> None:
        if parts:
            name = next((self._known[part] for part in parts if part in self._known), None) or secrets.token_hex(8)
            for part in parts:
                self._known[part] = name
            self._report(Trained(name))


def _with_members(values: list[Any]) -> Iterator[object]:
    """A model may be in a list or a dict, or be an attribute of one of the user's own objects."""
    for value in values:
        yield value
        is_users = type(value).__module__ == "__main__" and type(value).__dictoffset__
        members: Any = object.__getattribute__(value, "__dict__") if is_users else value
        if type(members) in (dict, list, tuple) and len(members) <= _MOST_MEMBERS:
            yield from list(members.values() if type(members) is dict else members)


def _is_module(value: object) -> bool:
    """Without running a lazy object's code, and not one whose ``__init__`` never ran."""
    return issubclass(type(value), nn.Module) and "training" in vars(value)
