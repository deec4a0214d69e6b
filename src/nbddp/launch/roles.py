"""What the keeper's children do. Each imports only its own needs, and only in its own process."""

import threading

from nbddp.protocol import RankSpec


def controller(folder: str) -> None:
    from nbddp._ipyparallel import run_controller

    run_controller(folder)


def rank(spec: RankSpec) -> None:
    from nbddp.rank.main import run_rank

    run_rank(spec)


def store(listener: int, port: int) -> None:
    """Host torch's store outside the ranks, so that it outlives any of them."""
    from torch.distributed import TCPStore

    # Unless it is handed a socket, the store listens on every interface, whatever address it is given.
    _server = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    threading.Event().wait()
