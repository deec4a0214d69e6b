"""A job's learning rate and schedule: noticing that a resume undoes a change to them, and making one that lasts."""

import functools
import inspect
import math
import numbers
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from nbddp import _torch
from nbddp.errors import UsageError

Settings = dict[str, str]
_RATE, _INITIAL_RATE = "learning rate", "initial learning rate"
_RATES_IN_GROUP = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_RATES_IN_SCHEDULER = ("base_lrs", "max_lrs", "min_lrs")
_MOVING = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "base_lrs", "verbose"}
_OPTIMIZERS_OWN = ("weight_decay", "eps", "momentum", "betas")
_RUN_DOWN = 1e-6
_FUNCTION = "schedule function's"

_left: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""By optimizer: the settings with which a job last left it. Any others are then the user's doing."""


class Rates:
    """Of one optimizer and its scheduler, or of those of each bucket in a decentralized model."""

    def __init__(self, pairs: Sequence[tuple[Optimizer, Any]]) -> None:
        self._pairs, (self._optimizer, self._scheduler) = pairs, pairs[0]

    def settings(self) -> Settings:
        groups, found = self._optimizer.param_groups, {}
        for label, key in [(_RATE, "lr"), (_INITIAL_RATE, "initial_lr"), *((key, key) for key in _OPTIMIZERS_OWN)]:
            is_cycled = key in ("momentum", "betas") and "base_momentum" in groups[0]
            if not is_cycled and (values := [group[key] for group in groups if key in group]):
                found[label] = _text(values if len(set(map(_text, values))) > 1 else values[0])
        for label, scheduler in _with_parts("scheduler", self._scheduler):
            own = _torch.scheduler_settings(scheduler)
            found |= {f"{label}'s {k}": text for k, v in own.items() if k not in _MOVING and (text := _text(v))}
            for function in getattr(scheduler, "lr_lambdas", ())[:1]:
                found |= {f"{_FUNCTION} {k}": text for k, v in _arguments_of(function).items() if (text := _text(v))}
        return found

    def changed_functions(self, yours: Settings, at_start: MutableMapping[str, str]) -> list[str]:
        """A ``LambdaLR``'s arguments that are not as they were. Each is told once."""
        keys = [key for key in yours if key.startswith(_FUNCTION) and at_start.get(key, yours[key]) != yours[key]]
        changed = [f"the {key} has gone from {at_start[key]} to {yours[key]}" for key in keys]
        at_start.update({key: yours[key] for key in keys})
        return changed

    def schedule_new_groups(self) -> None:
        """A scheduler has lists with an item for each group that there was when it was made."""
        for _, part in _with_parts("", self._scheduler):
            for group in self._optimizer.param_groups[len(getattr(part, "base_lrs", self._optimizer.param_groups)) :]:
                part.base_lrs = [*part.base_lrs, group.setdefault("initial_lr", group["lr"])]
                if hasattr(part, "lr_lambdas"):
                    part.lr_lambdas = [*part.lr_lambdas, part.lr_lambdas[-1]]

    def now(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def leave(self) -> None:
        _left[self._optimizer] = self.settings()

    def undone(self, yours: Settings, at_start: Mapping[str, str] | None, has_new_rate: bool) -> list[str]:
        """What a load has just changed, that the user had set to another value than the run's.

        ``at_start`` is what the run began with. Older checkpoints lack it, and then a rate that a scheduler has
        moved cannot be told from one that the user has.
        """
        saved = self.settings()
        usual = _left.get(self._optimizer) or at_start or ({_RATE: yours.get(_RATE)} if self._scheduler else {})
        changed = [key for key, value in yours.items() if value not in (usual.get(key), saved.get(key, value))]
        if has_new_rate or _INITIAL_RATE in changed:
            changed = [key for key in changed if key not in (_RATE, _INITIAL_RATE if has_new_rate else _RATE)]
        return [f"the {key} is {saved[key]}, and yours was {yours[key]}" for key in changed]

    def rate_to_ask_for(self, yours: Settings) -> str:
        """The rate now, had the run been made with the user's."""
        group, initial = self._optimizer.param_groups[0], yours.get(_INITIAL_RATE, "")
        if (
            initial in ("", self.settings().get(_INITIAL_RATE))
            or initial.startswith("[")
            or not group.get("initial_lr")
        ):
            return yours.get(_RATE, "")
        return _text(float(initial) * float(group["lr"]) / float(group["initial_lr"]))

    def checked(self, lr: Any) -> list[float] | None:
        """One rate, or one for each group."""
        if lr is None:
            return None
        rates, groups = list(lr) if isinstance(lr, list | tuple) else [lr], len(self._optimizer.param_groups)
        rates = [rate.item() if torch.is_tensor(rate) and rate.numel() == 1 else rate for rate in rates]
        are_numbers = all(isinstance(rate, numbers.Real) and not isinstance(rate, bool) for rate in rates)
        if not (are_numbers and len(rates) in (1, groups) and all(0 <= rate < math.inf for rate in rates)):
            each = f", or a list of {groups}, one for each group of parameters" if groups > 1 else ""
            raise UsageError(f"resume(lr={lr!r}): expected a number of 0 or more{each}. Try lr=1e-4")
        return list(map(float, rates))

    def set(self, rates: Sequence[float]) -> None:
        """A single rate is the first group's, and the others keep their ratio to it."""
        groups = self._optimizer.param_groups
        now = [float(group["lr"]) for group in groups[: len(rates)]]
        if not now[0] and getattr(self._scheduler, "last_epoch", None) == 0:  # a warm-up, which is to end at this rate
            peaks = [float(group["initial_lr"]) or 1.0 for group in groups]
            factors = [rate / peak for rate, peak in zip(rates, peaks, strict=False)]
            for optimizer, scheduler in self._pairs:
                _scale(optimizer, scheduler, factors * len(groups))
            return
        needs_ratio = self._scheduler is not None or len(rates) < len(groups)
        for rate, group in zip(now, groups, strict=False):
            if needs_ratio and rate <= _RUN_DOWN * float(group.get("initial_lr", 0)):
                raise UsageError(
                    f"resume(lr=): the rate at this checkpoint is {rate:.3g}, so there is nothing to scale. Nothing "
                    "was trained. Resume from another checkpoint, or start a job in a new folder with a new schedule."
                )
        factors = [new / old if old else 1.0 for new, old in zip(rates, now, strict=True)]
        for optimizer, scheduler in self._pairs:
            _scale(optimizer, scheduler, factors if len(rates) > 1 else factors * len(optimizer.param_groups))
            for group, rate in zip(optimizer.param_groups, rates, strict=False):
                group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
            for _, part in _with_parts("", scheduler):
                _torch.note_last_rates(part, [group["lr"] * 1 for group in optimizer.param_groups])


def _scale(optimizer: Optimizer, scheduler: Any, factors: Sequence[float]) -> None:
    for group, factor in zip(optimizer.param_groups, factors, strict=False):
        for key in group.keys() & _RATES_IN_GROUP:
            is_live_tensor = key == "lr" and torch.is_tensor(group[key])  # a compiled step holds it
            group[key] = group[key].mul_(factor) if is_live_tensor else group[key] * factor
    for _, part in _with_parts("", scheduler):
        for name in vars(part).keys() & _RATES_IN_SCHEDULER:
            setattr(part, name, [rate * factor for rate, factor in zip(getattr(part, name), factors, strict=False)])
        if hasattr(part, "eta_min"):
            part.eta_min *= factors[0]


def _arguments_of(function: Any) -> Mapping[str, Any]:
    """Of a ``partial``, as Transformers' schedules are, or those that it closes over."""
    if isinstance(function, functools.partial):
        return function.keywords
    return inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}


def _with_parts(label: str, scheduler: Any) -> Iterator[tuple[str, Any]]:
    if scheduler is not None:
        yield label, scheduler
        for number, part in enumerate(_torch.inner_schedulers(scheduler), 1):
            yield from _with_parts(f"{label} {number}", part)


def _text(value: Any) -> str:
    """Empty for what is no plain setting."""
    if isinstance(value, Mapping):
        value = [item for pair in value.items() for item in pair[: 1 if isinstance(pair[0], int) else 2]]
    if isinstance(value, list | tuple):
        parts = list(map(_text, value))
        return f"[{', '.join(parts)}]" if all(parts) else ""
    if isinstance(value, float) or (torch.is_tensor(value) and value.numel() == 1):
        return f"{float(value):.7g}"
    return str(value) if isinstance(value, int | str) else ""
