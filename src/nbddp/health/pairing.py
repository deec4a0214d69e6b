"""Which links of a job to test, and whom their failures point to. Pure functions."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from nbddp.health.findings import FAULTS, Link, Seat

T = TypeVar("T")
MOST_NEIGHBOURS = 8
"""Up to one more than this, everyone meets everyone. Beyond that, all pairs would take too many rounds."""


def links_among(seats: Iterable[Seat]) -> list[tuple[Seat, Seat]]:
    """Pairs of devices within a host, and between hosts each device with its counterpart."""
    hosts: dict[str, list[Seat]] = {}
    for seat in seats:
        hosts.setdefault(seat.host, []).append(seat)
    links = [pair for own in hosts.values() for pair in _neighbours(own)]
    for ours, theirs in _neighbours(list(hosts.values())):
        by_place = {seat.local_rank: seat for seat in theirs}
        links += [(s, by_place[s.local_rank]) for s in ours if s.local_rank in by_place] or [(ours[0], theirs[0])]
    return links


def _neighbours(items: Sequence[T]) -> Iterator[tuple[T, T]]:
    for (low, first), (high, second) in itertools.combinations(enumerate(items), 2):
        if min(high - low, len(items) - high + low) <= MOST_NEIGHBOURS // 2:
            yield first, second


def in_rounds(links: Iterable[tuple[T, ...]]) -> list[list[tuple[T, ...]]]:
    """No device is in two links of a round."""
    rounds: list[tuple[set[T], list[tuple[T, ...]]]] = []
    for link in links:
        free = next((one for one in rounds if one[0].isdisjoint(link)), None)
        if free is None:
            rounds.append(free := (set(), []))
        free[0].update(link)
        free[1].append(link)
    return [pairs for _, pairs in rounds]


def common_ends(links: Collection[Link]) -> dict[Seat, list[Link]]:
    """Devices that fail with every partner, two or more of which work with somebody else. With their links."""
    working = {end for link in links if link.verdict == "ok" for end in link.ends}
    failed: dict[Seat, list[Link]] = {}
    for link in links:
        if link.verdict in FAULTS and not working.isdisjoint(link.ends):
            for end in set(link.ends) - working:
                failed.setdefault(end, []).append(link)
    return {seat: own for seat, own in failed.items() if len(own) >= 2}
