"""The evidence for ``not-wrapped``: what happens to parameters that are updated, and that no wrapper has."""

import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nbddp.protocol.evidence import EARLY_STEPS, PATIENT_STEPS, Unwrapped
from nbddp.rank.checks import digests, labels
from nbddp.rank.checks.pace import Update, is_due
from nbddp.rank.checks.replicas import rates_of
from nbddp.rank.checks.traffic import Traffic
from nbddp.rank.models.registry import Models
from nbddp.rank.models.samples import Layout, Sample, Sampler, pieces
from nbddp.rank.models.updates import Part, Record
from nbddp.rank.reporting.evidence import EvidenceBuffer
from nbddp.train.snapshots import Snapshot

_BY_HAND = -1
_MOST_INNER_STEPS = 100


@dataclass
class _Loose:
    """Parameters in no wrapper. It holds only samples, since a function's model may go before the cell ends."""

    names: Sequence[str]
    sizes: list[int]
    first: Sample
    layout: Layout
    operations: int
    exchanges: int
    stepped: Callable[[], Sample]
    """After the latest update."""
    part: Callable[[], Part | None] = lambda: None
    steps: int = 0
    rates: tuple[float, ...] = ()
    gradients: digests.Digests = field(default_factory=lambda: digests.Digests([]))
    rewrites: torch.Tensor | None = None
    has_exchanged: deque[bool] = field(default_factory=lambda: deque(maxlen=3))
    """In each of the latest steps."""


class UnwrappedCheck:
    """Follows each optimizer's parameters that are in no wrapper, for its first ``PATIENT_STEPS``."""

    def __init__(self, models: Models, namespace: Mapping[str, Any], traffic: Traffic, buffer: EvidenceBuffer) -> None:
        self._models, self._namespace, self._traffic, self._buffer = models, namespace, traffic, buffer
        self._loose: dict[int, _Loose | None] = {}
        self._inner_sizes: list[list[int]] = []

    def before_update(self, update: Update, part: Part) -> None:
        record = update.tracked.record
        if update.number not in self._loose:
            self._loose.pop(_BY_HAND, None)
            is_split = any(other.key == "sharded" for other in update.tracked.parts)  # tensor parallelism
            stepped = _after_update(record, part.key)
            loose = self._follow(part.parameters, record.before[part.key], part.sampler.layout, stepped)
            # Its wrapper has been collected since, which happens at another step on each rank.
            was_wrapped = bool(record.first.keys() - record.before.keys())
            self._loose[update.number] = None if is_split or was_wrapped or self._is_inner(update, part) else loose
        loose = self._loose[update.number]
        if loose is None or loose.steps > PATIENT_STEPS:
            return
        if part.sampler.layout != loose.layout:  # it has gained parameters, or they have moved
            self._loose[update.number] = None
            return
        if loose.steps and loose.operations != self._traffic.operations:
            self._note_rewrites(loose, record.before[part.key])
        if is_due(loose.steps):
            loose.rates = rates_of(update.optimizer)
        loose.part = weakref.ref(part)
        self._count_step(update.number, loose, part.parameters)

    def before_backward(self, leaves: Callable[[], Sequence[torch.Tensor]]) -> None:
        """With neither a wrapper nor a torch optimizer, a loop may be updating the parameters by hand."""

        def parameters() -> list[torch.Tensor]:
            return [leaf for leaf in reversed(leaves()) if isinstance(leaf, nn.Parameter)]

        if _BY_HAND not in self._loose:
            first = (sampler := Sampler(own := parameters())).take()
            self._loose[_BY_HAND] = self._follow(own, first, sampler.layout, lambda: first)
        if (loose := self._loose[_BY_HAND]) and loose.steps <= PATIENT_STEPS:
            if is_due(loose.steps) and (sample := _sample_of(parameters(), loose)):
                loose.stepped = lambda: sample
            self._count_step(_BY_HAND, loose, ())

    def end(self) -> None:
        for number, loose in self._loose.items():
            if loose and loose.steps <= PATIENT_STEPS:
                part = loose.part()
                self._send(number, loose, _sample_of(part.parameters, loose) if part else None, is_last=True)

    def _is_inner(self, update: Update, part: Part) -> bool:
        """Whether it fits something to one batch, as an adversarial attack or the inner loop of meta-learning does."""
        if len(update.tracked.parts) > 1:
            return False
        sizes, has_wrapper = [parameter.numel() for parameter in part.parameters], bool(self._models.all())
        if not any(isinstance(parameter, nn.Parameter) for parameter in part.parameters):
            is_like_a_batch = all(parameter.dim() > (1 if has_wrapper else 2) for parameter in part.parameters)
            if is_like_a_batch:
                return True
        if not has_wrapper:
            return False
        twins = [
            number
            for number, own in self._loose.items()
            if own and own.sizes == sizes and 1 < own.steps <= _MOST_INNER_STEPS
        ]
        self._loose |= dict.fromkeys(twins)
        self._inner_sizes += [sizes] if twins else []
        return sizes in self._inner_sizes

    def _follow(
        self, parameters: Sequence[torch.Tensor], first: Sample, layout: Layout, stepped: Callable[[], Sample]
    ) -> _Loose | None:
        wrappers = [model.ref() for model in self._models.all()]
        # Those that DDP was told to ignore differ on purpose.
        inside = {id(parameter) for wrapper in filter(None, wrappers) for parameter in wrapper.parameters()}
        if not first or not inside.isdisjoint(map(id, parameters)):
            return None
        sizes = [parameter.numel() for parameter in parameters]
        names, traffic = labels.of_parameters(parameters, self._namespace), self._traffic
        return _Loose(names, sizes, first, layout, traffic.operations, 0, stepped)

    def _count_step(self, number: int, loose: _Loose, parameters: Sequence[torch.Tensor]) -> None:
        loose.has_exchanged.append(loose.exchanges != self._traffic.exchanges)
        loose.operations, loose.exchanges = self._traffic.operations, self._traffic.exchanges
        if loose.steps == 1:
            loose.gradients = digests.of_some(parameter.grad for parameter in parameters)
        if loose.steps in (EARLY_STEPS, PATIENT_STEPS):
            self._send(number, loose, None, is_last=False)
        loose.steps += 1

    def _note_rewrites(self, loose: _Loose, before: Sample) -> None:
        for old, new in zip(loose.stepped() or (), before or (), strict=False):
            differs = (old != new).any()
            if loose.rewrites is None or loose.rewrites.device == differs.device:
                loose.rewrites = differs if loose.rewrites is None else loose.rewrites | differs

    def _send(self, number: int, loose: _Loose, now: Sample, is_last: bool) -> None:
        samples = loose.first, loose.stepped(), now
        first, stepped, final = (digests.Digests(pieces(each, loose.layout, len(loose.sizes))) for each in samples)
        rewrites = Snapshot(torch.zeros((), device="cpu") if loose.rewrites is None else loose.rewrites)
        steps, rates, gradients, is_alive = loose.steps, loose.rates, loose.gradients, now is not None
        is_beside_wrapper, is_carried = self._traffic.has_wrapper, self._traffic.may_carry(loose.sizes)
        exchanges_each_step = all(loose.has_exchanged)

        def make() -> Unwrapped:
            return Unwrapped(
                optimizer=number,
                steps=steps,
                is_last=is_last,
                names=loose.names,
                sizes=loose.sizes,
                rates=rates,
                first=first.read(),
                stepped=stepped.read(),
                now=final.read() if is_alive else None,
                gradients=gradients.total(),
                is_beside_wrapper=is_beside_wrapper,
                is_carried=is_carried,
                is_rewritten=bool(rewrites.read()[0]),
                exchanges_each_step=exchanges_each_step,
            )

        if samples[1] is not None:
            self._buffer.add_when_ready(make, first, stepped, final, gradients, rewrites)


def _after_update(record: Record, key: str) -> Callable[[], Sample]:
    return lambda: record.after.get(key)


def _sample_of(parameters: Sequence[torch.Tensor], loose: _Loose) -> Sample:
    """``None`` if they are others, or have moved."""
    sample = (sampler := Sampler(parameters)).take()
    return sample if sampler.layout == loose.layout else None
