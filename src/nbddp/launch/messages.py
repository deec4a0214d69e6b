"""The records that pass between the notebook and a keeper, on the keeper's stdin and stdout."""

from dataclasses import dataclass

from nbddp.protocol import RankSpec

CONTROLLER, STORE = "controller", "store"


@dataclass(frozen=True)
class OpenStore:
    """Answered with ``StoreOpened`` or ``Refused``. Port 0 means any."""

    url: str


@dataclass(frozen=True)
class StartRank:
    spec: RankSpec


@dataclass(frozen=True)
class Interrupt:
    """Send SIGINT to a rank and its children, as a terminal would."""

    spec: RankSpec


@dataclass(frozen=True)
class Kill:
    spec: RankSpec


@dataclass(frozen=True)
class Locate:
    """Answered with ``Located``, without the rank's help."""

    spec: RankSpec


Request = OpenStore | StartRank | Interrupt | Kill | Locate


@dataclass(frozen=True)
class HostFacts:
    gpus: int
    backends: frozenset[str]


@dataclass(frozen=True)
class StoreOpened:
    url: str


@dataclass(frozen=True)
class Refused:
    reason: str


@dataclass(frozen=True)
class Started:
    name: str
    pid: int


@dataclass(frozen=True)
class Exited:
    name: str
    status: int
    """The exit code, or minus the signal."""
    last_output: str


@dataclass(frozen=True)
class Located:
    name: str
    suspended: bool
    stack: str


Notice = HostFacts | StoreOpened | Refused | Started | Exited | Located
