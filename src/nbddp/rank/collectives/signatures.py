"""What the members of a group must agree on, for each of the dispatcher's collectives."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nbddp import _torch


class _Kind(NamedTuple):
    """What ``Reader`` knows in advance about one kind of collective."""

    name: str
    """As users know it."""
    alike: str | None
    """The argument whose tensors have the same sizes on every rank."""


_KINDS = {
    "allreduce_": _Kind("all_reduce", "tensors"),
    "allreduce_coalesced_": _Kind("all_reduce_coalesced", "tensors"),
    "broadcast_": _Kind("broadcast", "tensors"),
    "reduce_": _Kind("reduce", "tensors"),
    "allgather_": _Kind("all_gather", "output_tensors"),
    "_allgather_base_": _Kind("all_gather", "input_tensor"),
    "allgather_coalesced_": _Kind("all_gather_coalesced", "output_lists"),
    "allgather_into_tensor_coalesced_": _Kind("all_gather_coalesced", "inputs"),
    "gather_": _Kind("gather", "input_tensors"),
    "scatter_": _Kind("scatter", "output_tensors"),
    "reduce_scatter_": _Kind("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": _Kind("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": _Kind("reduce_scatter_coalesced", "inputs"),
    "alltoall_": _Kind("all_to_all", None),
    "alltoall_base_": _Kind("all_to_all_single", None),
    "monitored_barrier_": _Kind("monitored_barrier", None),
    "recv_": _Kind("recv", None),
    "recv_any_source_": _Kind("recv", None),
}


class Reader:
    """Reads the arguments of one op. The dispatcher leaves out trailing arguments that have their default."""

    def __init__(self, op_name: str, arguments: list[str]) -> None:
        self.name, alike = _KINDS.get(op_name, _Kind(op_name, None))
        self.is_message = self.name in ("send", "recv")
        place = {name: index for index, name in enumerate(arguments)}
        self.group_at = place["process_group"]
        self._alike_at, self._root_at = place.get(alike or ""), place.get("root_rank")
        self._reduce_op_at, self._async_at = place.get("reduce_op"), place.get("async_op")
        self._peer_at, self._tag_at = place.get("dst", place.get("src")), place.get("tag")

    def root(self, args: Sequence[Any]) -> int | None:
        return None if self._root_at is None else args[self._root_at]

    def peer(self, args: Sequence[Any]) -> int | None:
        return None if self._peer_at is None else args[self._peer_at]

    def tag(self, args: Sequence[Any]) -> int:
        return 0 if self._tag_at is None else int(args[self._tag_at])

    def is_async(self, args: Sequence[Any]) -> bool:
        return self._async_at is None or self._async_at >= len(args) or bool(args[self._async_at])

    def on_gpu(self, args: Sequence[Any]) -> bool:
        return next((tensor.is_cuda for argument in args[: self.group_at] for tensor in _tensors(argument)), False)

    def first_tensor(self, args: Sequence[Any]) -> torch.Tensor:
        tensor: torch.Tensor = _tensors(args[0])[0]
        return tensor

    def operands(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """What this rank puts into a reduction. Of any other operation, nothing."""
        return _tensors(args[self._alike_at]) if "reduce" in self.name and self._alike_at is not None else []

    def is_uneven(self, args: Sequence[Any]) -> bool:
        """Whether the ranks' parts of an ``all_gather`` or a ``reduce_scatter`` differ in shape."""
        has_parts = self.name in ("all_gather", "reduce_scatter")
        return has_parts and len({tensor.shape for tensor in _tensors(args[self._alike_at or 0])}) > 1

    def signature(self, args: Sequence[Any], root: int | None, strictly: bool) -> str:
        """Only ``strictly`` do shapes count, since the backends go by the number of elements."""
        if self.is_message:
            return ""
        parts: list[str] = []
        even_split = strictly and self.name == "all_to_all_single" and not any(args[self.group_at + 1 :][:2])
        if self._alike_at is not None or even_split:
            tensors = _tensors(args[self._alike_at or 0])
            parts += dict.fromkeys(_describe(t.dtype, list(t.shape) if strictly else [t.numel()]) for t in tensors)
        reduce_op = None if self._reduce_op_at is None else _torch.boxed_reduce_op_number(args[self._reduce_op_at])
        if reduce_op is not None:
            parts.append(_torch.reduce_op_name(reduce_op))
        if root is not None:
            parts.append(f"root={root}")
        return f"{self.name}({', '.join(parts)})"


@functools.lru_cache(maxsize=4096)
def plain_signature(name: str, dtype: torch.dtype, elements: int, reduce_op: int | None) -> str:
    """What ``Reader.signature`` gives for a collective of one tensor, with no root."""
    reduction = "" if reduce_op is None else f", {_torch.reduce_op_name(reduce_op)}"
    return f"{name}({_describe(dtype, [elements])}{reduction})"


def _describe(dtype: torch.dtype, sizes: list[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{sizes}"


def _tensors(argument: Any) -> list[Any]:
    if not isinstance(argument, list):
        return [argument]
    return [t for inner in argument for t in inner] if argument and isinstance(argument[0], list) else argument
