"""The notebook's handle on a keeper on this machine."""

import contextlib
import os
import secrets
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection

from nbddp.launch import messages as m
from nbddp.launch.children import kill_tree, python_command, remove_files, tail

KEEPER = "keeper"
_ENDING_S = 5.0
_LONGEST_TEMPORARY_PATH = 70  # a Unix socket's whole path must fit in 104 bytes


class LocalLauncher:
    """Starts the keeper at once. ``on_notice`` is called from another thread, last with the keeper's own end."""

    def __init__(self, env: Mapping[str, str], on_notice: Callable[[m.Notice], None]) -> None:
        temporary = tempfile.gettempdir()
        if len(os.fsencode(temporary)) > _LONGEST_TEMPORARY_PATH:
            temporary = "/tmp"
        # The keeper makes the folder, so that there is no instant at which it exists and nobody would remove it.
        self.folder = os.path.join(temporary, f"nbddp-{secrets.token_hex(6)}")
        self._on_notice = on_notice
        self._pids: dict[str, int] = {}
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  (closed with the launcher)
        (requests_out, requests_in), (notices_out, notices_in) = os.pipe(), os.pipe()
        self._keeper = subprocess.Popen(
            python_command("nbddp.launch.keeper", "main", self.folder, str(os.getpid())),
            stdin=requests_out,
            stdout=notices_in,
            stderr=self._stderr,
            env=env,
            start_new_session=True,  # Jupyter signals the kernel's whole group, and the keeper must outlast that
        )
        os.close(requests_out)
        os.close(notices_in)
        self._requests, self._notices = Connection(requests_in, readable=False), Connection(notices_out, writable=False)
        self._listener = threading.Thread(target=self._listen, name="nbddp-keeper", daemon=True)
        self._listener.start()

    def ask(self, request: m.Request) -> None:
        with contextlib.suppress(OSError):  # the keeper has ended, and the listener says so
            self._requests.send(request)

    def is_running(self, name: str) -> bool:
        return name in self._pids

    def close(self) -> None:
        """End every process and remove the folder."""
        if self._requests.closed:
            return
        self._requests.close()
        self._keeper.terminate()
        self._listener.join(_ENDING_S)
        if self._listener.is_alive():
            self._keeper.kill()
            self._listener.join(_ENDING_S)
        self._stderr.close()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError), self._notices:
            while True:
                notice = self._notices.recv()
                if isinstance(notice, m.Started):
                    self._pids[notice.name] = notice.pid
                elif isinstance(notice, m.Exited):
                    del self._pids[notice.name]
                self._on_notice(notice)
        status = self._keeper.wait()
        if status != 0:  # it was killed, so its work falls to us
            for pid in self._pids.values():
                kill_tree(pid)
            remove_files(self.folder)
        self._pids.clear()
        self._on_notice(m.Exited(KEEPER, status, tail(self._stderr.fileno())))
