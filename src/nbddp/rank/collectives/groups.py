"""This rank's process groups: forming them, cutting them, and forming them again.

The user's ``ProcessGroup`` objects stay the same for good. Behind each stands the group that now does its work.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar, cast
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from nbddp import _python, _torch
from nbddp.errors import UsageError
from nbddp.protocol.rank import NO_DEADLINE_S, Channel, GroupSpec, RankSpec, Reform
from nbddp.rank import frames
from nbddp.rank.collectives import sockets
from nbddp.rank.collectives.ledger import Ledger
from nbddp.rank.collectives.patience import Patience
from nbddp.rank.collectives.waiter_threads import WaiterThreads
from nbddp.rank.nccl.aborting import Aborter
from nbddp.rank.reporting.failures import Released
from nbddp.train import aborts

if TYPE_CHECKING:
    from nbddp.rank.live.twins import Twins

T = TypeVar("T")
NO_DEADLINE = timedelta(seconds=NO_DEADLINE_S)
_FORMING_TIMEOUT = timedelta(seconds=20)
_ABORT_S = 5.0
_BACKWARD_POLL_S = 0.02
_QUIET_POLL_S = 0.005
_DEFAULT_PREFIX = "default_pg"


@dataclass
class Group:
    """The process group that now works behind one of the user's, with what ``Groups`` needs to cut and replace it."""

    spec: GroupSpec
    working: dist.ProcessGroup
    connections: set[sockets.Connection]
    options: Any = None
    generation: int = 0
    connected: set[str] = field(default_factory=set)
    """NCCL connects at first use."""
    aborting: threading.Thread | None = None
    replaced: threading.Event = field(default_factory=threading.Event)
    timeout_s: float = NO_DEADLINE_S
    """The user's, on NCCL."""
    boxed: Any = field(init=False)
    nccl: Any = field(init=False)
    """Its NCCL backend, if it has one."""
    gloo: Any = field(init=False)
    """Its backend, if that is gloo alone."""
    channel: Channel = field(init=False)
    gpu_channel: Channel = field(init=False)
    """A group with two backends keeps two sequences."""

    def __post_init__(self) -> None:
        self.boxed = self.working.boxed()
        self.channel = Channel("collective", self.spec.name, self.spec.members)
        self.gpu_channel = self.channel._replace(tag=int(self.spec.backend != "nccl"))
        self.nccl = _torch.nccl_backend(self.working) if "nccl" in self.spec.backend else None
        self.gloo = _torch.cpu_backend(self.working) if self.spec.backend == "gloo" else None


class Groups:
    """Owns this rank's process groups, and cuts them and forms them again when ``Worker`` is told to."""

    def __init__(self, spec: RankSpec, ledger: Ledger) -> None:
        self._spec, self._ledger, self.rank = spec, ledger, spec.rank
        self.store = _open_store(spec.store_url)
        self._forming: set[str] = set()
        self._abandoned: list[Group] = []
        self._aborter, self._waiter_threads = Aborter(), WaiterThreads()
        self.by_name: dict[str, Group] = {}
        self.cut_names: set[str] = set()
        """The groups that refuse new operations."""
        self._broken: set[str] = set()
        """Those of them whose connections have been broken, too."""
        self.has_broken_backward = False
        self.on_refusal: Callable[[], None] = lambda: None
        self.twins: Twins | None = None

    @contextlib.contextmanager
    def diverted(self, twins: "Twins") -> Iterator[None]:
        self.twins = twins
        try:
            yield
        finally:
            self.twins = None

    def is_diverted(self) -> bool:
        """Whether this thread is in a live task. The training's own threads go on as ever."""
        return bool(self.twins) and (
            threading.current_thread() is threading.main_thread() or _torch.current_backward() != -1
        )

    def join(self, init_process_group: Callable[..., None]) -> None:
        spec, store = self._spec, dist.PrefixStore(_DEFAULT_PREFIX, self.store)
        init_process_group(spec.backend, store=store, rank=spec.rank, world_size=spec.world_size)
        if "nccl" in spec.backend:
            self._connect_nccl()

    def _connect_nccl(self) -> None:
        """It would at first use. But a failure belongs to our own work, and the user's next cell may leave no room."""
        dist.all_reduce(torch.zeros(1, device=self._spec.device))
        torch.cuda.synchronize()

    def working(self, group: dist.ProcessGroup) -> dist.ProcessGroup:
        known = self.by_name.get(group.group_name)
        return known.working if known else group

    def issued(self, name: str) -> int:
        """How many collectives this rank has issued in a group since that was last formed."""
        if (group := self.by_name.get(name)) is None:
            return 0
        on_gpu = self._ledger.issued(group.gpu_channel) if group.nccl and group.gpu_channel.tag else 0
        return self._ledger.issued(group.channel) + on_gpu

    def set_timeout(self, handle: dist.ProcessGroup, timeout: timedelta) -> None:
        if group := self.by_name.get(handle.group_name):
            _set_timeout(group, timeout)
        else:
            _torch.set_timeout(handle, timeout)

    def timeouts_s(self) -> dict[str, float]:
        return {name: group.timeout_s for name, group in list(self.by_name.items()) if group.timeout_s < NO_DEADLINE_S}

    def destroy(self, destroy: Callable[..., None], handle: dist.ProcessGroup) -> None:
        """Stands around the end of a group of the user's. Dropping the one behind it would abort what it has queued."""
        group = self.by_name.get(getattr(handle, "group_name", ""))
        if group and group.nccl:
            torch.cuda.current_stream().synchronize()  # unlike the shutdown's own wait, a cut can end this one
            self.refuse_if_cut(group.spec.name)
            if group.working is not handle:
                group.working.shutdown()
        destroy(handle)

    def specs(self) -> tuple[GroupSpec, ...]:
        self.drop_destroyed()
        return tuple(group.spec for group in self.by_name.values())

    def drop_destroyed(self) -> None:
        for name in [name for name in self.by_name if name not in _torch.listed_groups()]:
            del self.by_name[name]

    def meet(self, name: str, key: str, members: Sequence[int]) -> None:
        """Wait for all members, in a way that a cut can end. torch's own waits for them cannot be ended."""
        self.store.set(f"meet/{key}/{self._spec.rank}", "")
        keys, pause_s = [f"meet/{key}/{member}" for member in members], 0.0005
        while not self.store.check(keys):
            self.refuse_if_cut(name)
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.5, 0.05)

    def refuse_if_cut(self, name: str) -> None:
        if name in self.cut_names:
            self.on_refusal()
            raise Released("This process group is broken. If this error returns, %ddp_restart starts afresh.")

    def seal(self, names: Iterable[str] | None) -> bool:
        """Refuse new operations in these groups. Returns whether this rank is in one that uses NCCL."""
        names = [*self.by_name, *self._forming] if names is None else list(names)
        self.cut_names.update(names)
        self._ledger.failed_groups.update(names)
        return any(group.nccl for name, group in list(self.by_name.items()) if name in names)

    def cut(self, names: Iterable[str] | None) -> None:
        """Make every operation in these groups raise, now and until they are formed again. For any thread."""
        self.seal(names)
        for name in self.cut_names - self._broken:
            self._broken.add(name)
            if group := self.by_name.get(name):
                sockets.cut(group.connections)
                if group.connections and not group.replaced.is_set():
                    threading.Thread(target=self._free_backward, args=(group,), name="nbddp-cut", daemon=True).start()
                if group.nccl:
                    group.aborting = self._aborter.start(group.working)

    def _free_backward(self, group: Group) -> None:
        """gloo may have forgotten a bucket (see ``waits``), and DDP waits for it in C++. So end its future."""
        work: Any = None
        ended, patience = None, Patience()
        while not group.replaced.wait(_BACKWARD_POLL_S) and group.spec.name in self.cut_names:
            last, work = work, self._ledger.work_that_backward_awaits()
            op = self._ledger.op_of(work) if work is not None and work is last and work is not ended else None
            if op is None or op.channel.group != group.spec.name:
                patience = Patience()
            elif patience.has_run_out(_BACKWARD_POLL_S):
                self.has_broken_backward, ended = True, work
                work.get_future().set_result([torch.empty(0)])  # DDP raises, since no bucket fits in this

    def reform(self, order: Reform) -> None:
        names = {spec.name for spec in order.groups} | order.forget
        for name in names & self.by_name.keys():
            self.by_name[name].replaced.set()
        self.cut(names)
        self._await_quiet(names)
        aborts.announce(False)
        if any("nccl" in spec.backend for spec in order.groups):
            torch.cuda.empty_cache()  # NCCL allocates outside torch's cache, which may hold everything by now
        self._ledger.forget(names)
        self.cut_names -= names
        self._broken -= names
        for name in order.forget & self.by_name.keys():
            _torch.unlist_group(_torch.listed_groups()[name])
            del self.by_name[name]
        self._forming |= names
        try:
            for spec in order.groups:
                if self._spec.rank in spec.members:
                    self._form_again(spec, order.generation)
            if "nccl" in self._spec.backend and dist.group.WORLD and dist.group.WORLD.group_name in names:
                self._connect_nccl()
        except BaseException:
            self.cut(names)
            raise
        finally:
            self._forming -= names

    def _await_quiet(self, names: set[str]) -> None:
        """Operations of the old groups must not write into tensors once training has gone on."""
        groups = [group for name, group in self.by_name.items() if name in names]
        for group in groups:
            if group.aborting:
                group.aborting.join(_ABORT_S)
                if group.aborting.is_alive():  # its kernels have ended, but something that we cannot see holds it
                    self._abandoned.append(group)
        if any(group.nccl for group in groups):
            torch.cuda.synchronize()
        patience = Patience()
        while self._ledger.has_work_in_flight(names):
            if patience.has_run_out(_QUIET_POLL_S):
                # What is left, gloo has forgotten, and it will never move again. Freeing its group would wait for it.
                self._abandoned += groups
                break
            time.sleep(_QUIET_POLL_S)
        for group in groups:
            sockets.stop_spinning(group.connections)

    def _form_again(self, spec: GroupSpec, generation: int) -> None:
        key, old = f"{spec.name}#{generation}", self.by_name.get(spec.name)
        options = old.options if old else None
        self.meet(spec.name, key, spec.members)
        working, connections = self._connect(key, spec, lambda: self._create_in_time(key, spec, options))
        group = self.by_name[spec.name] = Group(spec, working, connections, options, generation)
        _set_timeout(group, timedelta(seconds=spec.timeout_s))
        if old is None:  # this rank is a replacement
            store = dist.PrefixStore(f"{spec.name}/", self._parent_store())
            _torch.list_group(working, spec.name, spec.members, spec.backend, store)
        else:
            # The group's own handle must go last: only it lets go of the GIL while gloo's threads end.
            old.boxed = old.nccl = None

    def _create_in_time(self, key: str, spec: GroupSpec, options: Any) -> dist.ProcessGroup:
        def create(store: dist.Store, timeout: timedelta) -> dist.ProcessGroup:
            return _torch.create_unlisted_group(key, spec.members, self.rank, spec.backend, store, timeout, options)

        if _torch.CAN_CHANGE_GLOOS_TIMEOUT or "gloo" not in spec.backend:
            return create(self.store, _FORMING_TIMEOUT)
        # The group would keep our deadline. So another thread forms it, with a store that it may hold for good.
        own_store = cast(Any, self.store).clone()
        forming = self._waiter_threads.start(lambda: create(own_store, timedelta(seconds=spec.timeout_s)))
        if not forming.is_done(_FORMING_TIMEOUT.total_seconds()):
            raise TimeoutError(f"The other ranks did not connect in {_FORMING_TIMEOUT.total_seconds():g} s.")
        return cast(dist.ProcessGroup, forming.result())

    def _parent_store(self) -> dist.Store:
        if dist.is_initialized():
            return _torch.default_store()
        return dist.PrefixStore(_DEFAULT_PREFIX, self.store)

    def create(
        self,
        create: Callable[[], Any],
        name: str,
        members: Sequence[int],
        backend: str,
        timeout: timedelta,
        options: Any,
    ) -> Any:
        """Stands around torch's making of any group, and returns what that does."""
        if self.is_diverted():
            raise UsageError("A live cell cannot make a process group, or a device mesh. Make it before the run.")
        if self._spec.rank not in members or "fake" in backend:
            return create()
        if len(members) == self._spec.world_size and list(members) == sorted(members):
            members = range(len(members))
        spec = GroupSpec(name, members, str(backend), timeout.total_seconds())
        site = frames.users_site(_python.main_frame())
        op = self._ledger.issue(Channel("formation", name, members), "new_group", "", None, site)
        self._forming.add(name)
        try:
            with self._ledger.waiting_for(op):
                if backend != "nccl":
                    self.meet(name, name, members)
                (group, store), connections = self._connect(name, spec, create)
        finally:
            self._forming.discard(name)
        if group.group_name == name:  # else torch has handed out a group that it already had
            self.by_name[name] = Group(spec, group, connections, options)
            _set_timeout(self.by_name[name], timeout)
        return group, store

    def _connect(self, key: str, spec: GroupSpec, create: Callable[[], T]) -> tuple[T, set[sockets.Connection]]:
        """Create a group, and learn which connections are its own: new ones whose other end is a member's."""
        if spec.backend == "nccl":
            return create(), set()
        before = sockets.connections()
        created = create()
        new = sockets.connections() - before
        self.store.set(f"addresses/{key}/{self._spec.rank}", " ".join(c.own_address for c in new))
        self.meet(spec.name, f"addresses/{key}", spec.members)
        theirs = b" ".join(self.store.get(f"addresses/{key}/{member}") for member in spec.members).decode().split()
        return created, {connection for connection in new if connection.peer_address in theirs}


def _set_timeout(group: Group, timeout: timedelta) -> None:
    """NCCL's is left to the notebook. torch's watchdog, which may not end the process, would only print a stack."""
    _torch.set_timeout(group.working, timeout)
    if group.nccl:
        _torch.set_nccl_timeout(group.working, NO_DEADLINE)
        group.timeout_s = timeout.total_seconds()


def _lasting_name(path: str) -> str:
    """torch opens the file anew each time, and waits for ever if a cleaner has taken it. Linux can name an open one."""
    return f"/proc/self/fd/{os.open(path, os.O_RDWR)}" if sys.platform == "linux" else path


def _open_store(url: str) -> dist.Store:
    if url.startswith("file://"):
        store: dist.Store = dist.FileStore(_lasting_name(url.removeprefix("file://")))
    else:
        address = urlsplit(url)
        store = dist.TCPStore(str(address.hostname), int(address.port or 0), timeout=_FORMING_TIMEOUT)
    store.set_timeout(NO_DEADLINE)
    return store
