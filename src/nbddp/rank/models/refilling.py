"""Letting a replaced rank run the user's set-up cell alone, though that cell wraps the model.

DDP's constructor would wait for the other ranks, and running the cell on them too would throw their weights away.
So the wrapper is built with no collective, and refuses to run until ``%ddp_copy`` has filled it.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn

from nbddp.errors import UsageError
from nbddp.rank.models.registry import Models


class SetUpEnded(BaseException):
    """The cell has gone on from setting up to training. Like ``sys.exit(0)``, this ends it with no error."""


class Refilling:
    """Lets a replaced rank build a DDP model alone, and refuses to run that until ``%ddp_copy`` has filled it."""

    def __init__(self, models: Models, is_replacement: bool) -> None:
        self._models = models
        self.is_newcomer = self.is_empty = is_replacement
        """See ``RankState``."""
        self.alone: frozenset[int] = frozenset()
        """The ranks of this run, if all of them are newcomers and some others are not."""

    def construct(self, original: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
        """Stands around DDP's constructor."""
        is_alone = False
        if self.alone:
            given = inspect.signature(original).bind(model, *args, **kwargs)
            is_alone = not self.alone.issuperset(dist.get_process_group_ranks(given.arguments.get("process_group")))
            if is_alone:
                given.arguments["init_sync"] = False
                args, kwargs = given.args[1:], given.kwargs
        original(model, *args, **kwargs)
        self._models.add(model, model.process_group.group_name).is_unfilled = is_alone
        self.on_training()

    def on_training(self, *_: Any) -> None:
        if not self.alone:
            self.is_newcomer = self.is_empty = False

    def refuse_if_unfilled(self, module: nn.Module) -> None:
        if (model := self._models.of(module)) and model.is_unfilled:
            if self.alone:
                raise SetUpEnded
            raise UsageError(
                "This rank built its model afresh after it was replaced, and has yet to get the other ranks' weights. "
                "Run this first: %ddp_copy"
            )
