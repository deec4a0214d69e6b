"""What a rank sends about the time of its steps. ``rank/timing`` measures it, and ``supervisor/advice`` judges it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER, GARBAGE, SAVING, BLOCKED = USES = range(8)
"""The uses of a rank's time. One rank cannot tell whether it is ``BLOCKED`` by the network or by a peer."""


class TimedStep(NamedTuple):
    """One step of one rank."""

    number: int
    stretches: Sequence[Sequence[float]]
    """Seconds by use. Each stretch ends in collectives, where the ranks meet."""
    reductions: int
    """The most backward passes with collectives that went into one update."""


class StackSample(NamedTuple):
    """Where the training thread was at one instant."""

    use: int
    """By the clock."""
    looks_like: int
    """By the stack."""
    site: str


@dataclass(frozen=True)
class StepTimes:
    """What a rank has measured since its last."""

    steps: Sequence[TimedStep]
    samples: Sequence[StackSample]
