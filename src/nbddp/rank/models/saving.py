"""A rank's part in saving a kept cluster that ends by itself: finding what it has trained, and writing that."""

import contextlib
import gc
import itertools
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
    """By the expression that gives each, as ``model`` or ``nets['G']``. Any other is named for its kind."""
    found: dict[str, Any] = {}
    covered: set[int] = set()
    variables = followers.variables(namespace)
    for name, value in [*_within(variables), *(("", value) for value in _alive(models))]:
        parts = {id(part) for part in _parts(value)}
        if parts and (name in variables or not parts <= covered):
            found[name if name and "._" not in name else _free_name(value, {*found, *variables})] = value
            covered |= parts
    for name, value in list(found.items()):
        if isinstance(value, Optimizer) and (bare := [p for p in parameters_of(value) if id(p) not in covered]):
            found[f"{name}_parameters"] = [parameter.detach() for parameter in bare if _has_numbers(parameter)]
        elif isinstance(value, nn.Module) and not all(map(_has_numbers, value.parameters())):
            found[name] = {key: part for key, part in value.state_dict().items() if _has_numbers(part)}
    return dict(sorted(found.items()))


def _alive(models: Models) -> list[Any]:
    """Wherever a framework keeps them, in an order that is the same on every rank."""

    def outline(value: Any) -> str:
        optimizer = getattr(value, "optimizer", value)
        return str([type(value).__name__, [parameter.shape for parameter in parameters_of(optimizer)]])

    gc.collect()
    kinds = (Optimizer, LRScheduler, torch.amp.GradScaler)
    others = sorted((value for value in gc.get_objects() if issubclass(type(value), kinds)), key=outline)
    return [*(model.ref() for model in models.all()), *models.companions(Optimizer), *others]


def _free_name(value: Any, taken: set[str]) -> str:
    kinds = {"model": nn.Module, "optimizer": Optimizer, "scheduler": LRScheduler, "scaler": torch.amp.GradScaler}
    kind = next((name for name, kind in kinds.items() if isinstance(value, kind)), "weights")
    return next(name for n in itertools.count(1) if (name := kind if n == 1 else f"{kind}_{n}") not in taken)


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
        return list(filter(_has_numbers, value.parameters()))
    if isinstance(value, dict) and any(str(key).endswith("weight") for key in itertools.islice(value, _LARGEST_HOLDER)):
        is_state_dict = all(torch.is_tensor(part) and _has_numbers(part) for part in value.values())
        return list(value.values()) if is_state_dict else []
    is_weight = isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad and _has_numbers(value)
    return [value] if is_weight or isinstance(value, Optimizer | LRScheduler | torch.amp.GradScaler) else []


def _has_numbers(value: Any) -> bool:
    return not (torch.is_tensor(value) and (nn.parameter.is_lazy(value) or value.is_meta))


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
    if isinstance(value, type | ModuleType | FunctionType | nn.Module):
        return {}
    try:
        return {f".{name}": item for name, item in object.__getattribute__(value, "__dict__").items()}
    except AttributeError:
        return {}


def _is_spread(value: Any) -> bool:
    if isinstance(value, Optimizer):
        return is_sharded_optimizer(value) or any(map(is_sharded, parameters_of(value)))
    return any(map(is_sharded, _parts(value)))
