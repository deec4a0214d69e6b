"""Waiting for gloo in a way that a cut can end.

A broken connection fails most operations at once. But gloo forgets a send that meets it, a receive that it catches in
mid-message, and a receive from any source. Which of these a cut will hit is chance, so every wait looks out for one.
"""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch

from nbddp.protocol.rank import Op
from nbddp.protocol.timing import BLOCKED
from nbddp.rank.collectives.groups import Groups
from nbddp.rank.collectives.ledger import Ledger, runs_in_its_wait
from nbddp.rank.collectives.waiter_threads import WaiterThreads
from nbddp.rank.nccl.backlog import Backlog
from nbddp.rank.timing.timer import StepTimer

_CUT_CHECK_S = 0.05
_CUT_CHECK = timedelta(seconds=_CUT_CHECK_S)


class Waits:
    """Wraps ``Work.wait``, so that the ledger knows what this rank waits for and a cut can end the wait."""

    def __init__(self, groups: Groups, ledger: Ledger, backlog: Backlog, timer: StepTimer) -> None:
        self._groups, self._ledger, self._backlog, self._timer = groups, ledger, backlog, timer
        self._waiter_threads = WaiterThreads()

    def wait(self, wait: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands around ``Work.wait``."""
        op = self._ledger.op_of(work)
        if op is None:
            if not self._ledger.note_wait_on_stream(work):
                return wait(work, *args, **kwargs)
            self._backlog.queued += 1
            # Only a barrier's, or one with a timeout, holds up the host.
            result = self._timer.holding_up_stream(lambda: wait(work, *args, **kwargs))
            self._backlog.refuse_if_spoiled()
            return result

        def whole_wait() -> Any:
            try:
                return wait(work, *args, **kwargs)
            finally:
                self._ledger.untrack(work)

        with self._ledger.waiting_for(op), self._as_stop():
            if op.channel.kind == "message":  # a wait that timed out would close its connection
                if not (args or kwargs) and (group := self._groups.by_name.get(op.channel.group)):
                    # Whatever is set later, gloo gives messages the short timeout with which we form a group again.
                    args = (timedelta(seconds=group.spec.timeout_s),)
                return self._timer.during(BLOCKED, self.aside, op, whole_wait)
            if args or kwargs or runs_in_its_wait(op):
                return self._timer.during(BLOCKED, self.aside, op, in_this_threads_modes(whole_wait))
            return self._timer.during(BLOCKED, self._in_turns, op, wait, work)

    @contextlib.contextmanager
    def _as_stop(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self._groups.on_refusal()
            raise

    def aside(self, op: Op, wait: Callable[[], Any]) -> Any:
        """Another thread waits, and after a cut the wait is left to it."""
        blocking_call = self._waiter_threads.start(wait)
        while not blocking_call.is_done(_CUT_CHECK_S):
            self._groups.refuse_if_cut(op.channel.group)
        return blocking_call.result()

    def _in_turns(self, op: Op, wait: Callable[..., Any], work: Any) -> Any:
        try:
            while not work.is_completed():
                try:
                    return wait(work, _CUT_CHECK)
                except RuntimeError as error:
                    if "Operation timed out" not in str(error):
                        raise
                self._groups.refuse_if_cut(op.channel.group)
            return wait(work)
        finally:
            self._ledger.untrack(work)


def in_this_threads_modes(wait: Callable[[], Any]) -> Callable[[], Any]:
    """A wait may write the output, and it orders the current stream after the operation."""
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def wait_elsewhere() -> Any:
        if stream is not None:
            torch.cuda.set_stream(stream)
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            return wait()

    return wait_elsewhere
