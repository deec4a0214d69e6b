"""Running a step's forward and backward passes again on one rank alone, to find where a NaN began."""

import contextlib
import functools
import inspect
import io
import sys
import warnings
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import torch
from torch import nn

from nbddp import _torch
from nbddp.rank.nans.calls import Call, inner_module
from nbddp.rank.nans.tracing import Origin, Reached, Tracer
from nbddp.rank.reporting.failures import Released
from nbddp.rank.safe_points import calls_users_code
from nbddp.train import sink
from nbddp.train.adapters import adapters_in
from nbddp.train.batchnorm import CPUSyncBatchNorm
from nbddp.train.numbers import fault_of, tensors_in


class NotAlone(Released):
    """The replay has come to something that it must not do: a collective, a backward pass or an update."""


class Replay:
    """One ``Call`` again. Meanwhile the guard calls DDP's module in place of DDP, and refuses all collectives."""

    def __init__(self, call: Call, label: str, device: torch.device) -> None:
        self.call, self._label, self._device = call, label, device
        self._module = inner_module(call.module)
        self.obstacle = "a sharded model cannot be replayed on one rank" if adapters_in(call.module, "sharded") else ""
        """Why the replay could not tell."""
        self.has_mask = False

    def bad_input(self) -> Origin | None:
        found = ((name, fault_of(tensor)) for name, tensor in self._named_inputs(self.call.args, self.call.kwargs))
        return next((Origin(f"{name} already held {fault}") for name, fault in found if fault), None)

    def forward(self) -> Origin | None:
        """The origin of what is not finite in the model's output."""
        if self.obstacle:
            return self.bad_input()
        with self._tracing() as tracer:
            try:
                output = self._run(tracer)[0]
            except (Exception, NotAlone) as error:
                self._note(error)
                return tracer.latest or self.bad_input()
            if worse := tracer.origin_of(output, ignoring="-inf"):
                return worse
            origin = tracer.origin_of(output)
            self.has_mask = bool(origin and origin.is_mask)
            return None if self.has_mask else origin

    def backward(self) -> Origin | None:
        """The origin of what is not finite in the gradients, given those that reached the model's output."""
        if self.obstacle or not self.call.output_gradients:
            return None
        with self._tracing() as tracer:
            try:
                output, inputs = self._run(tracer)
                given = self.call.output_gradients
                pairs = [(own, given[path]) for path, own in tensors_in(output) if path in given and own.requires_grad]
                gradients = [torch.ones_like(own) if kept is None else kept.detach().to(own) for own, kept in pairs]
                leaves = [leaf for leaf in (*self._module.parameters(), *inputs) if leaf.requires_grad]
                return tracer.origin_in_backward([own for own, _ in pairs], gradients, leaves)
            except (Exception, NotAlone) as error:
                self._note(error)
                return None

    def frames_at(self, origin: Origin) -> TracebackType | None:
        """The user's frames just before that operation, with their variables as they then were."""
        if origin.operation is not None:
            with self._tracing() as tracer, contextlib.suppress(Exception, NotAlone):
                tracer.stop_at = origin.operation
                try:
                    self._run(tracer)
                except Reached as reached:
                    return reached.frames
        return None

    def _note(self, error: BaseException) -> None:
        why = str(error) if isinstance(error, NotAlone) else f"{type(error).__name__}: {str(error)[:200]}"
        self.obstacle = f"the replay ended early ({why.splitlines()[0]})"

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[Tracer]:
        def describe(name: str, module: nn.Module) -> str:
            path = ".".join(filter(None, [self._label, name]))
            return f"`{path}` ({type(module).__name__})" if path else f"the {type(module).__name__} model"

        names = {id(module): describe(name, module) for name, module in self._module.named_modules()}
        with _quietly(), _statistics_of_own_batch(self._module), torch.compiler.set_stance("force_eager"):
            yield Tracer(names, self.call.site, sys._getframe())

    @calls_users_code
    def _run(self, tracer: Tracer) -> tuple[Any, list[torch.Tensor]]:
        call, tracer.outer = self.call, sys._getframe()
        moves = any(getattr(each.model, "device_ids", None) for each in adapters_in(call.module, "replicated"))

        def fresh(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            own = value.detach().to(self._device if moves else value.device, copy=True)
            inputs.append(own.requires_grad_(value.requires_grad))
            return own.clone()  # the model may change it in place

        inputs: list[torch.Tensor] = []
        args, kwargs = _torch.map_leaves(fresh, (call.args, call.kwargs))
        for name, tensor in self._named_inputs(args, kwargs):
            tracer.blame(tensor, name)
        for name, tensor in self._module.named_parameters():
            tracer.blame(tensor, f"the parameter `{name}`")
        for name, tensor in self._module.named_buffers():
            tracer.blame(tensor, f"the buffer `{name}`")
        with call.as_it_was(), tracer:
            return call.module(*args, **kwargs), inputs

    def _named_inputs(self, args: Any, kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        parameters = inspect.signature(type(self._module).forward).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
        named = {names[place] if len(names) >= len(args) else f"args[{place}]": arg for place, arg in enumerate(args)}
        for name, value in (named | dict(kwargs)).items():
            for path, tensor in tensors_in(value, name):
                yield f"the model's input `{path}`", tensor


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What the model prints and logs, it has printed and logged once already."""
    real, sink.current = sink.current, sink.LoggerSink()
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sink.current = real


@contextlib.contextmanager
def _statistics_of_own_batch(model: nn.Module) -> Iterator[None]:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm | CPUSyncBatchNorm)]
    for layer in layers:
        vars(layer)["forward"] = functools.partial(_torch.BatchNorm.forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
