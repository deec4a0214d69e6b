"""``%%ddp --stop-on-nan``: putting a ``NanGuard`` in the way of every step. It is in place for that one cell."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbddp import _torch
from nbddp.rank.boundary import StepBoundary
from nbddp.rank.collectives.interceptor import Interceptor
from nbddp.rank.nans.calls import Call, keep_gradient
from nbddp.rank.nans.guard import NanGuard
from nbddp.rank.patches.wrapping import replace
from nbddp.rank.reporting.failures import NotFinite


@contextlib.contextmanager
def stopping_on_nan(guard: NanGuard, boundary: StepBoundary, interceptor: Interceptor) -> Iterator[None]:
    before_call = _torch.nothing_compiled_below(guard.before_call)
    watch = _torch.nothing_compiled_below(Call.watch)
    _torch.nothing_compiled_below(keep_gradient)
    original, is_compiling = nn.Module.__call__, torch.compiler.is_dynamo_compiling

    @_torch.never_compiled
    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or guard.is_in_model:
            return original(module, *args, **kwargs)
        if guard.is_replaying:
            is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
            return module.module(*args, **kwargs) if is_ddp else original(module, *args, **kwargs)  # type: ignore[operator]
        if threading.get_ident() != guard.main_thread:
            return original(module, *args, **kwargs)
        call, guard.is_in_model = before_call(module, args, kwargs), True
        try:
            output = original(module, *args, **kwargs)
        finally:
            guard.is_in_model = False
        if call is not None:
            watch(call, output)
        return output

    listeners: list[tuple[list[Any], Any]] = [
        (boundary.before_backward, guard.before_backward),
        (boundary.after_backward, guard.after_backward),
        (boundary.after_update, guard.after_update),
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(replace(nn.Module, "__call__", call_module))
        boundary.before_update.insert(0, guard.before_update)  # recovery would take a later error for a torn update
        stack.callback(boundary.before_update.remove, guard.before_update)
        for point, listener in listeners:
            point.append(listener)
            stack.callback(point.remove, listener)
        interceptor.on_operands = guard.before_reduction
        stack.callback(setattr, interceptor, "on_operands", None)
        try:
            yield
        except BaseException as error:
            if guard.halted_at() is not None and not isinstance(error, NotFinite):
                guard.after_release()
            raise
    if not guard.passes:
        print("--stop-on-nan: this cell ran no backward pass, so nothing was checked.", file=sys.stderr)
