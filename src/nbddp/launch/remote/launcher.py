"""What the launchers for other machines share: a line to an agent on each host, and a watch on its silence."""

import json
import os
import sys
import threading
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from nbddp.errors import LaunchError
from nbddp.launch import hostlist, surroundings, versions
from nbddp.launch.launcher import Launcher
from nbddp.launch.remote import wire
from nbddp.launch.remote.curve import LOST_AFTER_S
from nbddp.protocol import codec
from nbddp.protocol import host as m

UNREACHABLE_AFTER_S = 6
AGENT = "nbddp.launch.remote.agent"
_LEAVING_S = 8.0


@dataclass(eq=False)
class AgentLine:
    """To one agent."""

    send: wire.Send
    node: int = -1
    host: str = ""
    hello: versions.Hello | None = None
    joiner: wire.Joiner = field(default_factory=wire.Joiner)
    silent_s: int = 0
    unanswered_begins: int = 0
    has_ranks: bool = False
    closed: threading.Event = field(default_factory=threading.Event)


class RemoteLauncher(Launcher):
    """The base of the launchers for SSH and Slurm."""

    is_remote = True
    exports_env = False
    """Whether the agents start with the notebook's environment."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: dict[int, AgentLine] = {}
        self._first_env = dict(os.environ)
        self._closing = threading.Event()
        self._closing_once = threading.Lock()
        threading.Thread(target=self._watch, name="nbddp-watch", daemon=True).start()

    @abstractmethod
    def _on_closed(self, line: AgentLine) -> None:
        """The agent has gone, and not because we asked it to."""

    @abstractmethod
    def _release(self) -> None:
        """Undo the start, now that the agents have had their chance to leave."""

    def _on_signal(self, line: AgentLine, number: int) -> None:
        """An agent had one of a scheduler's signals."""

    def _is_suspended(self) -> bool:
        """Whether a scheduler holds the hosts' processes still, so that their silence means nothing."""
        return False

    def ask(self, node: int, request: m.Request) -> None:
        line = self._lines[node]
        if isinstance(request, m.StartRank | m.Begin | m.End):
            line.has_ranks = isinstance(request, m.StartRank)
        if isinstance(request, m.Begin):
            line.unanswered_begins += 1
            self._forget_processes(node)
            adopt = surroundings.for_another_host(surroundings.current(), self._first_env, self.exports_env)
            line.send(wire.split(codec.encode(adopt)))
        if not line.closed.is_set():
            line.send(wire.split(codec.encode(request)))

    def close(self) -> None:
        with self._closing_once:
            if self._closing.is_set():
                return
            self._closing.set()
            heard = [line for line in list(self._lines.values()) if line.silent_s < UNREACHABLE_AFTER_S]
            for line in heard:
                line.send(wire.split(codec.encode(m.Leave())))
            for line in heard:
                if not line.closed.wait(_LEAVING_S):
                    break
            self._release()
            self._running.clear()

    def silent_nodes(self) -> dict[int, int]:
        lines = (line for line in list(self._lines.values()) if not line.closed.is_set())
        return {line.node: line.silent_s for line in lines if line.silent_s >= UNREACHABLE_AFTER_S}

    def alert(self) -> str:
        if not (silent := self.silent_nodes()):
            return "\n".join(self.lost_nodes.values())
        names = hostlist.compress(self._lines[node].host for node in silent)
        return (
            f"{names}: unreachable for {max(silent.values())} s. Nothing is lost if that ends within {LOST_AFTER_S} s."
        )

    def _take(self, line: AgentLine, chunk: bytes | None, nodes: int | None = None) -> None:
        """``None`` is the end of the line. Without ``nodes``, an agent says where it stands."""
        line.silent_s = 0
        if line.closed.is_set():
            return
        if chunk is None:
            line.closed.set()
            if not self._closing.is_set():
                self._on_closed(line)
        elif line.hello is None:
            line.hello = hello = json.loads(chunk)
            line.node, line.host = hello.get("node", line.node), hello.get("host", line.host)
            self._lines[line.node] = line
            if len(self._lines) == (nodes or hello["nodes"]):
                self._admit([self._lines[node] for node in sorted(self._lines)])
        elif self.hosts and (frames := line.joiner.feed(chunk)):
            news = codec.decode(frames)
            if isinstance(news, m.Signalled):
                self._on_signal(line, news.signal)
            elif isinstance(news, m.Begun):
                line.unanswered_begins -= 1
            elif isinstance(news, m.Exited) and self._costs_only_its_host(line, news):
                self._lose(line, f"{line.host} is lost: nbddp's {news.name} there {news.ending}.")
            elif not line.unanswered_begins or isinstance(news, m.Remark):
                self._tell(line.node, news)

    def _costs_only_its_host(self, line: AgentLine, exit: m.Exited) -> bool:
        """A scheduler that takes one node away kills its processes in any order, perhaps the agent last."""
        is_killed = exit.name in (m.CONTROLLER, m.KEEPER) and exit.status != 0
        return is_killed and line.has_ranks and len(self.hosts) > 1 and not self._closing.is_set()

    def _admit(self, lines: Sequence[AgentLine]) -> None:
        self.failure = self.failure or versions.mismatch({line.host: line.hello or {} for line in lines})
        if not self.failure:
            self.hosts = tuple(line.host for line in lines)

    def _lose(self, line: AgentLine, cause: str) -> None:
        """Its ranks count as dead. Those of the other hosts keep their variables."""
        line.closed.set()
        if not self.hosts:
            self.failure = self.failure or LaunchError(cause, [line.host])
        self.lost_nodes[line.node] = cause
        for name in set(self._forget_processes(line.node)) - {m.CONTROLLER, m.STORE}:
            self._tell(line.node, m.Exited(name, 1, "", cause))
        if len(self.lost_nodes) == len(self.hosts):
            self._tell(line.node, m.Exited(m.KEEPER, 1, "", cause))

    def _watch(self) -> None:
        # Seconds are counted, not read off a clock: while this process is held up, no host can be heard.
        while not self._closing.wait(1):
            for line in list(self._lines.values()):
                line.silent_s = min(line.silent_s + 1, UNREACHABLE_AFTER_S if self._is_suspended() else sys.maxsize)
                if line.silent_s > LOST_AFTER_S and not line.closed.is_set():
                    self._lose(line, f"{line.host} is lost: it has not answered for {LOST_AFTER_S} s.")
