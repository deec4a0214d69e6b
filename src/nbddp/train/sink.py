"""Where logged values go. An nbddp rank replaces ``current`` and ``notify``, to send them to the notebook."""

import logging
import sys
from collections.abc import Callable
from typing import Any, Protocol

from nbddp.protocol.rank import Redrawn
from nbddp.train.snapshots import Snapshot


class Sink(Protocol):
    """What receives the values of ``nbddp.log`` and of named ``all_gather`` calls."""

    def point(self, name: str, step: int | None, value: float | Snapshot) -> None: ...

    def gathered(self, name: str, value: Any) -> None: ...

    def redraw(self, name: str, job: Redrawn) -> None:
        """Drop what this run has logged under this name, on every rank. What follows is a job's mean over the ranks."""

    def own_point(self, name: str, job: Redrawn, step: int, value: float) -> None:
        """This rank's part in such a mean."""


class LoggerSink:
    """With no notebook to draw them, values go to the ``nbddp`` logger at level INFO."""

    _logger = logging.getLogger("nbddp")

    def point(self, name: str, step: int | None, value: float | Snapshot) -> None:
        if self._logger.isEnabledFor(logging.INFO):
            number = value.read()[0] if isinstance(value, Snapshot) else value
            self._logger.info("%s=%g%s", name, number, "" if step is None else f" at step {step}")

    def gathered(self, name: str, value: Any) -> None:
        self._logger.info("%s=%s", name, value)

    def redraw(self, name: str, job: Redrawn) -> None:
        pass

    def own_point(self, name: str, job: Redrawn, step: int, value: float) -> None:
        pass


current: Sink = LoggerSink()
notify: Callable[[str], None] = lambda text: print(text, file=sys.stderr, flush=True)  # noqa: E731
"""Shows a line that reports no fault."""
