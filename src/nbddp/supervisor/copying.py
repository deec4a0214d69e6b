"""``%ddp_copy``: who needs what from whom, and which of it can be filled in place."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from nbddp.audits import Holding, Holdings, WrapperRepair, WrapperReset
from nbddp.errors import UsageError
from nbddp.features import Feature
from nbddp.protocol import rank as p
from nbddp.results.warnings import RunWarning
from nbddp.supervisor import transfers
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.runs.run import Run
from nbddp.wording import name_ranks, ranges

Survey = Mapping[int, Holdings]


async def copy(
    run: Run, driver: Driver, names: tuple[str, ...], source: int | None, chosen: Collection[int] | None
) -> None:
    """With no ``names``, every model goes, with all that is trained along with it."""
    driver.require(Feature.COPY)
    await driver.settle(run)
    survey: Survey = await driver.recovery.perform(run, driver.ranks.all, p.ListHoldings(names))
    targets = list(chosen) if chosen else _choose_targets(driver, survey, names, source)
    source = _choose_source(survey, source, targets)
    names = _with_companions(names, survey[source])
    alike = defaultdict(list)
    for target in targets:
        alike[_fit_in_place(names, survey[source], survey[target], target)].append(target)
    for in_place, ranks in alike.items():
        await _send(run, driver, names, in_place, source, ranks)
    run.notify(f"Copied {', '.join(names)} from rank {source} to {name_ranks(targets)}.")
    after: Survey = await driver.recovery.perform(
        run, [driver.ranks.all[rank] for rank in targets], p.ListHoldings(names)
    )
    for text in _left_behind(names, survey[source], after):
        run.warn(RunWarning("suspect-state", targets, text))


async def _send(
    run: Run, driver: Driver, names: tuple[str, ...], in_place: tuple[str, ...], source: int, targets: list[int]
) -> None:
    keys: set[str] = set()
    if pickled := tuple(name for name in names if name not in in_place):
        payload = (await driver.perform(run, {source: p.Fetch(pickled, for_rank=True, in_place=in_place)}))[source]
        keys.update((await transfers.deliver(run, driver, dict.fromkeys(targets, p.Stage(payload))))[targets[0]].models)
    if in_place:
        keys.update(
            (await driver.recovery.perform(run, driver.ranks.all, p.Fill(in_place, source, tuple(targets))))[targets[0]]
        )
    # A newcomer has no history of backward passes, so every rank starts again from the same buckets.
    afresh = WrapperRepair(WrapperReset(rebuilds_buckets=True, syncs_buffers=True, leaves_join=True))
    await driver.recovery.perform(run, driver.ranks.all, p.Repair(wrappers=dict.fromkeys(keys, afresh)))


def _lacks(holdings: Holdings, names: Collection[str]) -> bool:
    unfilled = (holding.is_unfilled for name, holding in holdings.training.items() if name in names or not names)
    return bool(holdings.missing) or any(unfilled)


def _choose_targets(driver: Driver, survey: Survey, names: tuple[str, ...], source: int | None) -> list[int]:
    """The ranks that were replaced last, and any replaced earlier that is still without what is copied."""
    has_model = not names or any(name in holdings.training for holdings in survey.values() for name in names)
    replaced = [rank for rank in driver.ranks.all if rank.spec.incarnation]
    needy = {rank.spec.rank for rank in replaced if _lacks(survey[rank.spec.rank], names)} | driver.last_replaced
    empty = {rank.spec.rank for rank in replaced if has_model and rank.state.is_empty}
    if targets := sorted((needy | empty) - {source}):
        return targets
    raise UsageError("No rank has been replaced, so none needs a copy. To copy all the same, add --to RANKS.")


def _choose_source(survey: Survey, source: int | None, targets: list[int]) -> int:
    others = sorted(survey.keys() - set(targets), key=lambda rank: (_lacks(survey[rank], ()), rank))
    source = next(iter(others), None) if source is None else source
    if source is None or source in targets:
        advice = f"Try --from {others[0]}" if others else "Run your set-up cells again."
        raise UsageError(f"The copy is for {name_ranks(targets)}, and must come from another rank. {advice}")
    return source


def _with_companions(names: tuple[str, ...], source: Holdings) -> tuple[str, ...]:
    """A model never goes without its optimizers, schedulers and scaler, which would be left behind it."""
    held = source.training
    models = [name for name in held if not held[name].needs]
    chosen = list(dict.fromkeys([*names, *source.inside] if names else [*models, *sorted(source.followers)]))
    if not chosen:
        raise UsageError("There is no model to copy. Name the variables: %ddp_copy NAME...")
    while more := [
        name
        for name, holding in held.items()
        if name not in chosen and holding.needs and not holding.refusal and _has_needs(holding, chosen)
    ]:
        chosen += more
    for name in chosen:
        if name in held and held[name].refusal:
            raise UsageError(held[name].refusal)
        if name in held and held[name].is_unfilled:
            raise UsageError(f"The source has only built {name} afresh, and never got its weights. Try another --from")
        if name in held and not _has_needs(held[name], chosen):
            raise UsageError(
                f"{name}, copied without what it trains, would train a copy that nobody uses. "
                f"Name them in one command: %ddp_copy {' '.join(dict.fromkeys([*_roots(name, held), *chosen]))}"
            )
    return tuple(chosen)


def _has_needs(holding: Holding, names: Collection[str]) -> bool:
    return all(not holders.isdisjoint(names) for holders in holding.needs)


def _roots(name: str, held: Mapping[str, Holding]) -> list[str]:
    return [*(root for holders in held[name].needs for root in _roots(min(holders), held)), name]


def _fit_in_place(names: tuple[str, ...], source: Holdings, target: Holdings, rank: int) -> tuple[str, ...]:
    ours, theirs = source.training, target.training
    fitting = [name for name in names if name in ours and name in theirs and ours[name].outline == theirs[name].outline]
    while untied := [
        name for name in fitting if not (_has_needs(ours[name], fitting) and _has_needs(theirs[name], fitting))
    ]:
        fitting = [name for name in fitting if name not in untied]
    replaced = set(names) - set(fitting)
    for name, holding in theirs.items():
        if name not in names and (lost := sorted(replaced & frozenset().union(*holding.needs))):
            raise UsageError(
                f"On rank {rank}, {lost[0]} is built otherwise than on the source, so it would be replaced, and {name} "
                f"would go on training the old one. Nothing was copied. First: %ddp --ranks {rank} del {name}"
            )
    return tuple(fitting)


def _left_behind(names: Collection[str], source: Holdings, targets: Survey) -> list[str]:
    texts = []
    for name, holding in source.training.items():
        if name in names:
            held = {rank: own.training[name].hooks for rank, own in targets.items() if name in own.training}
            lacking = {rank: hooks for rank, own in held.items() if (hooks := holding.hooks - own)}
            if lacking:
                places = ", ".join(dict.fromkeys(f"{name}.{at}".rstrip(".") for at in next(iter(lacking.values()))))
                texts.append(
                    f"Hooks cannot be copied, so those on {places[:300]} are missing on {name_ranks(lacking)}. "
                    f"Register them again, with %%ddp --ranks {ranges(lacking)}"
                )
        elif holding.refusal and holding.needs and _has_needs(holding, names):
            texts.append(f"`{name}` was left out. {holding.refusal}")
    return texts
