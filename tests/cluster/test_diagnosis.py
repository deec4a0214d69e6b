"""Diagnosis, without processes. This is also where NCCL's run-ahead is tested."""

import dataclasses
import zlib
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from nbddp.protocol.rank import Channel, Op, RankState, Tally
from nbddp.supervisor.recovery.diagnosis import diagnose, final_counts, waits

A, B = (Channel("collective", name, range(3)) for name in "AB")


def state(*channels, waiting=False, on_stream="", name="all_reduce", root=None):
    issued, ops = Counter(), []
    for channel in channels:
        issued[channel] += 1
        ops.append(Op(channel, issued[channel], name, name, root, on_stream=on_stream))
    tallies = {channel: Tally(number, zlib.crc32(name.encode() * number)) for channel, number in issued.items()}
    return RankState(tallies=tallies, recent=tuple(ops), waiting=ops[-1] if waiting and ops else None)


def test_a_rank_that_is_only_behind_is_no_deadlock_until_it_leaves():
    states = {0: state(A), 1: state(A, A, waiting=True), 2: state(A, A, waiting=True)}
    assert diagnose(states, gone=[]) is None
    assert {rank: late for rank, (_, late) in waits(states).items()} == {1: {0}, 2: {0}}
    finding = diagnose(states, gone=[0])
    assert (finding.cause, finding.groups, set(finding.ops)) == ("absent", {"A"}, {1, 2})


@given(
    st.lists(st.sampled_from([A, B]), max_size=8),
    st.lists(st.integers(0, 8), min_size=3, max_size=3),
    st.sampled_from(["", "blocks", "starts"]),
)
def test_ranks_anywhere_in_the_same_program_are_never_accused(program, places, on_stream):
    states = {rank: state(*program[:at], waiting=not on_stream, on_stream=on_stream) for rank, at in enumerate(places)}
    assert diagnose(states, gone=[rank for rank, at in enumerate(places) if at >= len(program)]) is None


def test_nccl_collectives_in_crossed_order_are_a_deadlock_though_the_counts_agree():
    states = {rank: state(*order, on_stream="blocks") for rank, order in enumerate([(A, B), (B, A), (A, B)])}
    assert diagnose(states, gone=[0, 1, 2]).cause == "cycle"
    assert diagnose({0: state(A, B), 1: state(B, A), 2: state(A, B)}, gone=[0, 1, 2]) is None  # asynchronous ones


def test_asynchronous_nccl_collectives_may_cross_unless_each_is_awaited_before_the_next_starts():
    def crossed(arrange):
        states = {}
        for rank, order in enumerate([(A, B), (B, A), (A, B)]):
            own = state(*order, on_stream="starts")
            awaits = [op._replace(on_stream="awaits") for op in own.recent]
            states[rank] = dataclasses.replace(own, recent=arrange(own.recent, awaits))
        return diagnose(states, gone=[0, 1, 2])

    assert crossed(lambda starts, awaits: (*starts, *awaits)) is None
    assert crossed(lambda starts, awaits: (starts[0], awaits[0], starts[1], awaits[1])).cause == "cycle"


def test_a_broadcast_may_finish_before_every_member_arrives():
    receiver = state(A, waiting=True, name="broadcast", root=0)
    states = {0: state(A, name="broadcast", root=0), 1: receiver, 2: state(B, waiting=True)}
    assert diagnose(states, gone=[]) is None


def test_a_mismatch_further_back_than_the_ranks_remember_is_found():
    states = {rank: RankState(tallies={A: Tally(99, digest=rank // 2)}) for rank in range(3)}
    assert diagnose(states, gone=[0, 1, 2]).cause == "mismatch"


def test_no_more_collectives_can_complete_than_a_member_that_has_gone_issued():
    states = {0: state(A, A), 1: state(A), 2: state(A, B)}
    assert final_counts(states, gone=[0, 1], groups=["A"]) == {A: 1}
    assert final_counts(states, gone=[0], groups=["A", "B"]) == {A: 2, B: 0}
    assert final_counts(states, gone=[], groups=["A", "B"]) == {}
