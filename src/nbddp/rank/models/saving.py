"""A rank's part in saving a kept cluster that ends by itself: finding what it has trained, and writing that."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbddp.errors import UsageError
from nbddp.protocol.rank import RankSpec, Save
from nbddp.rank.models import followers
from nbddp.rank.models.registry import Models, parameters_of
from nbddp.train import world
from nbddp.train.checkpoint.checkpoint import save
from nbddp.train.checkpoint.values import is_sharded
from nbddp.train.entries import is_sharded_optimizer

_DEEPEST = 3
_LARGEST_HOLDER = 1000


def trained(namespace: Mapping[str, Any], models: Models) -> dict[str, Any]:
    """By the expression that gives each, as ``model`` or ``trainer.optimizer``. A variable always has its own entry."""
    found: dict[str, Any] = {}
    covered: set[int] = set()
    variables = followers.variables(namespace)
    wrappers = {f"unnamed_model_{n}": model.ref() for n, model in enumerate(models.all(), 1)}
    optimizers = {f"unnamed_optimizer_{n}": each for n, each in enumerate(models.companions(Optimizer), 1)}
    for name, value in [*_within(variables), *wrappers.items(), *optimizers.items()]:
        parts = {id(part) for part in _parts(value)}
        if parts and (name in variables or not parts <= covered):
            found[name] = value
            covered |= parts
    for name, value in list(found.items()):
        if isinstance(value, Optimizer) and (bare := [p for p in parameters_of(value) if id(p) not in covered]):
            found[f"{name}_parameters"] = [parameter.detach() for parameter in bare]
    return dict(sorted(found.items()))


def write(order: Save, state: Mapping[str, Any], spec: RankSpec) -> None:
    os.makedirs(order.folder, 0o700, exist_ok=True)
    for stream in ("stdout", "stderr"):  # a run's own output has only the head and the tail of a long one
        with contextlib.suppress(FileNotFoundError):
            if os.path.getsize(spec.log_path(stream)):
                shutil.copyfile(spec.log_path(stream), f"{order.folder}/rank{spec.rank}.{stream}")
    if order.file is None:
        return
    if not order.together and (name := next((name for name, value in state.items() if _is_spread(value)), None)):
        raise UsageError(f"{name} is sharded, and the ranks that have its other shards cannot take part.")
    with contextlib.nullcontext() if order.together else world.as_if_alone():
        save(f"{order.folder}/{order.file}", state)


def _parts(value: Any) -> list[Any]:
    """Nothing, if training does not change it."""
    if isinstance(value, nn.Module):
        return list(value.parameters())
    is_weight = isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad
    return [value] if is_weight or isinstance(value, Optimizer | LRScheduler | torch.amp.GradScaler) else []


def _within(level: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The values, then what they hold, and so on."""
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        yield from level.items()
        holders = {name: value for name, value in level.items() if id(value) not in seen and not _parts(value)}
        seen.update(map(id, holders.values()))
        level = {name + suffix: part for name, value in holders.items() for suffix, part in _held(value).items()}


def _held(value: Any) -> dict[str, Any]:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        if len(value) > _LARGEST_HOLDER:
            return {}
        return {f"[{key!r}]": item for key, item in items if type(key) in (str, int)}
    if isinstance(value, type | ModuleType | FunctionType):
        return {}
    try:
        return {f".{name}": item for name, item in object.__getattribute__(value, "__dict__").items()}
    except AttributeError:
        return {}


def _is_spread(value: Any) -> bool:
    if isinstance(value, Optimizer):
        return is_sharded_optimizer(value) or any(map(is_sharded, parameters_of(value)))
    return any(map(is_sharded, _parts(value)))
