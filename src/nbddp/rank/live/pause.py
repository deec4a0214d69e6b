"""Holding the training loop between two steps, for as long as the supervisor has live tasks for it."""

import contextlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import IPython.core
import torch

from nbddp import _torch
from nbddp.protocol import rank as p
from nbddp.rank import frames, safe_points
from nbddp.rank.steps import Steps

_STOP_SIGNAL = signal.SIGVTALRM
"""Not SIGINT, which is for the training: a ``Job`` would take it as the order to save and end."""
_POLL_S = 0.005
_LOADERS, _SHELL = frames.folders_of(torch.utils.data), frames.folders_of(IPython.core)
_ENTRANCES = (
    "checkpoint",
    "_ForwardRedirection.__call__",
    "_FabricModule._redirection_through_forward.<locals>.call_forward_module",
)
"""These of torch's, Lightning's and Fabric's prepare for just one call of a model, which a live cell would use up."""


@dataclass
class Request:
    """One ``Pause``, until its ``Proceed``."""

    id: int
    step: int
    tasks: queue.SimpleQueue[p.Task | None] = field(default_factory=queue.SimpleQueue)
    sees_no_call: bool = False
    """A whole step has called no module."""


class Pauser:
    """The command thread asks, and the main thread stops. ``visit`` does the tasks that it is given meanwhile."""

    def __init__(self, steps: Steps, report: Callable[[], None]) -> None:
        self._steps, self._report = steps, report
        self.visit: Callable[[Request, Iterator[p.Task]], None]
        self._request: Request | None = None
        self._is_armed = self._is_in_task = self._is_stop_due = False
        self._pid = os.getpid()
        self.paused_for = 0
        self._hold = _torch.hidden_from_dynamo(self._hold_here)
        for function in (Pauser.at_end_of_step, Pauser._on_call):
            _torch.nothing_compiled_below(function)
        os.register_at_fork(after_in_child=self._disarm)

    # --- The command thread

    def ask(self, order: p.Pause) -> None:
        if self._request and self._request.id == order.id:
            self._request.step = order.step
        else:
            self._request = Request(order.id, order.step)

    def give(self, task: p.Task) -> None:
        if self._request:
            self._request.tasks.put(task)

    def proceed(self) -> None:
        request, self._request = self._request, None
        if request:
            request.tasks.put(None)
        if self.paused_for and not self._is_stop_due:
            self._is_stop_due = True
            threading.Thread(target=self._signal, name="nbddp-stop", daemon=True).start()

    def _signal(self) -> None:
        while self._is_stop_due and self.paused_for:
            if self._is_in_task:
                signal.pthread_kill(threading.main_thread().ident or 0, _STOP_SIGNAL)
            time.sleep(_POLL_S)
        self._is_stop_due = False

    # --- The main thread

    def at_end_of_step(self, done: int) -> None:
        """Scheduler, scaler and EMA have yet to catch up, so watch for the next call of a model."""
        request = self._request
        if request is None or self.paused_for or threading.current_thread() is not threading.main_thread():
            return
        request.sees_no_call |= self._is_armed
        if done < request.step:
            return
        if request.sees_no_call or sys.getprofile():  # the second is the user's profiler
            self._disarm()
            self._hold(request, is_idle=False)
        else:
            self._is_armed = True
            sys.setprofile(self._on_call)

    def when_idle(self, order: p.Pause) -> None:
        """A rank that has no part in the run, or has finished its part, takes part all the same."""
        self._disarm()
        if (request := self._request) and request.id == order.id:
            self._hold(request, is_idle=True)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> None:
        request = self._request
        if request is None:
            self._disarm()
        elif event == "call" and _is_an_entrance(frame.f_code) and _begins_a_step(frame):
            self._disarm()
            if self._steps.done >= request.step:
                sys.call_tracing(self._hold, (request, False))  # or a debugger would not work in the live cell

    def _disarm(self) -> None:
        if self._is_armed:
            self._is_armed = False
            sys.setprofile(None)

    def _hold_here(self, request: Request, is_idle: bool) -> None:
        if _torch.is_capturing():
            return
        self._is_stop_due, self.paused_for = False, request.id
        try:
            self.visit(request, self._tasks(request, is_idle))
        finally:
            self.paused_for = 0

    def _tasks(self, request: Request, is_idle: bool) -> Iterator[p.Task]:
        """The wait is for the other ranks' code. The supervisor has the deadline."""
        self._report()
        while is_idle or self._steps.done >= request.step:
            try:
                task = request.tasks.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            if task is None:
                return
            yield task

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        previous = signal.signal(_STOP_SIGNAL, self._on_signal)
        self._is_in_task = True
        try:
            yield
        finally:
            self._is_in_task = False
            if previous is not signal.SIG_DFL:  # with which one that is still on its way would end the process
                signal.signal(_STOP_SIGNAL, previous)

    def raise_if_stopped(self) -> None:
        """For our own code in which a live task waits or prints, where the signal is put off."""
        if self._is_stop_due and self._is_in_task and threading.current_thread() is threading.main_thread():
            self._is_stop_due = False
            raise KeyboardInterrupt

    def _on_signal(self, _signal: int, frame: FrameType | None) -> None:
        if frame is None or os.getpid() != self._pid or frame.f_code.co_filename.startswith(_SHELL):
            return
        if not (safe_points.is_bookkeeping(frame) or safe_points.is_tidying(frame)):
            self.raise_if_stopped()


def _is_an_entrance(code: CodeType) -> bool:
    is_libraries = code.co_qualname in _ENTRANCES and not frames.is_users(code.co_filename)
    return is_libraries or _torch.is_module_call(code) or _torch.is_optimizer_step(code)


def _begins_a_step(call: FrameType) -> bool:
    """Not so a loss function's call, a transform's or an evaluation's. An optimizer's does if it has a closure."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or _torch.current_backward() != -1:
        return False
    callers = (frame.f_code for frame in frames.outwards(call.f_back))
    if any(code.co_filename.startswith(_LOADERS) or _torch.is_optimizer_step(code) for code in callers):
        return False
    own = call.f_locals
    if _torch.is_optimizer_step(call.f_code):
        return any(map(callable, [*own["args"][1:], *own["kwargs"].values()]))
    module = own.get("self")
    return not isinstance(module, torch.nn.Module) or next(module.parameters(), None) is not None
