"""Where logged values go. An nbddp rank replaces ``current`` with a sink that sends them to the notebook."""

import logging
from typing import Any, Protocol

from nbddp.train.snapshots import Snapshot


class Sink(Protocol):
    """What receives the values of ``nbddp.log`` and of named ``all_gather`` calls."""

    def point(self, name: str, step: int | None, value: float | Snapshot) -> None: ...

    def gathered(self, name: str, value: Any) -> None: ...

    def forget(self, name: str) -> None:
        """Drop what this run has logged under this name, on every rank."""


class LoggerSink:
    """With no notebook to draw them, values go to the ``nbddp`` logger at level INFO."""

    _logger = logging.getLogger("nbddp")

    def point(self, name: str, step: int | None, value: float | Snapshot) -> None:
        if self._logger.isEnabledFor(logging.INFO):
            number = value.read()[0] if isinstance(value, Snapshot) else value
            self._logger.info("%s=%g%s", name, number, "" if step is None else f" at step {step}")

    def gathered(self, name: str, value: Any) -> None:
        self._logger.info("%s=%s", name, value)

    def forget(self, name: str) -> None:
        pass


current: Sink = LoggerSink()
