"""Finding what holds a rank's memory. It runs none of the user's code, and reads no tensor's values."""

import bisect
import functools
import gc
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any, cast

import numpy as np
import psutil
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbddp import _torch
from nbddp.protocol.rank import Holder, RankMemory
from nbddp.rank.live import loop_variables
from nbddp.rank.models.registry import Models, parameters_of
from nbddp.wording import size

_MOST_LISTED = 8
_MOST_OBJECTS = 100_000
"""Looked at in each variable, and as many nodes of its graphs."""
_IPYTHONS = re.compile(r"__\w+__|_[iod]h|In|Out|exit|quit|get_ipython")
_DEAD_ENDS = (str, bytes, int, float, type, ModuleType, FunctionType, CodeType, FrameType, TracebackType)


@dataclass
class _Counter:
    """Each byte counts the first time that it is met."""

    is_on_gpu: bool
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The addresses that have counted, in order."""
    nodes: set[Any] = field(default_factory=set)

    def bytes_of(self, values: Iterable[Any]) -> tuple[int, int]:
        """On the rank's device, and for a GPU's rank in the host's memory."""
        totals = [0, 0]
        for address, nbytes, is_cuda in (each for value in values for each in _storages(value)):
            totals[is_cuda != self.is_on_gpu] += self._new_bytes(address, address + nbytes)
        return totals[0], totals[1]

    def _new_bytes(self, start: int, end: int) -> int:
        """A tensor from a part of an array has a storage of its own, inside the array's."""
        spans = self.spans
        first = last = bisect.bisect_left(spans, (end, 0))
        while first and spans[first - 1][1] > start:
            first -= 1
        met = spans[first:last]
        start, end = (min(start, met[0][0]), max(end, met[-1][1])) if met else (start, end)
        spans[first:last] = [(start, end)]
        return end - start - sum(b - a for a, b in met)

    def graph_of(self, tensors: Iterable[torch.Tensor]) -> tuple[int, int]:
        """How many of them have a graph, and the bytes that it has saved for backward."""
        pending = [tensor.grad_fn for tensor in tensors if not nn.parameter.is_lazy(tensor) and tensor.grad_fn]
        holders, saved = len(pending), list[torch.Tensor]()
        for _ in range(_MOST_OBJECTS):
            if not pending:
                break
            if (node := pending.pop()) not in self.nodes:
                self.nodes.add(node)
                saved += _torch.saved_for_backward(node)
                pending += [following for following, _ in node.next_functions if following is not None]
        return holders, self.bytes_of(saved)[0]


def measure(device: str, namespace: dict[str, Any], models: Models, stack: list[FrameType]) -> RankMemory:
    """``stack`` has the frames whose locals count too."""
    is_on_gpu, named = device != "cpu", {n: value for n, value in list(namespace.items()) if not _IPYTHONS.fullmatch(n)}
    for name, (frame, value) in loop_variables.locals_of(stack, namespace).items():
        named[f"{name} (in {frame.f_code.co_name})"] = value
    seen: set[int] = {id(namespace)}
    held = {name: _within(value, seen) for name, value in sorted(named.items(), key=_owners_first)}
    counter = _Counter(is_on_gpu)
    sizes = {name: counter.bytes_of(_with_gradients(own)) for name, own in held.items()}
    graphs = {name: counter.graph_of(_of_kind(torch.Tensor, own)) for name, own in held.items()}
    holders = [
        Holder(name, *sizes[name], *graphs[name], any(each is None for each in own[-1:])) for name, own in held.items()
    ]
    largest = sorted(holders, key=lambda own: (own.device_bytes + own.graph_bytes, own.host_bytes), reverse=True)
    with_graphs = sorted(holders, key=lambda own: (own.graph_bytes, own.graphs), reverse=True)
    cuda = (torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)) if is_on_gpu else (None, None)
    return RankMemory(
        device,
        tuple(own for own in largest[:_MOST_LISTED] if own.device_bytes or own.host_bytes or own.graph_bytes),
        tuple(own for own in with_graphs[:_MOST_LISTED] if own.graphs),
        _by_role(is_on_gpu, models, [value for own in held.values() for value in _of_kind(nn.Parameter, own)]),
        psutil.Process().memory_info().rss,
        *cuda,
    )


def top_three(device: str, namespace: dict[str, Any], models: Models, error: BaseException) -> str:
    """For an out-of-memory error. The frames of its traceback still hold what they held."""
    stack, entry = [], error.__traceback__
    while entry is not None:
        stack, entry = loop_variables.users_frames(entry.tb_frame), entry.tb_next
    try:
        largest = measure(device, namespace, models, stack).largest
    except Exception:  # memory is short, and whatever fails here must not replace the user's error
        return ""
    sizes = {own: total for own in largest[:3] if (total := own.device_bytes + own.graph_bytes)}
    return ", ".join(
        f"{own.name} {size(total)}{' with its graph' if own.graph_bytes else ''}" for own, total in sizes.items()
    )


def _by_role(is_on_gpu: bool, models: Models, found: list[torch.Tensor]) -> Mapping[str, int]:
    optimizers, counter = models.companions(Optimizer), _Counter(is_on_gpu)
    parameters = [*found, *(p for each in optimizers for p in parameters_of(each))]
    parameters += [parameter for model in models.all() for parameter in model.parameters()]
    states = (value for each in optimizers for value in _within(list(getattr(each, "state", {}).values()), set()))
    wrappers = _of_kind(DistributedDataParallel, (model.ref() for model in models.all()))
    copied = [p for own in wrappers if not own.gradient_as_bucket_view for p in _torch.reduced_parameters(own)]
    return {
        "parameters": counter.bytes_of(parameters)[0],
        "gradients": counter.bytes_of(filter(_is_array, map(_gradient, parameters)))[0],
        "optimizer state": counter.bytes_of(states)[0],
        "DDP's buckets": sum(parameter.nbytes for parameter in copied),
    }


def _owners_first(variable: tuple[str, Any]) -> int:
    """Shared memory goes to a model before its optimizer, and to a tensor before a view or a list of it."""
    value = variable[1]
    if issubclass(type(value), torch.Tensor):
        return 2 if _torch.is_view(value) else 1
    return 0 if issubclass(type(value), nn.Module) else 3 if issubclass(type(value), Optimizer) else 4


def _within(value: Any, seen: set[int]) -> list[Any]:
    """The tensors and arrays that it leads to, and that no earlier variable did. ``None`` stands for any left out."""
    pending, found = [value], list[Any]()
    for _ in range(_MOST_OBJECTS):
        if not pending:
            return found
        if id(value := pending.pop()) in seen or _is_dead_end(cast(Any, type(value))):
            continue
        seen.add(id(value))
        if _is_array(value):
            found.append(value)
        else:
            pending += gc.get_referents(value)
    return [*found, None]


@functools.lru_cache(maxsize=1024)
def _is_dead_end(cls: type) -> bool:
    """Through the shell or a logger, anything leads to everything."""
    return issubclass(cls, _DEAD_ENDS) or str(cls.__module__).startswith(
        ("IPython", "ipykernel", "logging", "nbddp.rank")
    )


def _is_array(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor | np.ndarray)


def _of_kind(cls: type, values: Iterable[Any]) -> list[Any]:
    return [value for value in values if issubclass(type(value), cls)]


def _gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    return None if nn.parameter.is_lazy(tensor) or not (tensor.is_leaf or tensor.retains_grad) else tensor.grad


def _with_gradients(values: list[Any]) -> list[Any]:
    return [*values, *filter(_is_array, map(_gradient, _of_kind(torch.Tensor, values)))]


def _storages(value: Any) -> Iterator[tuple[int, int, bool]]:
    """The address and size of each, and whether it is on a GPU."""
    if isinstance(value, np.ndarray):
        owner: Any = value
        while (owner := getattr(owner, "base", None)) is not None:  # in stride_tricks' views, not each is an array
            value = owner if isinstance(owner, np.ndarray) else value
        if not isinstance(value.base, torch.Tensor):
            if not isinstance(value, np.memmap):
                yield value.__array_interface__["data"][0], value.nbytes, False
            return
        value = value.base
    if value is None:
        return
    for tensor in _torch.plain_parts(value):
        storage = tensor.untyped_storage()
        yield storage.data_ptr(), storage.nbytes(), tensor.is_cuda
