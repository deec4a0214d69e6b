"""Finding what steps along with a model in ways that cannot be seen: an EMA, momentum by hand, a count of steps.

Nothing shows that these were equal before the fault, so they are never overwritten, only named if they differ.
"""

import gc
import linecache
import re
from collections.abc import Collection, Iterator, Mapping
from types import FrameType, FunctionType, MethodType, ModuleType, TracebackType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from nbddp import _torch

_DEEPEST = 8
_MOST_OBJECTS = 30_000
"""Looked at in each variable."""
_PLAIN = (str, bytes, int, float, np.ndarray, np.generic)
_NOT_STATE = (*_PLAIN, type, ModuleType, FunctionType, MethodType, FrameType, TracebackType, Dataset, DataLoader)
_IPYTHONS = frozenset({"In", "Out", "exit", "quit"})
_INCREMENT = re.compile(r"(?<![.\w])(\w+) *(?:\+=|= *\1 *\+) *1(?![\w.])")


def variables(namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in list(namespace.items()) if name[:1] != "_" and name not in _IPYTHONS}


def mirroring(
    namespace: Mapping[str, Any], trained: Collection[torch.Tensor], known: Collection[object]
) -> dict[str, list[torch.Tensor]]:
    """The variables that hold tensors shaped like most of the ``trained`` ones, other than those ``known``."""
    shapes, skipped, found = {tensor.shape for tensor in trained}, set(map(id, known)), {}
    flat = torch.Size([sum(tensor.numel() for tensor in trained)])
    addresses = {_address(tensor) for tensor in known if isinstance(tensor, torch.Tensor)} - {0}
    for name, value in variables(namespace).items():
        held = [tensor for tensor in tensors_in(value, skipped) if _address(tensor) not in addresses]
        alike = [tensor for tensor in held if tensor.shape in shapes]
        if isinstance(value, torch.Tensor):  # a batch may have a weight's shape, but is not changed in place
            is_mirror = bool(held) and value.shape in (*shapes, flat) and _torch.version(value) > 0
            alike = held if is_mirror else []
        elif 2 * len({tensor.shape for tensor in alike}) <= len(shapes) and not isinstance(value, nn.Module):
            alike = []
        if alike:
            found[name] = alike
    # One number is likelier a running total than the momentum of a bias, unless the other weights have theirs too.
    loose = {name: namespace[name].numel() for name in found if isinstance(namespace[name], torch.Tensor)}
    are_totals = flat[0] > 1 and set(loose.values()) == {1}
    return {name: tensors for name, tensors in found.items() if not (are_totals and name in loose)}


def counters(namespace: Mapping[str, Any]) -> dict[str, int]:
    """The integers that some cell counts up. The next cell goes on from them, unlike from a ``for`` loop's own."""
    cells = [file for file in list(linecache.cache) if file.startswith("<ipython-input-")]
    names = {name for file in cells for name in _INCREMENT.findall("".join(linecache.getlines(file)))}
    return {name: value for name, value in variables(namespace).items() if name in names and type(value) is int}


def trainable(namespace: Mapping[str, Any], known: Collection[object]) -> dict[str, list[torch.Tensor]]:
    """The variables that hold parameters which neither a wrapper nor an optimizer of torch's has."""
    skipped = set(map(id, known))
    held = {name: tensors_in(value, skipped) for name, value in variables(namespace).items()}
    found = {name: [t for t in tensors if t.requires_grad and t.is_leaf] for name, tensors in held.items()}
    return {name: tensors for name, tensors in found.items() if tensors}


def tensors_in(root: object, skipped: set[int]) -> Iterator[torch.Tensor]:
    """Buffers are left out, as BatchNorm's differ on purpose. None of the user's code is run."""
    seen, level = set[int](), [root]
    for _ in range(_DEEPEST):
        deeper: list[object] = []
        for value in level:
            kind = type(value)
            if issubclass(kind, _NOT_STATE) or id(value) in seen or id(value) in skipped or len(seen) > _MOST_OBJECTS:
                continue
            seen.add(id(value))
            if issubclass(kind, torch.Tensor):
                tensor: Any = value
                if not nn.parameter.is_lazy(tensor) and tensor.grad_fn is None and _has_memory(tensor):
                    yield tensor
            elif issubclass(kind, nn.Module):
                module: Any = value
                deeper += module.parameters()
            elif kind not in (list, tuple) or not _is_data(value):
                deeper += gc.get_referents(value)
        level = deeper


def _is_data(sequence: Any) -> bool:
    return len(sequence) > _MOST_OBJECTS or (len(sequence) > 100 and isinstance(sequence[0], _PLAIN))


def _has_memory(tensor: torch.Tensor) -> bool:
    """FSDP and offloading free the memory under a tensor, and reading it then is a crash."""
    is_plain = type(tensor.data) is torch.Tensor and tensor.layout is torch.strided
    return not tensor.is_meta and (not is_plain or tensor.untyped_storage().nbytes() > 0)


def _address(tensor: torch.Tensor) -> int:
    """A ``state_dict`` holds other tensors than the model's, on the same memory."""
    return tensor.data_ptr() if type(tensor.data) is torch.Tensor and tensor.layout is torch.strided else 0
