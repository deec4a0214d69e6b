"""A process group of the check's own, with a deadline.

The user's groups have none, and need every rank. This one can leave a bad rank out, and breaks without harm.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.health.requests import Meeting
from nbddp.rank.collectives import event_loops
from nbddp.rank.collectives.waiter_threads import WaiterThreads
from nbddp.train.world import own_device
from nbddp.wording import name_ranks

_POLL_S = 0.005
_waiter_threads = WaiterThreads()


@contextlib.contextmanager
def group_of(meeting: Meeting, rank: int) -> Iterator[dist.ProcessGroup]:
    timeout = timedelta(seconds=meeting.timeout_s)
    store = dist.PrefixStore(meeting.name, dist.TCPStore(*meeting.store, timeout=timeout))
    try:
        _await_members(store, meeting, rank, "arrive")
        with event_loops.unchanged, _formed(meeting, rank, store, timeout) as group:
            yield group
            _await_members(store, meeting, rank, "finish")  # closing sockets could cost a peer its last message
    except BaseException:
        with contextlib.suppress(RuntimeError):
            store.set("abandoned", "")
        raise


@contextlib.contextmanager
def _formed(meeting: Meeting, rank: int, store: dist.Store, timeout: timedelta) -> Iterator[dist.ProcessGroup]:
    # Where there is no default group, this one becomes it for a moment, and counts its members from 0.
    is_default = not dist.is_initialized()
    members = tuple(range(len(meeting.members))) if is_default else meeting.members
    own = members[meeting.members.index(rank)]
    group = _torch.create_unlisted_group(meeting.name, members, own, meeting.backend, store, timeout, None)
    _torch.list_group(group, meeting.name, members, meeting.backend, store)
    try:
        if "nccl" in meeting.backend:
            _connect_nccl(meeting.timeout_s, group)
        with _aborted_after(meeting.timeout_s, group) if "nccl" in meeting.backend else contextlib.nullcontext():
            yield group
    finally:
        _torch.unlist_group(group)
        if is_default:
            dist.group.WORLD = None


def _connect_nccl(timeout_s: float, group: dist.ProcessGroup) -> None:
    """NCCL connects at first use, and hangs there on a bad link. No abort ends that, so another thread does it."""

    def first_use() -> None:
        torch.cuda.set_device(device)
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(torch.zeros(1, device=device), group=group)

    device = own_device()
    blocking_call = _waiter_threads.start(first_use)
    if not blocking_call.is_done(timeout_s):
        threading.Thread(target=group.abort, name="nbddp-abort", daemon=True).start()
        raise dist.DistNetworkError(f"NCCL did not connect in {timeout_s:g} s")
    blocking_call.result()


@contextlib.contextmanager
def _aborted_after(timeout_s: float, group: dist.ProcessGroup) -> Iterator[None]:
    """gloo's operations time out by themselves. With NCCL's watchdog off, only an abort ends a wait."""
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        group.abort()

    timer = threading.Timer(timeout_s, expire)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if expired.is_set():  # whatever was computed or raised after the abort means nothing
            raise dist.DistNetworkError(f"NCCL's operations did not complete in {timeout_s:g} s")
        group.abort()  # unlike a shutdown, it does not wait for peers


def _await_members(store: dist.Store, meeting: Meeting, rank: int, verb: str) -> None:
    store.set(f"{verb}/{rank}", "")
    keys, deadline = {member: f"{verb}/{member}" for member in meeting.members}, time.monotonic() + meeting.timeout_s
    while not store.check(list(keys.values())):
        gives_up = time.monotonic() > deadline or store.check(["abandoned"])
        if gives_up and (late := [member for member, key in keys.items() if not store.check([key])]):
            raise dist.DistNetworkError(f"{name_ranks(late)} did not {verb}")
        time.sleep(_POLL_S * len(keys) ** 0.5)
