"""The supervisor's socket: ZeroMQ, in a temporary folder that only its owner can enter."""

import asyncio
import contextlib
import logging
import os
import secrets
import shutil
from collections.abc import Callable

import psutil
import zmq
import zmq.asyncio

from nbddp.launch import machine
from nbddp.protocol import client as c
from nbddp.protocol import codec

_MOST_QUEUED = 100_000
"""Messages for one client of a kept cluster: about three hours' worth. Only a suspended process falls so far behind."""
_CHECK_S = 1.0
_LINGER_MS = 2000
_log = logging.getLogger(__name__)


class Server:
    """It turns frames into requests, and events into frames. An empty frame only shows whether a client is there."""

    def __init__(self, is_kept: bool) -> None:
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_mandatory, self._socket.sndhwm = True, _MOST_QUEUED if is_kept else 0
        self._pids: dict[bytes, int | None] = {}
        """Of each client that is on this machine."""
        self._behind: set[bytes] = set()
        self.on_request: Callable[[bytes, c.ClientRequest], None] = lambda *_: None
        self.on_gone: Callable[[bytes], None] = lambda _: None
        self.has_local_ranks: Callable[[], bool] = lambda: True
        self.folder = self._bind()

    def _bind(self) -> str:
        folder = os.path.join(machine.folder_for_sockets(), f"nbddp-{secrets.token_hex(6)}")
        os.makedirs(folder, 0o700)
        self._socket.bind(f"ipc://{folder}/supervisor")
        return folder

    async def serve(self) -> None:
        while True:
            self._take(*await self._socket.recv_multipart(copy=False))

    async def watch(self) -> None:
        """For a kept cluster: notice clients that have gone, and stay within reach of new ones."""
        while True:
            await asyncio.sleep(_CHECK_S)
            for client, pid in list(self._pids.items()):
                self._send_frames(client, [b""])
                if pid and not _is_alive(pid):  # a process that it forked holds the connection open
                    self._drop(client)
            for client in list(self._behind):
                self._behind.discard(client)
                self._send_frames(client, codec.encode(c.Dismissed("This notebook was suspended for too long.")))
            try:
                os.utime(f"{self.folder}/supervisor")  # cleaners go by age
            except FileNotFoundError:
                with contextlib.suppress(OSError, zmq.ZMQError):  # a full disk may have room later
                    old, self.folder = self.folder, self._bind()  # somebody else could have taken the old name
                    _log.warning("%s has been cleaned away. The socket is now in %s", old, self.folder)

    def send(self, client: bytes, event: c.Event) -> None:
        # What has come from another host is in memory, and a parcel would be one more copy of it.
        parcels = codec.Parcels(self.folder) if self._pids.get(client) and self.has_local_ranks() else None
        self._send_frames(client, codec.encode(event, parcels, client.hex()))

    def close(self) -> None:
        self._socket.close(_LINGER_MS)
        self._context.term()
        self.remove_folder()

    def remove_folder(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _take(self, sender: zmq.Frame, *frames: zmq.Frame) -> None:
        client = sender.bytes
        try:
            request: c.ClientRequest = codec.decode(frames)
        except Exception as error:  # such as a parcel that has been cleaned away. Its sender must not wait for ever
            _log.exception("A request could not be read")
            self.send(client, c.Unreadable(f"The supervisor could not read a request, so try it again: {error}"))
            return
        if isinstance(request.body, c.Attach):
            pid = request.body.pid  # which means nothing here if it is another container's
            self._pids[client] = pid if pid and _is_alive(pid) else None
        self.on_request(client, request)

    def _send_frames(self, client: bytes, frames: codec.Frames) -> None:
        try:
            self._socket.send_multipart([client, *frames], zmq.NOBLOCK, copy=False).result()  # type: ignore[attr-defined]
        except zmq.ZMQError as error:
            if isinstance(error, zmq.Again):
                self._behind.add(client)
            self._drop(client)

    def _drop(self, client: bytes) -> None:
        codec.sweep(self.folder, client.hex())
        if (pid := self._pids.pop(client, None)) and pid not in self._pids.values():
            codec.sweep(self.folder, str(pid))
        self.on_gone(client)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
