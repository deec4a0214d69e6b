"""File work that succeeds or fails on all ranks alike, so that none is left waiting for another."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from nbddp.errors import CheckpointError, NbddpError
from nbddp.train import sink
from nbddp.train.world import collective_device, own_rank, world_size

T = TypeVar("T")


def from_each(value: T) -> list[T]:
    values: list[Any] = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def numbers_from_each(own: Sequence[float]) -> list[list[float]]:
    """In one small collective. All ranks give equally many."""
    if world_size() == 1:
        return [list(own)]
    row = torch.tensor(own, dtype=torch.float64, device=collective_device())
    rows = row.new_empty(world_size(), len(row))
    dist.all_gather(list(rows), row)
    return rows.tolist()


def to_first(value: T) -> list[T]:
    """Every rank's value on rank 0, and nothing on the others."""
    values: list[Any] = [value] * world_size() if own_rank() == 0 else []
    if world_size() > 1:
        dist.gather_object(value, values or None, dst=0)
    return values


def on_each(work: Callable[[], T]) -> T:
    """This rank's result, unless the work failed on any."""
    result, error = _attempt(work)
    for failure in from_each(error):
        if failure is not None:
            raise error or failure
    return cast(T, result)


def on_first(work: Callable[[], T]) -> T:
    """Do the work on rank 0, and give every rank its result or its error."""
    result, error = from_each(_attempt(work) if own_rank() == 0 else (None, None))[0]
    if error is not None:
        raise error
    return cast(T, result)


def from_first(work: Callable[[], T]) -> T:
    """``on_first`` for a large result, which is sent only once. Rank 0 may go on before the others have it."""
    outcome: list[Any] = list(_attempt(work) if own_rank() == 0 else (None, None))
    dist.broadcast_object_list(outcome, 0)
    if outcome[1] is not None:
        raise outcome[1]
    return cast(T, outcome[0])


def notify(text: str) -> None:
    if own_rank() == 0:
        sink.notify(text)


def warn(text: str) -> None:
    if own_rank() == 0:
        print(text, file=sys.stderr, flush=True)


def _attempt(work: Callable[[], Any]) -> tuple[Any, NbddpError | None]:
    try:
        return work(), None
    except NbddpError as error:
        return None, error
    except OSError as error:
        return None, CheckpointError(f"{error.filename or 'A file'}: {error.strerror or error}.")
