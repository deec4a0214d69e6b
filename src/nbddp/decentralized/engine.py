"""Turning a backward pass into a step: each bucket is updated as soon as its gradients are there."""

import functools
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from nbddp import _torch
from nbddp.decentralized.buckets import Bucket
from nbddp.decentralized.network import Network
from nbddp.errors import NbddpError, UsageError

_living: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def living() -> list["Engine"]:
    return list(_living)


def note_new_weights(module: torch.nn.Module, *_: Any) -> None:
    """What is in flight concerns the old weights, and must not be mixed into these."""
    changed = set(map(id, module.parameters()))
    for bucket in (bucket for engine in living() for bucket in engine.buckets):
        bucket.exchange.may_be_replaced |= not changed.isdisjoint(map(id, bucket.parameters))


@dataclass
class _Pass:
    """A backward pass that is under way."""

    missing: list[set[int]]
    """For each bucket, the places of the parameters that have no gradient yet."""
    backward: int
    """torch's number for it."""
    is_first: bool
    """Of several models in one pass, only the first updates early, or ranks could interleave their exchanges apart."""
    ready: list[int] = field(default_factory=list)
    updated: int = 0
    is_step: bool = False


class _AllGradients:
    """Stands before a ``GradScaler`` for all the optimizers, so that an overflow skips the step in every bucket."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.param_groups = [{"params": parameters}]

    def step(self) -> bool:
        return True


class Engine:
    """Steps a ``DecentralizedDataParallel`` model from its gradient hooks, one bucket at a time."""

    def __init__(
        self, buckets: list[Bucket], network: Network, scaler: torch.amp.GradScaler | None, clip_norm: float
    ) -> None:
        self.buckets, self.network, self.scaler, self._clip_norm = buckets, network, scaler, clip_norm
        self.parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
        self._gradients: Any = _AllGradients(self.parameters)
        self.accumulating, self.factor = False, 1.0
        self._attach()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_unhook"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def _attach(self) -> None:
        own = set(map(id, self.parameters))
        for earlier in living():  # as when a cell that wraps a module is run twice: both would step it
            if not own.isdisjoint(map(id, earlier.parameters)):
                earlier._retire()
        hooks = [
            _hook(parameter, _weakly(self._on_gradient, number, place))
            for number, bucket in enumerate(self.buckets)
            for place, parameter in enumerate(bucket.parameters)
        ]
        self._unhook = weakref.finalize(self, _remove, hooks)
        self._pass: _Pass | None = None
        _living.add(self)
        self.restart()

    def _retire(self) -> None:
        self._unhook()
        _living.discard(self)
        self.restart()

    @property
    def steps(self) -> int:
        return max(bucket.steps for bucket in self.buckets)

    @property
    def is_mid_backward(self) -> bool:
        return self._pass is not None and self._pass.is_step

    # --- Starting again. All ranks must do it at the same point.

    def restart(self, cut_groups: Collection[str] = ()) -> None:
        """Forget the exchanges in flight. The next step makes its own, so the numbers do not change."""
        for bucket in self.buckets:
            bucket.exchange.abandon(cut_groups)
        self._order, self._has_started = list(range(len(self.buckets))), False

    def go_on_from(self, step: int) -> None:
        """After a fault: every rank keeps its replica, and skips the updates that it has missed."""
        self.restart()
        self._pass = None
        if self.scaler is not None:
            _torch.finish_scaler_step(self.scaler, [self._gradients])
        for bucket in self.buckets:
            while bucket.steps < step:
                bucket.count_step(stepped=False)

    # --- Forward

    def before_forward(self) -> None:
        if self not in _living:
            raise UsageError("This wrapper's module has been wrapped again since. Train the newer wrapper.")
        self.end_broken_pass()

    def end_broken_pass(self) -> None:
        """If the user has caught an error in backward, finish the step that had begun, as the neighbours expect."""
        if self._pass is None or _torch.current_backward() != -1:
            return
        broken, self._pass = self._pass, None
        if broken.is_step:
            self._update(broken, len(self.buckets), use_gradients=False)
            self._settle_order(broken)

    def watch(self, output: torch.Tensor) -> None:
        """A reentrant checkpoint runs passes within the pass. Only the one that reaches the output ends the step."""
        output.register_hook(_weakly(self._on_output))

    # --- Backward

    def _on_output(self) -> None:
        self._current_pass()

    def _current_pass(self) -> _Pass:
        if self._pass is None:
            backward = _torch.current_backward()
            is_first = not any(other._pass and other._pass.backward == backward for other in living())
            self._pass = _Pass([set(range(len(bucket.parameters))) for bucket in self.buckets], backward, is_first)
            _torch.when_backward_has_computed(functools.partial(self._finish, self._pass))
        return self._pass

    @_torch.outside_graph
    def _on_gradient(self, number: int, place: int) -> None:
        if self.accumulating:
            return
        current = self._current_pass()
        current.is_step = True
        if place not in current.missing[number]:
            self._refuse_if_updated(current, number, place)
            return
        current.missing[number].remove(place)
        if current.missing[number]:
            return
        current.ready.append(number)
        # Every rank issues its exchanges in one order, whichever parameters its own batch has used.
        while current.is_first and not self._needs_all_gradients() and current.updated < len(self.buckets):
            if current.missing[self._order[current.updated]]:
                return
            self._update(current, current.updated + 1, use_gradients=True)

    def _refuse_if_updated(self, current: _Pass, number: int, place: int) -> None:
        if number in self._order[: current.updated]:
            raise UsageError(
                f"{self.buckets[number].names[place]} got a second gradient in one backward pass, after its update. "
                "Reentrant checkpoints do that to a parameter that they share. Pass use_reentrant=False to checkpoint."
            )

    def _needs_all_gradients(self) -> bool:
        return bool(self._clip_norm) or (self.scaler is not None and self.scaler.is_enabled())

    @_torch.outside_graph
    def _finish(self, current: _Pass) -> None:
        if current.is_step:  # torch.autograd.grad, for one, leaves the parameters alone
            self._update(current, len(self.buckets), use_gradients=self._unscale_and_clip(current))
            self._settle_order(current)
        self._pass = None

    def _unscale_and_clip(self, current: _Pass) -> bool:
        """Returns whether the gradients can be used."""
        usable = True
        if self.scaler is not None and self.scaler.is_enabled():
            self.scaler.unscale_(self._gradients)
            usable = bool(self.scaler.step(self._gradients))
            passes = (other._pass for other in living() if other is not self and other.scaler is self.scaler)
            # Another model of this pass may have yet to unscale, and needs the scale as it was.
            if not any(each and each.is_step and each.backward == current.backward for each in passes):
                self.scaler.update()
        if self._clip_norm and usable:
            torch.nn.utils.clip_grad_norm_(self.parameters, self._clip_norm)
        return usable

    @torch.no_grad()
    def _update(self, current: _Pass, until: int, use_gradients: bool) -> None:
        if not self._has_started:
            self._start()
        while current.updated < until:
            self.buckets[self._order[current.updated]].update(self.factor, use_gradients)
            current.updated += 1

    def _start(self) -> None:
        # NCCL also needs all ranks in a group's first operation, and a round may leave one out.
        if len(set(steps := [own for (own,) in self.network.gather([self.steps])])) > 1:
            raise NbddpError(f"The ranks of this model are at steps {steps}. Load the same checkpoint on all of them.")
        for bucket in self.buckets:
            bucket.exchange.start(bucket.steps)
        self._has_started, self._order_is_a_guess = True, len(self.buckets) > 1

    def _settle_order(self, first: _Pass) -> None:
        """Follow the order in which rank 0's buckets became ready, so that none holds up the others."""
        if self._order_is_a_guess:
            self._order = self.network.gather(list(dict.fromkeys(first.ready + self._order)))[0]
            self._order_is_a_guess = False


def _weakly(method: Callable[..., None], *arguments: int) -> Callable[[torch.Tensor], None]:
    """A hook that does not keep the engine alive: a wrapper that is deleted must stop stepping its module."""
    reference = weakref.WeakMethod(method)

    def hook(_: torch.Tensor) -> None:
        if (alive := reference()) is not None:
            alive(*arguments)

    return cast(Callable[[torch.Tensor], None], torch.utils.hooks.unserializable_hook(hook))


def _hook(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> Any:
    """A copy may be made while a parameter is frozen for a time, and torch hooks no frozen tensor."""
    was_trained = parameter.requires_grad
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(was_trained)
    return handle


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
