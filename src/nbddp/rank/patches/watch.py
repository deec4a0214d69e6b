"""``%%ddp --watch loss``: logging a variable at each optimizer step. It is in place for that one cell."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from nbddp import _torch
from nbddp.decentralized.engine import living
from nbddp.errors import UsageError
from nbddp.features import Feature
from nbddp.rank import frames
from nbddp.rank.boundary import StepBoundary
from nbddp.rank.patches.wrapping import before
from nbddp.train.logging import log


@contextlib.contextmanager
def watching(names: Sequence[str], namespace: Mapping[str, Any], boundary: StepBoundary) -> Iterator[None]:
    if not names:
        yield
        return
    _torch.require(Feature.WATCH)
    watch = _Watch(names, namespace)
    undo = before(torch.Tensor, "backward", watch.on_backward)
    boundary.after_update.append(watch.on_step)
    try:
        yield
    finally:
        boundary.after_update.remove(watch.on_step)
        undo()
    for name, problem in watch.problems.items():
        print(f"--watch {name}: {problem}", file=sys.stderr)


class _Watch:
    """Finds the variables that ``--watch`` names at each optimizer step, and logs them."""

    def __init__(self, names: Sequence[str], namespace: Mapping[str, Any]) -> None:
        self._names, self._namespace = names, namespace
        self._left_over = {name: namespace.get(name) for name in names}
        self._at_backward: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
        self.problems = dict.fromkeys(names, "no optimizer stepped in this cell, so there was nothing to plot.")

    def on_backward(self, *_: Any) -> None:
        # The function that computed the loss, a closure say, may have returned by the time of the step.
        stack = list(frames.outwards(sys._getframe(1)))
        self._at_backward = self._locals(stack, users=True), self._locals(stack, users=False)

    def on_step(self, optimizer: torch.optim.Optimizer) -> None:
        if any(bucket.optimizer is optimizer for engine in living() for bucket in engine.buckets[1:]):
            return  # a decentralized model has an optimizer for each bucket
        stack = list(frames.outwards(sys._getframe(1)))
        if sum(_torch.is_optimizer_step(frame.f_code) for frame in stack) > 1:
            return  # one optimizer inside another
        (users, libraries), self._at_backward = self._at_backward, ({}, {})
        scope = next((frame.f_globals for frame in stack if frames.is_users(frame.f_code.co_filename)), self._namespace)
        cell = {name: scope[name] for name in self._names if name in scope}
        fresh = {name: value for name, value in cell.items() if value is not self._left_over[name]}
        found = cell | libraries | fresh | users | self._locals(stack, users=True)  # the likeliest comes last
        for name in self._names:
            if name not in found:
                self._note(name, "there was no variable of that name at the optimizer's step.")
                continue
            try:
                log({name: found[name]})
                self.problems.pop(name, None)
            except UsageError as error:
                self._note(name, str(error))

    def _note(self, name: str, problem: str) -> None:
        if name in self.problems:
            self.problems[name] = problem

    def _locals(self, stack: list[FrameType], users: bool) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for frame in reversed(stack):
            code = frame.f_code
            own = [name for name in self._names if name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)]
            if own and frames.is_users(code.co_filename) == users and not frames.is_machinery(code.co_filename):
                found |= {name: frame.f_locals[name] for name in own if frame.f_locals.get(name) is not None}
        return found
