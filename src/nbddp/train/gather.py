"""Collecting a value from every rank."""

import hashlib
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.errors import UsageError
from nbddp.train import sink
from nbddp.train.world import collective_device, own_device, own_rank, world_size
from nbddp.wording import name_ranks, plain

calls = 0
"""So that a job's validation can tell that its ranks must keep each other company."""


@_torch.outside_graph
def all_gather(value: Any, *, name: str | None = None, uneven: bool = False, grad: bool = False) -> Any:
    """Every rank's ``value``, on every rank. All ranks must call it.

    Tensors and numbers come back stacked on a new first axis, detached. Dicts are gathered key by key, at any
    depth. Anything else, lists and tuples included, comes back as a list by rank. Tensors whose shapes differ
    are an error, unless ``uneven`` asks for a list by rank in place of the stack. With ``name``, the notebook
    shows the latest values live.

    With ``grad``, tensors are not detached: each rank's gets the sum of all ranks' gradients for it. Under DDP, that
    trains on the mean of the ranks' losses. All ranks must then run backward through the result.
    """
    global calls
    calls += 1
    leaves = dict(_leaves(value, ""))
    layout = {path: _describe(leaf, uneven, grad) for path, leaf in sorted(leaves.items())}
    layouts = _layouts_if_different(layout)
    if layouts:
        _promote_numbers(leaves, layouts)
    for path in (path for path, kind in layout.items() if kind == _HUGE):
        raise UsageError(f"all_gather: value{path} is {_HUGE}. Gather float(value), or [value] to get a list by rank.")
    gathered = {path: _gather_leaf(leaves[path], uneven, grad) for path in layout}
    if name is not None:
        sink.current.gathered(plain(str(name)), value)
    return _rebuild(value, "", gathered)


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}[{key!r}]")
    else:
        yield path, value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value


def _rebuild(value: Any, path: str, gathered: Mapping[str, Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _rebuild(item, f"{path}[{key!r}]", gathered) for key, item in value.items()}
    return gathered[path]


_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_HUGE = "an int of more than 64 bits"


def _describe(leaf: Any, uneven: bool, grad: bool) -> str:
    if isinstance(leaf, torch.Tensor):
        tracked = " with gradients" if grad and leaf.requires_grad and torch.is_grad_enabled() else ""
        return f"a {leaf.dtype} tensor{tracked}" + ("" if uneven else f" of shape {tuple(leaf.shape)}")
    if type(leaf) is int and not -(2**63) <= leaf < 2**63:
        return _HUGE
    return type(leaf).__name__ if type(leaf) in _NUMBER_TYPES else "an object"


def _layouts_if_different(layout: dict[str, str]) -> list[dict[str, str]] | None:
    """Ranks compare notes first, because gloo aborts the process, and NCCL hangs, on tensors of different sizes."""
    digest = hashlib.blake2b(repr(layout).encode(), digest_size=7).digest()
    if world_size() == 1 or len(set(_gather_numbers(int.from_bytes(digest)))) == 1:
        return None
    return _gather_objects(layout)


def _promote_numbers(leaves: dict[str, Any], layouts: list[dict[str, str]]) -> None:
    """Let ``0`` on one rank meet ``0.5`` on another, and refuse any other difference."""
    for path in sorted(set[str]().union(*layouts)):
        ranks: dict[str, list[int]] = defaultdict(list)
        for rank, layout in enumerate(layouts):
            ranks[layout.get(path, "missing")].append(rank)
        if len(ranks) == 1:
            continue
        if ranks.keys() <= {"bool", "int", "float"}:
            leaves[path] = (float if "float" in ranks else int)(leaves[path])
            continue
        found = "; ".join(f"{what} on {name_ranks(who)}" for what, who in ranks.items())
        only_shapes = len({what.partition(" of shape")[0] for what in ranks}) == 1
        fix = "Pass uneven=True to get a list by rank." if only_shapes else "Wrap it in a list to gather it as it is."
        if len({" with gradients" in what for what in ranks}) > 1:
            fix = "With grad=True, it must require gradients on all ranks or on none."
        raise UsageError(f"all_gather: value{path} is {found}. {fix}")


def _gather_leaf(leaf: Any, uneven: bool, grad: bool) -> Any:
    if type(leaf) in _NUMBER_TYPES:
        return _stack(torch.tensor(leaf, dtype=_NUMBER_TYPES[type(leaf)], device=own_device()))
    if not isinstance(leaf, torch.Tensor):
        return _gather_objects(leaf)
    leaf, stack = (leaf, _StackWithGradients.apply) if grad and leaf.requires_grad else (leaf.detach(), _stack)
    if not uneven:
        return stack(leaf)
    shapes = _gather_objects(leaf.shape)
    padded = torch.cat([leaf.reshape(-1), leaf.new_zeros(max(shape.numel() for shape in shapes) - leaf.numel())])
    rows = stack(padded)
    return [rows[rank, : shape.numel()].view(shape) for rank, shape in enumerate(shapes)]


class _StackWithGradients(torch.autograd.Function):
    """gloo has no ``reduce_scatter``, so each rank takes its row of the whole sum."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        return _stack(tensor).clone()  # autograd forbids changing a view in place

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        if world_size() == 1 or not gradient.numel():
            return gradient[0]
        total = gradient.new_empty(gradient.shape, device=collective_device()).copy_(gradient)
        dist.all_reduce(total)
        return total[own_rank()].to(gradient.device)


def _stack(tensor: torch.Tensor) -> torch.Tensor:
    size = world_size()
    if size == 1 or tensor.numel() == 0:
        return torch.stack([tensor] * size)
    # As bytes, since each backend takes only some dtypes.
    own = tensor.new_empty(tensor.numel(), device=collective_device()).copy_(tensor.reshape(-1)).view(torch.uint8)
    rows = own.new_empty(size, len(own))
    dist.all_gather(list(rows), own)
    return rows.view(tensor.dtype).view(size, *tensor.shape).to(tensor.device)


def _gather_numbers(number: int) -> list[int]:
    return _stack(torch.tensor(number)).tolist()


def _gather_objects(value: Any) -> list[Any]:
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values
