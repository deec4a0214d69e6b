"""The supervisor's process: its log, its socket, its tie to the notebook, and for a kept cluster its record."""

import asyncio
import contextlib
import json
import logging
import logging.handlers
import os
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from nbddp.errors import NbddpError
from nbddp.launch import choosing, kept
from nbddp.launch.launcher import Launcher
from nbddp.launch.local.children import NOTICES
from nbddp.launch.options import Options
from nbddp.protocol import client as c
from nbddp.supervisor.loop import ClusterState, Supervisor
from nbddp.supervisor.server import Server

_PARENT_CHECK_S = 0.5
_LAST_WORDS_S = 0.05
_LOG_BYTES = 5_000_000
_LOG_DAYS = 30
_log = logging.getLogger("nbddp.supervisor")


def main(token: str, parent_pid: str, name: str = "") -> NoReturn:
    """With a ``name``, the cluster is kept. A line of JSON on stdout says where the socket is, or why not."""
    if name and os.fork():  # an editor may end the kernel's whole tree of processes
        os._exit(0)
    for number in (*NOTICES, signal.SIGHUP, signal.SIGINT):  # a scheduler signals every process of its job
        signal.signal(number, lambda *_: None)
    asyncio.run(_serve(token, int(parent_pid), name))
    os._exit(0)


async def _serve(token: str, parent_pid: int, name: str) -> NoReturn:
    server = Server(is_kept=bool(name))
    log = _open_log(server.folder)
    try:
        if name:
            from nbddp.supervisor.keeping import Keeping  # it needs NumPy, for which no other start should wait

            keeping = Keeping(name, token, server, str(log))
    except NbddpError as error:
        _say(error=str(error))
        _leave(server, log)
    supervisor = Supervisor(server.send, _open_launcher, keeping.history if name else None, str(log))
    server.on_request, server.on_gone = supervisor.handle, supervisor.forget
    server.has_local_ranks = lambda: not (supervisor.life.driver and supervisor.life.driver.options.is_remote)
    if not _say(folder=server.folder, log=str(log), pid=os.getpid()):
        supervisor.shut_down()
    with open(log, "ab") as file:  # for a crash's last words
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    _log.info("Started, for process %d. Python: %s", parent_pid, sys.executable)
    tie = keeping.watch(supervisor) if name else _end_with_notebook(parent_pid, supervisor, server, log)
    async with asyncio.TaskGroup() as group:
        group.create_task(server.serve())
        group.create_task(tie)
        while supervisor.state is not ClusterState.ENDED:
            await supervisor.transitions.next(60)
        for client in list(supervisor.clients.names):
            server.send(client, c.Dismissed("The cluster has been shut down.", has_ended=True))
        is_cited = keeping.close() if name else False
        server.close()
        _leave(server, None if is_cited or supervisor.has_cited_log else log)


async def _open_launcher(options: Options) -> Launcher:
    return await asyncio.to_thread(choosing.open_launcher, options)  # it may ask Slurm


async def _end_with_notebook(pid: int, supervisor: Supervisor, server: Server, log: Path) -> None:
    """A notebook that is killed takes this process along. The keeper, the guard and the agents see to the rest."""
    loop, hung_up = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(0, hung_up.set)
    # The parent is checked too, since a process that the notebook forked holds the pipe open.
    while os.getppid() == pid and not hung_up.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(hung_up.wait(), _PARENT_CHECK_S)
    loop.remove_reader(0)
    await asyncio.sleep(_LAST_WORDS_S)  # a request to shut down may be on its way, and lets a Job save
    if supervisor.state not in (ClusterState.ENDING, ClusterState.ENDED):
        _leave(server, None if supervisor.has_cited_log else log)


def _open_log(fallback_folder: str) -> Path:
    """It outlasts the cluster only if an error has pointed to it."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    try:
        path = kept.private_folder("logs") / name
        path.touch(0o600)
    except OSError:  # a home that cannot be written to must not keep the ranks from starting
        path = Path(fallback_folder, name)
    for old in path.parent.glob("*.log*"):
        with contextlib.suppress(OSError):
            if old.stat().st_mtime < time.time() - _LOG_DAYS * 86400:
                old.unlink()
    handler = logging.handlers.RotatingFileHandler(path, maxBytes=_LOG_BYTES, backupCount=1, errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(module)s: %(message)s"))
    logging.raiseExceptions = False  # on a full disk
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    return path


def _say(**words: object) -> bool:
    """Returns whether the notebook still listens."""
    try:
        return bool(os.write(1, json.dumps(words).encode() + b"\n"))
    except BrokenPipeError:
        return False


def _leave(server: Server, log: Path | None) -> NoReturn:
    server.remove_folder()
    for path in (log, log.with_suffix(".log.1")) if log else ():
        with contextlib.suppress(OSError):
            path.unlink()
    os._exit(0)  # the launchers' threads are not waited for
