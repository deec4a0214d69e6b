"""Moving variables between the notebook and the ranks. Each function is the job of one run."""

from collections.abc import Collection, Mapping
from typing import Any

from nbddp import protocol as p
from nbddp.cluster.driver import Driver
from nbddp.cluster.run import Run
from nbddp.errors import UsageError
from nbddp.wording import name_ranks, size


def check_names(names: Collection[str]) -> None:
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()):
            raise UsageError(f"{name!r} is not the name of a variable. Assign it to one first, and use that name.")


def deliver(run: Run, driver: Driver, work: Mapping[int, p.Stage]) -> dict[int, Any]:
    """All ranks take their values, or none does."""
    most_bytes = max(stage.payload.nbytes for stage in work.values())
    if most_bytes >= p.LARGE_BYTES:
        run.activity = f"Sending {size(most_bytes)} to {name_ranks(work)}"
    try:
        driver.perform(run, work)
    except BaseException:
        if not driver.ranks.lost:
            driver.ranks.assign(dict.fromkeys(work, p.Commit(keep=False)))
        raise
    return driver.recovery.perform(run, [driver.ranks.all[rank] for rank in work], p.Commit(keep=True))


def fetch(run: Run, driver: Driver, names: tuple[str, ...], ranks: Collection[int]) -> list[p.Payload]:
    payloads = driver.perform(run, dict.fromkeys(ranks, p.Fetch(names)))
    if None in payloads.values():  # they hold shards
        everyone = range(len(driver.ranks.all))
        payloads = driver.perform(run, {r: p.Fetch(names, together=True, keep=r in ranks) for r in everyone})
    return [payloads[rank] for rank in ranks]


def copy(run: Run, driver: Driver, names: tuple[str, ...], source: int | None, targets: list[int] | None) -> None:
    driver.settle(run)
    targets = targets or sorted(driver.replaced - {source})
    if not targets:
        raise UsageError("No rank has been replaced, so none needs a copy. To copy all the same, add --to RANKS.")
    survivors = [rank for rank in range(len(driver.ranks.all)) if rank not in targets]
    source = next(iter(survivors), None) if source is None else source
    if source is None or source in targets:
        advice = f"Try --from {survivors[0]}" if survivors else "Run your set-up cells again."
        raise UsageError(f"The copy is for {name_ranks(targets)}, and must come from another rank. {advice}")
    payload = driver.perform(run, {source: p.Fetch(names, for_rank=True)})[source]
    models = deliver(run, driver, dict.fromkeys(targets, p.Stage(payload)))[targets[0]]
    # A newcomer has no history of backward passes, so every rank starts again from the same buckets.
    fresh = tuple(p.ModelRepair(key, rebuild_reducer=True, sync_buffers=True) for key in models)
    driver.recovery.perform(run, driver.ranks.all, p.Repair(fresh))
    driver.note_refill()
    run.notify(f"Copied {', '.join(names)} from rank {source} to {name_ranks(targets)}.")
