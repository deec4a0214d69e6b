"""``same-order``: a ``DistributedSampler`` that feeds training twice running with one shuffle."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from nbddp.protocol.evidence import RepeatedOrder
from nbddp.rank.checks.pace import Pace
from nbddp.rank.reporting.evidence import EvidenceBuffer

_MOST_PASSES_PER_BATCH = 8
"""With more between two of its batches, a sampler feeds an occasional evaluation."""


class _Followed(itertools.chain[int]):
    """A sampler's iterator, whose first indices pass through ours. It pickles as the sampler's own."""

    indices: Iterator[int]

    def __reduce__(self) -> Any:
        return self.indices.__reduce__()


class OrderCheck:
    """An epoch counts once a backward pass has come between two of its indices. So evaluation and a peek do not."""

    def __init__(self, pace: Pace, buffer: EvidenceBuffer) -> None:
        self._pace, self._buffer = pace, buffer
        self._latest: dict[int, tuple[object, ...]] = {}
        """By dataset, as a sampler may be made afresh for each epoch."""
        self._has_told = False

    def follow(self, sampler: Any, indices: Iterator[int]) -> Iterator[int]:
        followed = _Followed(self._until_trained_on(sampler, sampler.epoch, indices), indices)
        followed.indices = indices
        return followed

    def _until_trained_on(self, sampler: Any, epoch: int, indices: Iterator[int]) -> Iterator[int]:
        pace, passes = self._pace, -1
        for index in indices:
            if passes not in (-1, pace.passes):
                if pace.passes - passes <= _MOST_PASSES_PER_BATCH and torch.is_grad_enabled():
                    self._note_epoch(sampler, epoch)
                yield index
                break
            passes = pace.passes
            yield index

    def _note_epoch(self, sampler: Any, epoch: int) -> None:
        order = self._pace.training, sampler.seed, epoch, sampler.num_samples, sampler.rank
        if self._latest.get(id(sampler.dataset)) == order and not self._has_told:
            self._has_told = True
            self._buffer.add(RepeatedOrder(int(epoch)))
        self._latest[id(sampler.dataset)] = order
