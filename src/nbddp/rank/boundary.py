"""The step boundary: the points of any training loop at which the rank can act. It owns torch's optimizer hooks.

- *Before* and *after backward*, for a pass that adds to the gradients.
- *Before the update*, the gradients are complete. On NCCL the host waits here until their collectives have completed,
  so that no update is ever queued behind one that may yet be aborted.
- *After the update*, the optimizer has stepped.
- *Between steps*, just before the next forward pass, scheduler, scaler and EMA have caught up too.

Until a torch optimizer is seen to step a wrapped model, the wait comes at the end of backward. If it has none, the
next forward pass ends the step.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbddp import _torch
from nbddp.decentralized.engine import living
from nbddp.rank.models.registry import Models
from nbddp.rank.nccl.backlog import Backlog
from nbddp.rank.nccl.graphs import Graphs
from nbddp.rank.safe_points import inner_function_calls_users_code
from nbddp.train.checkpoint.values import is_sharded

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Backward:
    """A backward pass that adds to the gradients."""

    outputs: tuple[Any, ...]
    loss: torch.Tensor | None
    """As it was before any ``GradScaler`` scaled it. ``None`` if the pass does not begin at one real number."""
    is_scaled: bool


class StepBoundary:
    """Calls listeners at the points of a training step. Whoever wants a call adds a function to that point's list."""

    def __init__(self, models: Models, backlog: Backlog, graphs: Graphs) -> None:
        self._models, self._backlog, self._graphs = models, backlog, graphs
        self.before_update: list[Callable[[Optimizer, bool], None]] = []
        """These are also told whether the optimizer has a closure to evaluate first."""
        self.after_update: list[Callable[[Optimizer], None]] = []
        self.between_steps: list[Callable[[], None]] = []
        self.before_forward: list[Callable[[Any], None]] = []
        self.on_input: list[Callable[[Any, Any, Any], None]] = []
        """These are told the wrapper, and its positional and keyword arguments."""
        self.before_backward: list[Callable[[Backward], None]] = []
        self.after_backward: list[Callable[[Backward], None]] = []
        self._unscaled: torch.Tensor | None = None
        self._queued_at_wait: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._is_hooked = self._waits = self._has_stepped = self._is_suspended = False
        self._backward = -1
        self.has_compiled_step = False

    def begin(self, waits: bool) -> None:
        self._waits, self.has_compiled_step, self._unscaled = waits, False, None

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For a live task, whose passes and updates are no steps of the run."""
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    def is_tainted(self) -> bool:
        """Whether an update of this run was queued behind a collective that was then aborted."""
        return self._backlog.is_spoiled and (self.has_compiled_step or self._backlog.was_aborted_before_mark())

    def hook_optimizers(self) -> None:
        """From now on. With ``--no-recovery`` only ``--watch`` and the charts' history need them."""
        if self._is_hooked:
            return
        before, after = _torch.hidden_in_eager(self._before_step), _torch.hidden_in_eager(self._after_step)

        @_torch.never_compiled
        def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
            if not torch.compiler.is_compiling():
                return before(optimizer, args, kwargs)
            self.has_compiled_step = True  # Dynamo makes this change at each call. A wait would break its graph
            return None

        @_torch.never_compiled
        def after_step(optimizer: Optimizer, *_: Any) -> None:
            if not torch.compiler.is_compiling():
                after(optimizer)

        register_optimizer_step_pre_hook(before_step)
        register_optimizer_step_post_hook(after_step)
        self._is_hooked = True

    def on_forward(self, target: Any, args: Any, kwargs: Any) -> None:
        """Of a distributed model."""
        if self._is_suspended:
            return
        for prepare in self.before_forward:
            prepare(target)
        if self._has_stepped and _torch.current_backward() == -1 and not self._graphs.capturing():
            self._has_stepped = False
            for listener in self.between_steps:
                listener()
        self._models.before_forward(target)
        if torch.is_grad_enabled() and getattr(target, "require_backward_grad_sync", True):
            self._has_stepped = self._models.has_one_without_optimizer()
        for note in self.on_input:
            note(target, args, kwargs)

    def on_scale(self, scaler: torch.amp.GradScaler, loss: Any = None) -> None:
        if scaler.is_enabled() and isinstance(loss, torch.Tensor) and not self._is_suspended:
            self._unscaled = loss.detach()

    def begin_backward(self, outputs: Any) -> Backward | None:
        """``None`` for one inside another, as a reentrant checkpoint runs."""
        if _torch.current_backward() != -1 or self._is_suspended:
            return None
        unscaled, self._unscaled = self._unscaled, None
        loss: Any = unscaled if unscaled is not None else outputs[0] if len(outputs) == 1 else None
        if type(loss) is not torch.Tensor:
            loss = _as_plain(loss.detach().to_local() if is_sharded(loss) else loss)
        if loss is not None and (loss.numel() != 1 or loss.is_meta or loss.dtype.is_complex):
            loss = None
        backward = Backward(outputs, loss, unscaled is not None)
        for listener in self.before_backward:
            listener(backward)
        return backward

    def end_backward(self, backward: Backward) -> None:
        for listener in self.after_backward:
            listener(backward)

    def await_gradients(self) -> None:
        self._wait()

    def on_collective_in_backward(self) -> None:
        """On NCCL. DDP and FSDP2 order the stream after their collectives in callbacks that come before our second."""
        if (backward := _torch.current_backward()) != self._backward:
            self._backward = backward
            if self._models.unstepped() and not self.has_compiled_step:
                _torch.when_backward_has_computed(lambda: _torch.when_backward_has_computed(self._wait))

    def before_replayed_update(self, optimizer: Optimizer) -> None:
        self._tell_before(optimizer, has_closure=True)

    def after_replayed_update(self, optimizer: Optimizer) -> None:
        self._backlog.mark()
        self._tell_after(optimizer)

    @inner_function_calls_users_code
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if self._is_suspended:
            return None
        if captured := self._graphs.capturing():
            captured.optimizers.append(weakref.ref(optimizer))
            return None
        if self._backlog.is_on_gpu:
            self._wait(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._tell_before(optimizer, has_closure=closure is not None)
        if not self._waits or not callable(closure):
            return None

        @_torch.never_compiled
        def evaluate_and_wait(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._wait()
            return loss

        if len(args) > 1:
            return (args[0], evaluate_and_wait, *args[2:]), kwargs
        return args, kwargs | {"closure": evaluate_and_wait}

    def _after_step(self, optimizer: Optimizer) -> None:
        if not self._graphs.capturing() and not self._is_suspended:
            if self._backlog.is_on_gpu:
                self._wait(optimizer)  # one that is sharded has collectives of its own, and if they fail it is torn
            self._tell_after(optimizer)

    def _tell_before(self, optimizer: Optimizer, has_closure: bool) -> None:
        for listener in self.before_update:
            listener(optimizer, has_closure)

    def _tell_after(self, optimizer: Optimizer) -> None:
        self._has_stepped = True
        for listener in self.after_update:
            listener(optimizer)

    @_torch.outside_graph
    def _wait(self, optimizer: Optimizer | None = None) -> None:
        # Another optimizer's wait does not count: since then the stream may have been put behind a collective, unseen.
        if optimizer is not None and self._queued_at_wait.get(optimizer, 0) != self._backlog.queued:
            self._queued_at_wait[optimizer] = self._backlog.queued
            self._backlog.doubt()
        if not self._backlog.is_pending:
            return
        if self._waits and not any(b.optimizer is optimizer for engine in living() for b in engine.buckets):
            self._backlog.wait()
        else:
            self._backlog.mark()


def _as_plain(value: Any) -> torch.Tensor | None:
    """A subclass with a dispatch of its own, such as a fake tensor, may have no numbers to read."""
    if isinstance(value, torch.Tensor) and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return value.detach().as_subclass(torch.Tensor)
    return None
