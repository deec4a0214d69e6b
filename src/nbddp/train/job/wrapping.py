"""Keeping a job's model wrapped for the parameters that train now. DDP reduces those that trained when it was made."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from nbddp import _torch
from nbddp.errors import UsageError
from nbddp.train import coordination
from nbddp.train.batchnorm import CPUSyncBatchNorm
from nbddp.train.checkpoint.values import has_shards
from nbddp.train.entries import wrappers
from nbddp.train.parallel import parallelize
from nbddp.train.self_stepping import self_stepping
from nbddp.train.world import own_device, world_size

_by_callbacks = WeakIdKeyDictionary()
"""By model, since its job may be made again: the places of the parameters that a callback has frozen or unfrozen."""


class Wrapping:
    """``given`` is the user's model. ``model`` is the same on this rank's device, and in DDP unless it was wrapped."""

    def __init__(self, given: nn.Module, sync_batchnorm: bool) -> None:
        self.given = self.model = given
        self._sync_batchnorm = sync_batchnorm
        self._is_ours = not (self_stepping(given) or any(True for _ in wrappers(given)) or has_shards(given))
        if not self._is_ours:
            _check_wrapped(given, sync_batchnorm)
        self._unreduced = _unreduced(given)
        self._wrapped_for: tuple[object, list[bool]]
        self._last_seen = self._at_first = self._trains()
        self._wrap()

    def renew(self, trains: bool = True) -> None:
        """All ranks call it. The job may have been pushed to them, or parameters may have been unfrozen."""
        place, mask = self._wrapped_for
        is_stale = place != (world_size(), own_device()) or (trains and mask != self._trains())
        masks, are_stale = zip(*coordination.from_each((bytes(self._trains()), is_stale)), strict=True)
        if trains and self._is_ours and len(set(masks)) > 1:
            raise UsageError("The ranks differ in which parameters are frozen. Call requires_grad_ on all of them.")
        if trains:
            self._refuse_unreduced()
        if any(are_stale):
            self._wrap()

    def _wrap(self) -> None:
        """It issues no collective but DDP's own, since a rank that was replaced makes its job alone."""
        if self._is_ours and world_size() > 1:
            self.model = parallelize(self.model, sync_batchnorm=self._sync_batchnorm and self.model is self.given)
        elif self._is_ours:
            self.model = self.model.to(own_device())
        self._wrapped_for = (world_size(), own_device()), self._trains()

    def unfrozen(self) -> dict[str, nn.Parameter]:
        """Since the job was made."""
        named = zip(self.given.named_parameters(), self._at_first, strict=False)
        return {name: parameter for (name, parameter), trained in named if parameter.requires_grad and not trained}

    def settle(self) -> None:
        """What is frozen now is as the user wants it."""
        self._last_seen = self._trains()

    def has_changed(self) -> bool:
        return self._trains() != self._last_seen

    def follow_callback(self) -> None:
        now = self._trains()
        changed = {at for at, (a, b) in enumerate(zip(now, self._last_seen, strict=False)) if a != b}
        _by_callbacks[self.given] = _by_callbacks.get(self.given, set()) | changed
        self._last_seen = now
        self.renew()

    def state(self) -> dict[str, Any]:
        return {"trains": self._trains(), "by_callbacks": sorted(_by_callbacks.get(self.given, ()))}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Callbacks are not called again for the past, so what they did is. What the user has changed since stands."""
        parameters = list(self.model.parameters())
        if len(saved["trains"]) == len(parameters) == len(self._last_seen):
            for at in {*_by_callbacks.get(self.given, ()), *saved["by_callbacks"]}:
                if parameters[at].requires_grad == self._last_seen[at]:
                    parameters[at].requires_grad_(saved["trains"][at])
            _by_callbacks[self.given] = set(saved["by_callbacks"])

    def _trains(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.model.parameters()]

    def _refuse_unreduced(self) -> None:
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and name in self._unreduced:
                raise UsageError(
                    f"{name} was frozen when this model was wrapped, so the ranks would not share its gradients. "
                    "Wrap it again, as with model = nbddp.parallelize(model), and make the job again."
                )


def _unreduced(model: nn.Module) -> set[str]:
    """The parameters that a wrapper of the user's was made without."""
    left_out: set[int] = set()
    for wrapper in wrappers(model):
        replicated = _torch.replicated_parameters(wrapper).values()
        left_out |= set(map(id, replicated)) - set(map(id, _torch.reduced_parameters(wrapper)))
    for stepping in self_stepping(model):
        left_out |= {id(parameter) for parameter in stepping.parameters() if not parameter.requires_grad}
    return {name for name, parameter in model.named_parameters() if id(parameter) in left_out and world_size() > 1}


def _check_wrapped(model: nn.Module, sync_batchnorm: bool) -> None:
    if decentralized := self_stepping(model):
        stepped = {id(parameter) for wrapper in decentralized for parameter in wrapper.parameters()}
        if loose := [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in stepped]:
            raise UsageError(f"Job(model=): nothing would train {loose[0]}. Wrap the whole model, not a part of it.")
    layers = [layer for layer in model.modules() if isinstance(layer, _torch.BatchNorm)]
    if sync_batchnorm and not all(isinstance(layer, nn.SyncBatchNorm | CPUSyncBatchNorm) for layer in layers):
        raise UsageError(
            "Job(sync_batchnorm=True): this model is wrapped already, so its layers cannot be changed. "
            "Pass the plain model, or wrap it with nbddp.parallelize(model, sync_batchnorm=True)."
        )
