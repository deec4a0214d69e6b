"""What a rank sends for the warnings. ``rank/checks`` gathers it, and ``supervisor/advice`` judges it.

A *digest* is a number that is equal on two ranks if their tensors are, and most unlikely to be otherwise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

Code = Literal[
    "repaired",
    "suspect-state",
    "replicas-differ",
    "not-wrapped",
    "stale-optimizer",
    "same-data",
    "same-order",
    "same-file",
    "not-finite",
    "stale-module",
    "stale-value",
    "shadowed-name",
    "slow-step",
]
CODES: tuple[Code, ...] = get_args(Code)
BATCHES_COMPARED = 8
PATIENT_STEPS = 1000
"""So long may ranks train apart before they average by hand."""
EARLY_STEPS = 15
"""The last look of those that come soon after the start."""


@dataclass(frozen=True)
class Replica:
    """One rank's parameters of a DDP model. Members that send the same ``moment`` should send the same digests."""

    moment: tuple[object, ...]
    members: tuple[int, ...]
    label: str
    step: int | None
    """The updates that it has had in this run, or ``None`` at the end of the run."""
    digests: Mapping[str, float]
    is_last: bool = False
    unreduced: frozenset[str] = frozenset()
    """Parameters that DDP was not built to reduce."""
    is_bypassed: bool = False
    """It has been updated with no forward pass of the wrapper's."""
    is_averaged: bool = False
    """The user's own collectives have carried something of its size."""
    steps_unsynced: bool = False
    """The last forward pass before the update was inside ``no_sync``, and an earlier one was not."""
    has_joined: bool = False
    has_own_hook: bool = False
    rates: tuple[float, ...] = ()
    gradients: float | None = None
    gradient_changes: int = 0
    """How often they have been changed in place."""
    optimizer_state: float | None = None


@dataclass(frozen=True)
class Unwrapped:
    """The parameters of one optimizer that are in no wrapper. The digests are in the order of ``names``."""

    optimizer: int
    """Its place among those that have stepped in this run."""
    steps: int
    is_last: bool
    names: Sequence[str]
    sizes: Sequence[int]
    rates: tuple[float, ...]
    first: Sequence[float]
    stepped: Sequence[float]
    """At the last update."""
    now: Sequence[float] | None
    """At the end of the run, if they are still there."""
    gradients: float | None
    """At the second update."""
    is_beside_wrapper: bool
    is_carried: bool
    """A collective or a message of the user's has carried something of their size."""
    is_rewritten: bool
    """They have changed between two updates, and there was a collective in between."""
    exchanges_each_step: bool
    """As the parts of a model that is split among the ranks do."""


@dataclass(frozen=True)
class TrainingBatch:
    """What one backward pass was computed from: the wrappers' inputs, or with no wrapper this rank's own gradients."""

    training: int
    """It goes up when a wrapper or an optimizer is made."""
    members: tuple[int, ...]
    digest: tuple[float, ...] | None
    """``None`` if it cannot be known, or if the ranks may share data on purpose."""
    loss: float
    has_updated: bool
    weights: float | None
    """Until an optimizer has been seen to step: a digest, which shows an update by hand."""


@dataclass(frozen=True)
class NotFinite:
    """A rank's first NaN or infinity in a loss, or in the logged value of this ``name``."""

    passes: int
    """The backward passes that had begun."""
    step: int
    value: float
    name: str | None = None


@dataclass(frozen=True)
class Written:
    """A file was opened to be overwritten."""

    path: str
    node: int | None
    """``None`` on a network's file system, where all hosts see the same file."""
    site: str


@dataclass(frozen=True)
class RepeatedOrder:
    """A sampler that feeds training has begun the same shuffle twice running."""

    epoch: int


@dataclass(frozen=True)
class StaleOptimizer:
    """It steps, but other parameters get the gradients. The labels are empty if no variable holds them."""

    label: str
    model: str


@dataclass(frozen=True)
class StaleModules:
    """The cell uses these, and their files have changed since they were imported."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class StaleValues:
    """The cell uses these as they were pushed, and the notebook's have changed since."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Shadowed:
    """``rank`` or ``world_size`` holds something else."""

    name: str
    value: str


OwnFinding = RepeatedOrder | StaleOptimizer | StaleModules | StaleValues | Shadowed
"""What a rank can tell by itself."""
Evidence = Replica | Unwrapped | TrainingBatch | NotFinite | Written | OwnFinding


NanFinding = Literal["forward", "loss", "backward", "gradients", "none"]
"""In the order of a step."""


@dataclass(frozen=True)
class NanReport:
    """What a rank that ``--stop-on-nan`` has stopped knows of the cause."""

    step: int
    passes: int
    """The backward passes that it had come to in this run."""
    finding: NanFinding
    """The earliest part of the step in which this rank, by itself, had a NaN or an infinity."""
    text: str
    is_located: bool = False
    sound_reductions: int = 0
    """How many of the step's reductions it had entered with finite numbers, before its first with others."""
    has_batch: bool = False
    has_kept_buffers: bool = True
    has_finite_weights: bool = True
