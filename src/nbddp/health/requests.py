"""What a check asks of a rank, and what the rank answers. In place of any answer it may give a ``Fault``."""

from collections.abc import Mapping
from dataclasses import dataclass

from nbddp.health.findings import Fault, LinkSpeed
from nbddp.health.reference import Pass, Product, ReferenceNetwork


@dataclass(frozen=True)
class Describe:
    """Answered with ``Description``."""


@dataclass(frozen=True)
class Description:
    model: str
    uuid: str | None
    visible_gpus: int | None
    """``None`` if torch cannot be expected to see any: it is a CPU build, or the host has no GPU driver."""


@dataclass(frozen=True)
class Compute:
    """Answered with the error in each precision."""

    product: Product
    network: ReferenceNetwork
    expected: Pass


@dataclass(frozen=True)
class FillMemory:
    """Answered with the number of bytes that were tested."""

    share_of_free: float


@dataclass(frozen=True)
class TimeForward:
    """Answered with ``Throughput``."""

    window_s: float


@dataclass(frozen=True)
class Throughput:
    flop_per_s: float
    counters: Mapping[str, int]
    """Read while the GPU is still hot."""


Address = tuple[str, int]


@dataclass(frozen=True)
class OpenStore:
    """Answered with an ``Address``. The cluster's own store is on one host, which a cut link would hide from others."""


@dataclass(frozen=True)
class CloseStore:
    pass


@dataclass(frozen=True)
class Knock:
    """Answered with the reason for each address that takes no connection."""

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
    """Answered with ``Talk``. The collectives and DDP are checked if there is a ``training``."""

    meeting: Meeting
    training: tuple[ReferenceNetwork, tuple[Pass, ...]] | None
    timing_window_s: float | None


@dataclass(frozen=True)
class Talk:
    fault: Fault | None = None
    """One that may lie with any member, or between them."""
    speed: LinkSpeed | None = None
    starved_share: float = 0.0
    """How long the rank's threads waited for a core, as a share of the time that the timing took."""


Request = Describe | Compute | FillMemory | TimeForward | OpenStore | CloseStore | Knock | Communicate


def perform(request: Request, rank: int, device: str) -> object:
    """Runs on the rank. The notebook must be able to name it without importing torch."""
    from nbddp.health.probes.dispatch import answer

    return answer(request, rank, device)
