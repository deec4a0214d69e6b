"""A handle on this machine's processes: a keeper, and through its controller the ranks."""

import contextlib
import os
import secrets
import signal
import subprocess
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from nbddp.launch import machine
from nbddp.launch.local.children import kill_tree, python_command, remove_files, tail
from nbddp.protocol import host as m
from nbddp.protocol.rank import loopback_interface

if TYPE_CHECKING:
    from nbddp._ipyparallel.client import Client

_ENDING_S = 5.0
_POLL_S = 0.02
_INLINE_BACKEND = "module://matplotlib_inline.backend_inline"


class Host:
    """Starts the keeper at once. ``on_news`` is called from other threads, last with the keeper's own end."""

    def __init__(self, begin: m.Begin, on_news: Callable[[m.News], None]) -> None:
        # The keeper makes the folder, so that there is no instant at which it exists and nobody would remove it.
        self._folder = os.path.join(machine.folder_for_sockets(), f"nbddp-{secrets.token_hex(6)}")
        self._on_news = on_news
        self._pids: dict[str, int] = {}
        self._client: Client | None = None
        self._asking = threading.Lock()
        self._ending = threading.Event()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  (closed with the host)
        (requests_out, requests_in), (notices_out, notices_in) = os.pipe(), os.pipe()
        self._keeper = subprocess.Popen(
            python_command("nbddp.launch.local.keeper", "main", self._folder, str(os.getpid())),
            stdin=requests_out,
            stdout=notices_in,
            stderr=self._stderr,
            env=_keeper_env(begin),
            start_new_session=True,  # Jupyter signals the kernel's whole group, and the keeper must outlast that
        )
        os.close(requests_out)
        os.close(notices_in)
        self._requests, self._notices = Connection(requests_in, readable=False), Connection(notices_out, writable=False)
        on_news(machine.describe(self._folder))
        self._listener = threading.Thread(target=self._listen, name="nbddp-keeper", daemon=True)
        self._connector = threading.Thread(target=self._connect, name="nbddp-connect", daemon=True)
        self._listener.start()
        self._connector.start()

    def ask(self, request: m.KeeperRequest | m.Deliver) -> None:
        with self._asking, contextlib.suppress(OSError):  # the keeper has ended, and the listener says so
            if not isinstance(request, m.Deliver):
                self._requests.send(request)
            elif self._client is not None:  # its length, and so its truth, waits for the hub's heartbeats
                self._client.send(request.names, request.command)

    def close(self) -> None:
        """End every process and remove the folder."""
        self._ending.set()
        self._connector.join(_ENDING_S)
        with self._asking:
            client, self._client = self._client, None
            self._requests.close()
        if client is not None:
            client.disconnect()
        self._keeper.send_signal(signal.SIGHUP)
        self._listener.join(_ENDING_S)
        if self._listener.is_alive():
            self._keeper.kill()
            self._listener.join(_ENDING_S)
        self._stderr.close()

    def _connect(self) -> None:
        try:
            from nbddp._ipyparallel.client import Client  # here, so as not to hold up the keeper's start
            from nbddp._ipyparallel.shared import controller_is_up

            while not controller_is_up(self._folder):
                if self._ending.wait(_POLL_S):
                    return
            self._client = Client(self._folder, self._on_news)
        except Exception:
            self._on_news(m.Exited(m.CONTROLLER, 1, traceback.format_exc(limit=0)))
        else:
            self._on_news(m.Connected())

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError), self._notices:
            while True:
                notice = self._notices.recv()
                if isinstance(notice, m.Started):
                    self._pids[notice.name] = notice.pid
                elif isinstance(notice, m.Exited):
                    self._pids.pop(notice.name, None)
                self._on_news(notice)
        status = self._keeper.wait()
        if status != 0:  # it was killed, so its work falls to us
            for pid in self._pids.values():
                kill_tree(pid)
            remove_files(self._folder)
        self._on_news(m.Exited(m.KEEPER, status, tail(self._stderr.fileno())))


def _keeper_env(begin: m.Begin) -> dict[str, str]:
    """This process's environment, with what must be in place before torch is imported."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("IPP_")}
    env |= machine.thread_env(machine.threads_per_rank(begin.threads, begin.nprocs, machine.usable_cores(), env))
    env["MPLBACKEND"] = _INLINE_BACKEND  # a rank has no window, and no front end for ipympl
    # Where there are several hosts, each rank is told another interface.
    env["GLOO_SOCKET_IFNAME"] = loopback_interface()
    if begin.recovery:
        # This launcher keeps the GIL while it waits for room in a stuck GPU's queue, and then nothing can abort.
        env.setdefault("TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER", "0")
        if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in env:  # its older name
            # The flight recorder takes a stack at each collective, for a dump that we turn off. We keep a ledger.
            env.setdefault("TORCH_FR_BUFFER_SIZE", "0")
        # From torch 2.15 the default is a second backend, which makes new groups from the aborted one.
        env.setdefault("TORCH_DIST_USE_NCCL2", "0")
        env.setdefault("NCCL_NVLS_ENABLE", "0")  # NVLink's multicast does not survive an abort and a new start
    if begin.recovery or "NCCL_SOCKET_IFNAME" not in env:
        env["NCCL_SOCKET_IFNAME"] = loopback_interface()
    return env
