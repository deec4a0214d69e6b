"""What the timing of steps needs to see besides the step boundary: loaders, DDP's hooks, streams and the collector."""

import functools
import gc
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.features import Feature
from nbddp.protocol.timing import BLOCKED, DATA
from nbddp.rank.patches.wrapping import around
from nbddp.rank.safe_points import calls_users_code
from nbddp.rank.timing.timer import StepTimer


def time_steps(timer: StepTimer, is_on_gpu: bool) -> None:
    for function in filter(inspect.isfunction, vars(StepTimer).values()):
        is_around_others = function in (StepTimer.during, StepTimer.holding_up_stream, StepTimer.wait_for_event)
        (_torch.never_compiled if is_around_others else _torch.nothing_compiled_below)(function)
    calls_users_code(StepTimer.during)

    is_compiling = torch.compiler.is_dynamo_compiling

    def loading(original: Callable[..., Any], /, *args: Any) -> Any:
        return original(*args) if is_compiling() or not timer.laps else timer.during(DATA, original, *args)

    def register(original: Callable[..., None], reducer: Any, state: Any, hook: Callable[..., Any]) -> None:
        def timed(*args: Any) -> Any:
            timer.on_collective()
            return timer.during(BLOCKED, hook, *args)

        original(reducer, state, _torch.never_compiled(functools.wraps(hook)(timed)))

    gc.callbacks.append(timer.on_garbage_collection)
    around(dist, _torch.COMM_HOOK_REGISTRATION, register)
    if Feature.TIMING_LOADERS not in _torch.without:
        around(_torch.loader_iterator_class(), "__next__", loading)
    around(torch.utils.data.DataLoader, "__iter__", loading)  # which starts the workers
    if is_on_gpu:
        around(torch.cuda.Stream, "wait_event", timer.wait_for_event)
