"""Each rank's own store, at which the groups that it leads meet. It lasts as long as the check."""

import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch.distributed as dist

from nbddp.health.requests import Address

_CONNECTING_S = 10.0
_own: list[dist.Store] = []


def open_own() -> Address:
    """It listens only where gloo does: on loopback, unless there are other hosts."""
    close_own()
    interface = psutil.net_if_addrs().get(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0], [])
    host = next((one.address for one in interface if one.family == socket.AF_INET), "127.0.0.1")
    listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    _own.append(dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()))
    return host, port


def close_own() -> None:
    _own.clear()


def knock(addresses: Sequence[Address]) -> dict[Address, str]:
    """torch would try again and again until its deadline, and then not say why."""

    def refusal(address: Address) -> str:
        try:
            socket.create_connection(address, _CONNECTING_S).close()
        except OSError as error:
            return (error.strerror or "no answer").lower()
        return ""

    with ThreadPoolExecutor(max(1, len(addresses))) as pool:
        return {address: why for address, why in zip(addresses, pool.map(refusal, addresses), strict=True) if why}
