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
from nbddp.train import coordination
from nbddp.wording import name_ranks

_living: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def living() -> list["Engine"]:
    return list(_living)


def note_new_weights(module: torch.nn.Module, *_: Any) -> None:
    """What is in flight concerns the old weights, and must not be mixed into these."""
    changed = set(map(id, module.parameters()))
    for bucket in (bucket for engine in living() for bucket in engine.buckets):
        bucket.exchange.may_be_replaced |= not changed.isdisjoint(map(id, bucket.parameters))


def after_loading(module: torch.nn.Module, *_: Any) -> None:
    """With ``assign=True`` no hook of ours is left, so a loop that goes around the wrapper could not be told later."""
    note_new_weights(module)
    for engine in (engine for engine in living() if engine.module is module):
        engine.equal_at = 0
        if engine.strangers():
            coordination.warn("This decentralized model has parameters that no optimizer has. Wrap its module again.")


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
    ending: Callable[[], object] = lambda: None
    """A weak reference to what torch is to call next for it. torch drops that if the pass fails."""


class _AllGradients:
    """Stands before a ``GradScaler`` for all the optimizers, so that an overflow skips the step in every bucket."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.param_groups = [{"params": parameters}]

    def step(self) -> bool:
        return True


class Engine:
    """Steps a ``DecentralizedDataParallel`` model from its gradient hooks, one bucket at a time."""

    module: torch.nn.Module = torch.nn.Module()
    _frozen: Collection[torch.Tensor] = ()
    switches = 0
    """How often the user has called ``set_accumulate_grad``."""
    is_paused = False
    """While the model holds the average, a backward pass is no step."""
    equal_at = 0
    """The step at which the ranks' replicas were last known to be equal."""

    def __init__(
        self,
        module: torch.nn.Module,
        buckets: list[Bucket],
        network: Network,
        scaler: torch.amp.GradScaler | None,
        clip_norm: float,
    ) -> None:
        self.module, self._frozen = module, [each for each in module.parameters() if not each.requires_grad]
        self.buckets, self.network, self.scaler, self._clip_norm = buckets, network, scaler, clip_norm
        self.parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
        self._gradients: Any = _AllGradients(self.parameters)
        self.accumulating, self.factor = False, 1.0
        self._attach()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_unhook", "_pass", "is_paused")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def _attach(self) -> None:
        own = self._own = set(map(id, self.parameters))
        self._is_checked = False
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
        self._refuse_strangers()

    def strangers(self) -> dict[str, torch.Tensor]:
        """The parameters that ask to be trained, and that no bucket has."""
        named = self.module.named_parameters()
        asking = ((name, each) for name, each in named if each.requires_grad and id(each) not in self._own)
        return {name: each for name, each in asking if isinstance(each, torch.nn.Parameter)}  # not functional_call's

    def _refuse_strangers(self) -> None:
        for name, parameter in self.strangers().items():
            if any(parameter is frozen for frozen in self._frozen):
                raise UsageError(
                    f"{name} was frozen when the model was wrapped, so no optimizer has it. "
                    "Wrap the model again, or freeze parameters only after wrapping."
                )
            raise UsageError(
                f"{name} has been added or replaced since the model was wrapped, so no optimizer has it. "
                "Call model.global_avg(), and wrap model.module again. To load weights, leave out assign=True."
            )
        self._is_checked = True

    def refuse_other_steps(self) -> None:
        """Before any collective of the wrapper's, which would pair with the exchange of a rank that is a step on.

        It asks in the default group, since the model's own may have such an exchange waiting.
        """
        self.end_broken_pass()
        everyones = coordination.numbers_from_each([self.steps]) if self.network.has_peers else []
        _refuse_unequal([int(steps) for (steps,) in everyones])

    def end_broken_pass(self) -> None:
        """If the user has caught an error in backward, finish the step that had begun, as the neighbours expect."""
        if _torch.current_backward() == -1:
            self._end_pass_without_gradients()

    def _end_pass_without_gradients(self) -> None:
        broken, self._pass = self._pass, None
        if broken and broken.is_step:
            self._update(broken, len(self.buckets), use_gradients=False)
            self._settle_order(broken)

    def watch(self, output: torch.Tensor) -> None:
        """A reentrant checkpoint runs passes within the pass. The one that reaches the output is the outermost."""
        output.register_hook(_weakly(self._on_output, self.steps))

    # --- Backward

    def _on_output(self, made_at: int) -> None:
        if self._pass is None and made_at != self.steps:
            raise UsageError(
                "This graph is from before the model's last step, which changed the weights, so its gradients would "
                "be wrong. Add up the losses for one backward(), or put all but the last under model.no_sync()."
            )
        self._current_pass()

    def _current_pass(self) -> _Pass:
        if self._pass is None:
            backward = _torch.current_backward()
            is_first = not any(other._pass and other._pass.backward == backward for other in living())
            self._pass = _Pass([set(range(len(bucket.parameters))) for bucket in self.buckets], backward, is_first)
            self._finish_with_this_pass(self._pass)
        return self._pass

    def _finish_with_this_pass(self, current: _Pass) -> None:
        current.backward, finish = _torch.current_backward(), functools.partial(self._finish, current)
        current.ending = weakref.ref(finish)
        _torch.when_backward_has_computed(finish)

    def _refuse_after_broken_pass(self) -> None:
        """The wrapper's forward pass would have ended it. By now its gradients are mixed up with this pass's."""
        broken = self._pass
        if broken and broken.ending() is None:
            self._end_pass_without_gradients()
            if broken.is_step:
                for bucket in self.buckets:
                    bucket.clear_gradients()
                raise UsageError(
                    "The backward pass before this one failed, and this one's gradients were added to what it left. "
                    "Both are dropped. Repeat this batch, and call the wrapper rather than model.module."
                )

    @_torch.outside_graph
    def _on_gradient(self, number: int, place: int) -> None:
        if self.accumulating or self.is_paused:
            return
        self._refuse_after_broken_pass()
        if not self._is_checked:  # the forward pass went around the wrapper
            self._refuse_strangers()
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
        if following := _torch.nodes_after_current():  # a reentrant checkpoint's pass was the first that we saw
            self._finish_with_outer_pass(current, following)
            return
        if current.is_step:  # torch.autograd.grad, for one, leaves the parameters alone
            self._update(current, len(self.buckets), use_gradients=self._unscale_and_clip(current))
            self._settle_order(current)
        self._pass, self._is_checked = None, False

    def _finish_with_outer_pass(self, current: _Pass, following: list[Any]) -> None:
        def join(_: object) -> None:
            _remove(hooks)
            if hooks and self._pass is current:
                hooks.clear()
                self._finish_with_this_pass(current)

        current.ending = weakref.ref(join)
        hooks = [node.register_prehook(join) for node in following]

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
        _refuse_unequal([steps for (steps,) in self.network.gather([self.steps])])
        for bucket in self.buckets:
            bucket.exchange.start(bucket.steps)
        self._has_started, self._order_is_a_guess = True, len(self.buckets) > 1

    def _settle_order(self, first: _Pass) -> None:
        """Follow the order in which rank 0's buckets became ready, so that none holds up the others."""
        if self._order_is_a_guess:
            self._order = self.network.gather(list(dict.fromkeys(first.ready + self._order)))[0]
            self._order_is_a_guess = False


def _refuse_unequal(steps: list[int]) -> None:
    if len(set(steps)) > 1:
        by_steps = {number: [rank for rank, own in enumerate(steps) if own == number] for number in steps}
        counts = "; ".join(f"{number:,} on {name_ranks(ranks)}" for number, ranks in by_steps.items())
        raise NbddpError(
            f"The ranks of this decentralized model have taken different numbers of steps: {counts}. Give each rank "
            "equally many batches, as nbddp.loader and DistributedSampler do, and load a checkpoint on all or none."
        )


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
