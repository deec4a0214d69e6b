"""Saying when a learning rate that a live task has set will not last."""

import contextlib
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau, SequentialLR

from nbddp import _torch
from nbddp.rank.models.registry import Models

_WATCHED_UPDATES = 2


class RateWatch:
    """A scheduler is asked at once. A schedule that is written into the loop shows only at the next updates."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._set: weakref.WeakKeyDictionary[Optimizer, list[list[Any]]] = weakref.WeakKeyDictionary()
        """The rates that were set, once for each update that is still to be watched."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = [(optimizer, _rates(optimizer)) for optimizer in self._models.companions(Optimizer)]
        schedules = {id(each): _bases(each) for each in self._schedulers()}
        yield
        for optimizer, old in before:
            if (new := _rates(optimizer)) == old or len(new) != len(old):
                continue
            own = [each for each in self._schedulers() if each.optimizer is optimizer]
            inner = {id(part) for each in own for part in _torch.inner_schedulers(each)}
            active = [part for each in own if id(each) not in inner for part in _in_force(each)]
            if not own:
                self._set[optimizer] = [new] * _WATCHED_UPDATES
            for scheduler in active:
                if schedules.get(id(scheduler)) == _bases(scheduler) and _ignores_rate(scheduler, old):
                    print(_overwritten(scheduler, old, new, is_inner=id(scheduler) in inner), file=sys.stderr)

    def _schedulers(self) -> list[LRScheduler]:
        """Not one that was copied or unpickled without its optimizer."""
        every = self._models.companions(LRScheduler)
        return [each for each in every if hasattr(getattr(each, "optimizer", None), "param_groups")]

    def before_update(self, optimizer: Optimizer, _: bool) -> None:
        if self._set and (expected := self._set.get(optimizer)):
            if (rates := _rates(optimizer)) != expected.pop():
                expected.clear()
                print(
                    f"The loop has overwritten the learning rate that a live cell set, with {rates[0]:.3g}. "
                    "Change the variable that it computes the rate from.",
                    file=sys.stderr,
                )
            if not expected:
                del self._set[optimizer]

    def end(self) -> None:
        self._set.clear()


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in getattr(optimizer, "param_groups", ()) if group.get("lr") is not None]


def _bases(scheduler: LRScheduler) -> list[float]:
    peaks = [group.get("max_lr", 0) for group in scheduler.optimizer.param_groups]
    return [float(rate) for rate in (*getattr(scheduler, "base_lrs", ()), *peaks)]


def _in_force(scheduler: LRScheduler) -> list[LRScheduler]:
    inner = _torch.inner_schedulers(scheduler)
    if isinstance(scheduler, SequentialLR):
        inner = [inner[_torch.stage_of(scheduler)]]
    return [part for each in inner for part in _in_force(each)] if inner else [scheduler]


def _ignores_rate(scheduler: LRScheduler, old: list[float]) -> bool:
    """Most multiply the rate that they find. Others compute it afresh, and so give the same from the old one."""
    groups = scheduler.optimizer.param_groups
    if isinstance(scheduler, ReduceLROnPlateau) or len(groups) != len(old):
        return False
    kept = [dict(group) for group in groups]
    try:
        with warnings.catch_warnings(action="ignore"):
            from_new = list(map(float, scheduler.get_lr()))
            for group, rate in zip(groups, old, strict=True):
                group["lr"] = rate
            return from_new == list(map(float, scheduler.get_lr()))
    except Exception:  # a scheduler of the user's own need not have this method
        return False
    finally:
        for group, own in zip(groups, kept, strict=True):
            group.update(own)


def _overwritten(scheduler: LRScheduler, old: list[float], new: list[float], is_inner: bool) -> str:
    factor = next((f"{b / a:.3g}" for a, b in zip(old, new, strict=True) if a and a != b), "0.1")
    fix = f"scheduler.base_lrs = [rate * {factor} for rate in scheduler.base_lrs]"
    if "min_lr" in scheduler.optimizer.param_groups[0]:  # OneCycleLR keeps its rates there
        fix = f'for group in optimizer.param_groups: group.update({{key: group[key] * {factor} for key in ("initial_lr", "max_lr", "min_lr")}})'  # noqa: E501
    whose = ", where scheduler is that inner one" if is_inner else ""
    return (
        f"{type(scheduler).__name__} will overwrite this learning rate at its next step. "
        f"To make it last, change the schedule{whose}:\n{fix}"
    )
