"""Where logged values go. An nbddp rank replaces ``current`` with a sink that sends them to the notebook."""

import logging
from typing import Any, Protocol

import torch


class Snapshot:
    """A tensor's values at this point of the program, taken without waiting for the GPU."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copied: torch.cuda.Event | None = None
        self._tensor = tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)
        if tensor.is_cuda:
            self._copied = torch.cuda.Event()
            self._copied.record(torch.cuda.current_stream(tensor.device))

    def ready(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def read(self) -> torch.Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._tensor


class Sink(Protocol):
    def point(self, name: str, step: int | None, value: float | Snapshot) -> None: ...

    def gathered(self, name: str, value: Any) -> None: ...


class LoggerSink:
    """With no notebook to draw them, values go to the ``nbddp`` logger at level INFO."""

    _logger = logging.getLogger("nbddp")

    def point(self, name: str, step: int | None, value: float | Snapshot) -> None:
        if self._logger.isEnabledFor(logging.INFO):
            number = float(value.read()) if isinstance(value, Snapshot) else value
            self._logger.info("%s=%g%s", name, number, "" if step is None else f" at step {step}")

    def gathered(self, name: str, value: Any) -> None:
        self._logger.info("%s=%s", name, value)


current: Sink = LoggerSink()
