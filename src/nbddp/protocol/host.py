"""The records that pass between the supervisor and a host: its keeper, and on another machine its agent."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field

from nbddp.features import Moved
from nbddp.protocol.rank import Batch, Command, RankSpec

CONTROLLER, STORE, KEEPER = "controller", "store", "keeper"
LOOPBACK = "127.0.0.1"

# --- To a keeper


@dataclass(frozen=True)
class OpenStore:
    """Answered with ``StoreOpened`` or ``Refused``. Port 0 means any."""

    url: str


@dataclass(frozen=True)
class StartRank:
    """Answered with ``Started``, or with ``Exited`` if it cannot be."""

    spec: RankSpec


@dataclass(frozen=True)
class Interrupt:
    """Send SIGINT to a rank and its children, as a terminal would."""

    spec: RankSpec


@dataclass(frozen=True)
class Kill:
    """End a rank and all that it has started."""

    spec: RankSpec


@dataclass(frozen=True)
class Locate:
    """Answered with ``Located``, without the rank's help."""

    spec: RankSpec


@dataclass(frozen=True)
class Relay:
    """Pass a scheduler's signal on to the ranks."""

    signal: int


KeeperRequest = OpenStore | StartRank | Interrupt | Kill | Locate | Relay

# --- To whoever holds the keeper


@dataclass(frozen=True)
class Begin:
    """Start a keeper. Answered with ``Begun``, then ``Machine``, ``Connected`` and ``HostFacts``."""

    nprocs: int
    threads: int | None
    recovery: bool


@dataclass(frozen=True)
class End:
    """End the keeper and all its children. The host stays ours."""


@dataclass(frozen=True)
class Deliver:
    """Pass a command on to the ranks of these names."""

    names: list[str]
    command: Command


HostRequest = KeeperRequest | Begin | End | Deliver

# --- To an agent


@dataclass(frozen=True)
class Adopt:
    """Take on the notebook's surroundings, as far as this host has them."""

    folder: str
    executable: str
    path: tuple[str, ...]
    defaults: Mapping[str, str]
    """Environment variables that the host's own take precedence over."""
    changes: Mapping[str, str | None]
    """Those that the user has set or removed since the hosts were started."""
    is_same_host: bool = False


@dataclass(frozen=True)
class Listen:
    """Answered with ``Listening`` or ``Refused``."""

    interface: str | None


@dataclass(frozen=True)
class Reach:
    """Answered with ``Reached``."""

    peers: Mapping[int, "Listening"]


@dataclass(frozen=True)
class Leave:
    """End the keeper, and then the agent."""


Request = HostRequest | Adopt | Listen | Reach | Leave

# --- Back to the supervisor


@dataclass(frozen=True)
class Begun:
    """What came before this was an earlier keeper's."""


@dataclass(frozen=True)
class Machine:
    """What is known of a host without torch."""

    cores: int
    env: Mapping[str, str]
    """Only the variables that bear on placement."""
    most_ranks: int
    limited_by: str
    free_port: int
    folder: str = ""


@dataclass(frozen=True)
class Connected:
    """The controller is up, and commands can be delivered."""


@dataclass(frozen=True)
class HostFacts:
    """What torch finds on a host."""

    gpus: int
    backends: frozenset[str]
    is_rocm: bool = False
    moved: Moved = field(default_factory=dict)


@dataclass(frozen=True)
class Listening:
    """Where the other hosts can try to reach this one."""

    interfaces: Mapping[str, str]
    """By address, the likeliest first."""
    port: int
    token: bytes = field(repr=False)


@dataclass(frozen=True)
class Reached:
    """How the attempts to reach the other hosts went."""

    failures: Mapping[int, Mapping[str, str]]
    """For each peer, the addresses that did not work, and why."""


@dataclass(frozen=True)
class StoreOpened:
    """The URL has the port that was chosen."""

    url: str


@dataclass(frozen=True)
class Refused:
    """The host cannot do what it was asked."""

    reason: str


@dataclass(frozen=True)
class Started:
    """One of the keeper's children has a process."""

    name: str
    pid: int


@dataclass(frozen=True)
class Exited:
    """One of the keeper's children has ended, or the keeper itself."""

    name: str
    status: int
    """The exit code, or minus the signal."""
    last_output: str
    cause: str = ""
    """Where it went with its host or its allocation: the whole story, in place of ``status``."""
    advice: str = ""
    """The launcher's, on such an end."""

    @property
    def signal_name(self) -> str:
        return next((known.name for known in signal.Signals if known == -self.status), f"signal {-self.status}")

    @property
    def ending(self) -> str:
        return f"exited with code {self.status}" if self.status >= 0 else f"was killed by {self.signal_name}"


@dataclass(frozen=True)
class Located:
    """Where a rank is, as seen from outside."""

    name: str
    suspended: bool
    stack: str


@dataclass(frozen=True)
class Signalled:
    """An agent has had one of a scheduler's signals."""

    signal: int


@dataclass(frozen=True)
class Remark:
    """Something to tell the user, in this run or the next."""

    text: str


Answer = Machine | Connected | HostFacts | Listening | Reached | StoreOpened | Refused
Notice = Answer | Begun | Started | Exited | Located | Signalled | Remark
News = Notice | Batch
