"""Recording metrics."""

import operator
from collections.abc import Mapping
from typing import Any

import torch

from nbddp import _torch
from nbddp.errors import UsageError
from nbddp.train import sink
from nbddp.train.snapshots import Snapshot
from nbddp.wording import plain


def log(values: Mapping[str, Any] | None = None, /, *, step: int | None = None, **scalars: Any) -> None:
    """Record numbers or one-element tensors: ``log(loss=loss)``, ``log({"val/acc": acc}, step=epoch)``.

    This issues no collective and does not wait for the GPU, so any rank may call it at any time. Without
    ``step``, each metric counts its own steps from 0 in each run.
    """
    if values is not None:
        if not isinstance(values, Mapping):
            raise UsageError(f"log needs a name for each value, and got {values!r}. Try log(loss=loss).")
        scalars = {**values, **scalars}
    if torch.compiler.is_compiling():
        _record_outside_graph(scalars, step)
    else:
        _record(scalars, step)


def _record(scalars: Mapping[str, Any], step: int | None) -> None:
    if step is not None:
        step = _whole(step)
    for name, value in scalars.items():
        if type(name) is not str:
            name = plain(str(name))
        sink.current.point(name, step, value if type(value) is float else _scalar(name, value))


_record_outside_graph = _torch.outside_graph(_record)


def _whole(step: Any) -> int:
    try:
        number = int(step) if isinstance(step, float) and step.is_integer() else operator.index(step)
    except TypeError:
        raise UsageError(f"log(step={step!r}): a step is a whole number. Try step=int(step).") from None
    if abs(number) >= 2**53:
        raise UsageError(f"log(step={step!r}): a step must be smaller than 2**53.")
    return number


def _scalar(name: str, value: Any) -> float | Snapshot:
    if isinstance(value, torch.Tensor):
        if value.numel() == 1 and not value.is_complex():
            if not value.is_cuda:
                return float(value.item())
            if torch.cuda.is_current_stream_capturing():
                raise UsageError("log cannot be part of a CUDA graph. Call it after graph.replay().")
            return Snapshot(value)
    elif getattr(value, "size", 1) == 1 and hasattr(value, "__float__"):
        return float(value.item() if hasattr(value, "item") else value)
    if hasattr(value, "shape"):
        found, fix = f"has shape {tuple(value.shape)} and dtype {getattr(value, 'dtype', '?')}", "its .mean()"
    else:
        found, fix = f"is a {type(value).__name__}", "a float"
    raise UsageError(f"log takes one real number for each name, and {name!r} {found}. Log {fix}.")
