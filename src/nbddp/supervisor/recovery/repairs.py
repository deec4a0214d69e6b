"""Deciding from the ranks' audits what to repair after a fault. Pure functions.

At most the step that the fault cut is undone or finished. A rank's state is overwritten only where samples of the
parameters show that the ranks were equal before that step, and that nothing else has changed them since. Anything
else stays as it is, and ``repair_warnings`` names it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from nbddp.audits import (
    PartAudit,
    RankAudit,
    StateCopy,
    TrainingAudit,
    TrainingRepair,
    WrapperAudit,
    WrapperRepair,
    WrapperReset,
)
from nbddp.protocol import rank as p

T = TypeVar("T")
Trainings = Mapping[int, TrainingAudit]
Wrappers = Mapping[int, WrapperAudit]
"""Of one optimizer or model, by rank."""


@dataclass(frozen=True)
class RunFault:
    """How a run ended."""

    run: int
    ran: frozenset[int]
    """The living ranks that took part."""
    cut: frozenset[int]
    """Those of them that did not reach its end."""
    raised: frozenset[int]
    is_coupled: bool
    """It issued a collective or a message, so its ranks were not each working alone."""
    is_regrouped: bool
    aborted: Mapping[int, tuple[p.Op, ...]] = field(default_factory=dict)
    """For each rank whose GPU went on from an abort: those of its operations that may not have completed."""

    @property
    def may_be_coupled(self) -> bool:
        """Stop can come before a loop's first collective. Enough to tidy each rank by itself, but not to copy."""
        return self.is_coupled or (len(self.ran) > 1 and self.cut == self.ran and not self.raised)


def by_key(audits: Mapping[int, RankAudit], own: Callable[[RankAudit], Mapping[str, T]]) -> dict[str, dict[int, T]]:
    found: dict[str, dict[int, T]] = defaultdict(dict)
    for rank, audit in sorted(audits.items()):
        for key, value in own(audit).items():
            found[key][rank] = value
    return dict(sorted(found.items()))


def plan(audits: Mapping[int, RankAudit], fault: RunFault) -> p.Repair:
    wrappers, trainings = by_key(audits, lambda a: a.wrappers), by_key(audits, lambda a: a.trainings)
    mid_round = {rank for rank in fault.ran if waiting_turn(audits[rank].trainings, trainings)}
    return p.Repair(
        fault.run,
        {key: _plan_wrapper(each, fault) for key, each in wrappers.items() if any(a.used for a in each.values())},
        {key: _plan_training(in_run(each, fault), fault, mid_round) for key, each in trainings.items()},
    )


def in_run(audits: Mapping[int, T], fault: RunFault) -> dict[int, T]:
    return {rank: audit for rank, audit in audits.items() if rank in fault.ran}


def waiting_turn(own: Mapping[str, TrainingAudit], everyones: Mapping[str, Trainings]) -> tuple[str, str] | None:
    """Where optimizers take turns, as a GAN's do: one that has stepped in this round, and one that has yet to."""
    stepped = sorted((key for key in own if own[key].updates), key=lambda key: own[key].turns[0])
    if not stepped:
        return None
    latest = max(stepped, key=lambda key: own[key].turns[1])
    if latest != stepped[-1]:
        return latest, stepped[-1]
    unstepped = [key for key in own if key not in stepped and not any(a.is_unseen for a in everyones[key].values())]
    return (latest, unstepped[0]) if unstepped and own[latest].updates == 1 else None


# --- Wrappers


def _plan_wrapper(audits: Wrappers, fault: RunFault) -> WrapperRepair:
    each, states = list(audits.values()), [audit.state for audit in audits.values()]
    clears = any(audit.gradients_changed for audit in each)
    if each[0].kind == "decentralized":
        reset = WrapperReset(step=max(state.step for state in states))
        return WrapperRepair(reset, clears or any(state.is_mid_backward for state in states))
    # After the same error on every rank, the next cell may go on with the backward pass.
    is_typo = audits.keys() <= fault.raised and len({audit.position for audit in each}) == 1 and not fault.is_regrouped
    has_run = any(audit.position.forwards_begun or audit.position.is_mid_step for audit in each)
    is_between_steps = len({audit.position for audit in each}) == 1 and not each[0].position.is_mid_step
    is_at_rest = is_typo or (is_between_steps and not fault.is_regrouped) or not has_run
    syncs_buffers = len({state.syncs_buffers for state in states}) > 1
    if each[0].kind == "replicated" and is_at_rest and not syncs_buffers and not any(s.is_mid_backward for s in states):
        return WrapperRepair(None, clears)
    reset = WrapperReset(
        # Until its buckets have settled, a reset could leave the ranks with different ones, and that aborts gloo.
        rebuilds_buckets={state.buckets for state in states} not in ({(True, True)}, {(True, False)}),
        syncs_buffers=syncs_buffers,
        leaves_join=len({state.is_joined for state in states}) > 1,
    )
    return WrapperRepair(reset, clears)


# --- Optimizers


def _plan_training(audits: Trainings, fault: RunFault, mid_round: set[int]) -> TrainingRepair:
    sound = {rank: audit for rank, audit in audits.items() if not audit.spoilage}
    source = _choose_source(sound, fault, mid_round) if sound and fault.is_coupled else None
    copies = () if source is None else _copies(audits, source, fault)
    targets = {rank for copy in copies for rank in copy.targets}
    kept = [audit for rank, audit in audits.items() if rank not in targets]
    return TrainingRepair(
        copies,
        clears_gradients=fault.may_be_coupled,
        steps_schedulers=fault.may_be_coupled and all(audit.is_owed_schedule and not audit.spoilage for audit in kept),
        accepts_spoilage=not sound,
    )


def _copies(audits: Trainings, source: int, fault: RunFault) -> tuple[StateCopy, ...]:
    by_parts: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank in sorted(audits.keys() - {source}):
        parts = _parts_to_take(audits[rank], audits[source], was_cut=rank in fault.cut or fault.is_regrouped)
        if parts is not None:
            by_parts[parts].append(rank)
    updates = audits[source].updates
    return tuple(StateCopy(source, tuple(targets), parts, updates) for parts, targets in sorted(by_parts.items()))


def _choose_source(sound: Trainings, fault: RunFault, mid_round: set[int]) -> int | None:
    """The rank whose state is that of a run with no fault, at the start or the end of the step that was cut."""
    if any(audit.is_unseen for audit in sound.values()):
        behind = (r for r in sound if r in fault.cut and all(_is_at_or_before(sound[r], a) for a in sound.values()))
        return next(behind, None)
    counts = sorted({audit.updates for audit in sound.values()})
    behind_ranks = {rank for rank, audit in sound.items() if audit.updates < counts[-1]}
    # Otherwise the step that the others have taken was theirs alone, and on purpose.
    in_step = {r for r, audit in sound.items() if audit.is_mid_step or (audit.is_mid_step is None and r in fault.cut)}
    if counts[-1] - counts[0] > 1 or not behind_ranks <= in_step | mid_round:
        return None
    # The step is undone, so that it can be repeated. But one that another optimizer has begun can only be finished.
    updates = counts[-1] if behind_ranks & mid_round else counts[0]
    side = [rank for rank, audit in sound.items() if audit.updates == updates]
    return min(side, key=lambda rank: (-sound[rank].schedule, rank in fault.raised, rank not in fault.cut, rank))


def _is_at_or_before(one: TrainingAudit, other: TrainingAudit) -> bool:
    pairs = [(part, other.parts.get(key)) for key, part in one.parts.items()]
    return all(theirs and (own.checksum == theirs.checksum or own.now in theirs.before) for own, theirs in pairs)


def _parts_to_take(target: TrainingAudit, source: TrainingAudit, was_cut: bool) -> tuple[str, ...] | None:
    """With no parts, it takes only the schedule and the scale. With ``None``, nothing."""
    if target.parts.keys() != source.parts.keys():
        return None
    is_unseen = target.is_unseen or source.is_unseen
    if not is_unseen and not target.spoilage and target.updates == source.updates:
        lags = target.schedule < source.schedule or target.counters != source.counters
        return () if was_cut and source.updates and lags and _had_equal_settings(target, source) else None
    if not is_unseen and not _had_equal_settings(target, source):
        return None
    parts = tuple(key for key in source.parts if _may_take(target, source, key, is_unseen))
    return parts or None


def _had_equal_settings(one: TrainingAudit, other: TrainingAudit) -> bool:
    """At the last update that both made, or else at the one that was cut."""
    common = one.settings.keys() & other.settings.keys()
    number = max((n for n in common if n <= min(one.updates, other.updates)), default=min(common, default=0))
    return number in common and one.settings[number] == other.settings[number]


def _may_take(target: TrainingAudit, source: TrainingAudit, key: str, is_unseen: bool) -> bool:
    own, theirs = target.parts[key], source.parts[key]
    if theirs.kind == "sharded" or theirs.now is None:
        return False
    if target.spoilage == "torn":
        was_equal = bool(set(own.before) & {theirs.now, *theirs.before})
        return was_equal and (theirs.now in own.before or _is_as_updated(source, theirs))
    if target.spoilage:  # its last samples are of garbage
        return theirs.kind == "replicated" and own.first == theirs.first
    if is_unseen:
        return theirs.kind == "replicated" and own.checksum != theirs.checksum and theirs.now in own.before
    if target.updates > source.updates:
        return theirs.now in own.before and _is_as_updated(target, own)
    return own.now in theirs.before and _is_as_updated(source, theirs)


def _is_as_updated(training: TrainingAudit, part: PartAudit) -> bool:
    return part.now == part.after and not training.is_touched
