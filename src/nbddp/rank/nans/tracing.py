"""Following NaNs and infinities through a forward and a backward pass, back to the operation that made them.

The first one is often harmless, as in an attention mask. So each that is seen inherits the origin of those that it came
from, and what counts is the origin of one that reaches the output or a parameter's gradient.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType, TracebackType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nbddp.rank import frames
from nbddp.train.numbers import fault_of, own_numbers, tensors_in
from nbddp.wording import at

_WORST_FIRST = ("NaN", "inf", "-inf")
_MASKED = ("softmax", "attention", "logsumexp", "cross_entropy")
"""To these, minus infinity is an ordinary input."""
_MASKING = ("masked_fill", "where", "full", "full_like")
_UNINITIALIZED = ("empty", "empty_like", "new_empty", "empty_strided")


@dataclass(frozen=True)
class Origin:
    """Where a NaN or an infinity first was."""

    text: str
    operation: int | None = None
    """Its number in the forward pass."""
    is_mask: bool = False
    """It is a minus infinity that was put there on purpose, as in masked logits."""


@dataclass(frozen=True)
class _Operation:
    """One call of a torch function in the forward pass."""

    number: int
    name: str
    place: str
    bad_input: Origin | None


class Reached(BaseException):
    """Ends a replay at the operation that was asked for. ``frames`` is the stack there, for the debugger."""

    def __init__(self, stack: TracebackType | None) -> None:
        self.frames = stack


@dataclass(eq=False)
class Tracer(TorchFunctionMode):
    """Sees each torch function that one replay calls. ``outer`` is the frame that began it."""

    modules: Mapping[int, str]
    """What to call each, by its id."""
    site: str
    outer: FrameType
    stop_at: int | None = None
    latest: Origin | None = None
    """Of the last result that was bad."""
    _origins: dict[int, Origin] = field(default_factory=dict)
    _operations: dict[Any, _Operation] = field(default_factory=dict)
    """By the nodes of autograd's graph that they made."""
    _last: _Operation | None = None

    def blame(self, tensor: torch.Tensor, what: str) -> None:
        if fault := fault_of(tensor):
            self._origins.setdefault(_memory(tensor), Origin(f"{what} already held {fault}"))

    def origin_of(self, values: Any, ignoring: str = "") -> Origin | None:
        faults = [(fault_of(tensor), tensor) for _, tensor in tensors_in(values)]
        found = [(f, self._origins.get(_memory(tensor))) for f, tensor in faults if f and f != ignoring]
        known = [(_WORST_FIRST.index(f), own.operation or 0, place) for place, (f, own) in enumerate(found) if own]
        return found[min(known)[2]][1] if known else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", str(func))
        if name in ("__get__", "__set__"):
            return func(*args, **kwargs)
        number = self._last.number + 1 if self._last else 1
        if number == self.stop_at:
            raise Reached(self._traceback())
        inputs = (args, kwargs)
        inherited = self.origin_of(inputs, "-inf" if any(part in name for part in _MASKED) else "")
        from_outside = not inherited and any(fault_of(tensor) == "NaN" for _, tensor in tensors_in(inputs))
        self._claim_nodes(inputs)  # those of an autograd.Function, whose own operations came last
        result = func(*args, **kwargs)
        if name in _UNINITIALIZED:
            result.detach().zero_()
        self._last = operation = _Operation(number, name.strip("_"), self._place(), inherited)
        written = args[0] if name == "__setitem__" else result
        self._claim_nodes(written)
        for _, tensor in tensors_in(written):
            if fault := fault_of(tensor):
                did = f"was given {fault} in a tensor from outside the model" if from_outside else f"gave {fault}"
                is_mask = fault == "-inf" and operation.name in _MASKING
                self.latest = inherited or Origin(f"`{operation.name}` {did}{operation.place}", number, is_mask)
                self._origins[_memory(tensor)] = self.latest
        return result

    def origin_in_backward(
        self, outputs: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor]
    ) -> Origin | None:
        """``torch.autograd.grad`` leaves ``.grad`` alone, and DDP does not see it."""
        self._claim_nodes(outputs)
        arriving: dict[Any, Origin] = {}

        def watch(node: Any, operation: _Operation) -> Callable[..., None]:
            def after(given: Sequence[torch.Tensor | None], received: Sequence[torch.Tensor | None]) -> None:
                for (following, _), gradient in zip(node.next_functions, given, strict=False):
                    if following is None or not (fault := fault_of(gradient)):
                        continue
                    if any(map(fault_of, received)):
                        earlier, what = arriving.get(node), f"a hook on the result of `{operation.name}`"
                    else:
                        earlier, what = operation.bad_input, f"the backward of `{_name_of(node, operation)}`"
                    own = Origin(f"{what} gave {fault}{operation.place}", operation.number)
                    arriving.setdefault(following, earlier or own)

            return after

        handles = [node.register_hook(watch(node, operation)) for node, operation in self._operations.items()]
        try:
            found = torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)
        finally:
            for handle in handles:
                handle.remove()
        bad = [leaf for leaf, gradient in zip(leaves, found, strict=True) if fault_of(gradient)]
        origins = (arriving.get(torch.autograd.graph.get_gradient_edge(leaf).node) for leaf in bad)
        return next(filter(None, origins), Origin("a hook on a parameter gave it") if bad else None)

    def _claim_nodes(self, values: Any) -> None:
        pending = [tensor.grad_fn for _, tensor in tensors_in(values)] if self._last else []
        for node in pending:
            if self._last and node is not None and node not in self._operations and node.next_functions:
                self._operations[node] = self._last
                pending += (following for following, _ in node.next_functions)

    def _stack(self) -> list[FrameType]:
        stack = list(frames.outwards(sys._getframe()))
        return stack[: stack.index(self.outer)]

    def _place(self) -> str:
        stack = self._stack()
        owners = (self.modules.get(id(f.f_locals.get("self"))) for f in stack if "self" in f.f_code.co_varnames[:1])
        users = next((frame for frame in stack if frames.is_users(frame.f_code.co_filename)), None)
        site = frames.users_site(users) or self.site
        return f", in {next(filter(None, owners), 'the model')}{at(site)}"

    def _traceback(self) -> TracebackType | None:
        entries = None
        for frame in self._stack():
            if frames.is_users(frame.f_code.co_filename):
                entries = TracebackType(entries, frame, frame.f_lasti, frame.f_lineno)
        return entries


def _name_of(node: Any, operation: _Operation) -> str:
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return str(node.name()).removesuffix("Backward") if is_custom else operation.name


def _memory(tensor: torch.Tensor) -> int:
    """A view, or an operation in place, has the origin of its base."""
    return own_numbers(tensor).untyped_storage().data_ptr()
