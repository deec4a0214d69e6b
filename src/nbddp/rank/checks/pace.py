"""How far a run has come, and when the checks look. Ranks that do the same steps look at the same ones."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from nbddp.protocol.evidence import BATCHES_COMPARED, EARLY_STEPS, PATIENT_STEPS
from nbddp.rank.models.registry import Models, parameters_of
from nbddp.rank.models.updates import Record, Tracked

_EARLY = frozenset({0, 1, 2, 4, 8, EARLY_STEPS, 64, 256})


def is_due(done: int) -> bool:
    return done in _EARLY or done % PATIENT_STEPS == 0


@dataclass
class Update:
    """An optimizer's step that is about to be taken."""

    optimizer: Optimizer
    tracked: Tracked
    number: int
    """The optimizer's place among those that have stepped in this run."""
    done: int
    """Its earlier steps in this run."""


class Pace:
    """Counts one run's backward passes and steps. A *training* begins whenever a wrapper or an optimizer is made."""

    def __init__(self, models: Models) -> None:
        self._models, self._made = models, -1
        self._turns: dict[int, Record] = {}
        """Of the optimizers in this training, the one that stepped longest ago first."""
        self.passes = self.passes_in_training = 0
        self.training = -1
        self.is_early = False
        """Whether this is one of a training's first passes."""
        self.has_updated = False
        self.awaits_optimizer = False
        """A torch optimizer holds what gets gradients. Otherwise each backward pass counts as a step."""
        self._awaited: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def catch_up(self) -> None:
        if self._made != self._models.made:
            self._made, self.passes_in_training = self._models.made, 0
            self.training += 1
            self.is_early = self.training < EARLY_STEPS or is_due(self.training)  # each step may make an optimizer
            self._turns.clear()

    @property
    def has_turns(self) -> bool:
        """Whether an optimizer has stepped in this training."""
        return bool(self._turns)

    @property
    def step(self) -> int:
        """The number of the step under way, from 0 as ``log`` counts."""
        for record in self._turns.values():
            return record.updates
        return 0 if self.awaits_optimizer else self.passes_in_training

    def note_update(self, record: Record) -> None:
        self.has_updated = True
        self._turns.pop(id(record), None)
        self._turns[id(record)] = record

    def before_pass(self, leaves: Callable[[], Sequence[torch.Tensor]]) -> None:
        if not self.passes_in_training and self.is_early:
            self._awaited = weakref.WeakSet(self._models.optimizers_of(leaves()))
            self.awaits_optimizer = bool(self._awaited)
        elif self.awaits_optimizer and not self._turns:
            # With none left, the gradients have been used by an update that is compiled, or by hand.
            self.awaits_optimizer = any(p.grad is not None for each in self._awaited for p in parameters_of(each))

    def note_pass(self) -> None:
        self.passes += 1
        self.passes_in_training += 1
        self.is_early &= self.passes_in_training < BATCHES_COMPARED
