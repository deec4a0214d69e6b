"""Finding and cutting the TCP connections of one gloo group.

Nothing in torch can release a rank that waits in a gloo collective: ``abort()`` does nothing, and signals wait.
Shutting down the group's sockets does it in a millisecond.
"""

import contextlib
import ctypes
import os
import platform
import re
import select
import socket
import stat
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_POLLED = re.compile(r"tfd: *(\d+) events: *(\w+) data: *(\w+) .* ino:(\w+)")
"""How Linux lists a descriptor that an epoll watches."""
_EPOLL_CTL_MOD = 3
_EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "@IQ")


class Connection(NamedTuple):
    """One TCP connection of a gloo group, which a cut shuts down."""

    descriptor: int
    inode: int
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


def stop_spinning(group: Iterable[Connection]) -> None:
    """For a group that was cut, and that nobody waits for any more.

    gloo never reads data that has come for an operation which has failed, so its event loop would take a whole core
    for good. Taking the socket away would make gloo end the process. So its epoll is told to report it just once more.
    """
    still_open = {(each.descriptor, each.inode) for each in group if _inode(each.descriptor) == each.inode}
    for info in Path("/proc/self/fdinfo").glob("*") if still_open else ():
        with contextlib.suppress(OSError):
            for descriptor, events, data, inode in _POLLED.findall(info.read_text()):
                if (int(descriptor), int(inode, 16)) in still_open:
                    event = _EPOLL_EVENT.pack(int(events, 16) | select.EPOLLET, int(data, 16))
                    # Python's own call would replace the data, which is a pointer of gloo's.
                    ctypes.CDLL(None).epoll_ctl(int(info.name), _EPOLL_CTL_MOD, int(descriptor), event)


def _inode(descriptor: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.fstat(descriptor).st_ino
    return None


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
    addresses = ("{}:{}".format(*address) for address in (duplicate.getsockname(), duplicate.getpeername()))
    return Connection(descriptor, os.fstat(duplicate.fileno()).st_ino, *addresses)
