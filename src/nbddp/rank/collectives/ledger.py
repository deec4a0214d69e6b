"""The record of what this rank has issued, from which the notebook proves deadlocks."""

import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from nbddp import _python, _torch
from nbddp.protocol.rank import Channel, OnStream, Op, RankState, Tally
from nbddp.rank import frames

_RECENT_OPS = 32
_NOTHING = Tally(0, 0)
_new = tuple.__new__  # a named tuple's own constructor takes three times as long


class _Pending(NamedTuple):
    """An operation that the ``Ledger`` tracks until it completes, and the backward pass that issued it."""

    op: Op
    work: Any
    backward: int


def runs_in_its_wait(op: Op) -> bool:
    """gloo does the last part of these in ``wait``, ignores a timeout there, and never reports them complete."""
    return op.name.startswith("reduce_scatter")


class Ledger:
    """Records the operations that this rank has issued and is waiting for, so the supervisor can find deadlocks."""

    def __init__(self) -> None:
        self._writing = threading.RLock()
        self._tallies: dict[Channel, Tally] = {}
        self._recent: deque[Op] = deque(maxlen=_RECENT_OPS)
        self._pending: dict[int, _Pending] = {}
        self._unwaited: weakref.WeakKeyDictionary[Any, Op] = weakref.WeakKeyDictionary()
        """Those that run in their wait. That may be in C++ and unseen, so they stay only while others hold them."""
        self._started: weakref.WeakKeyDictionary[Any, Sequence[Op]] = weakref.WeakKeyDictionary()
        """NCCL's asynchronous operations. Their work holds their tensors, so it stays only while others hold it."""
        self._on_its_way: dict[int, Any] = {}
        """By thread. A forked worker would free what a ``threading.local`` holds, and abort as that calls CUDA."""
        self._threads: dict[threading.Thread, set[str]] = {}
        self._main_thread = threading.main_thread().ident
        self._waiting: Op | None = None
        self._backward = self._computed_backward = -1
        self._ops = 0
        self._serials = itertools.count(1)
        self._seen: object = None
        self._reported: object = None
        self.failed_groups: set[str] = set()
        self.on_issue: list[Callable[[Op], None]] = []

    def begin(self) -> None:
        with self._writing:
            self._recent.clear()

    def end(self) -> None:
        self._on_its_way.clear()

    def issued(self, channel: Channel) -> int:
        return self._tallies.get(channel, _NOTHING).issued

    def issue(
        self, channel: Channel, name: str, signature: str, root: int | None, site: str, on_stream: OnStream = ""
    ) -> Op:
        with self._writing:
            issued, digest = self._tallies.get(channel, _NOTHING)
            self._tallies[channel] = _new(Tally, (issued + 1, zlib.crc32(signature.encode(), digest)))
            op = _new(Op, (channel, issued + 1, name, signature, root, site, on_stream))
            self._recent.append(op)
            self._ops += 1
            if threading.get_ident() == self._main_thread:
                for groups in self._threads.values():
                    groups.discard(channel.group)
            # autograd's and gloo's threads work for the main one
            elif not isinstance(thread := threading.current_thread(), threading._DummyThread):
                self._threads.setdefault(thread, set()).add(channel.group)
        for listener in self.on_issue:
            listener(op)
        return op

    def track(self, op: Op, work: Any) -> None:
        """Remember an operation until it completes, so as to recognise a wait for it."""
        self._drop_completed()
        backward = _torch.current_backward()
        if runs_in_its_wait(op):
            self._on_its_way[threading.get_ident()] = work  # the caller does not have it yet
            with self._writing:
                self._unwaited[work] = op
            return
        if self._on_its_way:
            self._on_its_way.pop(threading.get_ident(), None)
        self._pending[id(work)] = _new(_Pending, (op, work, backward))
        if backward not in (-1, self._backward):
            self._backward = backward
            _torch.when_backward_has_computed(functools.partial(setattr, self, "_computed_backward", backward))

    def track_on_stream(self, ops: Sequence[Op], work: Any) -> None:
        self._on_its_way[threading.get_ident()] = work
        self._started[work] = ops

    def note_wait_on_stream(self, work: Any) -> bool:
        """Returns whether the work is NCCL's. A send may complete with no receiver, so a wait for it proves nothing."""
        ops = self._started.pop(work, None)
        if ops is None:
            return False
        self._on_its_way.pop(threading.get_ident(), None)
        with self._writing:
            self._recent.extend(op._replace(on_stream="awaits") for op in ops if op.name != "send")
            self._ops += 1
        return True

    def op_of(self, work: Any) -> Op | None:
        pending = self._pending.get(id(work))
        return pending.op if pending else self._unwaited.get(work)

    def work_that_backward_awaits(self) -> Any:
        op = None if self._waiting else self.waiting()
        return next((p.work for p in list(self._pending.values()) if p.op is op and p.backward != -1), None)

    def untrack(self, work: Any) -> None:
        """After a wait. A collective whose wait was abandoned stays, since its group must not be freed."""
        with self._writing:
            self._unwaited.pop(work, None)
        op = self.op_of(work)
        if op is not None and (op.channel.kind == "message" or work.is_completed()):
            self._pending.pop(id(work), None)

    @contextlib.contextmanager
    def waiting_for(self, op: Op) -> Iterator[None]:
        main = threading.current_thread() is threading.main_thread()
        if main:
            self._waiting = op
        try:
            yield
        except BaseException:
            self.failed_groups.add(op.channel.group)
            raise
        finally:
            if main:
                self._waiting = None

    def has_work_in_flight(self, groups: Collection[str]) -> bool:
        self._drop_completed()
        with self._writing:
            ops = [*(p.op for p in list(self._pending.values())), *self._unwaited.values()]
        return any(op.channel.group in groups and op.channel.kind == "collective" for op in ops)

    def forget(self, groups: Collection[str]) -> None:
        with self._writing:
            self._tallies = {c: tally for c, tally in self._tallies.items() if c.group not in groups}
            self._pending = {key: p for key, p in self._pending.items() if p.op.channel.group not in groups}
            for work in [work for work, op in self._unwaited.items() if op.channel.group in groups]:
                del self._unwaited[work]
            self._started.clear()
            self.failed_groups.difference_update(groups)
            self._recent.clear()

    def state(self, rest: RankState) -> RankState:
        """``rest``, with all that the ledger knows."""
        with self._writing:  # nothing can be issued between seeing the wait and copying the tallies
            self._threads = {thread: groups for thread, groups in self._threads.items() if thread.is_alive()}
            return dataclasses.replace(
                rest,
                serial=next(self._serials),
                tallies=dict(self._tallies),
                recent=tuple(self._recent),
                waiting=self.waiting(),
                site=frames.working_site(),
                failed_groups=frozenset(self.failed_groups),
                threaded_groups=frozenset().union(*self._threads.values()),
                groups_made=_torch.groups_made(),
            )

    def has_newly_stalled(self) -> bool:
        """Asked once a tick: true, once, when nothing has been issued or completed since the tick before."""
        now = self._ops, self.waiting()
        stalled = now == self._seen and now != self._reported and bool(self._recent)
        self._seen = now
        if stalled:
            self._reported = now
        return stalled

    def waiting(self) -> Op | None:
        self._drop_completed()
        if self._waiting is not None or not self._pending:
            return self._waiting
        frame = _python.main_frame()
        function = frame.f_code.co_name if frame else ""
        for pending in list(self._pending.values()):
            # Once backward has computed everything, all that DDP has left to do is wait for its buckets.
            in_last_backward = pending.backward == self._computed_backward == self._backward != -1
            if function == _torch.BACKWARD_FUNCTION and in_last_backward and pending.op.name == "all_reduce":
                return pending.op
        return None

    def _drop_completed(self) -> None:
        for key, pending in list(self._pending.items()):
            if pending.work.is_completed():
                self._pending.pop(key, None)
