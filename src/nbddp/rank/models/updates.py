"""Following every optimizer's updates, and keeping the evidence that a repair needs.

A repair overwrites a rank's state only if that shows the ranks to have been equal before the step that was cut, and
nothing but that step to have changed it since.
"""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from nbddp import _torch
from nbddp.audits import Spoilage
from nbddp.rank.models.registry import GradientMarks, Model, Models, gradient_marks, parameters_of
from nbddp.rank.models.samples import Sample, Sampler
from nbddp.train.checkpoint.values import is_sharded

Samples = dict[str, Sample]
"""By the key of each part."""


class Part:
    """The parameters of one optimizer that are in one wrapper, or those that are in none."""

    def __init__(self, key: str, model: Model | None, parameters: list[torch.Tensor]) -> None:
        self.key, self.model, self.parameters = key, model, parameters
        self.sampler = Sampler([] if model and model.adapter.kind == "decentralized" else parameters)


@dataclass
class Record:
    """What one run has done with one optimizer."""

    updates: int = 0
    """A step that its scaler skipped counts too."""
    first_turn: int = 0
    last_turn: int = 0
    """Among the updates of all optimizers on this rank."""
    is_updating: bool = False
    is_counted: bool = True
    """The last update that began. torch calls its hooks twice over if a subclass's ``step`` calls its base's."""
    first: Samples = field(default_factory=dict)
    before: Samples = field(default_factory=dict)
    after: Samples = field(default_factory=dict)
    versions: int = 0
    """The sum of the parameters' counts of in-place changes, after the last update."""
    settings: dict[int, list[Any]] = field(default_factory=dict)
    """Learning rates and the like, by the number of the update: the first, and the last two."""
    gradients_before: GradientMarks = field(default_factory=list)


@dataclass
class Lockstep:
    """Whether a scheduler is stepped once after each update."""

    place: int
    """Where it was at the last update."""
    leads: bool
    """It was stepped before the first update, so it is not owed a step after one."""
    holds: bool = False


class Tracked:
    """What ``Updates`` knows of one optimizer. It must not hold that, which is its key in a weak dictionary."""

    def __init__(self) -> None:
        self.record = Record()
        self.spoilage: Spoilage = ""
        """It outlasts the run, until a repair has succeeded or the user has been told that none can."""
        self.scaler: Callable[[], Any] = lambda: None
        self.locksteps: weakref.WeakKeyDictionary[LRScheduler, Lockstep] = weakref.WeakKeyDictionary()
        self.parts: list[Part] = []
        self.schedulers: list[weakref.ref[LRScheduler]] = []
        self.known_for: object = None


class Updates:
    """Follows each optimizer's steps from the step boundary, and keeps the evidence that ``Auditor`` reports."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._tracked: weakref.WeakKeyDictionary[Optimizer, Tracked] = weakref.WeakKeyDictionary()
        self._turns = itertools.count(1)
        self._updates_before_scaler = 0
        self.on_update: Callable[[Optimizer, Tracked], None] = lambda *_: None
        """Once before each update, also for one that a scaler skips."""
        self.on_updated: Callable[[Record], None] = lambda _: None
        """And once after."""

    def begin(self) -> None:
        for optimizer in self._models.companions(Optimizer):
            tracked = self._tracked.setdefault(optimizer, Tracked())
            tracked.record = Record(gradients_before=gradient_marks(parameters_of(optimizer)))

    def end(self) -> None:
        for tracked in self._tracked.values():
            tracked.parts, tracked.known_for = [], None  # they would keep the memory of parameters that are replaced

    def of(self, optimizer: Optimizer) -> Tracked:
        tracked = self._tracked.get(optimizer) or self._tracked.setdefault(optimizer, Tracked())
        parameters = parameters_of(optimizer)
        if tracked.known_for != (now := (self._models.changes, list(map(id, parameters)))):
            tracked.known_for, tracked.parts = now, self._split(parameters)
            schedulers = [s for s in self._models.companions(LRScheduler) if getattr(s, "optimizer", None) is optimizer]
            inner = {id(part) for scheduler in schedulers for part in _torch.inner_schedulers(scheduler)}
            tracked.schedulers = [weakref.ref(scheduler) for scheduler in schedulers if id(scheduler) not in inner]
        return tracked

    def before_update(self, optimizer: Optimizer, may_fail_untorn: bool) -> None:
        """``may_fail_untorn`` if an error is far likelier to come before the update than from it, as with a closure."""
        tracked = self.of(optimizer)
        record = tracked.record
        record.is_updating = not may_fail_untorn
        if not record.is_counted:
            return
        record.is_counted, record.before = False, sample(tracked)
        record.first = record.first or record.before
        record.settings[record.updates + 1] = settings_of(optimizer)
        if record.updates > 2:
            record.settings.pop(record.updates - 1, None)
        for part in tracked.parts:
            if part.model:
                part.model.activity.trained = True
        self.on_update(optimizer, tracked)

    def after_update(self, optimizer: Optimizer) -> None:
        tracked = self._tracked.get(optimizer)
        if tracked is None or not tracked.record.is_updating:  # else no code of the user's has run since `of`
            tracked = self.of(optimizer)
        record = tracked.record
        record.is_updating, record.after, record.versions = False, sample(tracked), versions_of(tracked)
        if record.is_counted:
            return
        record.is_counted, record.updates, record.last_turn = True, record.updates + 1, next(self._turns)
        record.first_turn = record.first_turn or record.last_turn
        self._models.on_update([part.model for part in tracked.parts if part.model])
        for scheduler in schedulers_of(tracked) if tracked.schedulers else ():
            place = place_of(scheduler)
            lockstep = tracked.locksteps.setdefault(scheduler, Lockstep(place, leads=place == 1))
            lockstep.place, lockstep.holds = place, place == lockstep.place + 1
        self.on_updated(record)

    def before_scaler_step(self, scaler: torch.amp.GradScaler, optimizer: Any = None, *_: Any) -> None:
        if isinstance(optimizer, Optimizer):
            tracked = self.of(optimizer)
            tracked.scaler, self._updates_before_scaler = weakref.ref(scaler), tracked.record.updates

    def after_scaler_step(self, _scaler: torch.amp.GradScaler, optimizer: Any = None, *_: Any) -> None:
        """A step that is skipped for its infinite gradients has still been taken: the scale and the schedule move."""
        is_known = isinstance(optimizer, Optimizer) and not _torch.is_capturing()
        if is_known and self._tracked[optimizer].record.updates == self._updates_before_scaler:
            self.before_update(optimizer, may_fail_untorn=True)
            self.after_update(optimizer)

    def _split(self, parameters: list[torch.Tensor]) -> list[Part]:
        # Of two wrappers around one module, the newer is in use.
        owners = {id(parameter): model for model in self._models.all() for parameter in model.parameters()}
        parts: dict[str, tuple[Model | None, list[torch.Tensor]]] = {}
        for parameter in parameters:
            model = owners.get(id(parameter))
            key = model.key if model else "sharded" if is_sharded(parameter) else "plain"
            parts.setdefault(key, (model, []))[1].append(parameter)
        return [Part(key, model, own) for key, (model, own) in parts.items()]


def sample(tracked: Tracked) -> Samples:
    return {part.key: part.sampler.take() for part in tracked.parts}


def versions_of(tracked: Tracked) -> int:
    return sum([_torch.versions(part.parameters) for part in tracked.parts])


def settings_of(optimizer: Optimizer) -> list[Any]:
    """A setting that is a tensor is left out, since reading it would wait for the GPU."""
    return [value for group in optimizer.param_groups for value in group.values() if type(value) is float]


def schedulers_of(tracked: Tracked) -> list[LRScheduler]:
    return [scheduler for reference in tracked.schedulers if (scheduler := reference()) is not None]


def place_of(scheduler: LRScheduler) -> int:
    if hasattr(scheduler, "last_epoch"):
        return scheduler.last_epoch
    return max(map(place_of, _torch.inner_schedulers(scheduler)), default=0)


def schedulers_owed_a_step(tracked: Tracked) -> list[LRScheduler]:
    """Those that have followed each update with a step, but not the last."""
    return [
        scheduler
        for scheduler, lockstep in tracked.locksteps.items()
        if tracked.record.updates and lockstep.holds and not lockstep.leads and place_of(scheduler) == lockstep.place
        if not isinstance(scheduler, ReduceLROnPlateau)
    ]
