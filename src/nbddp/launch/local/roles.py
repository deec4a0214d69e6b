"""What the keeper's children do. Each imports only its own needs, and only in its own process."""

import os
import pickle
import signal
import tempfile
import threading

from nbddp.features import Moved
from nbddp.launch.local.children import NOTICES
from nbddp.protocol.host import HostFacts
from nbddp.protocol.rank import RankSpec


def host_facts(checks_torch: bool) -> HostFacts:
    import torch
    import torch.distributed as dist

    gpus = 0
    if torch.cuda.device_count() and torch.cuda.is_available():
        from nbddp import _torch

        _torch.start_cuda()  # only then is the count CUDA's own
        gpus = torch.cuda.device_count()
    backends = frozenset(name for name in ("gloo", "nccl") if dist.is_backend_available(name))
    return HostFacts(gpus, backends, torch.version.hip is not None, moved_in_torch() if checks_torch else {})


def moved_in_torch() -> Moved:
    from nbddp import _torch_needs

    return _torch_needs.moved()


def surveyor(path: str, checks_torch: bool) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)
    tempfile.tempdir = os.path.dirname(path)  # for what torch makes as it is imported
    with open(path, "wb") as file:
        pickle.dump(host_facts(checks_torch), file)


def controller(folder: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)
    from nbddp._ipyparallel.controller import run_controller

    run_controller(folder)


def rank(spec: RankSpec) -> None:
    # A running job saves on this signal. Otherwise it would cost the rank its variables, with time still left.
    signal.signal(signal.SIGUSR1, lambda *_: None)
    from nbddp.rank.main import run_rank

    run_rank(spec)


def store(listener: int, host: str, port: int) -> None:
    """Host torch's store outside the ranks, so that it outlives any of them."""
    signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)
    from torch.distributed import TCPStore

    # Unless it is handed a socket, the store listens on every interface, whatever address it is given.
    _server = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    threading.Event().wait()
