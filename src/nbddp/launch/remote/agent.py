"""The agent: the supervisor's stand-in on another host. It holds a keeper there, and carries records both ways.

python -m nbddp.launch.remote.agent                # under ssh: the supervisor is at the other end of the pipes
python -m nbddp.launch.remote.agent INVITATION     # under srun: it calls the supervisor
"""

import contextlib
import os
import queue
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterable
from typing import NoReturn

from nbddp import _boot
from nbddp.errors import LaunchError
from nbddp.launch import surroundings, versions
from nbddp.launch.local.children import NOTICES
from nbddp.launch.local.launcher import LocalLauncher
from nbddp.launch.remote import network, wire
from nbddp.launch.remote.curve import CurveLink, Invitation
from nbddp.launch.remote.pipes import PipeLink
from nbddp.protocol import codec
from nbddp.protocol import host as m
from nbddp.protocol.rank import Batch

_HEARTBEAT_S = 1.0
_SIGNAL_LAG_S = 0.5
_LONGEST_SAVE_S = 600.0


class Agent:
    """Serves the supervisor's requests on this host, until it is told to leave or is abandoned."""

    def __init__(self, send: wire.Send) -> None:
        self._send = send
        self._launcher = LocalLauncher()
        self._launcher.on_news = self._on_news
        self._inbox: queue.SimpleQueue[m.Request | m.Signalled | m.Exited | None] = queue.SimpleQueue()
        self._beacon: network.Beacon | None = None
        self._ranks: set[str] = set()
        self._terminated = False

    def serve(self, chunks: Iterable[bytes]) -> bool:
        """Returns whether the supervisor is still there."""
        for number in NOTICES:
            signal.signal(number, lambda number, _: self._inbox.put(m.Signalled(number)))
        threading.Thread(target=self._receive, args=(chunks,), name="nbddp-receive", daemon=True).start()
        threading.Thread(target=self._beat, name="nbddp-heartbeat", daemon=True).start()
        try:
            return self._work()
        finally:
            # The keeper's end would count as the whole cluster's. That of this link costs only this host's ranks.
            self._launcher.on_news = lambda _node, _news: None
            self._launcher.close()

    def _work(self) -> bool:
        abandoned_at = None
        while True:
            # Slurm's SIGTERM may reach the notebook first, and kill it. A job on the ranks should still get to save.
            grace_s = _LONGEST_SAVE_S if self._terminated and self._ranks else _SIGNAL_LAG_S
            if abandoned_at and time.monotonic() > abandoned_at + grace_s:
                return False
            try:
                item = self._inbox.get(timeout=_SIGNAL_LAG_S)
            except queue.Empty:
                if self._terminated and not self._ranks:
                    return not abandoned_at
                continue
            if item is None:
                abandoned_at = time.monotonic()
            elif isinstance(item, m.Leave):
                return True
            else:
                self._handle(item)

    def _handle(self, item: m.Request | m.Signalled | m.Exited) -> None:
        match item:
            case m.Signalled():
                self._terminated |= item.signal == signal.SIGTERM
                self._tell(item)
                self._launcher.ask(0, m.Relay(item.signal))  # not every Slurm signals a task's descendants
            case m.Exited():
                self._ranks.discard(item.name)
            case m.Adopt():
                if remark := surroundings.adopt(item):
                    self._tell(m.Remark(remark))
            case m.Listen():
                try:
                    self._beacon = network.Beacon(item.interface)
                    self._tell(self._beacon.listening)
                except LaunchError as error:
                    self._tell(m.Refused(str(error)))
            case m.Reach():
                threading.Thread(target=lambda: self._tell(network.reach(item.peers)), daemon=True).start()
            case _:
                if isinstance(item, m.StartRank):
                    self._ranks.add(item.spec.name)
                elif isinstance(item, m.End):
                    self._ranks.clear()
                if isinstance(item, m.StartRank | m.End) and self._beacon:
                    self._beacon.close()
                self._launcher.ask(0, item)

    def _on_news(self, _node: int, news: m.News) -> None:
        self._tell(news)
        if isinstance(news, m.Exited):
            self._inbox.put(news)

    def _tell(self, news: m.Notice | Batch) -> None:
        self._send(wire.split(codec.encode(news)))

    def _receive(self, chunks: Iterable[bytes]) -> None:
        try:
            for frames in filter(None, map(wire.Joiner().feed, chunks)):
                self._inbox.put(codec.decode(frames))
                del frames  # they may be gigabytes
        finally:
            self._inbox.put(None)

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_S)
            self._send([wire.HEARTBEAT])


def _under_ssh() -> None:
    link = PipeLink.over_own_stdio()
    link.send([versions.hello()])
    Agent(link.send).serve(link.receive())


def _under_srun(invitation: str) -> None:
    node, nodes = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    try:
        link = CurveLink(Invitation.read(invitation))
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(invitation)
        sys.exit(f"nbddp: {error}")
    link.send([versions.hello(node=node, nodes=nodes, host=os.environ["SLURMD_NODENAME"])])
    if not Agent(link.send).serve(link.receive()):
        shutil.rmtree(os.path.dirname(invitation), ignore_errors=True)  # nobody is left to read the job's log


def main(invitation: str | None = None) -> NoReturn:
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    _boot.prefer_standard_library()
    if invitation is None:
        _under_ssh()
    else:
        _under_srun(invitation)
    os._exit(0)  # ZeroMQ would wait for sockets that other threads hold


if __name__ == "__main__":
    main(*sys.argv[1:])
