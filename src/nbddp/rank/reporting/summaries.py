"""What the dashboard is sent of a gathered value: little, and without waiting for a GPU."""

import numbers
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbddp.protocol.rank import Block, GatheredValue
from nbddp.train.snapshots import Snapshot
from nbddp.wording import numeral

MOST_STRETCHES = 256
_MOST_WRITTEN_OUT = 9
_GAP = "\0tensor\0"
"""Stands in a text for a tensor's numbers until they have arrived."""


@dataclass(frozen=True)
class Summary:
    """A gathered value, some of whose numbers may still be on their way from a GPU."""

    snapshots: Sequence[Snapshot]
    build: Callable[..., GatheredValue]
    """It is given each snapshot's numbers."""

    def ready(self) -> bool:
        return all(snapshot.ready() for snapshot in self.snapshots)

    def read(self) -> GatheredValue:
        return self.build(*(snapshot.read() for snapshot in self.snapshots))


def summarize(value: Any) -> Summary:
    if isinstance(value, numbers.Real):
        real = float(value)
        return Summary((), lambda: real)
    if _has_numbers(value):
        if value.numel() == 1:
            return Summary([Snapshot(value.reshape(-1))], lambda values: values[0])
        if value.dim() == 1 and len(value) <= MOST_STRETCHES:
            return Summary([Snapshot(value)], tuple)
        if value.numel() > _MOST_WRITTEN_OUT:
            return _in_stretches(value.detach())
    return _Brief().summarize(value)


def _has_numbers(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta
    return is_dense and not value.is_complex() and value.numel() > 0


def _in_stretches(tensor: torch.Tensor) -> Summary:
    """The extremes of each, so that neither a spike nor a NaN is left out."""
    shape, width = tuple(tensor.shape), -(-tensor.numel() // MOST_STRETCHES)
    flat = tensor.reshape(-1)
    if not flat.is_floating_point() or flat.itemsize == 1:
        flat = flat.double()
    whole = len(flat) // width * width
    rows = [part for part in (flat[:whole].view(-1, width), flat[whole:][None]) if part.numel()]
    extremes = [Snapshot(torch.cat([reduce(part, 1) for part in rows])) for reduce in (torch.amin, torch.amax)]
    return Summary(extremes, lambda least, greatest: Block(shape, width, tuple(least), tuple(greatest)))


class _Brief(reprlib.Repr):
    """Describes a value in a few characters, with the numbers of its small tensors."""

    def summarize(self, value: Any) -> Summary:
        self._snapshots: list[Snapshot] = []
        self._shapes: list[tuple[int, ...]] = []
        self._text = self.repr(value)
        return Summary(self._snapshots, self._filled_in)

    def _filled_in(self, *tensors: list[float]) -> str:
        text = self._text
        for shape, values in zip(self._shapes, tensors, strict=True):
            text = text.replace(_GAP, _nested(np.reshape(values, shape).tolist()), 1)
        return text

    def repr_Tensor(self, tensor: torch.Tensor, level: int) -> str:
        if not _has_numbers(tensor) or tensor.numel() > _MOST_WRITTEN_OUT:
            return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        self._snapshots.append(Snapshot(tensor.reshape(-1)))
        self._shapes.append(tuple(tensor.shape) if tensor.numel() > 1 else ())
        return _GAP

    repr_Parameter = repr_Tensor

    def repr_float(self, value: float, level: int) -> str:
        return numeral(value)


def _nested(values: Any) -> str:
    return f"[{', '.join(map(_nested, values))}]" if isinstance(values, list) else numeral(values, 6)
