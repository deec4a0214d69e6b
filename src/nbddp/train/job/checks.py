"""Refusing a ``Job``'s bad arguments, when it is made."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, DistributedSampler

from nbddp.errors import UsageError
from nbddp.train import coordination
from nbddp.train.data import EvaluationLoader, TrainingLoader
from nbddp.train.job.restoring import OWN_NAMES
from nbddp.train.job.stepping import Step
from nbddp.train.world import own_rank


def check_folder(folder: Any) -> None:
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"Job takes its folder first, not {folder!r}. Try Job('runs/first', model=model, ...)")


def check_parts(model: Any, step: Any) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"Job(model=) takes a torch Module, not {model!r}.")
    if not callable(step):
        raise UsageError(f"Job(step=) takes a function step(model, batch) that returns the loss, not {step!r}.")


def check_callbacks(**callbacks: Any) -> None:
    for name, callback in callbacks.items():
        if callback is not None and not callable(callback):
            raise UsageError(f"Job({name}=) takes a function of the job, not {callback!r}. Try {name}=lambda job: ...")


def check_state(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise UsageError(f"Job(state=) takes a dict, not a {type(state).__name__}. Try state={{'ema': ema}}")
    for name in state:
        if not isinstance(name, str) or name in OWN_NAMES:
            raise UsageError(f"Job(state=): {name!r} cannot name an entry. Use any text but {', '.join(OWN_NAMES)}.")


def check_left_to_wrapper(**options: Any) -> None:
    homes = {"optimizer": "optim_fn", "scheduler": "lr_scheduler_fn", "clip_norm": "grad_clip_norm"}
    for name, value in options.items():
        if value is not None:
            raise UsageError(
                f"Job({name}=): a decentralized model takes its own steps. Leave {name} out, and give "
                f"{homes[name]}= to DecentralizedDataParallel."
            )


def check_optimizer(model: nn.Module, optimizer: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"Job(optimizer=) takes a torch Optimizer, not {optimizer!r}.")
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if stepped.isdisjoint(map(id, model.parameters())):
        raise UsageError("This optimizer has none of this model's parameters. Make it again from model.parameters().")


def check_loaders(train: Any, val: Any) -> None:
    if isinstance(train, EvaluationLoader) or not _is_loader(train):
        raise UsageError("Job(train=) takes a loader for training. Try train=nbddp.loader(train_set, 32)")
    if val is not None and (isinstance(val, TrainingLoader) or not _is_loader(val)):
        raise UsageError("Job must see each validation sample once. Try val=nbddp.loader(val_set, 32, train=False)")
    is_empty = {
        "train": isinstance(train, TrainingLoader) and not len(train),
        "val": isinstance(val, EvaluationLoader) and not len(val.sampler.dataset),
    }
    for name in filter(is_empty.get, is_empty):
        raise UsageError(f"Job({name}=): the loader has no batch on rank {own_rank()}. Give it more samples.")
    sampler: Any = getattr(val, "sampler", None)
    if type(sampler) is DistributedSampler and sampler.total_size != len(sampler.dataset):  # type: ignore[arg-type]
        coordination.warn(
            "Job(val=): a DistributedSampler repeats or drops samples to make its shares even, so the scores are a "
            "little off. For exact ones: val=nbddp.loader(val_set, 32, train=False)"
        )


def _is_loader(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, Iterator | Dataset | Sequence | Mapping | torch.Tensor)


def checked_metrics(metrics: Any, val: Any) -> dict[str, Step]:
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())) or "loss" in metrics:
        raise UsageError("Job(metrics=) takes functions of (model, batch) by name, 'loss' aside. Try {'accuracy': f}")
    if metrics and val is None:
        raise UsageError("Metrics are measured on validation data. Pass val=nbddp.loader(val_set, 32, train=False).")
    return dict(metrics)
