"""Keeping track of the distributed models on this rank, and of what each run does to them."""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbddp import _torch
from nbddp.decentralized import DecentralizedDataParallel
from nbddp.decentralized.engine import living


class Progress(ABC):
    """A framework's own counts of epochs and steps, which are mended along with its model."""

    @abstractmethod
    def belongs_to(self, module: object) -> bool: ...

    @abstractmethod
    def place(self) -> tuple[int, ...]: ...

    @abstractmethod
    def counters(self) -> list[Any]:
        """Objects with ``state_dict`` and ``load_state_dict``."""


@dataclass
class Activity:
    """What one run has done to a model."""

    forwards: int = 0
    trained: bool = False
    steps: int = 0
    updating: bool = False
    gradients_before: list[tuple[Any, int]] | None = None


@dataclass
class Model:
    key: str
    ref: Callable[[], Any]
    """To the wrapper, or to FSDP's state."""
    activity: Activity = field(default_factory=Activity)
    mid_step: bool = False
    synced: bool | None = None
    """Whether any forward pass since the last step was outside ``no_sync``, or ``None`` if there was none."""
    steps_alone: bool = False
    """It has stepped on gradients that were not reduced: local SGD."""
    ever_rebuilt_buckets: bool = False
    builtin_hook: Any = None

    def parameters(self) -> Sequence[torch.Tensor]:
        target = self.ref()
        if isinstance(target, DistributedDataParallel):
            return list(_torch.replicated_parameters(target).values())
        if isinstance(target, DecentralizedDataParallel):
            return target.engine.parameters
        return list(_torch.fsdp_parameters(target)) if target is not None and _torch.is_fsdp_root(target) else []

    def gradient_marks(self) -> list[tuple[Any, int]]:
        return [(weakref.ref(p.grad), _torch.version(p.grad)) for p in self.parameters() if p.grad is not None]


class Models:
    """Holds everything weakly, so that ``del model`` frees it as ever."""

    def __init__(self) -> None:
        self._models: weakref.WeakKeyDictionary[Any, Model] = weakref.WeakKeyDictionary()
        self._companions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stepped_by: weakref.WeakKeyDictionary[Optimizer, list[Model]] = weakref.WeakKeyDictionary()
        self._serials = itertools.count()
        self._made: Counter[str] = Counter()
        self._held: list[object] = []
        self._backward_mark: int | None = None
        self._ran_backward = False
        self.task = -1
        self.on_use: Callable[[], None] = lambda: None
        self.on_broken_step: Callable[[], None] = lambda: None

    def begin(self, task: int) -> None:
        self.task, self._ran_backward = task, False
        self.let_go()
        self._made.clear()
        self._stepped_by.clear()
        for model in self.all():
            # Its backward pass may come in this run, with no forward pass to tell us.
            model.activity = Activity(gradients_before=model.gradient_marks() if model.mid_step else None)
        self._backward_mark = _torch.count_backward_passes() if any(model.mid_step for model in self.all()) else None

    def has_run_backward(self) -> bool:
        """Whether this run has. It is known only if the run began with a model in mid-step."""
        mark, self._backward_mark = self._backward_mark, None
        self._ran_backward = self._ran_backward if mark is None else _torch.count_backward_passes() > mark + 1
        return self._ran_backward

    def hold(self) -> None:
        """Keep the wrappers alive for their repair: one that is local to a function goes, but its weights stay."""
        self._held = [model.ref() for model in self.all() if model.activity.trained]

    def let_go(self) -> None:
        self._held = []

    def before_reform(self, groups: Collection[str]) -> None:
        """A decentralized model has an exchange in flight between steps too, which must not outlast its group."""
        for engine in living():
            engine.restart(cut_groups=groups)

    def all(self) -> list[Model]:
        return list(self._models.values())

    def of(self, target: object) -> Model | None:
        return self._models.get(target)

    def adopt(self, target: object, key: str) -> Model:
        model = self._models[target] = Model(key, weakref.ref(target))
        self._stepped_by.clear()
        return model

    def companions(self, kind: type) -> list[Any]:
        """The live optimizers, schedulers or scalers, oldest first."""
        return [value for _, value in sorted(self._companions.items()) if isinstance(value, kind)]

    def add_companion(self, value: object, *_: Any) -> None:
        if not any(known is value for known in self._companions.values()):
            self._companions[next(self._serials)] = value

    def add(self, target: object, scope: str) -> None:
        # Ranks of one group make their models in the same order, so this key names the same model on each.
        self.on_use()
        self._made[scope] += 1
        self.adopt(target, f"{self.task}/{scope}/{self._made[scope]}")

    def on_builtin_hook(self, target: object, hook: Any = None) -> None:
        if model := self.of(target):
            model.builtin_hook = hook

    def on_forward(self, target: Any) -> None:
        model = self.of(target)
        if model is None:
            return
        activity = model.activity
        if not activity.forwards:
            self.on_use()
        activity.forwards += 1
        if torch.is_grad_enabled():
            if not activity.trained:
                self._stepped_by.clear()  # FSDP knows its parameters only after its first forward
                if activity.gradients_before is None:
                    activity.gradients_before = model.gradient_marks()
            activity.trained = model.mid_step = True
            model.synced = model.synced or getattr(target, "require_backward_grad_sync", True)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        # With a closure, an error is far likelier to come from the closure than from the update.
        for model in self.stepped_by(optimizer):
            model.activity.trained, model.activity.updating = True, not has_closure

    def after_step(self, optimizer: Optimizer) -> None:
        for model in self.stepped_by(optimizer):
            model.activity.steps += 1
            model.activity.updating = model.mid_step = False
            model.steps_alone |= model.synced is False
            model.synced = None

    def has_one_without_optimizer(self) -> bool:
        """Whether this run trains a model that no torch optimizer steps, so that its update cannot be seen."""
        unstepped = [m for m in self.all() if m.activity.trained and not m.activity.steps and m.parameters()]
        if not unstepped:
            return False
        stepped = {id(model) for optimizer in self.companions(Optimizer) for model in self.stepped_by(optimizer)}
        return any(id(model) not in stepped for model in unstepped)

    def stepped_by(self, optimizer: Optimizer) -> list[Model]:
        models = self._stepped_by.get(optimizer)
        if models is None:
            own = {id(p) for group in optimizer.param_groups for p in group["params"]}
            models = self._stepped_by[optimizer] = [m for m in self.all() if own & set(map(id, m.parameters()))]
        return models
