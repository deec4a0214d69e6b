"""Finding the tensors in a value, and asking whether their numbers are finite."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from nbddp import _torch
from nbddp.train.checkpoint.values import is_sharded

_DEEPEST = 5


def tensors_in(value: Any, path: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, torch.Tensor]]:
    """Each with the way to it, as Python writes that."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth and isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, f"{path}[{key!r}]", depth - 1)
    elif depth and isinstance(value, list | tuple):
        for place, item in enumerate(value):
            yield from tensors_in(item, f"{path}[{place}]", depth - 1)
    elif depth and hasattr(value, "__dataclass_fields__"):
        for name in value.__dataclass_fields__:
            yield from tensors_in(getattr(value, name, None), f"{path}.{name}", depth - 1)


def own_numbers(tensor: Any) -> torch.Tensor:
    """This rank's, as a dense tensor with no history."""
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.requires_grad:
        return tensor
    own: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    if own.is_sparse:
        return own.coalesce().values()
    return own if own.layout is torch.strided and not own.is_nested else own.values()


def fault_of(tensor: torch.Tensor | None) -> str:
    """``NaN``, ``inf``, ``-inf`` if it holds no other, or nothing."""
    if tensor is None or tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()):
        return ""
    numbers = own_numbers(tensor)
    numbers = numbers.float() if numbers.itemsize == 1 else numbers
    if numbers.isfinite().all():
        return ""
    if numbers.isnan().any():
        return "NaN"
    return "inf" if numbers.is_complex() or numbers.isposinf().any() else "-inf"


def are_finite(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Of this rank's parts. One pass over their memory, and one wait for each GPU."""
    total, on_gpus, seen = 0.0, defaultdict(list), []
    for tensor in tensors:
        if tensor is None or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            continue
        if not (tensor.is_floating_point() or tensor.is_complex()):
            continue
        seen.append(own := own_numbers(tensor))
        if own.is_cpu:
            total += abs(own.sum().item())
        else:
            on_gpus[own.device].append(own)
    total += sum(torch.stack(_torch.foreach.norm(own, 1)).sum().item() for own in on_gpus.values())
    # A sum that is not finite may only have overflowed.
    return math.isfinite(total) or not any(map(fault_of, seen))


def mark_of(tensor: torch.Tensor) -> torch.Tensor:
    """One number that is finite if all of these are, with no wait for a GPU."""
    numbers = own_numbers(tensor)
    return numbers.sum(dtype=torch.float32 if numbers.itemsize < 4 else None)
