"""What a check asks of a rank, and what the rank answers. In place of any answer it may give a ``Fault``."""

from collections.abc import Mapping
from dataclasses import dataclass

from nbddp.health import reference
from nbddp.health.findings import Fault, LinkSpeed
from nbddp.health.reference import Pass, Product, ReferenceNetwork


@dataclass(frozen=True)
class Describe:
    """Asks a rank which device it has. Answered with ``Description``."""


@dataclass(frozen=True)
class Description:
    """A rank's answer to ``Describe``: which device it has."""

    model: str
    uuid: str | None
    visible_gpus: int
    has_cpu_build: bool
    """The host has a GPU driver, which this build of torch cannot use."""


@dataclass(frozen=True)
class Compute:
    """Asks a rank to solve the reference problems. Answered with the error in each precision."""

    seed: int
    products: tuple[Product, ...]
    network: ReferenceNetwork
    expected: Pass

    @classmethod
    def of(cls, seed: int) -> "Compute":
        return cls(seed, reference.products(seed), *reference.forward_and_backward(seed))


@dataclass(frozen=True)
class FillMemory:
    """Asks a rank to test its device's free memory. Answered with the number of bytes that were tested."""

    share_of_free: float


@dataclass(frozen=True)
class TimeForward:
    """Asks a rank to time the forward pass. Answered with ``Throughput``."""

    window_s: float


@dataclass(frozen=True)
class Throughput:
    """A rank's answer to ``TimeForward``: how fast its device computes."""

    flop_per_s: float
    counters: Mapping[str, int]
    """Read while the GPU is still hot."""


Address = tuple[str, int]


@dataclass(frozen=True)
class OpenProbeStore:
    """Asks a rank to open a store, at which the members of a ``Meeting`` find each other.

    Answered with an ``Address``. The cluster's own store is on one host, which a cut link would hide from others.
    """


@dataclass(frozen=True)
class CloseProbeStore:
    """Asks a rank to close the store that ``OpenProbeStore`` made."""


@dataclass(frozen=True)
class Knock:
    """Asks a rank to connect to some addresses. Answered with the reason for each that takes no connection."""

    addresses: tuple[Address, ...]


@dataclass(frozen=True)
class Meeting:
    """A process group that exists for one request."""

    name: str
    members: tuple[int, ...]
    backend: str
    store: Address
    timeout_s: float


@dataclass(frozen=True)
class Communicate:
    """Asks a rank to test communication with the other members of a ``Meeting``.

    Answered with ``Talk``. The collectives and DDP are checked if there is a ``training``.
    """

    meeting: Meeting
    training: tuple[ReferenceNetwork, tuple[Pass, ...]] | None
    timing_window_s: float | None


@dataclass(frozen=True)
class Talk:
    """A rank's answer to ``Communicate``: the fault that it met, or the speed that it measured."""

    fault: Fault | None = None
    """One that may lie with any member, or between them."""
    speed: LinkSpeed | None = None
    starved_share: float = 0.0
    """How long the rank's threads waited for a core, as a share of the time that the timing took."""


Request = Describe | Compute | FillMemory | TimeForward | OpenProbeStore | CloseProbeStore | Knock | Communicate
