"""Splitting each step's time by its use, at the points of the step boundary."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nbddp import _torch
from nbddp.protocol.timing import BACKWARD, BLOCKED, FORWARD, GARBAGE, OPTIMIZER, OTHER, USES, TimedStep
from nbddp.rank.timing.clocks import Clock, GpuClock, HostClock

WARM_UP_STEPS = 2
"""They compile, allocate and rebuild DDP's buckets."""
_GOLDEN = 0.6180339887498949
"""Its multiples keep to no period of the user's. A rank that times fewer steps times none that others skip."""
_MOST_LAPS = 2000
_MOST_STRETCHES = 8
_MOST_UNREAD = 64


@dataclass(slots=True)
class _Laps:
    """One step that is being timed. Each lap lies between two marks."""

    number: int
    marks: list[Any]
    uses: list[int] = field(default_factory=list)
    garbage_s: dict[int, float] = field(default_factory=dict)
    """By lap."""
    reductions: int = 0


class StepTimer:
    """The training thread tells it where each use begins. In a step that is not timed, each call returns at once."""

    def __init__(self, device: str) -> None:
        self._clock: Clock = HostClock() if device == "cpu" else GpuClock(device)
        self._thread, self._is_on_gpu = threading.get_ident(), device != "cpu"
        self._stream: torch.cuda.Stream | None = None
        self._timed: deque[TimedStep] = deque()
        self._unread: deque[_Laps] = deque(maxlen=_MOST_UNREAD)
        os.register_at_fork(after_in_child=self.discard_step)  # a loader's worker cannot call CUDA
        self.reset()

    def reset(self) -> None:
        self.laps: _Laps | None = None
        """Of the step under way, if it is timed."""
        self._unread.clear()
        self._timed.clear()
        self.use = self._gap = OTHER
        self.has_seen_forward = False
        self._passes = self._passes_per_update = self._reductions = 0
        self._reducing_pass, self._share = -1, 1.0
        self._collecting_since = self._ended_at = time.perf_counter()
        self.step_s = 0.0
        """By the host's clock, smoothed."""

    def discard_step(self) -> None:
        self.laps = None

    def leave_out(self, seconds: float) -> None:
        """The rank has been paused for so long."""
        self.laps, self._ended_at = None, self._ended_at + seconds

    def take(self) -> list[TimedStep]:
        """For any thread."""
        return [self._timed.popleft() for _ in range(len(self._timed))]

    # --- The points of a step

    def before_forward(self, _: Any) -> None:
        if self.laps and self.use != BACKWARD:  # else it is a checkpoint's second pass
            self.has_seen_forward = True
            self._switch(FORWARD)

    def before_backward(self, _: Any) -> None:
        if self.laps:
            self._switch(BACKWARD)

    def after_backward(self, _: Any) -> None:
        if self.laps:
            self._passes += 1
            # Clipping and unscaling are the optimizer's part. But with accumulation, another pass may come first.
            self._switch(OPTIMIZER if self._passes == self._passes_per_update else self._gap)

    def before_update(self, _optimizer: Any, _has_closure: bool) -> None:
        if laps := self.laps:
            if self.use != OPTIMIZER:
                self._switch(OPTIMIZER)
            laps.reductions = max(laps.reductions, self._reductions)
            self._passes_per_update, self._passes, self._reductions = self._passes or self._passes_per_update, 0, 0

    def after_update(self, _: Any) -> None:
        if self.laps:  # a decentralized model steps inside backward
            self._switch(self._gap if _torch.current_backward() == -1 else BACKWARD)

    def end_step(self, number: int) -> None:
        now = time.perf_counter()
        self.step_s += (now - self._ended_at - self.step_s) * (1 if number <= WARM_UP_STEPS + 1 else 0.25)
        self._ended_at = now
        if self.laps:
            self._close(self.laps)
        if self._unread:
            self.read_passed()
        if number < self._clock.first_steps or number * _GOLDEN % 1 < self._share:
            self._open(number + 1)

    def _close(self, laps: _Laps) -> None:
        self._switch(self._gap)
        if self.laps and laps.number > WARM_UP_STEPS:
            self._unread.append(laps)
        # A model with no wrapper does not tell of its forward pass, which is most of what comes before backward.
        self.laps, self._gap = None, OTHER if self.has_seen_forward else FORWARD
        self._share = self._clock.share(self.step_s, len(laps.marks))

    def _open(self, number: int) -> None:
        if self._is_training_thread() and (mark := self._clock.mark()) is not None:
            self.use, self.has_seen_forward, self._passes, self._reductions = self._gap, False, 0, 0
            self._stream = torch.cuda.current_stream() if self._is_on_gpu else None
            self.laps = _Laps(number, [mark])

    def during(self, use: int, call: Callable[..., Any], /, *args: Any) -> Any:
        """Stands around a call whose time has this use."""
        if not self.laps or self.use == use:
            return call(*args)
        before = self.use
        self._switch(use)
        try:
            return call(*args)
        finally:
            self._switch(before)

    def holding_up_stream(self, call: Callable[[], Any]) -> Any:
        """Stands around a call that puts the current stream behind a collective. FSDP2's own streams do not count."""
        is_timed = self.laps and torch.cuda.current_stream() == self._stream
        return self.during(BLOCKED, call) if is_timed else call()

    def wait_for_event(self, wait: Callable[..., None], stream: Any, event: Any) -> None:
        """Stands around a stream's wait for another, which inside the model is how FSDP2 awaits its collectives."""
        if self.laps and self.use in (FORWARD, BACKWARD) and self.has_seen_forward and stream == self._stream:
            self.during(BLOCKED, wait, stream, event)
        else:
            wait(stream, event)

    def on_collective(self, _: Any = None) -> None:
        """Once backward has computed everything, DDP waits for its buckets, in C++."""
        if self.laps and (backward := _torch.current_backward()) not in (-1, self._reducing_pass):
            self._reducing_pass, self._reductions = backward, self._reductions + 1
            _torch.when_backward_has_computed(self._on_computed)

    def _on_computed(self) -> None:
        self._switch(BLOCKED)

    def on_garbage_collection(self, phase: str, _: Any) -> None:
        """It may come between any two of this class's lines, so it makes no mark."""
        if (laps := self.laps) and threading.get_ident() == self._thread:
            now, lap = time.perf_counter(), len(laps.uses)
            if phase == "stop":
                laps.garbage_s[lap] = laps.garbage_s.get(lap, 0.0) + now - self._collecting_since
            self._collecting_since = now

    # --- Marks

    def _is_training_thread(self) -> bool:
        return threading.get_ident() == self._thread or (self._is_on_gpu and _torch.current_backward() != -1)

    def _switch(self, use: int) -> None:
        if not (laps := self.laps) or not self._is_training_thread():
            return
        if (mark := self._clock.mark()) is None or len(laps.marks) > _MOST_LAPS:
            self.laps = None
        else:
            laps.marks.append(mark)
            laps.uses.append(self.use)
            self.use = use

    def read_passed(self) -> None:
        """On the training thread, since another's question would spoil the capture of a CUDA graph."""
        while self._unread and (seconds := self._clock.read(self._unread[0].marks)) is not None:
            laps = self._unread.popleft()
            self._timed.append(TimedStep(laps.number, _stretches(laps, seconds), laps.reductions))


def _stretches(laps: _Laps, seconds: Sequence[float]) -> list[list[float]]:
    """Collectives that come one after another in the same part of the step end just one stretch."""
    stretches, part, blocked_in = [[0.0] * len(USES)], -1, None
    for lap, use in enumerate(laps.uses):
        if use == BLOCKED:
            blocked_in = part
        else:
            if blocked_in not in (None, use) and len(stretches) < _MOST_STRETCHES:
                stretches.append([0.0] * len(USES))
                blocked_in = None
            part = use
        garbage_s = min(laps.garbage_s.get(lap, 0.0), seconds[lap])
        stretches[-1][GARBAGE] += garbage_s
        stretches[-1][use] += seconds[lap] - garbage_s
    if len(stretches) > 1 and blocked_in is None:  # the ranks next meet in the following step
        stretches[0] = [first + last for first, last in zip(stretches[0], stretches.pop(), strict=True)]
    return stretches
