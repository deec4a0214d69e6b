"""The keeper: the parent of the controller and the ranks, which sees to it that none outlives the supervisor.

It runs no user code and has one thread, so it can act when a rank cannot: blocked in a collective, or with C code
holding its GIL. It ends everything when its stdin closes or its parent goes, as when the supervisor is killed.
"""

import contextlib
import dataclasses
import errno
import gc
import getpass
import os
import pickle
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn, assert_never
from urllib.parse import urlsplit

import psutil

from nbddp.launch import machine
from nbddp.launch.local import roles
from nbddp.launch.local.children import NOTICES, Children, keep_from_cleaners, remove_files
from nbddp.protocol import codec
from nbddp.protocol import host as m
from nbddp.protocol.rank import STACK_SIGNAL, RankSpec

_PARENT_CHECK_S = 0.5
_TOUCH_S = 3600.0
_REAPING_S = 3.0
_STACK_DUMP_S = 0.05
_SURVEYOR = "surveyor"


def main(folder: str, parent_pid: str) -> None:
    Keeper(folder, int(parent_pid)).serve()


def _autograd_threads(pid: int) -> Iterator[int]:
    """On a GPU, the hooks of a backward pass run on one of these."""
    for name in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread has ended
            if name.read_text().startswith("pt_autograd"):
                yield int(name.parent.name)


class Keeper:
    """Takes requests from its stdin, and writes notices to its stdout."""

    def __init__(self, folder: str, parent_pid: int) -> None:
        self._folder, self._parent_pid = folder, parent_pid
        self._requests, self._notices = Connection(os.dup(0), writable=False), Connection(os.dup(1), readable=False)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._woken, self._waker = socket.socketpair()
        private = (self._requests, self._notices, self._woken, self._waker)
        self._children = Children(folder, [end.fileno() for end in private])
        self._store_file: str | None = None
        self._forks = False
        self._touched_at = time.monotonic()

    def serve(self) -> NoReturn:
        signal.signal(signal.SIGHUP, lambda *_: self._end())
        for number in NOTICES:  # a scheduler signals every process, and a job on the ranks needs time to save
            signal.signal(number, lambda *_: None)
        os.mkdir(self._folder, 0o700)
        try:
            self._waker.setblocking(False)
            signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
            signal.signal(signal.SIGCHLD, lambda *_: None)
            self._tell(m.Started(m.CONTROLLER, self._children.spawn(m.CONTROLLER, roles.controller, self._folder)))
            self._tell(self._survey())
            while True:
                self._turn()
        except (EOFError, BrokenPipeError):
            pass
        except BaseException:
            traceback.print_exc()
        self._end()

    def _survey(self) -> m.HostFacts:
        # Importing torch can take a minute on a network disk, and a thread to watch meanwhile would make forks unsafe.
        signal.signal(signal.SIGALRM, lambda *_: self._end_if_orphaned())
        signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_S, _PARENT_CHECK_S)
        path = f"{self._folder}/{_SURVEYOR}.facts"
        moved = None
        if machine.can_fork_ranks():
            gc.disable()  # imports make little garbage, and looking for it takes an eighth of their time
            import torch  # noqa: F401

            # Asking after the GPUs starts CUDA, which does not survive a fork. So a child asks.
            start = self._children.spawn if machine.has_started_cuda() else self._children.fork
            surveyor = start(_SURVEYOR, roles.surveyor, path, False)
            from nbddp.rank.main import preload

            preload(self._folder)
            gc.enable()
            moved = roles.moved_in_torch()  # here, where all that it looks at has been imported
            self._forks = not machine.has_started_cuda()
        else:
            surveyor = self._children.spawn(_SURVEYOR, roles.surveyor, path, True)
        _, status = os.waitpid(surveyor, 0)
        del self._children.pids[_SURVEYOR]
        if status != 0:
            raise ImportError(f"torch could not be imported.\n{self._children.last_output(_SURVEYOR)}")
        signal.setitimer(signal.ITIMER_REAL, 0)
        with open(path, "rb") as file:
            facts: m.HostFacts = pickle.load(file)
        return facts if moved is None else dataclasses.replace(facts, moved=moved)

    def _turn(self) -> None:
        ready = wait([self._requests, self._woken], _PARENT_CHECK_S)
        self._end_if_orphaned()
        if self._woken in ready:
            self._woken.recv(4096)
        for name, status in self._children.reap():
            codec.sweep(self._folder, name)
            self._tell(m.Exited(name, status, self._children.last_output(name)))
        if time.monotonic() > self._touched_at + _TOUCH_S:
            self._touched_at = time.monotonic()
            keep_from_cleaners(self._folder)
        if self._requests in ready:
            self._handle(self._requests.recv())

    def _handle(self, request: m.KeeperRequest) -> None:
        match request:
            case m.OpenStore():
                try:
                    self._tell(m.StoreOpened(self._open_store(request.url)))
                except OSError as error:
                    self._tell(m.Refused(error.strerror or str(error)))
            case m.StartRank(spec=spec):
                self._start_rank(spec)
            case m.Interrupt():
                self._children.signal_group(request.spec.name, signal.SIGINT)
            case m.Kill():
                self._children.kill(request.spec.name)
            case m.Locate():
                with contextlib.suppress(KeyError, OSError, psutil.Error):  # it has ended, and that is reported
                    self._tell(self._locate(request.spec))
            case m.Relay():
                for name in self._children.pids.keys() - {m.CONTROLLER, m.STORE}:
                    os.kill(self._children.pids[name], request.signal)
            case _:
                assert_never(request)

    def _start_rank(self, spec: RankSpec) -> None:
        try:
            if self._forks:
                pid = self._children.fork(spec.name, roles.rank, spec)
            else:
                pid = self._children.spawn(spec.name, roles.rank, spec, env=spec.env)
        except OSError as error:  # the other ranks hold the user's variables, and must not go with it
            why = f"the cluster's folder {self._folder} has been removed" if error.errno == errno.ENOENT else error
            self._tell(m.Exited(spec.name, 1, "", f"Rank {spec.rank} could not be started: {why}."))
        else:
            self._tell(m.Started(spec.name, pid))

    def _open_store(self, url: str) -> str:
        if url.startswith("file://"):
            path = url.removeprefix("file://")
            if os.path.exists(path) and os.path.getsize(path):
                raise FileExistsError("The file exists, and may be another job's. Delete it, or name a new one")
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._store_file = path
            return url
        address = urlsplit(url)
        with socket.create_server((address.hostname, address.port or 0), backlog=socket.SOMAXCONN) as listener:
            listener.set_inheritable(True)
            host, port = listener.getsockname()
            start = self._children.fork if self._forks else self._children.spawn
            self._tell(m.Started(m.STORE, start(m.STORE, roles.store, listener.fileno(), host, port)))
        return f"tcp://{host}:{port}"

    def _locate(self, spec: RankSpec) -> m.Located:
        pid = self._children.pids[spec.name]
        if psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return m.Located(spec.name, suspended=True, stack="")
        os.truncate(spec.log_path("stack"), 0)
        for thread in _autograd_threads(pid):  # the signal goes to the thread that it names
            os.kill(thread, STACK_SIGNAL)
            time.sleep(_STACK_DUMP_S / 5)
        os.kill(pid, STACK_SIGNAL)
        time.sleep(_STACK_DUMP_S)
        with open(spec.log_path("stack"), errors="replace") as file:
            return m.Located(spec.name, suspended=False, stack=file.read())

    def _tell(self, notice: m.Notice) -> None:
        self._notices.send(notice)

    def _end_if_orphaned(self) -> None:
        if os.getppid() != self._parent_pid:
            self._end()

    def _end(self) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGALRM})
        for name in self._children.pids:
            self._children.kill(name)
        deadline = time.monotonic() + _REAPING_S
        while self._children.pids and time.monotonic() < deadline:
            self._children.reap()
            time.sleep(0.005)
        remove_files(self._folder)
        with contextlib.suppress(OSError):
            if self._store_file:
                os.unlink(self._store_file)
        with contextlib.suppress(OSError, KeyError):  # importing Dynamo makes this; it goes only if it is empty
            os.rmdir(os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
        os._exit(0)
