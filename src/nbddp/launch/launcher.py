"""Where ranks are started: what the supervisor may ask of any launcher."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from nbddp.errors import LaunchError
from nbddp.protocol import host as m


class Launcher(ABC):
    """It holds hosts, which are numbered as nodes from 0. Any thread may use it."""

    is_remote = False

    def __init__(self) -> None:
        self.on_news: Callable[[int, m.News], None] = lambda _node, _news: None
        """Called from the launcher's threads."""
        self.hosts: tuple[str, ...] = ()
        """Empty until all are ready for ``Begin``."""
        self.failure: LaunchError | None = None
        """Why they never will be."""
        self.waiting = ""
        """What it is doing until then."""
        self.is_queued = False
        """The wait is a scheduler's, and so has no deadline."""
        self.on_stop = ""
        """What Stop does during that wait."""
        self.lost_nodes: dict[int, str] = {}
        """Those that are gone for good, and why."""
        self._running: set[tuple[int, str]] = set()

    @abstractmethod
    def ask(self, node: int, request: m.Request) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """End every process, and give the hosts back. Calling it again does nothing."""

    def is_running(self, node: int, name: str) -> bool:
        return (node, name) in self._running

    def silent_nodes(self) -> dict[int, int]:
        """Those that are unreachable but not lost, and for how many seconds."""
        return {}

    def alert(self) -> str:
        """What is wrong with the hosts just now."""
        return ""

    def summary(self) -> str:
        """What to say of the hosts below the table of ranks."""
        return self.alert()

    def last_words(self) -> str:
        """Lines to add to the error of a start that took too long."""
        return ""

    def is_accepted(self) -> bool:
        """Whether a scheduler has looked at the request. It may have refused it, and then there is a ``failure``."""
        return True

    def ending(self, suspected: bool = False) -> str:
        """Why the hosts are being taken away, if they are. With ``suspected``, it is worth asking the scheduler."""
        return ""

    def _tell(self, node: int, news: m.News) -> None:
        if isinstance(news, m.Started):
            self._running.add((node, news.name))
        elif isinstance(news, m.Exited):
            self._running.discard((node, news.name))
            if news.name == m.KEEPER:
                self._forget_processes(node)
        self.on_news(node, news)

    def _forget_processes(self, node: int) -> list[str]:
        names = [name for where, name in self._running.copy() if where == node]
        self._running.difference_update((node, name) for name in names)
        return names
