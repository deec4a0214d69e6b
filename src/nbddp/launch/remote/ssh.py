"""Ranks on hosts that the user can log in to. One ssh connection to each carries all our traffic."""

import threading
import time
from collections.abc import Sequence

from nbddp.launch import hostlist
from nbddp.launch.remote.launcher import AGENT, AgentLine, RemoteLauncher
from nbddp.launch.remote.login import ENDING_S, Login

_logging_in = threading.Semaphore(8)
"""A jump host's sshd drops logins once ten are under way."""


class SshLauncher(RemoteLauncher):
    """With ``is_on_first``, this process runs on the first of the hosts, by whatever name that goes."""

    def __init__(
        self, hosts: Sequence[str], setup: Sequence[str], python: str | None, is_on_first: bool = False
    ) -> None:
        logins = [Login(host, AGENT, setup, python, is_on_first and not node) for node, host in enumerate(hosts)]
        super().__init__()
        self._names, self._logins, self._is_on_first = hosts, logins, is_on_first
        self.waiting = f"connecting to {hostlist.compress(hosts)}"
        for node, (host, login) in enumerate(zip(hosts, self._logins, strict=True)):
            line = AgentLine(login.link.send, node, host)
            threading.Thread(target=self._listen, args=(line,), name="nbddp-ssh", daemon=True).start()

    def _listen(self, line: AgentLine) -> None:
        with _logging_in:
            self._logins[line.node].log_in()
        for chunk in self._logins[line.node].link.receive(after_mark=True):
            self._take(line, chunk, len(self._names))
            if not self.hosts:
                late = (host for node, host in enumerate(self._names) if node not in self._lines)
                self.waiting = f"connecting to {hostlist.compress(late)}"
        self._take(line, None)

    def _on_closed(self, line: AgentLine) -> None:
        cause = self._logins[line.node].why_closed(had_answered=bool(line.hello))
        if self._is_on_first and line.node and not line.hello:
            cause = f"With --keep, {self._names[0]} drives the other hosts, so it must reach them. From there:\n{cause}"
        self._lose(line, cause)

    def _release(self) -> None:
        for login in self._logins:
            login.hang_up()
        deadline = time.monotonic() + ENDING_S
        for login in self._logins:
            login.end(deadline - time.monotonic())
