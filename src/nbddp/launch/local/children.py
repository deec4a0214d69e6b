"""The keeper's children: how each one starts, and how it and all that it started are ended."""

import contextlib
import glob
import itertools
import json
import os
import pickle
import re
import shutil
import signal
import struct
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import psutil

from nbddp import _boot
from nbddp.protocol.rank import RUN_STARTS
from nbddp.wording import cell_names

NOTICES = (signal.SIGTERM, signal.SIGUSR1)
"""How schedulers say that the end is near."""
_LOG_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_READ_BYTES = 100_000
_TAIL_CHARACTERS = 4000
_TAIL_LINES = 20
_NOISE = re.compile(r"\s*$|frame #[0-9]+: |\[Gloo\] Rank [0-9]+ is connected to ")
"""torch follows an error in C++ with up to 64 frames, which would leave no room for the error."""


def python_command(module: str, function: str, *arguments: str) -> list[str]:
    """A command that calls ``function(*arguments)`` in this interpreter, with this ``sys.path``."""
    path = json.dumps(list(map(str, sys.path)))
    # -u leaves C's stdio unbuffered too, so that a printf shows when it happens.
    return [sys.executable, "-u", "-P", _boot.__file__, path, module, function, *arguments]


class Children:
    """Each child leads a process group of its own, and writes its output to files in the cluster's folder."""

    def __init__(self, folder: str, private_descriptors: Iterable[int]) -> None:
        self._folder = folder
        self._lifeline, holder = os.pipe()
        os.set_inheritable(self._lifeline, True)
        self._private = [holder, *private_descriptors]
        self.pids: dict[str, int] = {}

    def spawn(self, name: str, role: Callable[..., None], *arguments: Any, env: Mapping[str, str] = {}) -> int:
        """Run ``role(*arguments)`` in a fresh interpreter."""
        order = f"{self._folder}/{name}.order"
        with open(order, "wb") as file:
            pickle.dump((role, arguments), file)
        logs = [(os.POSIX_SPAWN_OPEN, fd, path, _LOG_FLAGS, 0o600) for fd, path in self._logs(name)]
        command = python_command(__name__, "follow_order", order, self._folder, str(self._lifeline))
        self.pids[name] = os.posix_spawn(command[0], command, {**os.environ, **env}, file_actions=logs, setpgroup=0)
        return self.pids[name]

    def fork(self, name: str, role: Callable[..., None], *arguments: Any) -> int:
        """Run ``role(*arguments)`` in a copy of this process, which shares the memory of what it has imported."""
        with contextlib.ExitStack() as undo:
            logs = {fd: undo.enter_context(open(path, "ab")).fileno() for fd, path in self._logs(name)}
            # Until the child has dropped our handlers, a signal meant for it would run our clean-up.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            if (pid := os.fork()) == 0:
                try:
                    self._become_child(logs)
                    undo.close()
                    _live(lambda: role(*arguments), self._folder, self._lifeline)
                finally:
                    os._exit(1)  # back in the keeper's code, this copy would end all its siblings
        self.pids[name] = pid
        return pid

    def _become_child(self, logs: Mapping[int, int]) -> None:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (*NOTICES, signal.SIGHUP, signal.SIGCHLD, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in self._private:  # not closed, as the objects that own them live on in this copy
            os.dup2(nothing, descriptor, inheritable=False)
        for descriptor, log in logs.items():
            os.dup2(log, descriptor)

    def signal_group(self, name: str, number: int) -> None:
        if name in self.pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pids[name], number)

    def kill(self, name: str) -> None:
        if name in self.pids:
            kill_tree(self.pids[name])

    def reap(self) -> list[tuple[str, int]]:
        """The children that have ended, with their status. What they had started is killed."""
        ended = []
        for name, pid in list(self.pids.items()):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                self.signal_group(name, signal.SIGKILL)
                del self.pids[name]
                ended.append((name, os.waitstatus_to_exitcode(status)))
        return ended

    def last_output(self, name: str) -> str:
        """Of a rank, only that of its last run."""
        starts: tuple[int, ...] = (0, 0)
        with contextlib.suppress(OSError, struct.error), open(f"{self._folder}/{name}.starts", "rb") as file:
            starts = RUN_STARTS.unpack(file.read())
        tails = [tail(path, start) for (_, path), start in zip(self._logs(name), starts, strict=True)]
        return "\n".join(filter(None, [*tails, self._crash_site(name)]))

    def _crash_site(self, name: str) -> str:
        """The user's part of the stack that faulthandler wrote, if the child crashed."""
        with contextlib.suppress(OSError), open(f"{self._folder}/{name}.stack", errors="replace") as file:
            frames = re.findall(r"  File .*", file.read().partition("Fatal Python error")[2])
            frames = list(
                itertools.takewhile(lambda line: not re.search("/(IPython|nbddp)/(core|rank)/", line), frames)
            )
            if frames:
                return cell_names("\n".join(["It crashed in (innermost first):", *frames[:_TAIL_LINES]]))
        return ""

    def _logs(self, name: str) -> list[tuple[int, str]]:
        return [(1, f"{self._folder}/{name}.stdout"), (2, f"{self._folder}/{name}.stderr")]


def tail(file: str | int, start: int = 0) -> str:
    with contextlib.suppress(OSError), open(file, "rb", closefd=isinstance(file, str)) as log:
        end = log.seek(0, os.SEEK_END)
        log.seek(max(start if start <= end else 0, end - _READ_BYTES))  # a log that grew too long has begun again
        lines = log.read().decode(errors="replace").split("\n")
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
        return "\n".join([line for line in lines if not _NOISE.match(line)][-_TAIL_LINES:])[-_TAIL_CHARACTERS:]
    return ""


def kill_tree(pid: int) -> None:
    """Kill a process, its group, and descendants that have left the group."""
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(pid).children(recursive=True)
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()


def keep_from_cleaners(folder: str) -> None:
    """Cleaners of the temporary folder go by the age of each file."""
    for parent, _, names in os.walk(folder):
        for name in (".", *names):
            with contextlib.suppress(OSError):
                os.utime(os.path.join(parent, name))


def remove_files(folder: str) -> None:
    """The cluster's folder, and the semaphores that killed loader workers leave on Linux."""
    shutil.rmtree(folder, ignore_errors=True)
    for semaphore in glob.glob(f"/dev/shm/sem.{os.path.basename(folder)}-*"):
        with contextlib.suppress(OSError):
            os.unlink(semaphore)


def follow_order(order: str, folder: str, lifeline: str) -> NoReturn:
    def play_role() -> None:
        with open(order, "rb") as file:
            role, arguments = pickle.load(file)
        role(*arguments)

    _live(play_role, folder, int(lifeline))


def _live(role: Callable[[], None], folder: str, lifeline: int) -> NoReturn:
    os.set_inheritable(lifeline, False)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)  # whether they are heard is for the role to say
    threading.Thread(target=_outlive_nobody, args=(folder, lifeline), name="nbddp-lifeline", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    status = 1
    try:
        role()
        status = 0
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(status)


def _outlive_nobody(folder: str, lifeline: int) -> None:
    """The keeper cleans up. This is for when the keeper itself is killed, which closes the pipe."""
    os.read(lifeline, 1)
    remove_files(folder)
    os.killpg(0, signal.SIGKILL)
