"""The launcher for this machine."""

import socket

from nbddp.launch.launcher import Launcher
from nbddp.launch.local.host import Host
from nbddp.protocol import host as m


class LocalLauncher(Launcher):
    """One host, which is ready at once. An agent uses it too."""

    def __init__(self) -> None:
        super().__init__()
        self.hosts = (socket.gethostname(),)
        self._host: Host | None = None

    def ask(self, node: int, request: m.Request) -> None:
        assert isinstance(request, m.HostRequest)
        if isinstance(request, m.Begin | m.End):
            self.close()
            if isinstance(request, m.Begin):
                self._tell(0, m.Begun())
                self._host = Host(request, lambda news: self._tell(0, news))
        elif host := self._host:
            host.ask(request)

    def close(self) -> None:
        host, self._host = self._host, None
        if host:
            host.close()
