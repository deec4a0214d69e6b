"""Who is attached. One client drives, and any number watch."""

import dataclasses
import logging
from collections.abc import Callable

from nbddp.protocol import client as c

Send = Callable[[bytes, c.Event], None]
_log = logging.getLogger(__name__)


class Clients:
    """Each is known by its connection's id."""

    def __init__(self, send: Send) -> None:
        self.send = send
        self.names: dict[bytes, str] = {}
        self.driver: bytes | None = None
        self.arrivals = 0

    def add(self, client: bytes, asked: c.Attach) -> None:
        _log.info("%s has attached, to %s", asked.who, "drive" if asked.drives else "watch")
        self.names[client] = asked.who
        self.arrivals += 1
        if asked.drives:
            self.driver = client

    def remove(self, client: bytes) -> None:
        if who := self.names.pop(client, None):
            _log.info("%s has gone", who)
        if client == self.driver:
            self.driver = None

    def announce(self, header: c.RunHeader, world_size: int) -> None:
        """A new run, to those that did not begin it."""
        for client in self.names.keys() - {self.driver}:
            self.send(client, c.Replay(header, world_size, c.RunProgress(header.id, c.Moment())))

    def publish(self, progress: c.RunProgress, owner: bytes | None) -> None:
        """The result goes only to the client that asked for it."""
        for client in list(self.names):
            self.send(client, progress if client == owner else without_value(progress))


def without_value(progress: c.RunProgress) -> c.RunProgress:
    if progress.outcome is None:
        return progress
    return dataclasses.replace(progress, outcome=dataclasses.replace(progress.outcome, value=None))
