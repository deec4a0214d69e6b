"""What checkpoints and jobs know of ``DecentralizedDataParallel``, whose package builds on this one."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn


class SelfStepping(nn.Module, ABC):
    """A wrapper that steps its own optimizers inside backward, and whose replicas differ on purpose."""

    module: nn.Module
    scaler: torch.amp.GradScaler | None
    engine: Any

    @property
    @abstractmethod
    def steps(self) -> int: ...

    @abstractmethod
    def no_sync(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def averaged(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def training_state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def training_state_misfit(self, saved: dict[str, Any]) -> str | None:
        """Why ``saved`` cannot be loaded."""

    @abstractmethod
    def load_training_state_dict(self, saved: dict[str, Any]) -> None: ...


def self_stepping(model: nn.Module) -> list[SelfStepping]:
    return [module for module in model.modules() if isinstance(module, SelfStepping)]
