"""``stale-optimizer``: finding which parameters get gradients, and whether an optimizer that steps holds any."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nbddp.protocol.evidence import StaleOptimizer
from nbddp.rank.checks import digests, labels
from nbddp.rank.checks.pace import Pace, Update, is_due
from nbddp.rank.models.registry import parameters_of
from nbddp.rank.models.trainings import name_of
from nbddp.rank.reporting.evidence import EvidenceBuffer

_PATIENT_UPDATES = 12
"""An optimizer may idle for some steps, as that of another task's head does."""
_FIRST_LATE_LOOK = 64
_MOST_PASSES_PER_UPDATE = 4


def leaves_of(outputs: Sequence[Any]) -> list[torch.Tensor]:
    """The tensors to whose gradients a backward pass from these will add."""
    pending = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor) and output.grad_fn]
    seen, leaves = set(pending), []
    for node in pending:
        if not (following := node.next_functions):
            leaves += [node.variable] if hasattr(node, "variable") else []
        for other, _ in following:
            if other is not None and other not in seen:
                seen.add(other)
                pending.append(other)
    return leaves


@dataclass
class _Look:
    """Watching one optimizer's updates until one of them has gradients."""

    updates: int = 0
    gradients: float | None = None
    finding: StaleOptimizer | None = None


class OptimizerCheck:
    """Looks at each optimizer when a training begins, and then now and again."""

    def __init__(self, namespace: Mapping[str, Any], pace: Pace, buffer: EvidenceBuffer) -> None:
        self._namespace, self._pace, self._buffer = namespace, pace, buffer
        self._looks: dict[int, _Look] = {}
        self._training: dict[int, int] = {}
        self._stepping: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._leaves: dict[int, torch.Size | None] = {}
        """By their ids, the shapes of those that are parameters."""
        self._passes_left = 0

    @property
    def is_looking(self) -> bool:
        return bool(self._looks)

    @property
    def wants_leaves(self) -> bool:
        return self._passes_left > 0 or (self._pace.is_early and self._pace.passes_in_training < 2)

    def note_leaves(self, leaves: Sequence[torch.Tensor]) -> None:
        if not self._pace.passes_in_training:
            self._leaves.clear()
        self._leaves |= {id(leaf): leaf.shape if isinstance(leaf, nn.Parameter) else None for leaf in leaves}
        self._passes_left -= 1

    def before_update(self, update: Update) -> None:
        number, pace = update.number, self._pace
        if self._training.get(number) != pace.training and pace.is_early:
            self._training[number], self._looks[number] = pace.training, _Look()
            self._stepping.add(update.optimizer)
        if number in self._looks:
            self._look(update, self._looks[number])
        elif update.done >= _FIRST_LATE_LOOK and is_due(update.done):
            if not self._looks:
                self._leaves.clear()
            self._looks[number] = _Look()
        self._passes_left = _MOST_PASSES_PER_UPDATE if self._looks else 0

    def end(self) -> None:
        for look in self._looks.values():
            if look.finding:
                self._buffer.add(look.finding)

    def _look(self, update: Update, look: _Look) -> None:
        own = parameters_of(update.optimizer)
        gradients = [parameter.grad for parameter in own if parameter.grad is not None]
        is_live = any(id(parameter) in self._leaves for parameter in own) or not all(
            map(digests.is_readable, gradients)
        )
        # Master weights get copies of the model's gradients. Only in that rare case does this wait for the GPU.
        digest = None if is_live else digests.of_some(gradients).total() or None
        if is_live or (digest is not None and look.updates and digest != look.gradients):
            del self._looks[update.number]
            return
        is_certain = digest is None or look.updates > 0
        look.updates, look.gradients = look.updates + 1, digest
        look.finding = self._finding(update.optimizer, own) if is_certain else None
        if look.updates >= _PATIENT_UPDATES:
            del self._looks[update.number]
            if look.finding:
                self._buffer.add(look.finding)

    def _finding(self, optimizer: Optimizer, own: Sequence[torch.Tensor]) -> StaleOptimizer | None:
        others = {
            id(parameter) for other in self._stepping if other is not optimizer for parameter in parameters_of(other)
        }
        orphans = {key: shape for key, shape in self._leaves.items() if key not in others and shape is not None}
        if others and not {parameter.shape for parameter in own} <= set(orphans.values()):
            return None  # it idles, beside a part that nobody is meant to train
        if not orphans:
            return None
        name = name_of(optimizer, self._namespace)
        label = f"`{name}`" if name else f"the {type(optimizer).__name__} optimizer"
        return StaleOptimizer(label, labels.of_owner(next(iter(orphans)), self._namespace))
