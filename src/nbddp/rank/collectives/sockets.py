"""Finding and cutting the TCP connections of one gloo group.

Nothing in torch can release a rank that waits in a gloo collective: ``abort()`` does nothing, and signals wait.
Shutting down the group's sockets does it in a millisecond.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Iterable
from typing import NamedTuple


class Connection(NamedTuple):
    """One TCP connection of a gloo group, which a cut shuts down."""

    descriptor: int
    own_address: str
    peer_address: str


def connections() -> set[Connection]:
    """This process's TCP connections."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError), _duplicate(descriptor) as duplicate:
            found.add(_identify(descriptor, duplicate))
    return found


def cut(group: Iterable[Connection]) -> None:
    for connection in group:
        with contextlib.suppress(OSError), _duplicate(connection.descriptor) as duplicate:
            # gloo may have closed it already, and the number may be somebody else's by now.
            if _identify(connection.descriptor, duplicate) == connection:
                duplicate.shutdown(socket.SHUT_RDWR)


def _duplicate(descriptor: int) -> socket.socket:
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        raise OSError("not a socket")
    copy = os.dup(descriptor)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def _identify(descriptor: int, duplicate: socket.socket) -> Connection:
    if duplicate.family not in (socket.AF_INET, socket.AF_INET6) or duplicate.type != socket.SOCK_STREAM:
        raise OSError("not TCP")
    return Connection(descriptor, *("{}:{}".format(*a) for a in (duplicate.getsockname(), duplicate.getpeername())))
