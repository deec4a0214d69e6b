"""What each rank is doing, in a word."""

from nbddp.protocol import client as c
from nbddp.protocol.host import CONTROLLER
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.membership import Rank
from nbddp.supervisor.runs.run import Run

_GREETING_S = 0.1


async def status_of(driver: Driver, run: Run | None) -> tuple[list[c.RankStatus], str]:
    """The rows, and a note on the hosts. ``run`` is the one in progress, if any."""
    ranks, launcher = driver.ranks, driver.ranks.launcher
    if not ranks.lost and not ranks.greet():  # a replacement may have started since the last run
        await ranks.until(lambda: all(rank.info or rank.exit for rank in ranks.all), _GREETING_S)
    silent, moment = launcher.silent_nodes(), run.moment() if run else c.Moment()
    left_behind = driver.unsettled.still_at_work() if driver.unsettled else []

    def state(rank: Rank) -> str:
        node = rank.spec.node
        if node in launcher.lost_nodes:
            return "lost"
        if node in silent:
            return "unreachable"
        if not launcher.is_running(node, rank.spec.name):
            return "starting" if rank.info is None and rank.exit is None else "dead"
        if not launcher.is_running(node, CONTROLLER):
            return "unreachable: the controller died"
        if rank.info is None:
            return "starting"
        if run and rank.spec.rank in run.ranks:
            return moment.state_of(rank.spec.rank)
        if rank in left_behind:
            return "busy"
        return "idle, replaced" if rank.spec.incarnation else "idle"

    def row(rank: Rank) -> c.RankStatus:
        host, pid = (rank.info.host, rank.info.pid) if rank.info else ("", None)
        return c.RankStatus(rank.spec.rank, host, pid, rank.spec.device, rank.spec.backend, state(rank))

    return list(map(row, ranks.all)), launcher.summary()
