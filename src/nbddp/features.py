"""The features that rest on torch's private interfaces, and what users are told when their torch has moved one."""

import re
from collections.abc import Mapping
from enum import Enum

from nbddp.errors import LaunchError, UsageError

OLDEST_TORCH, NEWEST_TESTED_TORCH = (2, 8), (2, 15)


class Feature(Enum):
    """A part of nbddp that a cluster can do without. Each value says what a cluster without it lacks."""

    RECOVERY = "recovery and --check-collectives. As with --no-recovery, a fault in a collective needs %ddp_restart"
    NCCL_RECOVERY = "recovery and --check-collectives on NCCL. --backend gloo has both"
    NCCL_SHORTCUTS = "the fast path for all_reduce and all_gather on NCCL"
    QUIET_ABORT = "quiet aborts: torch prints a C++ stack for each collective that recovery aborts"
    SHARDED_MODELS = "repairing and pulling sharded models. After a fault, build an FSDP2 model again"
    COMPILED_MODELS = "seeing through torch.compile's wrapper, which stays in pulled models and in checkpoints' names"
    HIDING_FROM_DYNAMO = "keeping nbddp's own code from torch.compile, which may break more graphs"
    NO_DEADLINE = "collectives that wait for ever: torch's default timeout applies"
    REDUCE_OPS = "telling SUM from MAX and their like, in --check-collectives"
    LOADER_STOP = "a safe Stop for loaders with persistent workers. Make such a loader again after Stop"
    EXACT_RESUME = "DDP's buckets and layers' versions in checkpoints, so a resumed run may differ in the last bits"
    WRAPPING_AGAIN = "nbddp.parallelize of a model that is wrapped already"
    CPU_SYNC_BATCHNORM = "torch's SyncBatchNorm on CPU ranks"
    CHECK_REPLICAS = "nbddp.check_replicas"
    TENSOR_TRANSFERS = "pushing and pulling tensors"
    DECENTRALIZED = "decentralized training"
    HEALTH_CHECK = "%ddp_check"
    COPY = "%ddp_copy"
    WATCH = "%%ddp --watch"
    LIVE = "live cells, and pushes and pulls during a background run"
    MEMORY = "%ddp_memory"
    TIMING_LOADERS = "timing loaders exactly: %ddp_profile finds their share by sampling"
    QUICK_EXIT = "a quick end of the ranks"


Moved = Mapping[Feature, tuple[str, ...]]
"""The features that a torch cannot serve, each with the names that it needs and no longer finds."""


def notice(moved: Moved) -> str:
    lines = [f"  - {feature.value}.\n    Changed: {', '.join(names)}" for feature, names in moved.items()]
    tested = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST_TORCH, NEWEST_TESTED_TORCH))
    return "\n".join(
        [
            "This torch differs in private interfaces that nbddp uses, so the cluster runs without:",
            *lines,
            f"nbddp knows torch {tested}. Try the newest of those, or a newer nbddp.",
        ]
    )


def require(feature: Feature, moved: Moved) -> None:
    if feature in moved:
        raise UsageError(notice({feature: moved[feature]}))


def refuse_old_torch(version: str | None) -> None:
    """Only the first two numbers count, since a vendor's ``2.8.0a0+5228986`` sorts below ``2.8``."""
    release = re.match(r"([0-9]+)\.([0-9]+)", version or "")
    if release and (int(release[1]), int(release[2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise LaunchError(
            f"nbddp needs torch {oldest} or newer, and this is {version}. It never replaces your torch, "
            f'so install one yourself, as with: %pip install "torch>={oldest}"'
        )
