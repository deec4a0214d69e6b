"""What is kept of each forward pass, so that it can be replayed."""

import contextlib
import functools
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbddp import _torch
from nbddp.rank import frames
from nbddp.train import randomness
from nbddp.train.numbers import mark_of, tensors_in

_LARGEST_KEPT_BYTES = 1 << 22


@dataclass
class Draws:
    """Whether a model draws from Python's or NumPy's generator. Their states take long to copy, so we find out."""

    calls_to_watch: int = 3
    is_known_to: bool = False


class Call:
    """One call of a model from outside any other module, with its input and all else that decides its result."""

    def __init__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], device: str, draws: Draws
    ) -> None:
        self.module, self.args, self.kwargs = module, args, kwargs
        self.site = frames.users_site(sys._getframe(3))  # beyond the guard and its patch
        self.output_gradients: dict[str, torch.Tensor | None] = {}
        """By their path in the output. ``None`` for one that was too large to keep."""
        self.large_marks: list[torch.Tensor] = []
        self.updates_outlived = 0
        self._draws = draws
        self._random = randomness.capture(only_torch=not (draws.is_known_to or draws.calls_to_watch))
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        # Lightning reaches its training_step through a `forward` that lasts for one call.
        self._redirections = [(own, vars(own).get("forward")) for own in (module, inner_module(module))]

    @property
    def batch(self) -> Any:
        """The arguments in their simplest form."""
        if self.kwargs:
            return (self.args, self.kwargs) if self.args else self.kwargs
        return self.args[0] if len(self.args) == 1 else self.args

    def watch(self, output: Any) -> None:
        if self._draws.calls_to_watch and "python" in self._random:
            now, then = randomness.capture(gpu=False), self._random
            self._draws.calls_to_watch -= 1
            self._draws.is_known_to |= pickle.dumps([now["python"], now["numpy"]]) != pickle.dumps(
                [then["python"], then["numpy"]]
            )
        for path, tensor in tensors_in(output):
            if tensor.requires_grad and not tensor.is_leaf:  # a hook that held the call would make a cycle
                tensor.register_hook(functools.partial(keep_gradient, self.output_gradients, self.large_marks, path))

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        now = [(own, vars(own).get("forward")) for own, _ in self._redirections]
        with randomness.preserved(), torch.enable_grad(), torch.autocast(*self._autocast):
            randomness.restore(self._random)
            _set_forwards(self._redirections)
            try:
                yield
            finally:
                _set_forwards(now)


def keep_gradient(
    gradients: dict[str, torch.Tensor | None], marks: list[torch.Tensor], path: str, gradient: torch.Tensor | None
) -> None:
    is_large = gradient is not None and gradient.numel() * gradient.itemsize > _LARGEST_KEPT_BYTES
    gradients[path] = None if is_large else gradient
    if gradient is not None and is_large:
        marks.append(mark_of(gradient))


def inner_module(module: nn.Module) -> nn.Module:
    """Without the wrappers of DDP and ``torch.compile``."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return inner_module(module.module)
    original = _torch.compiled_original(module)
    return module if original is None else inner_module(original)


def _set_forwards(redirections: list[tuple[nn.Module, Any]]) -> None:
    for module, forward in redirections:
        vars(module).pop("forward", None)
        vars(module).update({"forward": forward} if forward else {})
