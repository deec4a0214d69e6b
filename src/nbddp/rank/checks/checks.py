"""Following a run, and giving each check its turn."""

import contextlib
import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec

import torch
from torch import nn
from torch.optim import Optimizer

from nbddp import _torch
from nbddp.protocol import evidence as e
from nbddp.protocol.rank import Execute, Op, RankSpec
from nbddp.rank.boundary import Backward
from nbddp.rank.checks.batches import BatchCheck
from nbddp.rank.checks.files import FileCheck
from nbddp.rank.checks.names import NameCheck
from nbddp.rank.checks.optimizers import OptimizerCheck, leaves_of
from nbddp.rank.checks.orders import OrderCheck
from nbddp.rank.checks.pace import Pace, Update, is_due
from nbddp.rank.checks.replicas import ReplicaCheck
from nbddp.rank.checks.traffic import Traffic
from nbddp.rank.checks.unwrapped import UnwrappedCheck
from nbddp.rank.models.registry import Models
from nbddp.rank.models.updates import Tracked
from nbddp.rank.reporting.reporter import Reporter
from nbddp.train.snapshots import Snapshot

P = ParamSpec("P")
MOST_OPTIMIZERS = 64
_OVERFLOWING = ("grad", "norm", "scale")
"""Logged values with such names are infinite whenever a ``GradScaler`` tries too high a scale."""


def _harmless(method: Callable[Concatenate["Checks", P], None]) -> Callable[Concatenate["Checks", P], None]:
    """A check that fails costs the run its checks, and nothing else."""

    @functools.wraps(method)
    def guarded(self: "Checks", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if self._codes:
            try:
                method(self, *args, **kwargs)
            except Exception as error:
                self._codes = ()
                why = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
                print(f"nbddp's checks have failed, so the rest of this cell gets no warnings. {why}", file=sys.stderr)

    return guarded


class Checks:
    """``Worker`` connects its methods to the step boundary and the patches. ``begin`` makes a run's checks afresh."""

    def __init__(
        self,
        spec: RankSpec,
        models: Models,
        namespace: Mapping[str, Any],
        issued: Callable[[str], int],
        reporter: Reporter,
        names: NameCheck,
    ) -> None:
        self._spec, self._models, self._namespace, self._issued = spec, models, namespace, issued
        self._buffer, self._metrics, self._names = reporter.evidence, reporter.metrics, names
        self._metrics.on_not_finite = self._on_logged_not_finite
        self._main_thread = threading.get_ident()
        self._codes: Collection[e.Code] = ()
        self._looks_at_loss, self._is_on_gpu = False, spec.device != "cpu"
        self._renew()

    def _renew(self) -> None:
        models, namespace, buffer = self._models, self._namespace, self._buffer
        self.pace, self._traffic = pace, traffic = Pace(models), Traffic()
        self._replicas = ReplicaCheck(models, namespace, self._issued, pace, traffic, buffer)
        self._unwrapped = UnwrappedCheck(models, namespace, traffic, buffer)
        self._optimizers = OptimizerCheck(namespace, pace, buffer)
        self._batches = BatchCheck(self._spec.world_size, models, pace, traffic, buffer)
        self._orders, self._files = OrderCheck(pace, buffer), FileCheck(self._spec, buffer)
        self._numbers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._optimizers_seen = 0
        self._leaves: list[torch.Tensor] | None = None
        """Of the backward pass under way, if they have been needed."""
        self._not_finite: set[bool] = set()
        """Whether each that has been reported was a loss."""
        self._is_scaled = self._is_in_pass = False

    def begin(self, cell: Execute | None, codes: Collection[e.Code]) -> None:
        self._codes, self._metrics.passes = codes, 0
        self._looks_at_loss = "not-finite" in codes and not (cell and cell.stop_on_nan)
        self._renew()
        self._begin_names(cell)

    @_harmless
    def _begin_names(self, cell: Execute | None) -> None:
        self._names.begin(cell, self._codes)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        codes, self._codes = self._codes, ()
        try:
            yield
        finally:
            self._codes = codes

    def end(self, has_succeeded: bool) -> None:
        self._look_last(has_succeeded)
        self._codes, is_scaled, not_finite = (), self._is_scaled, self._not_finite
        self._renew()  # which lets go of the samples
        self._is_scaled, self._not_finite = is_scaled, not_finite  # the last values are still on their way

    @_harmless
    def _look_last(self, has_succeeded: bool) -> None:
        self._names.end()
        if has_succeeded:  # after a fault the ranks are not at the same point, and recovery has its own audit
            self._optimizers.end()
            self._unwrapped.end()
            if "replicas-differ" in self._codes:
                self._replicas.end()

    # --- The points of a step. Most steps are not looked at, and there each line counts: it has left the CPU's cache.

    def on_input(self, wrapper: nn.Module, args: Any, kwargs: Any) -> None:
        self.pace.catch_up()
        if self.pace.is_early or not self._traffic.has_wrapper:
            self._check_input(wrapper, args, kwargs)

    def before_backward(self, backward: Backward) -> None:
        pace, self._is_in_pass = self.pace, self._is_training_thread()
        if not self._is_in_pass:
            return
        pace.catch_up()
        self._is_scaled |= backward.is_scaled
        self._metrics.passes = pace.passes + 1
        if pace.is_early or not pace.has_turns or self._optimizers.is_looking:
            self._leaves = None
            pace.before_pass(lambda: self._leaves_of(backward))
            self._check_before_backward(backward)
        loss = backward.loss
        if self._looks_at_loss and loss is not None and not (loss.is_cpu and math.isfinite(loss.item())):
            self._check_loss(loss)

    def after_backward(self, backward: Backward) -> None:
        if self._is_in_pass:
            if self.pace.is_early or is_due(self.pace.passes):
                self._check_after_backward(backward)
            self._leaves, self._is_in_pass = None, False
            self.pace.note_pass()

    def before_update(self, optimizer: Optimizer, tracked: Tracked) -> None:
        pace, parts = self.pace, tracked.parts
        pace.catch_up()
        pace.note_update(tracked.record)
        is_settled = len(parts) == 1 and (parts[0].model and not parts[0].model.joins) and not pace.is_early
        if not is_settled or self._optimizers.is_looking or is_due(tracked.record.updates):
            self._check_update(optimizer, tracked)

    @_harmless
    def _check_input(self, wrapper: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and self._is_training_thread() and _torch.current_backward() == -1:
            self._traffic.has_wrapper = True
            if self.pace.is_early and "same-data" in self._codes:
                self._batches.on_input(wrapper, args, kwargs)

    @_harmless
    def _check_before_backward(self, backward: Backward) -> None:
        if "stale-optimizer" in self._codes and self._optimizers.wants_leaves:
            self._optimizers.note_leaves(self._leaves_of(backward))
        if self.pace.is_early and "same-data" in self._codes:
            self._batches.before_backward()
            if not (self._traffic.has_wrapper and self.pace.has_updated):
                self._leaves_of(backward)
        if not self.pace.has_updated:
            if "replicas-differ" in self._codes:
                self._replicas.before_backward()
            if "not-wrapped" in self._codes and not (self._traffic.has_wrapper or self.pace.awaits_optimizer):
                self._unwrapped.before_backward(lambda: self._leaves_of(backward))

    @_harmless
    def _check_after_backward(self, backward: Backward) -> None:
        self._names.look_at_shadows()
        if self.pace.is_early and backward.loss is not None and "same-data" in self._codes:
            self._batches.after_backward(backward.loss, self._leaves or ())

    @_harmless
    def _check_update(self, optimizer: Optimizer, tracked: Tracked) -> None:
        if not self._is_training_thread() or _torch.current_backward() != -1:
            return
        if (number := self._numbers.get(optimizer)) is None:
            if self._optimizers_seen >= MOST_OPTIMIZERS:
                return
            number = self._numbers[optimizer] = self._optimizers_seen
            self._optimizers_seen += 1
        update = Update(optimizer, tracked, number, tracked.record.updates)
        if "stale-optimizer" in self._codes:
            self._optimizers.before_update(update)
        for part in tracked.parts:
            if part.model and "replicas-differ" in self._codes:
                self._replicas.before_update(update, part, part.model)
            elif part.key == "plain" and "not-wrapped" in self._codes:
                self._unwrapped.before_update(update, part)
        self._batches.after_update()

    # --- All else that a run does

    def on_collective(self, op: Op) -> None:
        if self._codes:
            self._traffic.note(op)

    def on_shuffle(self, sampler: Any, indices: Iterator[int]) -> Iterator[int]:
        is_wanted = "same-order" in self._codes and getattr(sampler, "shuffle", False)
        return self._orders.follow(sampler, indices) if is_wanted else indices

    @_harmless
    def on_overwrite(self, file: Any) -> None:
        if "same-file" in self._codes:
            self._files.note(file)

    @_harmless
    def _check_loss(self, loss: torch.Tensor) -> None:
        passes, step, reported = self.pace.passes + 1, self.pace.step, self._not_finite

        def judge(value: float) -> e.NotFinite | None:
            if math.isfinite(value) or True in reported:
                return None
            reported.add(True)
            return e.NotFinite(passes, step, value)

        if loss.is_cuda:
            snapshot = Snapshot(loss)
            self._buffer.add_when_ready(lambda: judge(snapshot.read()[0]), snapshot)
        elif found := judge(loss.item()):
            self._buffer.add(found)

    def _on_logged_not_finite(self, name: str, step: int, value: float, passes: int) -> None:
        """On the thread that sorts the metrics."""
        is_deliberate = self._is_scaled and any(part in name.lower() for part in _OVERFLOWING)
        is_deliberate |= math.isinf(value) and "best" in name.lower()  # so far there is none
        if False not in self._not_finite and not is_deliberate:
            self._not_finite.add(False)
            self._buffer.add(e.NotFinite(passes, step, value, name))

    def _leaves_of(self, backward: Backward) -> list[torch.Tensor]:
        if self._leaves is None:
            self._leaves = leaves_of(backward.outputs)
        return self._leaves

    def _is_training_thread(self) -> bool:
        """And not in the capture of a CUDA graph, which is no place for work of ours."""
        return threading.get_ident() == self._main_thread and not (self._is_on_gpu and _torch.is_capturing())
