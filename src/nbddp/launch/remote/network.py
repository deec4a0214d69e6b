"""Finding the address at which each host can be reached by all the others, by trying them.

A host's name is no guide: it often resolves to 127.0.1.1, or to a network that the others are not on.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Mapping, Sequence

import psutil

from nbddp.errors import LaunchError, UnreachableError
from nbddp.protocol import host as m

_CONNECTING_S = 8.0
_OTHER_ADDRESSES_S = 0.5
_PEERS_AT_ONCE = 64
_MOST_LINES = 10
_VIRTUAL = ("docker", "br-", "veth", "virbr", "cni", "flannel")


def interfaces(only: str | None = None) -> dict[str, str]:
    """This host's interfaces by IPv4 address, the likeliest first. Raises ``LaunchError`` if there is none."""
    stats, found = psutil.net_if_stats(), {}
    for name, addresses in psutil.net_if_addrs().items():
        own = [address.address for address in addresses if address.family == socket.AF_INET]
        if own and not own[0].startswith("127.") and (name not in stats or stats[name].isup):
            found[own[0]] = name  # gloo takes an interface's first address
    if not (chosen := [address for address, name in found.items() if only in (None, name)]):
        has = ", ".join(f"{name} ({address})" for address, name in found.items()) or "none but loopback"
        raise LaunchError(f"{socket.gethostname()} has no interface {only or 'to a network'}. It has {has}.")
    named = []
    with contextlib.suppress(OSError):
        named = socket.gethostbyname_ex(socket.gethostname())[2] if len(chosen) > 1 else []
    sites = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")

    def order(address: str) -> tuple[bool, ...]:
        """As in NCCL, InfiniBand comes before the network of the host's name, which is often one for management."""
        name = found[address]
        return name not in sites, not name.startswith("ib"), address not in named, name.startswith(_VIRTUAL)

    chosen.sort(key=order)
    return {address: found[address] for address in chosen}


class Beacon:
    """Answers each connection with a token, by which a peer knows that it has reached this host and no other."""

    def __init__(self, interface: str | None) -> None:
        own = interfaces(interface)
        self._listener = socket.create_server((next(iter(own)) if len(own) == 1 else "", 0), backlog=socket.SOMAXCONN)
        self.listening = m.Listening(own, self._listener.getsockname()[1], secrets.token_bytes(8))
        threading.Thread(target=self._serve, name="nbddp-beacon", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self) -> None:
        while self._listener.fileno() != -1:
            with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
                connection.sendall(self.listening.token)


def reach(peers: Mapping[int, m.Listening]) -> m.Reached:
    async def reach_all() -> list[dict[str, str]]:
        turns = asyncio.Semaphore(_PEERS_AT_ONCE)
        return await asyncio.gather(*(_reach_one(peer, turns) for peer in peers.values()))

    return m.Reached(dict(zip(peers, asyncio.run(reach_all()), strict=True)))


async def _reach_one(peer: m.Listening, turns: asyncio.Semaphore) -> dict[str, str]:
    async with turns:
        attempts = {address: asyncio.create_task(_attempt(address, peer)) for address in peer.interfaces}
        for finished in asyncio.as_completed(attempts.values()):
            if not await finished:
                break
        await asyncio.wait(attempts.values(), timeout=_OTHER_ADDRESSES_S)
    outcomes = {address: "no answer" if task.cancel() else task.result() for address, task in attempts.items()}
    return {address: why for address, why in outcomes.items() if why}


async def _attempt(address: str, peer: m.Listening) -> str:
    """Why it failed, or nothing."""
    try:
        async with asyncio.timeout(_CONNECTING_S):
            reader, writer = await asyncio.open_connection(address, peer.port)
            with contextlib.closing(writer):
                return "" if await reader.read(len(peer.token)) == peer.token else "another host answered"
    except OSError as error:
        return os.strerror(error.errno).lower() if error.errno else "no answer"


def choose(hosts: Sequence[str], beacons: Sequence[m.Listening], results: Sequence[m.Reached]) -> list[str]:
    """Each host's address. Raises ``UnreachableError`` unless all the others have reached it there."""
    chosen, lines, links = [], [], set()
    for node, beacon in enumerate(beacons):
        failures = {peer: result.failures[node] for peer, result in enumerate(results) if peer != node}
        best = min(beacon.interfaces, key=lambda address: sum(address in failed for failed in failures.values()))
        chosen.append(best)
        for peer, failed in failures.items():
            if best in failed:
                tried = ", ".join(f"{address} port {beacon.port} ({why})" for address, why in failed.items())
                lines.append(f"{hosts[peer]} cannot connect to {hosts[node]} at {tried}.")
                links.add((min(node, peer), max(node, peer)))
    if lines:
        more = [f"And {len(lines) - _MOST_LINES} more."] if len(lines) > _MOST_LINES else []
        advice = "Ranks need to reach each other on any TCP port. Check the firewall, or choose a network: --interface"
        pairs = [(hosts[one], hosts[other]) for one, other in sorted(links)]
        raise UnreachableError("\n".join([*lines[:_MOST_LINES], *more, advice]), pairs)
    return chosen
