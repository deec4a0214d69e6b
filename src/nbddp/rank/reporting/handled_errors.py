"""Telling the notebook of the user's error before its handler issues a collective.

That collective may meet another on the other ranks, and gloo then aborts the process, with the error still untold.
"""

import sys
import time
from collections.abc import Callable

from nbddp.protocol import rank as p
from nbddp.rank.reporting import failures

_SENDING_S = 0.02


class HandledErrors:
    """Called at each collective, to tell the supervisor if the user's code is handling an error of its own."""

    def __init__(self, send: Callable[[p.Handling], None]) -> None:
        self._send = send
        self._told: int | None = None
        self._places: set[str] = set()

    def begin(self) -> None:
        self._told, self._places = None, set()

    def on_collective(self) -> None:
        error = sys.exception()
        identity = None if error is None else id(error)
        if self._told == identity:
            return
        self._told = identity
        failure = failures.describe(error) if error and failures.is_users_own(error) else None
        failure = failure if failure and failure.kind == "error" else None
        self._send(p.Handling(failure))
        if failure and failure.site not in self._places:  # a loop that often skips a bad batch pays only once
            self._places.add(failure.site)
            time.sleep(_SENDING_S)
