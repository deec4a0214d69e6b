"""Choosing the hosts, or the GPUs, to do without. A pure function."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def to_leave_out(faulty: Iterable[T], bad_links: Sequence[Sequence[T]]) -> list[T]:
    """The faulty ones, and one end of each bad link that is left: first the end that most of them share."""
    chosen = list(faulty)
    while bad_links := [ends for ends in bad_links if set(ends).isdisjoint(chosen)]:
        chosen.append(Counter(end for ends in bad_links for end in reversed(ends)).most_common(1)[0][0])
    return chosen
