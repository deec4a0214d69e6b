"""Chunks over CurveZMQ, for agents that a scheduler starts and that must call the supervisor.

The supervisor's public key never crosses the network, and only those who know it can complete a handshake. So, as in
ipyparallel, it is the cluster's secret.
"""

import contextlib
import dataclasses
import json
import os
import queue
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import zmq

from nbddp.launch.remote.wire import HEARTBEAT, Chunk

LOST_AFTER_S = 60
_DIALLING_S = 20
_CHECK_S = 1.0


@dataclass(frozen=True)
class Invitation:
    """Where an agent calls, and the key that lets it in."""

    host: str
    addresses: list[str]
    port: int
    key: str = field(repr=False)

    def write(self, path: str) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(dataclasses.asdict(self), file)

    @classmethod
    def read(cls, path: str) -> Self:
        with open(path) as file:
            return cls(**json.load(file))


class _Socket:
    """A ZeroMQ socket that one thread serves, and that any thread may send on."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], own: zmq.Socket[bytes]) -> None:
        self._context, self._socket = context, own
        self._outbox: queue.SimpleQueue[tuple[list[bytes], Sequence[Chunk]]] = queue.SimpleQueue()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._poller = zmq.Poller()
        self._poller.register(own, zmq.POLLIN)
        self._poller.register(self._woken, zmq.POLLIN)

    def _queue(self, envelope: list[bytes], chunks: Sequence[Chunk]) -> None:
        self._outbox.put((envelope, chunks))
        with contextlib.suppress(OSError):  # it is awake already, or closed
            self._waker.send(b"x")

    def _turn(self, on_gone: Callable[[list[bytes]], None]) -> Iterator[list[bytes]]:
        if self._woken.fileno() in dict(self._poller.poll(int(1000 * _CHECK_S))):
            self._woken.recv(1 << 16)
        with contextlib.suppress(zmq.Again):
            for _ in range(100):
                yield self._socket.recv_multipart(zmq.NOBLOCK)
        while not self._outbox.empty():
            envelope, chunks = self._outbox.get()
            try:
                for chunk in chunks:
                    self._socket.send_multipart([*envelope, chunk], zmq.NOBLOCK, copy=False)
            except zmq.ZMQError:
                on_gone(envelope)

    def _release(self) -> None:
        self._context.destroy(linger=0)
        self._woken.close()
        self._waker.close()


def _new_socket(context: zmq.Context[zmq.Socket[bytes]], kind: int) -> zmq.Socket[bytes]:
    new = context.socket(kind)
    new.sndhwm = new.linger = 0
    return new


def _bind(router: zmq.Socket[bytes], address: str, ports: range) -> int:
    """To one of ``ports``, or to any if none of those is free."""
    for port in random.Random().sample(ports, len(ports)):
        with contextlib.suppress(zmq.ZMQError):
            router.bind(f"{address}:{port}")
            return port
    return router.bind_to_random_port(address)


class Switchboard(_Socket):
    """The supervisor's end. ``on_chunk`` gets a caller's id, and ``None`` once that caller has hung up."""

    def __init__(self, addresses: list[str], on_chunk: Callable[[bytes, bytes | None], None], ports: range) -> None:
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        router = _new_socket(context, zmq.ROUTER)
        key, router.curve_secretkey = zmq.curve_keypair()
        router.curve_server = router.router_mandatory = True
        port = _bind(router, f"tcp://{addresses[0] if len(addresses) == 1 else '*'}", ports)
        super().__init__(context, router)
        self.invitation = Invitation(socket.gethostname(), addresses, port, key.decode())
        self._on_chunk = on_chunk
        self._callers: set[bytes] = set()
        self._is_closing = False
        self._thread = threading.Thread(target=self._serve, name="nbddp-switchboard", daemon=True)
        self._thread.start()

    def send(self, caller: bytes, chunks: Sequence[Chunk]) -> None:
        self._queue([caller], chunks)

    def close(self) -> None:
        self._is_closing = True
        self._queue([], [])
        self._thread.join(5 * _CHECK_S)

    def _serve(self) -> None:
        checked_at = 0.0
        while not self._is_closing:
            for caller, chunk in self._turn(self._hang_up):
                self._callers.add(caller)
                self._on_chunk(caller, chunk)
            if time.monotonic() > checked_at + _CHECK_S:  # only a send shows that a caller has gone
                checked_at = time.monotonic()
                for caller in self._callers:
                    self.send(caller, [HEARTBEAT])
        self._release()

    def _hang_up(self, envelope: list[bytes]) -> None:
        if envelope[0] in self._callers:
            self._callers.remove(envelope[0])
            self._on_chunk(envelope[0], None)


class CurveLink(_Socket):
    """An agent's end: it tries all the supervisor's addresses at once, and keeps the first that answers."""

    def __init__(self, invitation: Invitation) -> None:
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        poller = zmq.Poller()
        for address in invitation.addresses:
            dealer = _new_socket(context, zmq.DEALER)
            dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
            dealer.curve_serverkey = invitation.key.encode()
            dealer.immediate = True  # it can be written to only while it is connected
            dealer.reconnect_ivl = -1  # a second connection would have lost what the first had in flight
            # ZeroMQ's own thread answers these, so a supervisor whose GIL is held does not count as gone.
            dealer.heartbeat_ivl, dealer.heartbeat_timeout = 1000, 1000 * LOST_AFTER_S
            dealer.connect(f"tcp://{address}:{invitation.port}")
            poller.register(dealer, zmq.POLLOUT)
        ready = [dealer for dealer, _ in poller.poll(1000 * _DIALLING_S)][:1]
        for dealer, _ in poller.sockets:
            if dealer not in ready:
                dealer.close()
        if not ready:
            raise ConnectionError(
                f"{socket.gethostname()} cannot connect to the notebook on {invitation.host}, at "
                f"{' or '.join(invitation.addresses)}, port {invitation.port}. If a firewall stands between them, "
                "start Jupyter inside an allocation, or use nbddp run --detach."
            )
        super().__init__(context, ready[0])

    def send(self, chunks: Sequence[Chunk]) -> None:
        self._queue([], chunks)

    def receive(self) -> Iterator[bytes]:
        gone: list[list[bytes]] = []
        while not gone:
            for (chunk,) in self._turn(gone.append):
                yield chunk
