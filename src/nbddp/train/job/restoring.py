"""Putting a job's objects back as a checkpoint has them, also the one from before its first step."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from nbddp import _torch
from nbddp.train import coordination
from nbddp.train.checkpoint.checkpoint import Checkpoint
from nbddp.train.entries import Entry, OptimizerEntry, SchedulerEntry, entry_for

OWN_NAMES = ("model", "optimizer", "scheduler", "scaler", "train", "position", "job", "nbddp")
_PARTS = ("optimizer", "scheduler")
_attempts = WeakIdKeyDictionary()
"""By model, while it has been trained and not yet saved: the folder, and what was trained with it."""


def restore(
    checkpoint: Checkpoint, own: Mapping[str, Any], users: Mapping[str, Any], where: str, left_alone: Collection[str]
) -> None:
    """``users`` is the job's ``state=``, to which a user may add between runs."""
    plain, saved = checkpoint.plain_values(), checkpoint.objects
    entries = {name: _entry(name, value) for name, value in {**own, **users}.items() if name in own or name in saved}
    checkpoint.resume({name: entry for name, entry in entries.items() if entry and name not in left_alone})
    for name in [name for name in users if name not in left_alone]:
        if name in plain:
            value = _put_back(users[name], plain[name])
            if isinstance(users, MutableMapping):
                users[name] = value
        elif name not in saved:
            coordination.warn(f"{where} has no {name}, so that stays as it is.")


def warn_of_unused(checkpoint: Checkpoint, given: Mapping[str, Any], where: str) -> None:
    names = [*checkpoint.objects, *checkpoint.plain_values()]
    if unused := [name for name in names if name not in (*given, "position", "job")]:
        coordination.warn(f"{where} also has {', '.join(unused)}, which this job lacks. It goes on without.")


def _entry(name: str, value: Any) -> Entry | None:
    entry = entry_for(name, value)
    if type(entry) is SchedulerEntry:
        return _GrowingScheduler(value)
    return _GrowingOptimizer(value) if type(entry) is OptimizerEntry else entry


class _GrowingScheduler(SchedulerEntry):
    """It keeps what it has for groups that were added since the save."""

    def misfit(self, saved: Any) -> str | None:
        return super().misfit(_padded(saved, self.state()))

    def restore(self, saved: Any) -> None:
        super().restore(_padded(saved, self.state()))


def _padded(saved: Any, live: dict[str, Any]) -> Any:
    if isinstance(saved, dict):
        for name in saved.keys() & live.keys() & {"base_lrs", "max_lrs", "min_lrs"}:
            saved[name] = [*saved[name], *live[name][len(saved[name]) :]]
        for pair in zip(*map(_torch.inner_scheduler_states, (saved, live)), strict=False):
            _padded(*pair)
    return saved


class _GrowingOptimizer(OptimizerEntry):
    """Groups that were added since the save, as for layers that have been unfrozen, begin afresh."""

    def misfit(self, saved: Any) -> str | None:
        return super().misfit(self._with_new_groups(saved))

    def restore(self, saved: Any) -> None:
        super().restore(self._with_new_groups(saved))

    def _with_new_groups(self, saved: Any) -> Any:
        if not (isinstance(saved, dict) and "param_groups" in saved):
            return saved
        new = self.target.state_dict()["param_groups"][len(saved["param_groups"]) :]
        return saved | {"param_groups": [*saved["param_groups"], *new]}


def _put_back(live: Any, saved: Any) -> Any:
    """In place where that can be, since the user's code holds the object itself. Returns what is to be held now."""
    if isinstance(live, MutableMapping) and isinstance(saved, Mapping):
        items = {key: _put_back(live.get(key), item) for key, item in saved.items()}
        live.clear()
        for key, item in items.items():
            live[key] = item
    elif isinstance(live, list) and isinstance(saved, list):
        live[:] = [_put_back(live[at] if at < len(live) else None, item) for at, item in enumerate(saved)]
    elif isinstance(live, set) and isinstance(saved, set):
        live.intersection_update(saved)
        live.update(saved)
    elif torch.is_tensor(live) and torch.is_tensor(saved):
        if (live.shape, live.dtype) != (saved.shape, saved.dtype) or 0 in live.stride():
            return saved.to(live.device)
        live.detach().copy_(saved)
    elif isinstance(live, np.ndarray) and getattr(saved, "shape", None) == live.shape:
        live[...] = saved
    else:
        return saved
    return live


def note_attempt(model: nn.Module, folder: str, parts: Mapping[str, Any]) -> None:
    held: dict[str, Callable[[], Any]] = {}
    for name, part in parts.items():
        with contextlib.suppress(TypeError):  # a plain value
            held[name] = weakref.ref(part)
    _attempts[model] = folder, held


def forget_attempt(model: nn.Module) -> None:
    _attempts.pop(model, None)


def made_anew_since_attempt(model: nn.Module, folder: str, parts: Mapping[str, Any]) -> set[str] | None:
    """``None`` unless this very model was trained in this folder, and failed before a checkpoint."""
    where, held = _attempts.get(model, (None, {}))
    own = {name for name, part in parts.items() if (held[name]() is not part if name in held else name in _PARTS)}
    views = [view for view in coordination.from_each(own if where == folder else None) if view is not None]
    return views[0] if views else None
