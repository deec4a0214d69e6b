"""Checking the trackers' options in the notebook, so that even a run for the background is refused at once."""

import contextlib
import importlib.util
import os
import re
from typing import Literal

from nbddp.errors import UsageError
from nbddp.protocol.client import Tracking
from nbddp.wording import plain

SETTINGS = {"tensorboard": (), "wandb": ("WANDB_",), "mlflow": ("MLFLOW_", "DATABRICKS_")}
"""How the names of each one's environment variables begin."""


def trackings(
    tensorboard: str | os.PathLike[str] | None, wandb: str | None, mlflow: str | None
) -> tuple[Tracking, ...]:
    chosen = []
    if wandb is not None:
        if not re.fullmatch(r"([^/\\#?%:]+/)?[^/\\#?%:]{1,128}", plain(wandb).strip()):
            raise UsageError(f"--wandb {wandb!r}: expected PROJECT or TEAM/PROJECT, with none of \\ # ? % : in it.")
        chosen.append(_tracking("wandb", plain(wandb).strip()))
    if mlflow is not None:
        if not plain(mlflow).strip():
            raise UsageError("--mlflow needs the name of an experiment. Try --mlflow digits")
        chosen.append(_tracking("mlflow", plain(mlflow)))
    if tensorboard is not None:
        chosen.append(_tracking("tensorboard", os.path.abspath(os.path.expanduser(tensorboard))))
        _prepare_folder(tensorboard, chosen[-1].place)
    return tuple(chosen)


def _tracking(tracker: Literal["tensorboard", "wandb", "mlflow"], place: str) -> Tracking:
    spec = importlib.util.find_spec(tracker)
    if not (spec and spec.origin):  # a folder of that name, such as wandb itself leaves, has no origin
        raise UsageError(f"--{tracker} needs the {tracker} package. Try %pip install {tracker}")
    folder = ""
    with contextlib.suppress(FileNotFoundError):
        folder = os.getcwd()
    settings = {name: value for name, value in os.environ.items() if name.startswith(SETTINGS[tracker])}
    return Tracking(tracker, place, folder, settings)


def _prepare_folder(given: str | os.PathLike[str], path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        raise UsageError(f"--tensorboard {given}: {error.strerror}. Name a folder that you can write to.") from None
