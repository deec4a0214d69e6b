"""Where logged values go. An nbddp rank replaces ``current`` with a sink that sends them to the notebook."""

import logging
from typing import Any, Protocol

import torch

_spent: list[object] = []


class Snapshot:
    """A tensor's values at this point of the program, taken without waiting for the GPU."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._device = tensor.device
        self._copied: torch.Tensor | None = None
        self._tensor = tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)
        if tensor.is_cuda:
            _spent.clear()
            # A flag that the GPU sets after the copy. Asking an event from another thread would break a graph capture.
            self._copied = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
            self._copied.copy_(torch.ones((), dtype=torch.bool, device=tensor.device), non_blocking=True)

    def __del__(self) -> None:
        # Freeing pinned memory queues an event, which waits if the GPU is stuck. The reporter must not, so the next
        # snapshot frees it.
        if self._copied is not None:
            _spent.append((self._tensor, self._copied))

    def ready(self) -> bool:
        return self._copied is None or bool(self._copied)

    def read(self) -> torch.Tensor:
        if not self.ready():
            torch.cuda.synchronize(self._device)
        return self._tensor


class Sink(Protocol):
    def point(self, name: str, step: int | None, value: float | Snapshot) -> None: ...

    def gathered(self, name: str, value: Any) -> None: ...

    def forget(self, name: str) -> None:
        """Drop what this run has logged under this name, on every rank."""


class LoggerSink:
    """With no notebook to draw them, values go to the ``nbddp`` logger at level INFO."""

    _logger = logging.getLogger("nbddp")

    def point(self, name: str, step: int | None, value: float | Snapshot) -> None:
        if self._logger.isEnabledFor(logging.INFO):
            number = float(value.read()) if isinstance(value, Snapshot) else value
            self._logger.info("%s=%g%s", name, number, "" if step is None else f" at step {step}")

    def gathered(self, name: str, value: Any) -> None:
        self._logger.info("%s=%s", name, value)

    def forget(self, name: str) -> None:
        pass


current: Sink = LoggerSink()
