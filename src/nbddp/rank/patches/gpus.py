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
from nbddp.features import Feature
from nbddp.protocol.rank import RankSpec
from nbddp.rank.nccl.backlog import Backlog
from nbddp.rank.nccl.launches import Launches
from nbddp.rank.nccl.release import Releaser
from nbddp.rank.nccl.shortcuts import Shortcuts
from nbddp.rank.patches.wrapping import around
from nbddp.rank.stop import Stopper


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
    if Feature.NCCL_RECOVERY not in _torch.without:  # else these ranks use gloo
        around(dist.ProcessGroup, _torch.BATCH_START, batches.start)
        around(dist.ProcessGroup, _torch.BATCH_END, batches.end)
        around(dist.distributed_c10d, _torch.BATCH_MANAGER, batches.closing)
        setattr(dist, _torch.BATCH_MANAGER, getattr(dist.distributed_c10d, _torch.BATCH_MANAGER))
    if Feature.NCCL_SHORTCUTS not in _torch.without:
        around(dist.ProcessGroup, "allreduce", _torch.nothing_compiled_below(shortcuts.all_reduce))
        around(dist.ProcessGroup, _torch.ALL_GATHER_INTO_TENSOR, _torch.nothing_compiled_below(shortcuts.all_gather))
    for cls, name in ((Exchange, "start"), (Exchange, "mix"), (Network, "gather")):
        around(cls, name, backlog.leaving_out)


def guard_against_aborted_results(backlog: Backlog, releaser: Releaser, stopper: Stopper) -> None:
    """The places that the signal of a release does not cover."""

    def save(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        # Or it would wait for the GPU with the file open, and a release would leave neither the old nor the new one.
        is_main = threading.current_thread() is threading.main_thread()
        if os.getpid() == pid and (is_main or _is_on_gpu(args[0] if args else kwargs.get("obj"))):
            if backlog.is_pending or not is_main:
                torch.cuda.current_stream().synchronize()
            releaser.raise_if_due()
            if backlog.refuses:
                stopper.before_clean_up()
            if backlog.refuses:  # this is a handler, or another thread
                print("torch.save was not run, since a collective before it was aborted.", file=sys.stderr)
                backlog.refuse_if_spoiled()
        original(*args, **kwargs)

    def copy_storage(original: Callable[..., Any], target: Any, source: Any, /, non_blocking: bool = False) -> Any:
        # A storage waits for the GPU with the GIL held, which would keep this rank from aborting. A tensor lets go.
        devices = {target.device.type, source.device.type} if isinstance(source, torch.UntypedStorage) else set()
        if non_blocking or devices != {"cpu", "cuda"} or target.nbytes() != source.nbytes():
            return original(target, source, bool(non_blocking))
        _bytes_of(target).copy_(_bytes_of(source))
        if threading.current_thread() is not threading.main_thread():
            backlog.refuse_if_spoiled()
        return target

    pid = os.getpid()
    around(torch, "save", save)
    torch.serialization.save = torch.save
    around(torch.UntypedStorage, "copy_", copy_storage)
    # `if tensor:` makes no call, after which Python would look for signals. Through a wrapper it makes one.
    around(torch.Tensor, "__bool__", lambda original, tensor: original(tensor))


def _is_on_gpu(value: Any) -> bool:
    leaves = _torch.leaves(value.state_dict() if isinstance(value, torch.nn.Module) else value)
    return any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves)


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
