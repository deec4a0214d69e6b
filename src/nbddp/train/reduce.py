"""Averaging over all ranks' values."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from nbddp import _torch
from nbddp.errors import UsageError
from nbddp.train.gather import all_gather


@_torch.outside_graph
def mean(values: Any) -> float:
    """The mean of all ranks' values, each value weighing the same however many a rank has. All ranks must call it.

    ``values`` is a number, a tensor or an array, or any iterable of those. It may be empty on some ranks.
    """
    own = _numbers(values)
    total = exact_sum(own)
    # What rounding took from this rank's sum goes along, so the result does not depend on how values are shared out.
    remainder = exact_sum([*own, -total]) if math.isfinite(total) else 0.0
    rows = all_gather(torch.tensor([total, remainder, len(own)], dtype=torch.float64, device="cpu"))
    count = int(rows[:, 2].sum())
    if count == 0:
        raise UsageError("mean got no values on any rank.")
    return exact_sum(rows[:, :2].flatten().tolist()) / count


def _numbers(values: Any) -> list[float]:
    is_numeric = isinstance(values, Iterable) or hasattr(values, "__float__") or hasattr(values, "__index__")
    if isinstance(values, str | bytes | Mapping) or not is_numeric:
        raise UsageError(f"mean takes numbers, tensors or lists of them, not a {type(values).__name__}.")
    if hasattr(values, "shape") and hasattr(values, "reshape"):
        values = values.reshape(-1).tolist()
        if not values or type(values[0]) in (float, bool, int):
            with contextlib.suppress(TypeError, ValueError):  # an array of objects
                return list(map(float, values))
    return [number for item in values for number in _numbers(item)] if isinstance(values, Iterable) else [float(values)]


def exact_sum(numbers: list[float]) -> float:
    try:
        return math.fsum(numbers)
    except (ValueError, OverflowError):  # infinities of both signs, or a sum beyond the floats
        return sum(numbers)
