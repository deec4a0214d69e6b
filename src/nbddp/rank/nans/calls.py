"""What is kept of each forward pass, so that it can be replayed."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbddp import _torch
from nbddp.rank import frames
from nbddp.rank.nans.numbers import mark_of, tensors_in
from nbddp.train import randomness

_LARGEST_KEPT_BYTES = 1 << 22


class Call:
    """One call of a model from outside any other module, with its input and all else that decides its result."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> None:
        self.module, self.args, self.kwargs = module, args, kwargs
        self.site = frames.users_site(sys._getframe())
        self.output_gradients: dict[str, torch.Tensor | None] = {}
        """By their path in the output. ``None`` for one that was too large to keep."""
        self.large_marks: list[torch.Tensor] = []
        self.updates_outlived = 0
        self._random = randomness.capture()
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
        gradients, marks = self.output_gradients, self.large_marks  # a hook that held the call would make a cycle

        def hook_for(path: str) -> Any:
            def keep(gradient: torch.Tensor | None) -> None:
                is_small = gradient is not None and gradient.numel() * gradient.itemsize <= _LARGEST_KEPT_BYTES
                gradients[path] = gradient.detach() if gradient is not None and is_small else None
                if gradient is not None and not is_small:
                    marks.append(mark_of(gradient))

            return _torch.nothing_compiled_below(keep)

        for path, tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(hook_for(path))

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
