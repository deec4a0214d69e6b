"""What a script does once in its process: forming and destroying its group, and choosing how it starts workers."""

import contextlib
import inspect
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nbddp.errors import UsageError
from nbddp.protocol.rank import RankSpec
from nbddp.rank import frames
from nbddp.rank.collectives.groups import NO_DEADLINE, Groups
from nbddp.rank.patches.wrapping import around, replace
from nbddp.train import sink


class AdoptedGroup:
    """Makes ``init_process_group`` adopt the running group, and ``destroy_process_group`` leave it whole."""

    def __init__(self) -> None:
        self._pid, self._is_in_script = os.getpid(), False
        self._hidden: dist.ProcessGroup | None = None
        self.destroy_for_good = dist.destroy_process_group
        for name, wrapper in [("init_process_group", self._init), ("destroy_process_group", self._destroy)]:
            around(dist, name, wrapper)
            setattr(dist.distributed_c10d, name, getattr(dist, name))

    @contextlib.contextmanager
    def in_script(self) -> Iterator[None]:
        """Inside, a group that has been destroyed seems gone: code that asks then knows itself to be alone."""
        was_in_script, self._is_in_script = self._is_in_script, True
        try:
            yield
        finally:
            self._is_in_script = was_in_script
            if not was_in_script:
                self.show()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For a live cell or a recovery, which come in the middle of a script and need the group."""
        was_hidden, was_in_script, self._is_in_script = self._hidden is not None, self._is_in_script, False
        self.show()
        try:
            yield
        finally:
            self._is_in_script = was_in_script
            if was_hidden:
                self._hide()

    def show(self) -> None:
        if self._hidden is not None:
            dist.group.WORLD, self._hidden = self._hidden, None

    def set_timeout(self, timeout: timedelta) -> None:
        """Of the default group, where that can be changed."""

    def _hide(self) -> None:
        if self._hidden is None:
            self._hidden, dist.group.WORLD = dist.group.WORLD, None

    def _check(self, request: Mapping[str, Any]) -> None:
        """Raise if the running group is not what these arguments ask for."""

    def _destroy_other(self, destroy: Callable[..., None], group: dist.ProcessGroup) -> None:
        destroy(group)

    def _init(self, init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if os.getpid() != self._pid:
            raise UsageError(
                "This process was forked from a rank. The ranks are running already, so call your function directly."
            )
        request = inspect.signature(init).bind(*args, **kwargs).arguments
        self._check(request)
        self.show()
        self.set_timeout(request.get("timeout") or NO_DEADLINE)

    def _destroy(self, destroy: Callable[..., None], /, group: dist.ProcessGroup | None = None) -> None:
        if group is not None and group is not dist.group.WORLD and group is not self._hidden:
            self._destroy_other(destroy, group)
            return
        self.set_timeout(NO_DEADLINE)
        if self._is_in_script:
            self._hide()


class RanksGroup(AdoptedGroup):
    """The same on a cluster's rank, where ``Groups`` owns the groups."""

    def __init__(self, spec: RankSpec, groups: Groups) -> None:
        super().__init__()
        self._spec, self._groups = spec, groups

    def set_timeout(self, timeout: timedelta) -> None:
        if dist.group.WORLD is not None:
            self._groups.set_timeout(dist.group.WORLD, timeout)

    def _destroy_other(self, destroy: Callable[..., None], group: dist.ProcessGroup) -> None:
        self._groups.destroy(destroy, group)

    def _check(self, request: Mapping[str, Any]) -> None:
        spec, call = self._spec, "init_process_group"
        backend, world_size, rank = request.get("backend"), request.get("world_size", -1), request.get("rank", -1)
        if world_size not in (-1, spec.world_size):
            raise UsageError(
                f"{call}(world_size={world_size}): this cluster has {spec.world_size} ranks. "
                f"Leave world_size out, or %ddp_restart --nprocs {world_size}"
            )
        if rank not in (-1, spec.rank):
            raise UsageError(f"{call}(rank={rank}) was called on rank {spec.rank}. Leave rank out, or pass rank=rank.")
        wanted = {part.rpartition(":")[2] for part in str(backend or "").lower().split(",")} - {"", "undefined"}
        if wanted <= {part.rpartition(":")[2] for part in spec.backend.split(",")}:
            return
        if "nccl" in wanted and spec.device == "cpu":
            raise UsageError(f"{call}({backend!r}): NCCL needs GPUs, and these ranks are on the CPU. Use 'gloo'.")
        raise UsageError(
            f"{call}({backend!r}): this cluster's backend is {spec.backend}. "
            f"Leave the backend out, or %ddp_restart --backend {backend}"
        )


class OnceOnlyCalls:
    """Lets each cell and each script make the calls that a process may make only once."""

    def __init__(self) -> None:
        self._has_chosen_method = False
        around(multiprocessing, "set_start_method", self._set_start_method)
        replace(torch.multiprocessing, "set_start_method", multiprocessing.set_start_method)
        around(torch, "set_num_interop_threads", _set_interop_threads)

    def begin(self) -> None:
        self._has_chosen_method = False

    def _set_start_method(self, original: Callable[..., None], /, method: str | None, force: bool = False) -> None:
        """A library calls this under ``try``, so as not to overrule the user. Its call still fails."""
        caller = next(f for f in frames.outwards(sys._getframe()) if not frames.is_machinery(f.f_code.co_filename))
        is_first = frames.is_users(caller.f_code.co_filename) and not self._has_chosen_method
        self._has_chosen_method |= is_first
        original(method, force=force or is_first)


def _set_interop_threads(original: Callable[[int], None], threads: int, /) -> None:
    if threads == (running := torch.get_num_interop_threads()):
        return
    try:
        original(threads)
    except RuntimeError:
        if threads < 1:
            raise
        sink.notify(f"torch cannot change its {running} inter-op threads any more. After %ddp_restart it can, once.")
