"""Keeping a live task that only reads from changing the training. These are in place for that one task."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from nbddp import _torch
from nbddp.decentralized import DecentralizedDataParallel
from nbddp.errors import UsageError
from nbddp.rank.checks.optimizers import leaves_of
from nbddp.rank.models.registry import Models, parameters_of
from nbddp.rank.patches.wrapping import around, before
from nbddp.train import randomness
from nbddp.train.data import TrainingLoader

_LOADER_WRAPPERS = (
    ("accelerate.data_loader", "DataLoaderAdapter"),
    ("lightning.fabric.wrappers", "_FabricDataLoader"),
    ("lightning_fabric.wrappers", "_FabricDataLoader"),
)
"""They count epochs of their own, and are no subclasses of ``DataLoader``."""


@contextlib.contextmanager
def sparing_training(models: Models, device: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for guard in (
            randomness.preserved(),
            _as_at_top_level(torch.device(device).type),
            _around_wrappers(),
            _keeping_modules(models),
            _keeping_loaders(),
            _keeping_gradients(models),
        ):
            stack.enter_context(guard)
        yield


@contextlib.contextmanager
def _as_at_top_level(device_type: str) -> Iterator[None]:
    """The loop may have stopped inside any of torch's modes. And what is compiled now, the training might use later."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device_type, enabled=False),
        torch.compiler.set_stance("force_eager"),
    ):
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            torch.clear_autocast_cache()  # a weight that was cast with no gradient would get none in the training


@contextlib.contextmanager
def _around_wrappers() -> Iterator[None]:
    """A wrapper's own forward pass would count a step, and need every rank."""

    def forward(_original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(wrapper, DistributedDataParallel) and wrapper.device_ids and (args or kwargs):
            (args,), (kwargs,) = wrapper.to_kwargs(args, kwargs, wrapper.device_ids[0])
        return wrapper.module(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for cls in (DistributedDataParallel, DecentralizedDataParallel):
            stack.callback(around(cls, "forward", forward))
        yield


@contextlib.contextmanager
def _keeping_modules(models: Models) -> Iterator[None]:
    """Their modes, the running statistics that a forward pass moves, and FSDP2's place in its step."""
    modes: dict[nn.Module, bool] = {}
    sharded: set[nn.Module] = set()
    calls: list[None] = []

    def call(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _torch.fsdp_state(module) is not None:
            sharded.add(module)
        with contextlib.nullcontext() if calls else _keeping_buffers(module):
            calls.append(None)
            try:
                return original(module, *args, **kwargs)
            finally:
                calls.pop()

    made = models.made
    with contextlib.ExitStack() as stack:
        stack.callback(around(nn.Module, "__call__", call))
        stack.callback(before(nn.Module, "train", lambda module, *_: modes.setdefault(module, module.training)))
        try:
            yield
        finally:
            for module in sharded:
                if _torch.is_fsdp_root(state := _torch.fsdp_state(module)):
                    _torch.reset_fsdp(state)
            models.made = made
            _restore_modes(modes, models)


@contextlib.contextmanager
def _keeping_buffers(module: nn.Module) -> Iterator[None]:
    layers = [layer for layer in module.modules() if layer.training]
    own = [(layer, name, buffer) for layer in layers for name, buffer in layer.named_buffers(recurse=False)]
    kept = [(*each, each[2].detach().clone()) for each in own if not nn.parameter.is_lazy(each[2])]
    try:
        yield
    finally:
        for layer, name, buffer, values in kept:
            if buffer.shape == values.shape and not buffer.is_inference():
                buffer.data.copy_(values)
            setattr(layer, name, buffer)


def _restore_modes(modes: dict[nn.Module, bool], models: Models) -> None:
    """Of the models that are in training, and not of a copy that the cell has made."""
    trained = _trained(models)
    parts = {part for own in modes if not trained.isdisjoint(map(id, own.parameters())) for part in own.modules()}
    parts |= {part for model in models.all() if (own := model.ref()) is not None for part in own.modules()}
    changed = [module for module, mode in modes.items() if module in parts and module.training != mode]
    for module in changed:
        module.training = modes[module]
    if changed:
        print(
            "The model is back in the mode that the training had. To change a layer's for good: layer.training = False",
            file=sys.stderr,
        )


@contextlib.contextmanager
def _keeping_loaders() -> Iterator[None]:
    """A second iteration would reset the training's persistent workers, and move its generator and its epoch on."""
    seen: set[int] = set()

    def keep(loader: Any) -> None:
        if id(loader) in seen:
            return
        seen.add(id(loader))
        for state in _states_of(loader):
            stack.callback(_put_back, state, dict(state))
            for generator in (value for value in state.values() if isinstance(value, torch.Generator)):
                stack.callback(generator.set_state, generator.get_state())
        if accelerates := getattr(loader, "gradient_state", None):  # it knows which loader is being iterated
            stack.callback(setattr, accelerates, "dataloader_references", list(accelerates.dataloader_references))
        _torch.retire_workers(loader)
        vars(loader).pop("fetcher", None)

    wrappers = filter(None, (getattr(sys.modules.get(module), name, None) for module, name in _LOADER_WRAPPERS))
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, TrainingLoader, "latest_epoch", TrainingLoader.latest_epoch)
        for cls in set[type]().union(*map(_family, (DataLoader, *wrappers))):
            if "__iter__" in vars(cls):
                stack.callback(before(cls, "__iter__", keep, listed_as=DataLoader))
        yield


def _states_of(owner: Any, depth: int = 4) -> Iterator[dict[str, Any]]:
    """The attributes of a loader, and of its samplers and theirs."""
    if hasattr(owner, "__dict__") and depth:
        yield vars(owner)
        for name in ("sampler", "batch_sampler"):
            yield from _states_of(getattr(owner, name, None), depth - 1)


def _put_back(state: dict[str, Any], old: dict[str, Any]) -> None:
    state.clear()
    state.update(old)


def _family(cls: type) -> set[type]:
    return {cls}.union(*map(_family, cls.__subclasses__()))


@contextlib.contextmanager
def _keeping_gradients(models: Models) -> Iterator[None]:
    trained = _trained(models)

    def backward(original: Callable[..., Any], outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = args[3] if len(args) > 3 else ()
        if kwargs.get("accumulate_grad") and not trained.isdisjoint(map(id, inputs or leaves_of(outputs))):
            raise UsageError(
                "In a live cell, backward() would add to the gradients of the training's next step. "
                "Try torch.autograd.grad(loss, list(model.parameters())), which returns them."
            )
        return original(outputs, *args, **kwargs)

    undo = around(torch.autograd, _torch.BACKWARD_FUNCTION, backward)
    try:
        yield
    finally:
        undo()


def _trained(models: Models) -> set[int]:
    stepped = (parameter for each in models.companions(torch.optim.Optimizer) for parameter in parameters_of(each))
    return {*map(id, stepped), *(id(parameter) for model in models.all() for parameter in model.parameters())}
