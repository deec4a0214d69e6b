"""``nbddp.save`` and ``nbddp.load``, and how a checkpoint is laid out on disk."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    # On first use, since they need ``train.entries``, which itself imports from this package.
    if name in ("save", "load"):
        return getattr(import_module(f"{__name__}.checkpoint"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
