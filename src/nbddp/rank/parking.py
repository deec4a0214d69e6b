"""Holding a handler of Stop at its first collective, while the cluster is made sound under it. ``stop`` says why."""

import queue
from collections.abc import Callable

from nbddp.protocol import rank as p

_POLL_S = 0.005


class Parking:
    """Holds the user's handler of Stop until the cluster has recovered, and does the recovery's tasks meanwhile."""

    def __init__(self, tasks: queue.SimpleQueue[p.Task | p.Pause | None]) -> None:
        self._tasks = tasks
        self._times = 0
        self.number = 0
        """While the rank is parked: how many times it has been."""

    def park(
        self, report: Callable[[], None], perform: Callable[[p.Task], None], has_given_up: Callable[[], bool]
    ) -> None:
        """The wait is for the other ranks' code, and so has no deadline."""
        self._times += 1
        self.number = self._times
        report()
        while self.number and not has_given_up():
            try:
                task = self._tasks.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            if isinstance(task, p.Pause):  # the run is ending, so that has been given up
                continue
            if task is None or isinstance(task.work, p.UserWork):
                self._tasks.put(task)
                break
            perform(task)
        self.number = 0

    def resume(self) -> None:
        self.number = 0
