"""Putting a job's objects back as a checkpoint has them, also the one from before its first step."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from nbddp.train import coordination
from nbddp.train.checkpoint.checkpoint import Checkpoint
from nbddp.train.entries import Entry, OptimizerEntry, entry_for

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
            _put_back(users, name, plain[name])
        elif name not in saved:
            coordination.warn(f"{where} has no {name}, so that stays as it is.")


def warn_of_unused(checkpoint: Checkpoint, given: Mapping[str, Any], where: str) -> None:
    names = [*checkpoint.objects, *checkpoint.plain_values()]
    if unused := [name for name in names if name not in (*given, "position", "job")]:
        coordination.warn(f"{where} also has {', '.join(unused)}, which this job lacks. It goes on without.")


def _entry(name: str, value: Any) -> Entry | None:
    entry = entry_for(name, value)
    return _GrowingOptimizer(value) if type(entry) is OptimizerEntry else entry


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


def _put_back(holder: Mapping[str, Any], name: str, saved: Any) -> None:
    """In place where that can be, since the user's code holds the object itself."""
    live = holder[name]
    if isinstance(live, MutableMapping | set) and isinstance(saved, Mapping | set):
        live.clear()
        live.update(saved)
    elif isinstance(live, list) and isinstance(saved, list):
        live[:] = saved
    elif hasattr(live, "__setitem__") and getattr(live, "shape", None) == getattr(saved, "shape", False):
        with torch.no_grad():
            live[...] = saved.to(live.device) if torch.is_tensor(saved) else saved
    elif isinstance(holder, MutableMapping):
        holder[name] = saved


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
