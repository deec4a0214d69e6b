"""Why a saved state is not that of an optimizer or a scheduler. torch itself loads nearly anything into those."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbddp import _torch

_TELLING_SETTINGS = {"betas", "momentum", "alpha", "rho", "lr_decay", "accum_iter", "amsgrad", "momentum_decay"}
_TELLING_SETTINGS |= {"etas", "lambd", "max_iter", "beta2_decay", "ns_steps"}
"""A later torch may add a setting, but only another algorithm has one of these more or less."""
_SLOTS_LIKE_PARAMETER = {"exp_avg", "exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum", "ax", "prev"}
_IN_SOME_RELEASES = {"verbose", "anneal_func", "scale_fn", "mode_worse", "default_min_lr"}


def torchs_kind(value: object) -> str | None:
    """The class of torch's that it is or derives from, and for a chain of schedulers those of its parts."""
    own = (kind for kind in type(value).__mro__ if kind not in (Optimizer, LRScheduler))
    name = next((kind.__name__ for kind in own if kind.__module__.startswith("torch.optim.")), None)
    parts = _torch.inner_schedulers(value) if isinstance(value, LRScheduler) else ()
    return f"{name} of {', '.join(torchs_kind(part) or 'your own' for part in parts)}" if name and parts else name


def optimizer_misfit(optimizer: Optimizer, saved: Any, inner: Optimizer | None = None) -> str | None:
    """``inner`` has the algorithm, if ``optimizer`` only shards that."""
    if not isinstance(saved, dict) or not {"param_groups", "state"} <= saved.keys():
        return "what was saved is not an optimizer"
    then, now = ([len(g["params"]) for g in groups] for groups in (saved["param_groups"], optimizer.param_groups))
    if then != now:
        return f"its groups had {then} parameters and now have {now}"
    settings, own = saved["param_groups"][0].keys(), (inner or optimizer).defaults.keys()
    if differing := sorted((own ^ settings) & _TELLING_SETTINGS):
        return f"it was another kind of optimizer (only one of the two has {differing[0]})"
    return _shapes_misfit(optimizer, saved) if torchs_kind(inner or optimizer) else None


def _shapes_misfit(optimizer: Optimizer, saved: dict[str, Any]) -> str | None:
    for number, parameter in zip(_members(saved["param_groups"]), _members(optimizer.param_groups), strict=True):
        for slot, value in saved["state"].get(number, {}).items():
            has_shape = slot in _SLOTS_LIKE_PARAMETER and torch.is_tensor(value)
            if has_shape and not torch.nn.parameter.is_lazy(parameter) and value.shape != parameter.shape:
                return f"its parameter {number} had shape {list(value.shape)} and now has {list(parameter.shape)}"
    return None


def _members(groups: Iterable[dict[str, Any]]) -> list[Any]:
    return [member for group in groups for member in group["params"]]


def scheduler_misfit(scheduler: LRScheduler, saved: Any) -> str | None:
    if not isinstance(saved, dict):
        return "what was saved is not a scheduler"
    own, parts = scheduler.state_dict(), _torch.inner_schedulers(scheduler)
    telling = (
        (own.keys() ^ saved.keys()) if type(scheduler).__module__.startswith("torch.") else own.keys() - saved.keys()
    )
    if differing := sorted(name for name in telling - _IN_SOME_RELEASES if not str(name).startswith("_")):
        return f"it was another kind of scheduler (only one of the two has {differing[0]})"
    for name in ("base_lrs", "min_lrs"):
        if name in own and len(saved[name]) != len(own[name]):
            return f"it was for {len(saved[name])} groups of parameters, and is now for {len(own[name])}"
    saved_parts = _torch.inner_scheduler_states(saved)
    if len(parts) != len(saved_parts):
        return f"it was made of {len(saved_parts)} schedulers, and is now of {len(parts)}"
    return next(filter(None, map(scheduler_misfit, parts, saved_parts)), None)
