"""A supervisor on this machine."""

import contextlib
import json
import os
import queue
import secrets
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
import threading
import time
from multiprocessing.connection import wait

import psutil
import zmq

from nbddp.errors import LaunchError, NbddpError
from nbddp.launch import kept
from nbddp.launch.local.children import python_command, tail
from nbddp.launch.supervisors.link import OnFrames
from nbddp.protocol import codec
from nbddp.protocol.host import Exited

_START_S = 120.0
_EXIT_S = 10.0
_END_S = 700.0  # a Job has ten minutes to save
_REBIND_S = 3.0
_LINGER_MS = 1000


class Here:
    """A ``SupervisorPlace``. Without a name, its supervisor is this process's child, and ends with it."""

    is_elsewhere = False

    def __init__(self, name: str | None) -> None:
        self._name, self.host = name, socket.gethostname()

    def record(self) -> kept.KeptRecord | None:
        return kept.read(self._name) if self._name else None

    def start(self) -> "SocketLink":
        if (record := self.record()) and not record.is_running:
            self.end(record)
        arguments = (secrets.token_hex(8), str(os.getpid()), self._name or "")
        with tempfile.TemporaryFile() as stderr:
            child = subprocess.Popen(
                python_command("nbddp.supervisor.main", "main", *arguments),
                stdin=subprocess.DEVNULL if self._name else subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,  # Jupyter signals the kernel's whole group
            )
            assert child.stdout is not None
            try:
                with child.stdout:
                    said = child.stdout.readline() if wait([child.stdout.fileno()], _START_S) else b""
                if not said.startswith(b"{"):
                    raise LaunchError(f"The supervisor did not start.\n{os.fsdecode(said)}{tail(stderr.fileno())}")
                words = json.loads(said)
                if "error" in words:
                    raise LaunchError(words["error"])
            except BaseException:
                _reap(child)
                raise
        if self._name:
            child.wait()  # it has forked, and left
        return SocketLink(words["folder"], words["log"], words["pid"], None if self._name else child)

    def dial(self, record: kept.KeptRecord) -> "SocketLink":
        deadline = time.monotonic() + _REBIND_S
        while not _is_ours(record.folder):  # after a cleaner, the supervisor makes a new one
            if time.monotonic() > deadline:
                raise NbddpError(
                    f"{record.name} is running as process {record.pid}, but its socket is not in {record.folder}. "
                    f"Is that disk full, or is this another container? The supervisor's log: {record.log}"
                )
            time.sleep(0.1)
            record = self.record() or record
        return SocketLink(record.folder, record.log, record.pid, None)

    def end(self, record: kept.KeptRecord) -> None:
        if record.is_running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(record.pid, signal.SIGTERM)
            if not _has_gone(record.pid, _END_S):
                raise NbddpError(f"{record.name} has not ended in {_END_S:g} s. This ends it: kill -9 {record.pid}")
        elif record.host == self.host and _is_ours(record.folder):
            shutil.rmtree(record.folder, ignore_errors=True)
        if (left := self.record()) and left.token == record.token:
            kept.remove(record.name)

    def close(self) -> None:
        pass


class SocketLink:
    """A ``SupervisorLink`` over ZeroMQ. One thread serves the socket."""

    def __init__(self, folder: str, log: str, pid: int, child: subprocess.Popen[bytes] | None) -> None:
        self._folder, self.log, self._pid, self._child = folder, log, pid, child
        self.parcels: codec.Parcels | None = codec.Parcels(folder, are_passed_on=True)
        self._outbox: queue.SimpleQueue[codec.Frames | None] = queue.SimpleQueue()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._thread: threading.Thread | None = None

    def listen(self, on_frames: OnFrames) -> None:
        self._thread = threading.Thread(target=self._serve, args=(on_frames,), name="nbddp-link", daemon=True)
        self._thread.start()

    def send(self, frames: codec.Frames | None) -> None:
        self._outbox.put(frames)
        with contextlib.suppress(OSError):  # it is awake already, or closed
            self._waker.send(b"x")

    def alert(self) -> str:
        return ""

    def why_lost(self) -> str:
        ending = "has gone"
        with contextlib.suppress(subprocess.TimeoutExpired):
            ending = Exited("", self._child.wait(1), "").ending if self._child else ending
        return (
            f"The cluster's supervisor {ending}, and the ranks with it. %ddp_restart starts afresh.\n"
            f"The supervisor's log: {self.log}"
        )

    def close(self, supervisor_ends: bool) -> None:
        self.send(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_EXIT_S)
        if self._child:
            _reap(self._child)
        if self._child or (supervisor_ends and _has_gone(self._pid, _EXIT_S)):
            shutil.rmtree(self._folder, ignore_errors=True)  # it could not, if it was killed

    def _serve(self, on_frames: OnFrames) -> None:
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        dealer = context.socket(zmq.DEALER)
        dealer.sndhwm = dealer.rcvhwm = 0
        # A retry is the sign that nobody listens. It is never made, as somebody else could take the path.
        endings = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        dealer.reconnect_ivl = 60_000
        dealer.connect(f"ipc://{self._folder}/supervisor")
        poller = zmq.Poller()
        for source in (dealer, endings, self._woken):
            poller.register(source, zmq.POLLIN)
        is_lost = False
        try:
            while not is_lost and self._send_all(dealer):
                ready = dict(poller.poll())
                if self._woken.fileno() in ready:
                    self._woken.recv(1 << 16)
                is_lost = endings in ready
                while dealer.poll(0) and (is_lost or self._outbox.empty()):
                    _pass_on(dealer.recv_multipart(copy=False), on_frames)
        finally:
            dealer.disable_monitor()
            endings.close(0)
            dealer.close(0 if is_lost else _LINGER_MS)
            context.term()
            self._woken.close()
            self._waker.close()
        if is_lost:
            on_frames(None)

    def _send_all(self, dealer: zmq.Socket[bytes]) -> bool:
        """Returns whether the link is still open."""
        while not self._outbox.empty():
            if (frames := self._outbox.get()) is None:
                return False
            dealer.send_multipart(frames, copy=False)
        return True


def _pass_on(frames: list[zmq.Frame], on_frames: OnFrames) -> None:
    if len(frames[0]):  # else the supervisor only wants to know whether we are there
        on_frames(frames)


def _is_ours(folder: str) -> bool:
    """What comes from the socket is unpickled, so it must be in a folder that no other user could have written to."""
    with contextlib.suppress(OSError):
        facts = os.lstat(folder)
        is_private = facts.st_uid == os.getuid() and facts.st_mode == stat.S_IFDIR | (facts.st_mode & 0o7700)
        return is_private and os.path.exists(f"{folder}/supervisor")
    return False


def _reap(child: subprocess.Popen[bytes]) -> None:
    if child.stdin:
        child.stdin.close()  # on which it ends
    try:
        child.wait(_EXIT_S)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()


def _has_gone(pid: int, within_s: float) -> bool:
    deadline = time.monotonic() + within_s
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True
