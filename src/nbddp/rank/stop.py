"""Bringing Stop to the user's code, at a point where that does no harm.

Ranks first catch up with each other's collectives, and then all raise ``KeyboardInterrupt`` at the next one: the
same point of the program, with nothing in flight. A rank that does not get there within the grace period is
interrupted by a signal, though never inside an optimizer's update or our own bookkeeping. Its peers are then freed by
a cut, which also reaches their code as ``KeyboardInterrupt``.

The user's handler may go on to use collectives, as ``nbddp.save`` does. At the first, the rank *parks* until all have
parked or ended, and the supervisor has formed the groups again and repaired the models.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NoReturn

from nbddp import _torch
from nbddp.features import Feature
from nbddp.protocol.rank import Channel
from nbddp.rank import frames, safe_points

_LONGEST_HOLD_S = 2.0
_PATIENCE_S = 0.3


class Stopper:
    """Raises ``KeyboardInterrupt`` in the user's code at a safe point, when the supervisor sends Stop."""

    def __init__(self, issued: Callable[[Channel], int]) -> None:
        self._issued = issued
        self._pid = os.getpid()
        self._task = -1
        self._stopped_task = -1
        self._armed = False
        self._released = threading.Event()
        self._targets: Mapping[Channel, int] = {}
        self._first_signal_at: float | None = None
        self._put_off = False
        self.gating = False
        """Whether ``at_collective`` has anything to do."""
        self.delivered = False
        self._may_park = self._has_raised = False
        self.before_raising: Callable[[], None] = lambda: None
        self.park: Callable[[], None] = lambda: None
        self._unraisable_hook = sys.unraisablehook
        sys.unraisablehook = self._on_unraisable
        signal.signal(signal.SIGINT, self._on_signal)

    def begin(self, task: int) -> None:
        self.delivered, self._put_off, self._first_signal_at, self._task = False, False, None, task
        self.gating, self._has_raised = self.gating and self._stopped_task == task, False

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        signal.signal(signal.SIGINT, self._on_signal)  # an earlier cell may have left a handler of its own
        self._armed = True
        try:
            yield
        finally:
            self._armed = self.gating = False
            signal.signal(signal.SIGINT, self._on_signal)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For a live task. A Stop of the training that comes meanwhile is delivered afterwards."""
        was_armed, self._armed = self._armed, False
        try:
            yield
        finally:
            self._armed = was_armed

    # --- The command thread

    def hold(self, task: int) -> None:
        self._released.clear()
        self._stopped_task, self.gating = task, True

    def stop(self, task: int, targets: Mapping[Channel, int], grace_s: float, may_park: bool = False) -> None:
        self._stopped_task, self._targets, self._may_park = task, targets, may_park
        if self._task == task and self._released.is_set():
            self.delivered, self.gating = False, True  # a further Stop: the code caught the first
        self._released.set()
        threading.Thread(target=self._signal, args=(task, grace_s), name="nbddp-stop", daemon=True).start()

    def _signal(self, task: int, grace_s: float) -> None:
        time.sleep(grace_s)
        pause_s, began = 0.002, time.monotonic()
        while self._task < task or (self._task == task and self.gating):
            if self._task == task and self._armed and not self.delivered:
                # A handler of the user's own gets one signal, as from a terminal.
                self.delivered = signal.getsignal(signal.SIGINT) != self._on_signal
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                if not self.delivered and time.monotonic() > began + _PATIENCE_S:
                    self._interrupt_backward_hook()
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.05, 0.05)

    def _interrupt_backward_hook(self) -> None:
        """On a GPU, hooks run on autograd's own thread, which gets no signals, while the main one waits in C++."""
        thread, frame = frames.backward_hook() or (0, None)
        if frame and not safe_points.is_updating(frame) and not safe_points.is_bookkeeping(frame):
            self.delivered = self._has_raised = True
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt))

    # --- The user's threads

    def at_collective(self) -> None:
        """Called before each collective is issued, while ``gating``."""
        if not self._is_stopping_this_thread():
            return
        self.before_clean_up()
        self._released.wait(_LONGEST_HOLD_S)
        caught_up = all(self._issued(channel) >= target for channel, target in self._targets.items())
        if caught_up and self._is_due() and not safe_points.is_updating(sys._getframe()):
            self._raise()

    def before_clean_up(self) -> None:
        """Called before anything that needs the other ranks."""
        if self._has_raised and self._may_park and self.delivered and self._is_stopping_this_thread():
            self._has_raised = False
            self.park()
            if self._is_due():  # the user has pressed Stop again
                self._raise()

    def raise_in_place_of_cut(self) -> None:
        """Called where a broken group is about to raise."""
        if self.gating and self._is_stopping_this_thread() and self._is_due():
            self._raise()

    def _is_stopping_this_thread(self) -> bool:
        is_main = threading.current_thread() is threading.main_thread()
        ours = is_main or (Feature.RECOVERY not in _torch.without and _torch.current_backward() != -1)
        return ours and self._armed and self._stopped_task == self._task

    def _is_due(self) -> bool:
        return not self.delivered and signal.getsignal(signal.SIGINT) == self._on_signal

    def _raise(self) -> NoReturn:
        self.before_raising()
        self.delivered = self._has_raised = True
        raise KeyboardInterrupt from None

    def after_output(self, caller: FrameType | None) -> None:
        """Called last by what the user's code calls to print or display.

        The signalling thread runs only when the main one lets go of the GIL. In a loop that prints, that is always
        inside our own code, where the signal is put off. So it is tried again here, as if it had come in the caller.
        """
        if self._put_off and threading.current_thread() is threading.main_thread():
            self._put_off = False
            self._on_signal(signal.SIGINT, caller)

    def between_steps(self) -> None:
        """A signal that was put off raises here, where it leaves a whole step behind."""
        if (
            self._put_off
            and self._armed
            and not self.delivered
            and threading.current_thread() is threading.main_thread()
        ):
            self._raise()

    def _on_signal(self, _signal: int, frame: FrameType | None) -> None:
        # A forked DataLoader worker inherits this handler, and should outlive the cell if it is persistent.
        if not self._armed or self.delivered or os.getpid() != self._pid or frame is None:
            return
        self._first_signal_at = self._first_signal_at or time.monotonic()
        patient = time.monotonic() - self._first_signal_at < _PATIENCE_S
        is_unsafe = safe_points.is_updating(frame) or safe_points.is_bookkeeping(frame)
        if is_unsafe or (patient and safe_points.is_delicate(frame)):
            self._put_off = True
            if not self.gating:  # the signal came from outside, so nobody will repeat it
                self.hold(self._task)
                self.stop(self._task, {}, 0)
            return
        safe_points.retire_torn_loaders(frame)
        self._raise()

    def _on_unraisable(self, unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt and self._armed:
            self.delivered = False  # it landed in a __del__, which swallowed it
        else:
            self._unraisable_hook(unraisable)
