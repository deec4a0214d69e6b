"""What this machine allows. Each Linux-only source of a fact has a portable one behind it."""

import contextlib
import ctypes
import os
import re
import socket
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil

from nbddp.errors import LaunchError
from nbddp.protocol import host as m

_BYTES_PER_RANK = 150_000_000
MOST_RANKS = 256
_CUDA_ERROR_NOT_INITIALIZED = 3
_LONGEST_TEMPORARY_PATH = 70  # a Unix socket's whole path must fit in 104 bytes
_PLACING = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "NCCL_SOCKET_IFNAME",
    "GLOO_SOCKET_IFNAME",
)
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def describe(folder: str = "") -> m.Machine:
    env = {name: os.environ[name] for name in _PLACING if name in os.environ}
    return m.Machine(usable_cores(), _interface_in_nccls_files() | env, *most_ranks(), free_port(), folder)


def _interface_in_nccls_files() -> dict[str, str]:
    """The variable that ranks are given would override it. NCCL reads the user's file first, and the first one wins."""
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if found := re.search(r"(?m)^NCCL_SOCKET_IFNAME=(\S+)", Path(path).read_text(errors="replace")):
                return {"NCCL_SOCKET_IFNAME": found[1]}
    return {}


def threads_per_rank(wish: int | None, nprocs: int, cores: int, env: Mapping[str, str]) -> int:
    cap = env.get("OMP_NUM_THREADS", "")
    return wish or max(1, min(cores // nprocs, int(cap) if cap.isdecimal() else cores))


def thread_env(threads: int) -> dict[str, str]:
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


def folder_for_sockets() -> str:
    temporary = tempfile.gettempdir()
    return temporary if len(os.fsencode(temporary)) <= _LONGEST_TEMPORARY_PATH else "/tmp"


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise LaunchError(
            "nbddp needs Linux or macOS. On Windows, run Jupyter inside WSL 2, which can use your GPUs: "
            "https://learn.microsoft.com/windows/wsl/install"
        )


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may really use: its affinity mask, less any container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *map(int, _cpu_quotas(root))]))


def _cpu_quotas(root: Path) -> list[float]:
    quotas = []
    for folder in _control_groups(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # "max" means no quota, and so does -1
                quota_us, period_us = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota_us > 0:
                    quotas.append(quota_us / period_us)
    return quotas


def _control_groups(root: Path) -> list[Path]:
    """This process's control groups and their ancestors, any of which may set a limit."""
    folders = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for group in (Path(path), *Path(path).parents):
                folders.append(root / "sys/fs/cgroup" / controllers / str(group).lstrip("/"))
    return folders


def most_ranks() -> tuple[int, str]:
    """How many ranks this machine can hold, and what sets that limit."""
    free_bytes = psutil.virtual_memory().available
    by_memory = max(1, free_bytes // _BYTES_PER_RANK)
    if by_memory < MOST_RANKS:
        return by_memory, f"{free_bytes / 1e9:.1f} GB of free memory"
    return MOST_RANKS, "nbddp's limit for one machine"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((m.LOOPBACK, 0))
        return int(probe.getsockname()[1])


def can_fork_ranks() -> bool:
    """macOS's system libraries do not survive a fork, and we cannot ask AMD's or WSL's driver whether it would."""
    has_other_driver = any(map(os.path.exists, ("/dev/kfd", "/dev/dxg")))
    visible = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    may_use_it = has_other_driver and visible not in ("", "-1") and os.environ.get("ROCR_VISIBLE_DEVICES") != ""
    return sys.platform == "linux" and os.environ.get("NBDDP_FORK") != "0" and not may_use_it


def has_started_cuda() -> bool:
    """Whether anything in this process has initialized NVIDIA's driver. Asking does not."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)
