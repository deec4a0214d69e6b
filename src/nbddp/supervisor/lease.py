"""A kept cluster's lease: with no run and no client for long enough, it saves what it has and ends."""

import logging
from collections.abc import Awaitable, Callable

from nbddp.supervisor.clock import now
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.loop import ClusterState, Supervisor
from nbddp.supervisor.runs.run import Run
from nbddp.wording import clock

_CHECK_S = 1.0
_UNCLAIMED_S = 120.0
_STOP_S = 30.0
_log = logging.getLogger(__name__)


class Lease:
    """``save`` writes the results and says where they are, or raises."""

    def __init__(self, supervisor: Supervisor, save: Callable[[Run, Driver], Awaitable[str]]) -> None:
        self._supervisor, self._save = supervisor, save
        self.idle_since: float | None = None
        self._counted_from = 0.0
        self.epitaph = ""
        """Once it has run out: what the next to attach is told."""

    async def watch(self) -> None:
        supervisor, arrivals = self._supervisor, 0
        while supervisor.state is not ClusterState.ENDED:
            if not self._is_idle() or arrivals != supervisor.clients.arrivals:  # one may have come and gone
                self.idle_since, arrivals = None, supervisor.clients.arrivals
            elif self.idle_since is None:
                self.idle_since = self._counted_from = now()
            elif driver := supervisor.life.driver:
                if now() >= self._counted_from + driver.options.idle_s:
                    await self._expire(driver.options.idle_s)
                    self._counted_from = now()
            elif now() > self.idle_since + _UNCLAIMED_S:  # its notebook went before it had asked for ranks
                supervisor.shut_down()
            await supervisor.transitions.next(_CHECK_S)

    def _is_idle(self) -> bool:
        """A run that waits at a prompt is idle. Ranks that go on after their run has failed are not."""
        supervisor = self._supervisor
        if supervisor.clients.names or supervisor.state not in (ClusterState.EMPTY, ClusterState.READY):
            return False
        if supervisor.work:
            return supervisor.work.prompts.next() is not None
        driver = supervisor.life.driver
        earlier = driver and not driver.ranks.lost and driver.unsettled
        return not (earlier and earlier.still_at_work() and not earlier.was_stopped)

    async def _expire(self, idle_s: float) -> None:
        supervisor = self._supervisor
        _log.info("Idle for %g s", idle_s)
        for _ in range(2):  # the second press gives up on a rank that does not respond
            if work := supervisor.work:
                work.stop()
                await supervisor.transitions.until(lambda: supervisor.work is not work, _STOP_S)
        if supervisor.work or supervisor.clients.names or supervisor.state is not ClusterState.READY:
            return
        arrivals = supervisor.clients.arrivals
        outcome = await supervisor.save(self._save)
        if outcome.error:
            supervisor.remark = f"It was idle for {clock(idle_s)}, but could not save, so it stayed. {outcome.error}"
        elif supervisor.clients.arrivals != arrivals:
            supervisor.remark = f"It was idle for {clock(idle_s)}, and about to end. {outcome.value}"
        else:
            self.epitaph = f"It ended after {clock(idle_s)} with no run and no client. {outcome.value}"
            supervisor.shut_down()
