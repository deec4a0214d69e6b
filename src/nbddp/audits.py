"""The records in which ranks report on their models, and are told how to repair them. ``protocol`` carries them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

ModelKind = Literal["replicated", "sharded", "decentralized", "plain"]
Spoilage = Literal["", "torn", "aborted", "half copied"]
"""An optimizer raised in mid-update; an update used the result of an aborted collective; or a repair failed."""

# --- What a rank reports


@dataclass(frozen=True)
class WrapperState:
    """A wrapper's internal state on one rank, from which the supervisor decides how to reset it."""

    is_mid_backward: bool = False
    buckets: tuple[bool, bool] = (False, False)
    """Whether DDP has ever rebuilt its buckets, and whether it has since the last reset."""
    syncs_buffers: bool = True
    is_joined: bool = False
    """``join()`` has been entered. DDP issues its extra collectives from then on, even after the block."""
    hook_state: str = ""
    """The class of a comm hook's state, if that counts steps."""
    step: int = 0
    """Of a decentralized model."""


class Position(NamedTuple):
    """How far a run has taken a model."""

    forwards_begun: int = 0
    forwards_ended: int = 0
    steps: int = 0
    is_mid_step: bool = False
    """The last thing that happened to it was a forward pass in training, not an update."""


@dataclass(frozen=True)
class WrapperAudit:
    """A rank's report to the supervisor on one DDP, FSDP2 or decentralized model."""

    label: str
    kind: ModelKind
    state: WrapperState
    used: bool
    position: Position
    gradients_changed: bool
    is_spoilt: bool
    is_changed_mid_step: bool
    """Its parameters were written to after the step's first forward pass, as by SAM, and not by an optimizer."""
    trained: bool


@dataclass(frozen=True)
class PartAudit:
    """A rank's report on an optimizer's parameters in one wrapper, or in none. Its samples are given as digests."""

    label: str
    name: str
    """Of the variable that holds them, if there is one."""
    kind: ModelKind
    """With local SGD, a DDP model counts as plain."""
    has_buffers: bool
    checksum: int
    first: int | None
    """The sample from before this run's first update."""
    before: tuple[int, ...]
    """From before its last. If updates are unseen, from the last two forward passes."""
    after: int | None
    now: int | None


@dataclass(frozen=True)
class TrainingAudit:
    """A rank's report on an optimizer with its parameters, schedulers and scaler, or on a model updated by hand."""

    is_active: bool
    label: str = ""
    names: tuple[str, ...] = ()
    """Of the variables that hold the optimizer, its schedulers and its scaler."""
    parts: Mapping[str, PartAudit] = field(default_factory=dict)
    is_unseen: bool = False
    """Its updates are made by hand, or compiled, and so are not counted."""
    is_sharded: bool = False
    """Each rank has its own share of the optimizer's state."""
    updates: int = 0
    turns: tuple[int, int] = (0, 0)
    """The places of its first and last update among those of all the rank's optimizers."""
    is_mid_step: bool | None = None
    """Its model has begun a step that it has not taken. ``None`` if it has no wrapper to tell."""
    is_touched: bool = False
    """Something has changed its parameters since the last update."""
    spoilage: Spoilage = ""
    settings: Mapping[int, int] = field(default_factory=dict)
    """Digests of the learning rates and the like, by the number of the update that used them, or would."""
    schedule: int = 0
    is_owed_schedule: bool = False
    """A scheduler has followed each update but the last."""
    counters: int = 0
    """A digest of the scale, and of a framework's own counts of steps."""


@dataclass(frozen=True)
class FollowerAudit:
    """A rank's report on a variable with tensors shaped like a trained model's, or parameters updated by hand."""

    checksum: int
    changes: int
    is_sharded: bool
    is_trained: bool
    has_gradients: bool


@dataclass(frozen=True)
class RankAudit:
    """All that one rank reports to the supervisor after a fault. Each key means the same on every rank."""

    wrappers: Mapping[str, WrapperAudit] = field(default_factory=dict)
    trainings: Mapping[str, TrainingAudit] = field(default_factory=dict)
    followers: Mapping[str, FollowerAudit] = field(default_factory=dict)
    counters: Mapping[str, int] = field(default_factory=dict)
    """Variables such as the ``step`` of ``step += 1``."""
    has_run_backward: bool = False


# --- What it is told


@dataclass(frozen=True)
class WrapperReset:
    """What a rank must reset in a wrapper, so that all ranks issue the same collectives again."""

    rebuilds_buckets: bool = False
    syncs_buffers: bool = False
    leaves_join: bool = False
    step: int = 0
    """Where a decentralized model goes on, if it is not further."""


@dataclass(frozen=True)
class WrapperRepair:
    """The supervisor's order to a rank for one wrapped model: what to reset, and whether to clear gradients."""

    reset: WrapperReset | None
    clears_gradients: bool = False


@dataclass(frozen=True)
class StateCopy:
    """The supervisor's order to copy training state from one rank to others.

    The schedule and the scale always go, and the parameters and optimizer state of these ``parts``.
    """

    source: int
    targets: tuple[int, ...]
    parts: tuple[str, ...]
    updates: int
    """The source's."""


@dataclass(frozen=True)
class TrainingRepair:
    """The supervisor's order for one optimizer and what goes with it: state to copy, and how to end the cut step."""

    copies: tuple[StateCopy, ...]
    clears_gradients: bool
    steps_schedulers: bool
    accepts_spoilage: bool
    """No rank is sound, and the user is told so. Whatever they load must not count as spoilt."""


# --- For %ddp_copy


@dataclass(frozen=True)
class Holding:
    """A variable that holds a model, a parameter, an optimizer, a scheduler or a scaler."""

    outline: int
    """Where this is the same, one can be filled from the other."""
    needs: tuple[frozenset[str], ...]
    """For each thing that it trains, the variables that hold that."""
    is_unfilled: bool
    refusal: str
    """Why it cannot be copied."""
    hooks: Counter[str]
    """By the path of what they are on."""


@dataclass(frozen=True)
class Holdings:
    """The training objects that one rank has, from which the supervisor plans a ``%ddp_copy``."""

    missing: frozenset[str]
    """Of the names that were asked for."""
    training: Mapping[str, Holding]
    followers: tuple[str, ...]
    inside: tuple[str, ...]
    """The models whose own parameters are in other variables that were asked for, such as fastai's optimizer."""
