"""Taking the state out of each kind of object, and putting it back: for checkpoints, repairs and copies alike."""

import collections
import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import SWALR
from torch.utils.data import DataLoader

from nbddp import _torch
from nbddp.errors import UsageError
from nbddp.train.adapters import adapter_for
from nbddp.train.checkpoint import shards
from nbddp.train.checkpoint.misfits import optimizer_misfit, scheduler_misfit, torchs_kind
from nbddp.train.checkpoint.values import laid_out_like
from nbddp.train.data import EvaluationLoader, Place, TrainingLoader
from nbddp.train.world import own_rank

_MOST_NAMED = 5
_SETTINGS = (bool, int, float, str)


def entry_for(name: str, value: Any) -> "Entry | None":
    """``None`` for a plain value."""
    if isinstance(value, nn.Module):
        return ModelEntry(value)
    if isinstance(value, Optimizer):
        return _ZeroEntry(value) if is_sharded_optimizer(value) else OptimizerEntry(value)
    if isinstance(value, TrainingLoader | EvaluationLoader):
        return _LoaderEntry(value)
    if isinstance(value, torch.Generator | np.random.Generator):
        return _GeneratorEntry(value)
    if isinstance(value, nn.Parameter):
        return _ParameterEntry(value)
    if isinstance(value, torch.amp.GradScaler):
        return _ScalerEntry(value)
    if isinstance(value, SWALR):
        return _AveragingRateEntry(value)
    if isinstance(value, LRScheduler):
        return SchedulerEntry(value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Entry(value)
    if isinstance(value, DataLoader):
        raise UsageError(f"{name} is a plain DataLoader, which does not know its place. Make it with nbddp.loader.")
    return None


def is_sharded_optimizer(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "consolidate_state_dict")


class Entry:
    """Takes the state out of one object and puts it back, by default with ``state_dict`` and ``load_state_dict``."""

    is_shared = False
    """Whether rank 0's state stands for all."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def state(self) -> Any:
        return self.target.state_dict()

    def layouts(self, name: str) -> dict[str, torch.Tensor]:
        """For each key under which a sharded tensor could be saved, the live tensor that it is sharded like."""
        return {}

    def misfit(self, saved: Any) -> str | None:
        """Why ``saved`` cannot be loaded. It is asked before anything is changed."""
        return None

    def kind(self) -> str | None:
        """What it is, where two kinds have states that look alike."""
        return None

    def restore(self, saved: Any) -> None:
        self.target.load_state_dict(saved)

    def undoing(self) -> Callable[[], None] | None:
        """What takes a ``restore`` back, since not all that may fail can be foreseen. ``None`` if that is too dear."""
        try:
            before = copy.deepcopy(self.state())
        except Exception:  # it may have no state until it is loaded, or one that cannot be copied
            return lambda: None
        return lambda: self.restore(before)

    def live_state(self) -> Any:
        """For another rank. Its tensors are the object's own, so that a broadcast can write into them."""
        return self.state()

    def take(self, received: Any) -> None:
        """Another rank's ``live_state``."""
        self.restore(received)


def wrappers(model: nn.Module) -> Iterator[DistributedDataParallel]:
    return (module for module in model.modules() if isinstance(module, DistributedDataParallel))


class ModelEntry(Entry):
    """The entry for a model. Keys are those of the plain module, whatever has been wrapped around it or its parts."""

    def state(self) -> Any:
        return _renamed(self.target.state_dict(), self._plain_names())

    def layouts(self, name: str) -> dict[str, torch.Tensor]:
        return {f"{name}.{key}": value for key, value in self.state().items()}

    def undoing(self) -> Callable[[], None] | None:
        """Tensors that fit always load. Only extra state runs the model's own code."""
        return super().undoing() if any(key.endswith("_extra_state") for key in self.state()) else None

    def misfit(self, saved: Any) -> str | None:
        live = self.state()
        if not isinstance(saved, dict):
            return "what was saved is not a model"
        problems = [f"{key} was not saved" for key in live if key not in saved]
        problems += [f"{key} is not in this model" for key in saved if key not in live]
        for key, value in live.items():
            has_shape = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
            if has_shape and isinstance(saved.get(key), torch.Tensor) and saved[key].shape != value.shape:
                problems.append(f"{key} was saved as {list(saved[key].shape)} and is now {list(value.shape)}")
            elif isinstance(value, torch.Tensor) and not isinstance(saved.get(key, value), torch.Tensor):
                problems.append(f"{key} was not saved as a tensor")
        if len(problems) > _MOST_NAMED:
            problems[_MOST_NAMED:] = ["..."]
        return "; ".join(problems) or None

    def restore(self, saved: Any) -> None:
        live = self.state()
        for key in saved:
            saved[key] = shards.sharded_like(saved[key], live[key])
        wrapped_names = {plain: wrapped for wrapped, plain in self._plain_names().items()}
        self.target.load_state_dict(_renamed(saved, wrapped_names))

    def live_state(self) -> Any:
        return {
            "state": dict(self.state()),
            "buffers": list(self.target.buffers()),  # some are in no state_dict
            "trains": [parameter.requires_grad for parameter in self.target.parameters()],
            "is_training": self.target.training,  # it may be a wrapper, which is no layer
            "settings": [{k: v for k, v in vars(layer).items() if type(v) in _SETTINGS} for layer in self._layers()],
        }

    def take(self, received: Any) -> None:
        state = self.state()  # for its notes on the layers' versions
        state.update(received["state"])
        self.restore(state)
        for parameter, trains in zip(self.target.parameters(), received["trains"], strict=True):
            parameter.requires_grad_(trains).grad = None
        self.target.training = received["is_training"]
        for layer, settings in zip(self._layers(), received["settings"], strict=True):
            vars(layer).update(settings)

    def _layers(self) -> list[nn.Module]:
        return [module for module in self.target.modules() if adapter_for(module).inner is module]

    def _plain_names(self) -> dict[str, str]:
        """By path of each module. Of a wrapper and what it wraps, the inner one comes last."""
        names, modules = {"": ""}, dict(self.target.named_modules(remove_duplicate=False))
        for path in filter(None, modules):
            parent, _, own = path.rpartition(".")
            is_compiled = _torch.compiled_original(modules[parent]) is modules[path]
            wraps = is_compiled or adapter_for(modules[parent]).inner is not modules[parent]
            names[path] = names[parent] if wraps else _joined(names[parent], own)
        return names


def _joined(parent: str, own: str) -> str:
    return ".".join(filter(None, (parent, own)))


def _renamed(state: Any, paths: dict[str, str]) -> Any:
    def rename(key: str) -> str:
        parent = key.rpartition(".")[0]
        while parent not in paths:  # a state_dict hook has made up a path
            parent = parent.rpartition(".")[0]
        return _joined(paths[parent], key[len(parent) :].lstrip("."))

    renamed = collections.OrderedDict((rename(key), value) for key, value in state.items())
    _torch.set_layer_versions(renamed, {paths.get(path, path): v for path, v in _torch.layer_versions(state).items()})
    return renamed


class OptimizerEntry(Entry):
    """The entry for an optimizer. ``only`` limits ``live_state`` and ``take`` to some of its parameters."""

    def __init__(self, target: Optimizer, only: list[torch.Tensor] | None = None) -> None:
        super().__init__(target)
        self._only = self._parameters() if only is None else only

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

    def live_state(self) -> Any:
        settings = [{k: v for k, v in group.items() if k != "params"} for group in self.target.param_groups]
        return settings, [dict(self.target.state.get(parameter, {})) for parameter in self._only]

    def take(self, received: Any) -> None:
        """Not ``load_state_dict``, which would cast a float32 state to the dtype of its parameter."""
        for group, settings in zip(self.target.param_groups, received[0], strict=False):
            group.update(settings)
        for parameter, slots in zip(self._only, received[1], strict=True):
            self.target.state.pop(parameter, None)
            if slots:
                self.target.state[parameter] = {key: laid_out_like(value, parameter) for key, value in slots.items()}

    def layouts(self, name: str) -> dict[str, torch.Tensor]:
        return {f"{name}.state.{number}": parameter for number, parameter in enumerate(self._parameters())}

    def misfit(self, saved: Any) -> str | None:
        return optimizer_misfit(self.target, saved)

    def kind(self) -> str | None:
        return torchs_kind(self.target)

    def undoing(self) -> Callable[[], None]:
        """Loading replaces its tensors and writes into none, so they need no copy."""
        before = self.live_state()
        return lambda: self.take(before)

    def restore(self, saved: Any) -> None:
        parameters = self._parameters()
        for number, slots in saved["state"].items():
            if isinstance(number, int) and isinstance(slots, dict):
                slots.update({key: shards.sharded_like(value, parameters[number]) for key, value in slots.items()})
        super().restore(saved)


class _ZeroEntry(Entry):
    """The entry for a ``ZeroRedundancyOptimizer``, whose state is first collected on rank 0."""

    is_shared = True

    def state(self) -> Any:
        self.target.consolidate_state_dict(to=0)
        return super().state() if own_rank() == 0 else None

    def misfit(self, saved: Any) -> str | None:
        return optimizer_misfit(self.target, saved, self.target.optim)

    def kind(self) -> str | None:
        return torchs_kind(self.target.optim)

    def undoing(self) -> None:
        return None


class SchedulerEntry(Entry):
    """The entry for a scheduler, which by itself would load any dict at all."""

    def misfit(self, saved: Any) -> str | None:
        return scheduler_misfit(self.target, saved)

    def kind(self) -> str | None:
        return torchs_kind(self.target)


class _AveragingRateEntry(SchedulerEntry):
    """The entry for an ``SWALR`` scheduler."""

    def state(self) -> Any:
        """In torch 2.8 it includes a function, which the scheduler has from its arguments anyway."""
        return {key: value for key, value in super().state().items() if key != "anneal_func"}


class _ScalerEntry(Entry):
    """The entry for a ``GradScaler``."""

    def misfit(self, saved: Any) -> str | None:
        return None if saved == {} or (isinstance(saved, dict) and "scale" in saved) else "what was saved is no scaler"

    def restore(self, saved: Any) -> None:
        if saved:  # one that was off, as on the CPU, saved nothing
            super().restore(saved)


class _LoaderEntry(Entry):
    """The entry for an ``nbddp.loader``: its place in the data, and what that place depends on."""

    is_shared = True

    def state(self) -> Any:
        if isinstance(self.target, EvaluationLoader):
            return {}
        return dataclasses.asdict(self.target.place()) | self._identity()

    def _identity(self) -> dict[str, Any]:
        sampler = self.target.sampler
        identity = {"length": len(sampler.dataset), "seed": int(sampler.seed), "shuffle": bool(sampler.shuffle)}
        shares = getattr(sampler, "shares", None)
        return identity if shares is None else identity | {"weights": f"CRC {zlib.crc32(shares.cpu().numpy()):08x}"}

    def misfit(self, saved: Any) -> str | None:
        if isinstance(self.target, EvaluationLoader):
            return None
        if not isinstance(saved, dict) or "samples" not in saved:
            return "what was saved is not a training loader"
        own = {"weights": None} | self._identity()
        changed = [f"{key} was {saved.get(key)} and is {now}" for key, now in own.items() if saved.get(key) != now]
        return f"it stopped within an epoch, and its {', '.join(changed)}" if changed and saved["samples"] else None

    def restore(self, saved: Any) -> None:
        if isinstance(self.target, TrainingLoader):
            self.target.go_to(Place(saved["epoch"], saved["samples"]))

    def undoing(self) -> None:
        return None


class _GeneratorEntry(Entry):
    """The entry for a torch or NumPy random generator."""

    def state(self) -> Any:
        return self.target.get_state() if isinstance(self.target, torch.Generator) else self.target.bit_generator.state

    def restore(self, saved: Any) -> None:
        if isinstance(self.target, torch.Generator):
            self.target.set_state(saved)
        else:
            self.target.bit_generator.state = saved


class _ParameterEntry(Entry):
    """The entry for a parameter that is given by itself, outside any model."""

    def state(self) -> Any:
        return self.target.detach()

    def misfit(self, saved: Any) -> str | None:
        fits = getattr(saved, "shape", None) == self.target.shape
        return None if fits else f"what was saved is not a tensor of shape {list(self.target.shape)}"

    def restore(self, saved: Any) -> None:
        with torch.no_grad():
            self.target.copy_(shards.sharded_like(saved, self.target))

    def undoing(self) -> None:
        return None
