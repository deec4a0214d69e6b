"""Where this process stands: in nbddp's ranks, under torchrun, or alone."""

import atexit
import contextlib
import os
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from nbddp.protocol.rank import loopback_interface

_GLOO_RELEASE_S = 0.1
_is_alone = False


def own_device() -> torch.device:
    """This rank's device."""
    if chosen := os.environ.get("NBDDP_DEVICE"):
        return torch.device(chosen)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # GPU 0 is current in every process until it chooses another, so that says nothing.
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return torch.device("cuda", current or int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


@contextlib.contextmanager
def as_if_alone() -> Iterator[None]:
    """For a rank that must write a checkpoint without the others."""
    global _is_alone
    _is_alone = True
    try:
        yield
    finally:
        _is_alone = False


def world_size() -> int:
    """The number of ranks. Under torchrun this joins them, if the script has not."""
    if _is_alone:
        return 1
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        ensure_group()
    return dist.get_world_size() if dist.is_initialized() else 1


def own_rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def collective_device(group: dist.ProcessGroup | None = None) -> torch.device:
    """Where a tensor must be for every collective of ``group`` to take it."""
    return torch.device("cpu") if "gloo" in dist.get_backend_config(group) else own_device()


def ensure_group() -> None:
    """Form the default process group if there is none: torchrun's, or else one of this process alone."""
    if dist.is_initialized():
        return
    device = own_device()
    backend = "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count():
            backend = "nccl"
    if backend == "gloo":
        # gloo's threads need the GIL to free a collective's tensors, and abort the process if Python is ending by then.
        # Nothing joins them, not even destroy_process_group.
        atexit.register(time.sleep, _GLOO_RELEASE_S)
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        dist.init_process_group(backend)
        return
    os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", loopback_interface())
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
