"""Letting a script's own ``init_process_group`` and ``destroy_process_group`` adopt the running group."""

import inspect
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbddp.errors import UsageError
from nbddp.protocol.rank import RankSpec
from nbddp.rank.collectives.groups import NO_DEADLINE, Groups
from nbddp.rank.patches.wrapping import around


def adopt_running_group(spec: RankSpec, groups: Groups) -> None:
    def set_timeout(timeout: timedelta) -> None:
        if dist.group.WORLD is not None:
            groups.set_timeout(dist.group.WORLD, timeout)

    def init_process_group(init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if os.getpid() != pid:
            raise UsageError(
                "This process was forked from a rank. The ranks are running already, so call your function directly."
            )
        request = inspect.signature(init).bind(*args, **kwargs).arguments
        _check(spec, request.get("backend"), request.get("world_size", -1), request.get("rank", -1))
        set_timeout(request.get("timeout") or NO_DEADLINE)

    def destroy_process_group(destroy: Callable[..., None], /, group: dist.ProcessGroup | None = None) -> None:
        if group is None or group is dist.group.WORLD:
            set_timeout(NO_DEADLINE)
        else:
            groups.destroy(destroy, group)

    pid = os.getpid()
    for wrapper in (init_process_group, destroy_process_group):
        around(dist, wrapper.__name__, wrapper)
        setattr(dist.distributed_c10d, wrapper.__name__, getattr(dist, wrapper.__name__))


def _check(spec: RankSpec, backend: str | None, world_size: int, rank: int) -> None:
    call = "init_process_group"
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
