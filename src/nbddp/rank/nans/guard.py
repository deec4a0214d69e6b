"""Stopping a step whose loss or gradients are not finite, on every rank, before its update.

The ranks do not vote. One whose loss is bad never begins its backward pass, so the others wait in theirs until they are
released. A NaN in one rank's gradients reaches all through the reduction, so each looks at its own. A rank that neither
way reaches is told by the supervisor.
"""

import math
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from nbddp import _torch
from nbddp.errors import UsageError
from nbddp.protocol.evidence import NanReport
from nbddp.rank import frames
from nbddp.rank.boundary import Backward, StepBoundary
from nbddp.rank.checks.digests import is_readable
from nbddp.rank.checks.pace import Pace
from nbddp.rank.models.registry import parameters_of
from nbddp.rank.nans import causes
from nbddp.rank.nans.buffers import KeptBuffers
from nbddp.rank.nans.calls import Call, Draws
from nbddp.rank.nans.replay import NotAlone
from nbddp.rank.nccl.backlog import Backlog
from nbddp.rank.reporting.failures import NotFinite
from nbddp.train.adapters import adapters_in
from nbddp.train.numbers import are_finite, mark_of, own_numbers
from nbddp.train.self_stepping import self_stepping

MOST_CALLS = 64
_MOST_MARKS = 4096


@dataclass
class _Known:
    """What the guard keeps of a model. It must not hold that, which is its key in a weak dictionary."""

    parameters: dict[int, torch.Tensor]
    """By their ids."""
    is_sharded: bool
    """FSDP2 swaps a model's parameters as it runs."""
    buffers: KeptBuffers
    draws: Draws = field(default_factory=Draws)


class NanGuard:
    """Watches one cell. ``patches/nans.py`` connects it."""

    def __init__(
        self,
        device: str,
        namespace: dict[str, Any],
        pace: Pace,
        boundary: StepBoundary,
        backlog: Backlog,
        halted_at: Callable[[], int | None],
    ) -> None:
        self._device, self._namespace, self._pace = torch.device(device), namespace, pace
        self._boundary, self._backlog, self._is_on_gpu = boundary, backlog, device != "cpu"
        self._known: weakref.WeakKeyDictionary[nn.Module, _Known] = weakref.WeakKeyDictionary()
        self._step = causes.Step(deque(maxlen=MOST_CALLS), deque(maxlen=_MOST_MARKS))
        self._with_kept_buffers: dict[nn.Module, KeptBuffers] = {}
        """The models that have run since the last update."""
        self._checks_at_update = self._is_scaled = False
        self.main_thread = threading.get_ident()
        self.is_in_model = self.is_replaying = False
        self.passes = 0
        self.halted_at = halted_at
        """In which pass another rank has stopped, if one has. A rank that lags must make its updates before that."""

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """Of a module from outside any other."""
        if not isinstance(module, Hashable) or _torch.current_backward() != -1 or torch.is_inference_mode_enabled():
            return None
        if (known := self._known.get(module) or self._get_to_know(module)) is None:
            return None
        self._refuse_capture()
        if self._step.loss and (self._boundary.has_compiled_step or not self._gradients(())):
            self._end_step()  # its update was not seen
        if module not in self._with_kept_buffers and (torch.is_grad_enabled() or module.training):
            self._with_kept_buffers[module] = known.buffers
            known.buffers.keep(module)
        if not torch.is_grad_enabled():
            return None
        self._step.calls.append(call := Call(module, args, kwargs, self._device.type, known.draws))
        return call

    def _get_to_know(self, module: nn.Module) -> _Known | None:
        parameters: dict[int, torch.Tensor] = {id(own): own for own in module.parameters()}
        if not parameters or not all(own.is_leaf for own in parameters.values()):  # as under functional_call
            return None
        if self_stepping(module):
            raise UsageError(
                "--stop-on-nan cannot guard a decentralized model, which updates while its backward pass runs. "
                "Leave it out, or look for the NaN with nbddp.parallelize in its place."
            )
        known = self._known[module] = _Known(parameters, bool(adapters_in(module, "sharded")), KeptBuffers(module))
        return known

    def before_backward(self, backward: Backward) -> None:
        self._refuse_in_replay("it runs a backward pass")
        self._refuse_capture()
        self.passes, self._is_scaled, self._step.number = self.passes + 1, backward.is_scaled, self._pace.step
        if backward.loss is None:
            return
        self._step.loss = (loss := backward.loss.detach()), frames.users_site(sys._getframe(2))
        if not math.isfinite(loss.item()):
            self._stop(is_sound=False)

    def before_reduction(self, name: str, tensors: Iterable[torch.Tensor]) -> None:
        """Of any collective, with what this rank puts into it."""
        self._refuse_in_replay(f"it needs the other ranks for {name}")
        for tensor in tensors:
            if tensor.is_floating_point() and not self._is_scaled and self._step.loss:
                self._step.marks.append(mark := mark_of(tensor))
                if name.startswith("reduce_scatter") and _torch.current_backward() != -1:
                    tensor.detach().mul_(mark * 0 + 1)  # by exactly 1, or else so that every rank's part has a NaN

    def after_backward(self, _: Backward) -> None:
        """An update by hand, a compiled one, or one that evaluates a closure gives no later chance."""
        if not self._checks_at_update and not self._is_scaled:
            self._boundary.await_gradients()
            self._stop_unless_finite(self._gradients(()))
            if not self._pace.awaits_optimizer:
                self._end_step()

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._refuse_in_replay("it steps an optimizer")
        if _torch.current_backward() != -1:
            raise UsageError("--stop-on-nan cannot guard optimizers that step inside the backward pass. Leave it out.")
        self._checks_at_update = not has_closure
        if not self._is_scaled:
            self._stop_unless_finite([] if has_closure else self._gradients(parameters_of(optimizer)), optimizer)

    def after_update(self, _: Optimizer) -> None:
        self._end_step()

    def after_release(self) -> None:
        """This rank was waiting for the one that stopped."""
        self._restore_buffers()
        self._offer_batch(None)

    def _offer_batch(self, call: Call | None) -> bool:
        """That of the latest call, unless another is at fault."""
        if call := call or next(reversed(self._step.calls), None):
            self._namespace["nan_batch"] = _torch.map_leaves(_without_history, call.batch)
        return call is not None

    def _restore_buffers(self) -> None:
        for module, buffers in self._with_kept_buffers.items():
            buffers.restore(module)

    def _end_step(self) -> None:
        step = self._step
        # A GAN's generator has run before the discriminator's update, and has its backward pass after it.
        waiting = [call for call in step.calls if not call.output_gradients and not call.updates_outlived]
        unfinished = {call.module for call in waiting} - {call.module for call in step.calls if call not in waiting}
        step.calls.clear()
        step.marks.clear()
        step.loss = None
        for call in waiting:
            call.updates_outlived += 1
            step.calls.append(call)
        self._with_kept_buffers = {m: kept for m, kept in self._with_kept_buffers.items() if m in unfinished}

    def _parameters(self, others: Iterable[torch.Tensor]) -> Iterable[torch.Tensor]:
        """With those of every model in the step, since another optimizer may have its turn next."""
        found = {id(parameter): parameter for parameter in others}
        for module in {call.module for call in self._step.calls}:
            if known := self._known.get(module):
                found |= {id(own): own for own in module.parameters()} if known.is_sharded else known.parameters
        return found.values()

    def _gradients(self, others: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return [gradient for parameter in self._parameters(others) if (gradient := parameter.grad) is not None]

    def _stop_unless_finite(self, tensors: list[torch.Tensor], optimizer: Optimizer | None = None) -> None:
        is_finite = are_finite(tensors)
        if not is_finite or self.passes >= (self.halted_at() or math.inf):
            self._stop(is_finite, parameters_of(optimizer) if optimizer else [])

    def _stop(self, is_sound: bool, parameters: Sequence[torch.Tensor] = ()) -> NoReturn:
        self._backlog.refuse_if_spoiled()  # an aborted collective leaves NaNs too
        for parameter in self._parameters(parameters):
            parameter.grad = None
        self._restore_buffers()
        self.is_replaying, was_in_model, self.is_in_model = True, self.is_in_model, False
        try:
            cause = causes.Cause("none", "") if is_sound else self._find_cause()
        finally:
            self.is_replaying, self.is_in_model = False, was_in_model
            self._restore_buffers()
        report = NanReport(
            self._step.number,
            self.passes,
            cause.finding,
            cause.text,
            cause.is_located,
            cause.sound_reductions,
            has_batch=self._offer_batch(cause.call),
            has_kept_buffers=bool(self._known),
            has_finite_weights=are_finite(filter(is_readable, self._parameters(parameters))),
        )
        raise NotFinite(report).with_traceback(cause.frames)

    def _find_cause(self) -> causes.Cause:
        return causes.find(self._step, self._namespace, self._device, self._restore_buffers)

    def _refuse_in_replay(self, why: str) -> None:
        if self.is_replaying:
            raise NotAlone(why)

    def _refuse_capture(self) -> None:
        if self._is_on_gpu and _torch.is_capturing():
            raise UsageError("--stop-on-nan cannot guard a step inside a CUDA graph. Look for the NaN without it.")


def _without_history(value: Any) -> Any:
    return own_numbers(value) if isinstance(value, torch.Tensor) and value.grad_fn is not None else value
