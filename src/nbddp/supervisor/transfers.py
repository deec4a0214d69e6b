"""Moving variables between the notebook and the ranks. Each function is the job of one run."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from nbddp.errors import Stopped
from nbddp.protocol import rank as p
from nbddp.results.warnings import RunWarning
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.recovery.recovery import Postponed
from nbddp.supervisor.runs.run import Run
from nbddp.wording import name_ranks, ranges, size


class Performer(Protocol):
    """The ``Driver``, or a ``LiveRun``."""

    async def read(self, run: Run, work: Mapping[int, p.UserWork]) -> dict[int, Any]: ...

    async def perform(self, run: Run, work: Mapping[int, p.UserWork]) -> dict[int, Any]: ...


async def deliver(run: Run, driver: Driver, work: Mapping[int, p.Stage]) -> dict[int, p.Committed]:
    """All ranks take their values, or none does."""
    most_bytes = max(stage.payload.nbytes for stage in work.values())
    if most_bytes >= p.LARGE_BYTES:
        run.activity = f"Sending {size(most_bytes)} to {name_ranks(work)}"
    try:
        await driver.perform(run, work)
    except BaseException:
        if not driver.ranks.lost:
            driver.ranks.assign(run, dict.fromkeys(work, p.Commit(keep=False)))
        raise
    try:
        return await driver.recovery.perform(run, [driver.ranks.all[rank] for rank in work], p.Commit(keep=True))
    except Postponed:
        raise Stopped("Stop came too late: every rank has the values, and takes them before its next cell.") from None


async def push(run: Run, driver: Driver, work: Mapping[int, p.Stage]) -> None:
    driver.has_variables = True
    warn_of_copies(run, await deliver(run, driver, work), len(driver.ranks.all))


def warn_of_copies(run: Run, results: Mapping[int, p.Committed], world_size: int, live: bool = False) -> None:
    if names := list(dict.fromkeys(name for result in results.values() for name in result.displaced)):
        ranks = [rank for rank, result in results.items() if result.displaced]
        text = (
            f"A push put a copy in place of {' and '.join(f'`{name}`' for name in names)} on {name_ranks(ranks)}. "
            "A copy is not tied to the wrapper, model and optimizer that were in training there, so training would go "
            f"wrong. To tie things as they were, with the pushed state in them: %ddp_push {' '.join(names)} --weights"
        )
        text += f" --ranks {ranges(results)}" if len(results) < world_size else ""
        text += " --live" if live else ""
        run.warn(RunWarning("suspect-state", ranks, text))


async def fetch(
    run: Run, performer: Performer, names: tuple[str, ...], ranks: Collection[int], world_size: int
) -> list[p.Payload]:
    payloads = await performer.read(run, dict.fromkeys(ranks, p.Fetch(names)))
    if None in payloads.values():  # they hold shards
        everyone = {rank: p.Fetch(names, together=True, keep=rank in ranks) for rank in range(world_size)}
        payloads = await performer.perform(run, everyone)
    return [payloads[rank] for rank in ranks]
