"""The evidence for ``same-data``: digests of a training's first batches."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbddp.protocol.evidence import TrainingBatch
from nbddp.rank.checks import digests
from nbddp.rank.checks.pace import Pace
from nbddp.rank.checks.traffic import Traffic
from nbddp.rank.models.registry import Models
from nbddp.rank.reporting.evidence import EvidenceBuffer
from nbddp.train.checkpoint.values import is_sharded
from nbddp.train.job import feeds
from nbddp.train.snapshots import Snapshot

_DEEPEST = 5
_MOST_PARTS = 32
_MOST_TEXT = 1 << 16


class BatchCheck:
    """Digests what the wrappers are given between two backward passes.

    With no wrapper there is no such place, but ranks whose own gradients are equal have done the same work.
    """

    def __init__(self, world_size: int, models: Models, pace: Pace, traffic: Traffic, buffer: EvidenceBuffer) -> None:
        self._models, self._pace, self._traffic, self._buffer = models, pace, traffic, buffer
        self._everyone = tuple(range(world_size))
        self._members: tuple[int, ...] | None = None
        self._inputs: list[Snapshot | int] = []
        self._exchanges = self._reroutings = self._operations = 0
        self._is_split = False

    def on_input(self, wrapper: nn.Module, args: Any, kwargs: Any) -> None:
        if self._members is None:
            self._members, self._reroutings = self._members_of(wrapper), self._traffic.reroutings
        for part in _parts((args, kwargs), _DEEPEST):
            if len(self._inputs) >= _MOST_PARTS:
                break
            self._inputs.append(digests.of_batch(part) if isinstance(part, torch.Tensor) else zlib.crc32(part))

    def after_update(self) -> None:
        self._exchanges = self._traffic.exchanges

    def before_backward(self) -> None:
        self._is_split, self._operations = self._exchanges != self._traffic.exchanges, self._traffic.operations

    def after_backward(self, loss: torch.Tensor, leaves: Sequence[torch.Tensor]) -> None:
        members, inputs, self._members, self._inputs = self._members, self._inputs, None, []
        if members is None:
            is_alone = not (self._traffic.has_wrapper or self._is_split or self._operations != self._traffic.operations)
            is_alone &= not any(map(is_sharded, leaves))
            gradients = digests.of_some(leaf.grad for leaf in leaves if is_alone and isinstance(leaf, nn.Parameter))
        else:
            gradients = digests.Digests([])
            if self._reroutings != self._traffic.reroutings:  # ranks that split a sequence are each given all of it
                inputs = []
        if feeds.is_lending:
            inputs, gradients = [], digests.Digests([])
        self._exchanges = self._traffic.exchanges
        value, training, has_updated = Snapshot(loss), self._pace.training, self._pace.has_updated
        weights = digests.of_some(leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and not has_updated)

        def make() -> TrainingBatch:
            numbers = [each.read()[0] if isinstance(each, Snapshot) else each for each in inputs]
            digest = tuple(numbers or filter(None, [gradients.total()])) or None
            return TrainingBatch(
                training, members or self._everyone, digest, value.read()[0], has_updated, weights.total()
            )

        self._buffer.add_when_ready(
            make, value, gradients, weights, *(each for each in inputs if isinstance(each, Snapshot))
        )

    def _members_of(self, wrapper: nn.Module) -> tuple[int, ...]:
        """The ranks that should each have other data. A mesh's later dimensions may split the model."""
        if isinstance(wrapper, DistributedDataParallel):
            return tuple(dist.get_process_group_ranks(wrapper.process_group))
        model = self._models.of(wrapper)
        shard: Any = next(filter(is_sharded, model.parameters() if model else ()), None)
        return self._everyone if shard is None else tuple(dist.get_process_group_ranks(shard.device_mesh.get_group(0)))


def _parts(value: Any, depth: int) -> Iterator[torch.Tensor | bytes]:
    """The tensors, arrays and texts in an argument. Plain numbers are left out, as one may well be the rank."""
    if isinstance(value, torch.Tensor):
        tensor = value if type(value) is torch.Tensor or is_sharded(value) else value.detach().as_subclass(torch.Tensor)
        if digests.is_readable(tensor) and not isinstance(value, nn.Parameter):
            yield tensor
    elif isinstance(value, str):
        yield value[:_MOST_TEXT].encode(errors="replace")
    elif isinstance(value, np.ndarray):
        yield value.flat[:_MOST_TEXT].tobytes()
    elif depth and isinstance(value, list | tuple):
        for item in value[:_MOST_PARTS]:
            yield from _parts(item, depth - 1)
    elif depth and isinstance(value, Mapping):
        yield from _parts(list(value.values()), depth)
    elif depth and hasattr(value, "__dict__") and not callable(value):
        yield from _parts(list(vars(value).values()), depth - 1)
