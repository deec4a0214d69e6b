"""Naming the ranks that keep the others waiting during training. Pure functions.

DDP makes every rank's steps equally long, so a straggler shows only in how little of them it spends in collectives.
"""

import math
import statistics
from collections.abc import Mapping

from nbddp.protocol.rank import Vitals
from nbddp.wording import name_ranks

_LEAST_GAP = 0.25
_LEAST_SAMPLES = 20
_STANDARD_ERRORS = 4


def find(vitals: Mapping[int, Vitals]) -> list[int]:
    """Those that wait far less than the typical rank, by more than sampling could account for."""
    if len(vitals) < 2:
        return []
    typical = sorted(vitals.values(), key=lambda own: own.waiting_share)[len(vitals) // 2]
    return sorted(rank for rank, own in vitals.items() if _waits_less(own, typical))


def describe(vitals: Mapping[int, Vitals]) -> str:
    """Nothing, if there is no straggler."""
    if not (ranks := find(vitals)):
        return ""
    own = statistics.mean(1 - vitals[rank].waiting_share for rank in ranks)
    others = statistics.median(1 - vitals[rank].waiting_share for rank in vitals.keys() - ranks)
    return (
        f"Straggler: {name_ranks(ranks)} {'keeps' if len(ranks) == 1 else 'keep'} the others waiting.\n"
        f"Time outside collectives: {own:.0%}, against their {others:.0%}."
    )


def _waits_less(own: Vitals, other: Vitals) -> bool:
    if (samples := min(own.samples, other.samples)) < _LEAST_SAMPLES:
        return False
    pooled = (own.waiting_share + other.waiting_share) / 2
    error = math.sqrt(2 * pooled * (1 - pooled) / samples)
    return other.waiting_share - own.waiting_share >= max(_LEAST_GAP, _STANDARD_ERRORS * error)
