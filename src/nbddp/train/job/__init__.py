"""``nbddp.Job``: a training loop that saves to a folder and resumes from it."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    # On first use, since it needs ``train.data``, which itself imports from this package.
    if name == "Job":
        return import_module(f"{__name__}.job").Job
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
