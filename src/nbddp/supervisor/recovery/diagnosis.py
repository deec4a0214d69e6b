"""Proving from the ranks' states that a collective can never complete. Pure functions, with no clock.

Counts only grow, so each proof holds even if the states were taken at different moments.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from nbddp.protocol.rank import ANY_SOURCE, Channel, Op, RankState

States = Mapping[int, RankState]


@dataclass(frozen=True)
class Finding:
    """Proof that some operations can never complete, and the groups to cut for it."""

    cause: Literal["absent", "mismatch", "cycle"]
    groups: frozenset[str]
    """Cutting these releases every rank concerned."""
    ops: Mapping[int, Op | None] = field(default_factory=dict)
    """The operation that dooms each rank concerned, where it is still known."""


def diagnose(states: States, gone: Collection[int], failed: Collection[int] = ()) -> Finding | None:
    """``gone`` ranks will issue nothing more in this run. ``failed`` ones are gone because they raised."""
    if not failed and _is_at_rest(states):
        return None
    channels = _judged_channels(states, gone, failed)
    proofs = [_mismatch(states, channels), _absent(states, channels, gone), _cycle(states, channels, gone)]
    # An operation that raised on one rank never completes on the others, though all have issued it.
    spoiled = frozenset().union(*(states[rank].failed_groups for rank in failed if rank in states))
    found = [*filter(None, proofs), Finding("absent", spoiled)]
    groups = frozenset().union(*(finding.groups for finding in found))
    return Finding(found[0].cause, groups, found[0].ops) if groups else None


def unequal_groups(states: States) -> frozenset[str]:
    """Groups in which some rank has issued what another has not, so far."""
    finding = _absent(states, _judged_channels(states, (), states), states)
    return finding.groups if finding else frozenset()


def final_counts(states: States, gone: Collection[int], groups: Collection[str]) -> dict[Channel, int]:
    """How many collectives can ever complete, in those of these groups' channels of which a member has ``gone``."""
    channels = {c for state in states.values() for c in state.tallies if c.group in groups and c.kind == "collective"}
    counts = {c: [issued(states, rank, c) for rank in gone if rank in c.members] for c in channels}
    return {channel: min(of_gone) for channel, of_gone in counts.items() if of_gone}


def unmatched(states: States, rank: int) -> tuple[Op, ...]:
    """A rank's latest operations on its GPU that some member is not known to have issued."""
    on_gpu = (op for op in states[rank].recent if op.on_stream)
    return tuple(op for op in on_gpu if any(issued(states, end, op.channel) < op.number for end in _ends(op.channel)))


def waits(states: States) -> dict[int, tuple[Op, set[int]]]:
    """Who waits in what, and for whom."""
    waiting, queued = _blocked(states)
    return {rank: (op, late) for rank, op in waiting.items() if (late := _late(states, queued, rank, op))}


def issued(states: States, rank: int, channel: Channel) -> int:
    tally = states[rank].tallies.get(channel) if rank in states else None
    return tally.issued if tally else 0


def _is_at_rest(states: States) -> bool:
    """A quick way to see, in the commonest case, that there is nothing to prove."""
    first = next(iter(states.values()), RankState())
    return not any(
        state.waiting or state.tallies != first.tallies or any(op.on_stream for op in state.recent)
        for state in states.values()
    )


def _ends(channel: Channel) -> Collection[int]:
    return channel.members[1:] if channel.members[0] == ANY_SOURCE else channel.members


def _judged_channels(states: States, gone: Collection[int], failed: Collection[int]) -> list[Channel]:
    def is_left_to_threads(channel: Channel) -> bool:
        """A thread of the user's, as in an asynchronous checkpoint, can go on after its rank has left the cell."""
        most = max(issued(states, rank, channel) for rank in _ends(channel))
        leaders = [rank for rank in _ends(channel) if rank in states and issued(states, rank, channel) == most]
        return all(channel.group in states[r].threaded_groups and (r in gone or not failed) for r in leaders)

    return [c for c in dict.fromkeys(c for s in states.values() for c in s.tallies) if not is_left_to_threads(c)]


def _find(state: RankState, channel: Channel, number: int) -> Op | None:
    return next((op for op in state.recent if op.number == number and op.channel == channel), None)


def _mismatch(states: States, channels: list[Channel]) -> Finding | None:
    for channel in (channel for channel in channels if channel.kind == "collective"):
        members = [rank for rank in channel.members if rank in states]
        by_number: dict[int, dict[int, Op]] = defaultdict(dict)
        digests: dict[int, set[int]] = defaultdict(set)
        for rank in members:
            for op in states[rank].recent:
                if op.channel == channel:
                    by_number[op.number][rank] = op
            if tally := states[rank].tallies.get(channel):
                digests[tally.issued].add(tally.digest)
        for _, ops in sorted(by_number.items()):
            if len({op.signature for op in ops.values()}) > 1:
                return Finding("mismatch", frozenset([channel.group]), ops)
        if any(len(alike) > 1 for alike in digests.values()):  # it lies further back than the ranks remember
            return Finding("mismatch", frozenset([channel.group]), dict.fromkeys(members))
    return None


def _absent(states: States, channels: list[Channel], gone: Collection[int]) -> Finding | None:
    """Some rank has issued more than a member that is gone."""
    groups, ops = set(), dict[int, Op | None]()
    pools = _pools(channels)
    for channel in channels:
        if _pool_of(channel) in pools:
            continue
        least = min((issued(states, rank, channel) for rank in channel.members if rank in gone), default=None)
        for rank in channel.members:
            if least is not None and issued(states, rank, channel) > least:
                groups.add(channel.group)
                ops[rank] = ops.get(rank) or _find(states[rank], channel, least + 1) or states[rank].waiting
    for (group, receiver, _), pooled in pools.items():
        sent, received = _totals(states, pooled)
        senders = {channel.members[0] for channel in pooled} - {ANY_SOURCE}
        if sent > received and receiver in gone:
            groups.add(group)
            ops |= {rank: states[rank].waiting for rank in senders if rank in states}
        elif received > sent and all(rank in gone for rank in states if rank != receiver):
            groups.add(group)
            ops[receiver] = states[receiver].waiting
    return Finding("absent", frozenset(groups), ops) if groups else None


def _pool_of(channel: Channel) -> tuple[str, int, int] | None:
    return (channel.group, channel.members[1], channel.tag) if channel.kind == "message" else None


def _pools(channels: Collection[Channel]) -> dict[tuple[str, int, int], list[Channel]]:
    """A receive from any source can take any message to that rank with its tag, so only their totals must match."""
    keys = {_pool_of(channel) for channel in channels if channel.members[0] == ANY_SOURCE}
    return {key: [channel for channel in channels if _pool_of(channel) == key] for key in keys if key}


def _totals(states: States, pooled: list[Channel]) -> tuple[int, ...]:
    """How many messages have been sent, and how many receives issued."""
    return tuple(sum(issued(states, channel.members[end], channel) for channel in pooled) for end in (0, 1))


def _cycle(states: States, channels: list[Channel], gone: Collection[int]) -> Finding | None:
    """Ranks that each wait for another of them."""
    waiting, queued = _blocked(states)
    judged, pools = set(channels), _pools(channels)
    stuck = {rank: op for rank, op in waiting.items() if op.channel in judged}
    late = {rank: _late(states, queued, rank, op) for rank, op in stuck.items()}
    for rank, op in stuck.items():
        if pooled := pools.get(_pool_of(op.channel) or ("", 0, 0)):
            sent, received = _totals(states, pooled)
            from_anyone = op.channel.members[0] == ANY_SOURCE and received > sent and op.number == received
            late[rank] = states.keys() - {rank} if from_anyone else set()
    while free := [rank for rank, op in stuck.items() if not _needs_one_of(rank, op, late[rank], {*stuck, *gone})]:
        for rank in free:
            del stuck[rank]
    return Finding("cycle", frozenset(op.channel.group for op in stuck.values()), stuck) if stuck else None


def _late(states: States, queued: Mapping[int, list[Op]], rank: int, op: Op) -> set[int]:
    def has_reached(member: int) -> bool:
        behind = (other for other in queued.get(member, [])[1:] if other.on_stream != "awaits")
        held_up = any(other.channel == op.channel and other.number <= op.number for other in behind)
        return issued(states, member, op.channel) >= op.number and not held_up

    return {member for member in _ends(op.channel) if member != rank and not has_reached(member)}


def _needs_one_of(rank: int, op: Op, late: set[int], blocked: set[int]) -> bool:
    """Whether ``op`` surely cannot complete on ``rank`` until one of the ``blocked`` ranks moves."""
    if op.channel.members[0] == ANY_SOURCE:
        return bool(late) and late <= blocked
    if op.root is not None and rank != op.root:
        return op.root in late & blocked  # it may well finish before the other members arrive
    if op.name == "broadcast":
        return len(late & blocked) == len(op.channel.members) - 1 > 0
    return bool(late & blocked)


def _blocked(states: States) -> tuple[dict[int, Op], dict[int, list[Op]]]:
    """What each rank waits in, and its GPU's queue of collectives from the first that cannot run yet.

    With NCCL it is the GPU that waits, while the host runs ahead. So play each GPU's queue as far as it can go.
    """
    queued = {rank: ops for rank, state in states.items() if (ops := [op for op in state.recent if op.on_stream])}

    def can_run(rank: int, op: Op) -> bool:
        return op.on_stream == "starts" or not _late(states, queued, rank, op)

    while runnable := [rank for rank, ops in queued.items() if ops and can_run(rank, ops[0])]:
        for rank in runnable:
            queued[rank].pop(0)
    waiting = {rank: state.waiting for rank, state in states.items() if state.waiting}
    return waiting | {rank: ops[0] for rank, ops in queued.items() if ops}, queued
