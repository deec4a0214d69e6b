"""Multi-GPU PyTorch in a Jupyter notebook, as easy as one GPU. Start with ``%load_ext nbddp``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbddp.errors import CheckpointError, DeadlockError, LaunchError, NbddpError, RankDiedError, RankError, UsageError

if TYPE_CHECKING:
    from nbddp.client.cluster import Cluster, attach
    from nbddp.health.check import check
    from nbddp.jupyter.magics import current_cluster
    from nbddp.jupyter.magics import load_ipython_extension as load_ipython_extension
    from nbddp.train.checkpoint.checkpoint import load, save
    from nbddp.train.data import loader
    from nbddp.train.gather import all_gather
    from nbddp.train.job.job import Job
    from nbddp.train.logging import log
    from nbddp.train.parallel import parallelize
    from nbddp.train.reduce import mean
    from nbddp.train.replicas import check_replicas

__all__ = [
    "CheckpointError",
    "Cluster",
    "DeadlockError",
    "Job",
    "LaunchError",
    "NbddpError",
    "RankDiedError",
    "RankError",
    "UsageError",
    "all_gather",
    "attach",
    "check",
    "check_replicas",
    "current_cluster",
    "load",
    "loader",
    "log",
    "mean",
    "parallelize",
    "save",
]

# Imported on first use: the notebook should not pay for torch, nor a training script for Jupyter.
_HOMES = {
    "Cluster": "client.cluster",
    "attach": "client.cluster",
    "check": "health.check",
    "current_cluster": "jupyter.magics",
    "load_ipython_extension": "jupyter.magics",
    "all_gather": "train.gather",
    "loader": "train.data",
    "mean": "train.reduce",
    "log": "train.logging",
    "parallelize": "train.parallel",
    "check_replicas": "train.replicas",
    "save": "train.checkpoint.checkpoint",
    "load": "train.checkpoint.checkpoint",
    "Job": "train.job.job",
}


def __getattr__(name: str) -> Any:
    if name == "decentralized":
        return import_module("nbddp.decentralized")
    if name not in _HOMES:
        raise AttributeError(f"module 'nbddp' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"nbddp.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
