"""What only a rank on a GPU needs."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _torch, gpu_settings
from nbddp.decentralized.exchange import Exchange
from nbddp.decentralized.network import Network
from nbddp.protocol import RankSpec
from nbddp.rank.nccl.backlog import Backlog
from nbddp.rank.nccl.launches import Launches
from nbddp.rank.nccl.release import Releaser
from nbddp.rank.nccl.shortcuts import Shortcuts
from nbddp.rank.patches.wrapping import around


def warn_of_late_settings(spec: RankSpec) -> None:
    at_start, pid = gpu_settings.among(os.environ), os.getpid()

    def putenv(put: Callable[..., None], raw_name: Any, raw_value: Any) -> None:
        put(raw_name, raw_value)
        name, value = os.fsdecode(raw_name), os.fsdecode(raw_value)
        if gpu_settings.is_read_at_start(name) and value != at_start.get(name) and os.getpid() == pid:
            print(gpu_settings.too_late(name, value, spec.is_remote), file=sys.stderr)

    around(os, "putenv", putenv)


def tell_barriers_the_device(spec: RankSpec) -> None:
    """Otherwise torch warns, and for a group's first operation guesses the GPU from the global rank."""
    own = [torch.device(spec.device).index]

    def barrier(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        group = args[0] if args else kwargs.get("group")
        is_member = group is None or isinstance(group, dist.ProcessGroup)
        if len(args) < 3 and kwargs.get("device_ids") is None and is_member and dist.get_backend(group) == "nccl":
            kwargs["device_ids"] = own
        return original(*args, **kwargs)

    around(dist, "barrier", barrier)
    dist.distributed_c10d.barrier = dist.barrier


def watch_nccl(launches: Launches, shortcuts: Shortcuts, backlog: Backlog) -> None:
    graph, batches = torch.cuda.CUDAGraph, launches.batches
    around(graph, "capture_begin", launches.graphs.begin)
    around(graph, "capture_end", launches.graphs.end)
    around(graph, "replay", _torch.nothing_compiled_below(launches.replay))
    around(dist.ProcessGroup, _torch.BATCH_START, batches.start)
    around(dist.ProcessGroup, _torch.BATCH_END, batches.end)
    around(dist.distributed_c10d, _torch.BATCH_MANAGER, batches.closing)
    setattr(dist, _torch.BATCH_MANAGER, getattr(dist.distributed_c10d, _torch.BATCH_MANAGER))
    around(dist.ProcessGroup, "allreduce", _torch.nothing_compiled_below(shortcuts.all_reduce))
    around(dist.ProcessGroup, _torch.ALL_GATHER_INTO_TENSOR, _torch.nothing_compiled_below(shortcuts.all_gather))
    for cls, name in ((Exchange, "start"), (Exchange, "mix"), (Network, "gather")):
        around(cls, name, backlog.leaving_out)


def guard_against_aborted_results(backlog: Backlog, releaser: Releaser) -> None:
    """Two places that the signal of a release does not cover."""

    def save(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        # Or it would wait for the GPU with the file open, and a release would leave neither the old nor the new one.
        if backlog.is_pending and threading.current_thread() is threading.main_thread():
            torch.cuda.current_stream().synchronize()
            releaser.raise_if_due()
        original(*args, **kwargs)

    around(torch, "save", save)
    # `if tensor:` makes no call, after which Python would look for signals. Through a wrapper it makes one.
    around(torch.Tensor, "__bool__", lambda original, tensor: original(tensor))
