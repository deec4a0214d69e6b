"""Keeping track of the wrapped models on this rank, and of what each run does to them."""

import contextlib
import itertools
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from nbddp import _torch
from nbddp.audits import WrapperReset
from nbddp.decentralized.engine import living
from nbddp.rank.models.samples import Sample, Sampler
from nbddp.train.adapters import Adapter, adapter_for
from nbddp.train.self_stepping import SelfStepping

T = TypeVar("T")
GradientMarks = list[tuple[Any, int]]


class Progress(ABC):
    """A framework's own counts of epochs and steps, which are repaired along with its model."""

    @abstractmethod
    def belongs_to(self, module: object) -> bool: ...

    @abstractmethod
    def place(self) -> tuple[int, ...]: ...

    @abstractmethod
    def counters(self) -> list[Any]:
        """Objects with ``state_dict`` and ``load_state_dict``."""


@dataclass
class ModelActivity:
    """What one run has done to a model."""

    forwards_begun: int = 0
    forwards_ended: int = 0
    training_forwards: int = 0
    trained: bool = False
    steps: int = 0
    gradients_before: GradientMarks | None = None
    samples: list[Sample] = field(default_factory=list)
    """Until an optimizer is seen to step it: its parameters at the first forward pass, and at the last two."""
    versions: int | None = None
    """From then on: their count of in-place changes, at the first forward pass of the step that is under way."""
    switches_before: int = 0
    """Of a decentralized model: the calls of ``set_accumulate_grad`` before the run."""
    is_gathered: bool = False
    """The user has called FSDP2's ``unshard``."""


@dataclass(eq=False)
class Model:
    """One wrapper, or FSDP2 module."""

    key: str
    """The same on every rank that has this model."""
    ref: Callable[[], Any]
    activity: ModelActivity = field(default_factory=ModelActivity)
    mid_step: bool = False
    synced: bool | None = None
    """Whether any forward pass since the last step was outside ``no_sync``, or ``None`` if there was none."""
    is_last_synced: bool = True
    steps_alone: bool = False
    """It has stepped on gradients that were not reduced: local SGD."""
    may_step_alone: bool = False
    """It has had a backward pass inside ``no_sync``, in a loop whose updates cannot be seen."""
    joins: int = 0
    """How many ``join()`` blocks it has entered."""
    is_left_armed: bool = False
    """A fault came after its forward pass on all ranks alike, so the next cell may yet run that backward pass."""
    is_unfilled: bool = False
    """A replaced rank has built it alone, and it has yet to get the other ranks' weights."""
    sampler: Sampler | None = None
    replicated: Sequence[torch.Tensor] = ()
    """A DDP model's parameters, for the length of a run: finding them takes a walk through all its modules."""

    @property
    def adapter(self) -> Adapter:
        return adapter_for(self.ref())

    def parameters(self) -> Sequence[torch.Tensor]:
        return [] if (module := self.ref()) is None else adapter_for(module).parameters()


class Models:
    """The registry of this rank's wrapped models. It holds everything weakly, so ``del model`` frees it as ever."""

    def __init__(self) -> None:
        self._models: dict[int, Model] = {}
        """By the id of each one's module. Every step reads this, and a weak dictionary is several calls deep."""
        self._companions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._serials = itertools.count()
        self._made: Counter[str] = Counter()
        self._held: list[object] = []
        self.task = -1
        self.changes = 0
        """Goes up when it may have changed which model a parameter belongs to, or which schedulers there are."""
        self.made = 0
        """How many wrappers and optimizers have been made."""
        self.backward_passes = 0
        """In this run."""
        self.on_use: Callable[[], None] = lambda: None
        self.on_broken_step: Callable[[], None] = lambda: None

    def begin(self, task: int) -> None:
        self.task = task
        self._made.clear()
        self.let_go()

    def forget_activity(self) -> None:
        self.backward_passes = 0
        for model in self.all():
            # Its backward pass may come in this run, with no forward pass to tell us.
            model.activity = ModelActivity(
                gradients_before=gradient_marks(model.parameters()) if model.mid_step else None,
                switches_before=_switches(model),
            )

    def end(self) -> None:
        for model in self.all():
            model.sampler, model.replicated = None, ()  # they would keep parameters that the next cell replaces

    def hold(self) -> None:
        """Keep things alive for their repair: a wrapper that is local to a function goes, but its weights stay."""
        trained = [model.ref() for model in self.all() if model.activity.trained]
        self._held += [*trained, *(self._companions.values() if trained else ())]

    def let_go(self) -> None:
        self._held = []

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """A model from an earlier run of the set-up cell may be collected at any moment, but not within this."""
        modules = [model.ref() for model in self.all()]
        yield
        del modules

    def before_reform(self, groups: Collection[str]) -> None:
        """A decentralized model has an exchange in flight between steps too, which must not outlast its group."""
        for engine in living():
            engine.restart(cut_groups=groups)

    def after_reform(self) -> None:
        """Parameters that were gathered in a group that was cut may be garbage, or there on some ranks only."""
        for model in self.all():
            if model.activity.is_gathered:
                _torch.drop_gathered_parameters(model.ref())

    def before_unshard(self, module: nn.Module, *_: Any) -> None:
        if model := self.of(module):
            model.activity.is_gathered = True

    def before_join(self, module: nn.Module, *_: Any) -> None:
        if model := self.of(module):
            model.joins += 1

    def all(self) -> list[Model]:
        return [model for model in list(self._models.values()) if model.ref() is not None]

    def of(self, module: nn.Module) -> Model | None:
        return self._models.get(id(module))

    def holding(self, parameters: Sequence[torch.Tensor]) -> list[Model]:
        wanted = set(map(id, parameters))
        return [model for model in self.all() if not wanted.isdisjoint(map(id, model.parameters()))]

    def add(self, module: nn.Module, scope: str) -> Model:
        # Ranks of one group make their models in the same order, so this key names the same model on each.
        self.on_use()
        self._made[scope] += 1
        return self.adopt(module, f"{self.task}/{scope}/{self._made[scope]}")

    def adopt(self, module: nn.Module, key: str) -> Model:
        def on_death(_: object) -> None:
            model.replicated = ()  # the record may outlast the module, and its weights must not
            self._models.pop(identity, None)
            self._note_change()

        identity = id(module)
        model = self._models[identity] = Model(key, weakref.ref(module, on_death))
        self._note_change()
        self.made += 1
        return model

    def _note_change(self, *_: Any) -> None:
        self.changes += 1

    def companions(self, kind: Callable[..., T]) -> list[T]:
        """The live optimizers, schedulers or scalers, oldest first."""
        return [value for _, value in sorted(self._companions.items()) if isinstance(value, kind)]  # type: ignore[arg-type]

    def add_companion(self, value: object, *_: Any) -> None:
        if not any(known is value for known in self._companions.values()):
            self._companions[next(self._serials)] = value
            self.changes += 1
            self.made += isinstance(value, Optimizer)

    def optimizers_of(self, parameters: Sequence[torch.Tensor]) -> list[Optimizer]:
        wanted = set(map(id, parameters))
        return [each for each in self.companions(Optimizer) if not wanted.isdisjoint(map(id, parameters_of(each)))]

    def before_forward(self, module: nn.Module) -> None:
        model = self.of(module)
        if model is None:
            return
        activity = model.activity
        if not activity.forwards_begun:
            self.on_use()
        activity.forwards_begun += 1
        if not torch.is_grad_enabled():
            return
        activity.training_forwards += 1
        if not activity.trained:
            self.changes += 1  # FSDP knows its parameters only after its first forward
            if activity.gradients_before is None:
                activity.gradients_before = gradient_marks(model.parameters())
        if model.is_left_armed:
            model.is_left_armed = False
            model.adapter.reset(WrapperReset())
        if not activity.steps and model.adapter.kind == "replicated" and not _torch.is_capturing():
            model.sampler = model.sampler or Sampler(model.parameters())
            activity.samples.append(model.sampler.take())
            del activity.samples[1:-2]
        if activity.steps and not model.mid_step:
            if not model.replicated and model.adapter.kind == "replicated":
                model.replicated = model.parameters()
            activity.versions = _torch.versions(model.replicated or model.parameters())
        activity.trained = model.mid_step = True
        model.is_last_synced = getattr(module, "require_backward_grad_sync", True)
        model.synced = model.synced or model.is_last_synced

    def after_forward(self, module: nn.Module, *_: Any) -> None:
        if model := self.of(module):
            model.activity.forwards_ended += 1

    def on_update(self, models: Sequence[Model]) -> None:
        for model in models:
            model.activity.steps, model.activity.versions = model.activity.steps + 1, None
            model.activity.trained, model.mid_step, model.is_left_armed = True, False, False
            model.steps_alone |= model.synced is False
            model.synced = model.sampler = None

    def unstepped(self) -> list[Model]:
        """Those that this run trains, and that no torch optimizer has stepped in it yet."""
        return [m for m in self.all() if m.activity.trained and not m.activity.steps and m.parameters()]

    def has_one_without_optimizer(self) -> bool:
        """Whether this run trains a model that no torch optimizer steps, so that its update cannot be seen."""
        unstepped = self.unstepped()
        if not unstepped:
            return False
        stepped = self.holding([p for optimizer in self.companions(Optimizer) for p in parameters_of(optimizer)])
        return any(model not in stepped for model in unstepped)


def _switches(model: Model) -> int:
    wrapper = model.ref()
    return int(wrapper.engine.switches) if isinstance(wrapper, SelfStepping) else 0


def is_left_accumulating(model: Model) -> bool:
    """By this run. If that has failed, no later backward pass would be a step."""
    return _switches(model) != model.activity.switches_before and bool(model.ref().engine.accumulating)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """Those of a lazy layer that has never run are left out: it has no numbers, and most calls on them raise."""
    groups = getattr(optimizer, "param_groups", ())
    return [each for group in groups for each in group["params"] if type(each) is not nn.UninitializedParameter]


def gradient_marks(parameters: Sequence[torch.Tensor]) -> GradientMarks:
    return [(weakref.ref(p.grad), _torch.version(p.grad)) for p in parameters if p.is_leaf and p.grad is not None]


def gradients_differ(before: GradientMarks, after: GradientMarks) -> bool:
    return [(id(ref()), version) for ref, version in before] != [(id(ref()), version) for ref, version in after]
