"""The records that pass between the supervisor and a client: a notebook, a script or a terminal.

A client sends a ``ClientRequest``. The supervisor sends a ``Reply`` to those that have an id, and each run's progress
to every client. Both ends have checked that they run the same nbddp, so the records need no version.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nbddp.errors import Detached
from nbddp.protocol import rank as p
from nbddp.protocol.host import Exited

if TYPE_CHECKING:
    from nbddp.launch.options import Options
    from nbddp.results.output import Output
    from nbddp.results.timing import Timing
    from nbddp.results.warnings import RunWarning


@dataclass(frozen=True)
class Surroundings:
    """The notebook's, as they are now. New ranks start in them."""

    folder: str
    executable: str
    path: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    is_elsewhere: bool = False
    """The notebook is on another machine than the supervisor."""


# --- Orders. Each makes a run.


@dataclass(frozen=True)
class Start:
    """Start the ranks, or start them afresh. Its result is a ``Layout``."""

    options: "Options"
    surroundings: Surroundings
    queue_timeout_s: float | None = None
    """Given for ranks that are only to be inspected. They form no group, and some may fail to start."""


@dataclass(frozen=True)
class Shutdown:
    """End the ranks, and then the supervisor. A ``Job`` that is running saves first."""


@dataclass(frozen=True)
class PushValues:
    """Give each rank its variables: all of them, or none."""

    work: Mapping[int, p.Stage]


@dataclass(frozen=True)
class PullValues:
    """Its result is a ``Payload`` from each of the run's ranks."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Copy:
    """``%ddp_copy``."""

    names: tuple[str, ...]
    source: int | None
    targets: tuple[int, ...] | None


@dataclass(frozen=True)
class Replace:
    """End these ranks, and start fresh ones."""

    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Inspect:
    """Hold the ranks for an ``InspectionStep`` at a time, until ``EndInspection``."""


Work = p.Execute | p.Call | p.Debug | p.MeasureMemory | PushValues | PullValues | Copy | Replace | Inspect
Order = Start | Shutdown | Work


@dataclass(frozen=True)
class Tracking:
    """Where else a run's metrics go."""

    tracker: Literal["tensorboard", "wandb", "mlflow"]
    place: str
    """A folder, a project or an experiment."""
    folder: str = ""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The notebook's folder and its settings for that tracker, as they were when the run began."""


@dataclass(frozen=True)
class RunHeader:
    """What a run is, apart from its order."""

    id: str
    """The client's choice, and random, so that no earlier connection's can be mistaken for it."""
    ranks: tuple[int, ...] = ()
    shown: tuple[int, ...] | None = None
    """The ranks whose output is wanted, if not all."""
    label: str = ""
    """How messages speak of it. Only a run of the user's code has one."""
    name: str | None = None
    trackings: tuple[Tracking, ...] = ()
    is_live: bool = False
    """It comes between two steps of the run in progress."""


# --- Requests


@dataclass(frozen=True)
class BeginRun:
    """Make a run. Its last ``RunProgress`` has the outcome, even if it is refused."""

    header: RunHeader
    order: Order


@dataclass(frozen=True)
class Attach:
    """A client's first request. Each run that is remembered comes as a ``Replay``, and then the reply: ``Welcome``."""

    drives: bool
    who: str
    pid: int | None
    """Its own, if it is on the supervisor's machine. Then it can take parcels, and gives its own this label."""
    options: "Options | None" = None
    """If they do not ask for the ranks that are running, it is refused."""


@dataclass(frozen=True)
class Detach:
    """The client is leaving, and a kept cluster goes on."""


@dataclass(frozen=True)
class StopRun:
    """One press of Stop."""

    run: str


class Question(NamedTuple):
    """A rank's ``input()``, or its debugger's prompt."""

    rank: int
    ask: p.Ask
    turn: int
    """How many times this rank has asked this in the run."""

    @property
    def prompt(self) -> str:
        return f"[{self.rank}] {self.ask.prompt}" if self.ask.debugger else self.ask.prompt


@dataclass(frozen=True)
class AnswerPrompt:
    """What the user typed. ``None`` is the end of input."""

    run: str
    question: Question
    text: str | None = field(repr=False)


@dataclass(frozen=True)
class Seen:
    """A notebook has shown how this run ended."""

    run: str


@dataclass(frozen=True)
class Configure:
    """Take these options on, if they ask for the ranks that are running. The reply is a ``Fit`` and a notice."""

    options: "Options"
    surroundings: Surroundings


Fit = Literal["same", "nothing to lose", "would lose variables"]


@dataclass(frozen=True)
class GetStatus:
    """The reply is a ``RankStatus`` for each rank, and a note on the hosts."""


@dataclass(frozen=True)
class GetLayout:
    """The reply is a ``Layout``, or ``None``. It comes at once, and so also shows that the supervisor is well."""


@dataclass(frozen=True)
class GetFirstToRaise:
    """The reply is the rank on which ``%ddp_debug`` opens by default."""


@dataclass(frozen=True)
class LookUpName:
    """For the editor. The reply is ``None`` if no rank answers within ``timeout_s``."""

    kind: p.LookUpKind
    code: str
    cursor: int
    detail: int
    timeout_s: float


@dataclass(frozen=True)
class CallRanks:
    """Give these ranks a call each. The reply is the task's id."""

    calls: Mapping[int, p.Call]


@dataclass(frozen=True)
class Collect:
    """The reply is ``Collected``, at the next news or after ``wait_s``."""

    task: int | None
    wait_s: float


@dataclass(frozen=True)
class InterruptCall:
    """Give up on the ranks that have not finished this task."""

    task: int


@dataclass(frozen=True)
class EndInspection:
    """Each rank is given its last call, and the cluster is left fit for the next cell."""

    clean_up: Mapping[int, p.Call]


InspectionStep = CallRanks | Collect | InterruptCall | EndInspection
DriversBody = (
    BeginRun
    | StopRun
    | AnswerPrompt
    | Seen
    | Configure
    | GetStatus
    | GetLayout
    | GetFirstToRaise
    | LookUpName
    | InspectionStep
)
Body = Attach | Detach | DriversBody


@dataclass(frozen=True)
class ClientRequest:
    """All that a client sends is one of these."""

    body: Body
    id: int = 0
    """Not 0 if a ``Reply`` is wanted."""


# --- What comes back


@dataclass(frozen=True)
class Layout:
    """The cluster as it was started."""

    options: "Options"
    world_size: int
    backend: str
    has_gpus: bool


@dataclass(frozen=True)
class Welcome:
    """The reply to ``Attach``."""

    layout: Layout | None
    """``None`` until the ranks have started."""
    starting: str | None = None
    """The run that is starting them."""
    current: str | None = None
    """The run in progress, or else the last one of the user's code."""
    is_unseen: bool = False
    """No notebook has shown the end of that run, or it is still in progress."""
    remark: str = ""
    is_lost: bool = False
    """The ranks have gone, as at Slurm's time limit. The remark says why."""


@dataclass(frozen=True)
class RankStatus:
    """A row of ``%ddp_status``."""

    rank: int
    host: str
    pid: int | None
    device: str
    backend: str
    state: str


@dataclass(frozen=True)
class RankFacts:
    """What an inspection is told of a rank."""

    host: str
    local_rank: int
    device: str
    backend: str
    has_started: bool
    exit: Exited | None
    silent_s: int
    """How long its host has been unreachable."""
    is_stuck: bool
    """In an earlier cell, which Stop could not end."""


@dataclass(frozen=True)
class Collected:
    """The reply to ``Collect``."""

    ranks: tuple[RankFacts, ...]
    results: Mapping[int, p.Finished]
    """Those that have come since the last."""


@dataclass(frozen=True)
class RunOutcome:
    """How a run ended."""

    value: Any = None
    error: BaseException | None = None
    may_log_on: bool = False
    """Ranks are still at its work, so further points may follow."""
    ends_supervisor: bool = False

    @property
    def has_failed(self) -> bool:
        """Stop is an ordinary way to end, and a run that was detached from has not ended at all."""
        return self.error is not None and not isinstance(self.error, KeyboardInterrupt | Detached)


@dataclass(frozen=True)
class Moment:
    """What is true of a run just now."""

    live_lines: tuple["Output", ...] = ()
    status: str = ""
    is_queued: bool = False
    """It waits for a scheduler."""
    vitals: Mapping[int, p.Vitals] = field(default_factory=dict)
    endings: Mapping[int, str] = field(default_factory=dict)
    """How each rank that is done ended, in a word."""
    question: Question | None = None
    warnings: tuple["RunWarning", ...] = ()
    timing: "Timing | None" = None

    def state_of(self, rank: int) -> str:
        waiting_in = self.vitals[rank].waiting_in if rank in self.vitals else ""
        return self.endings.get(rank) or (f"waiting in {waiting_in}" if waiting_in else "running")


@dataclass(frozen=True)
class RunProgress:
    """What has been added to a run since its last ``RunProgress``."""

    run: str
    moment: Moment
    outputs: tuple["Output", ...] = ()
    points: tuple[tuple[int, p.Charted], ...] = ()
    outcome: RunOutcome | None = None


@dataclass(frozen=True)
class Replay:
    """A run that this client did not begin, with all that it has brought so far. ``RunProgress`` goes on from there."""

    header: RunHeader
    world_size: int
    progress: RunProgress


@dataclass(frozen=True)
class Reply:
    """To the request with this id."""

    id: int
    value: Any = None
    error: BaseException | None = None


@dataclass(frozen=True)
class Dismissed:
    """The supervisor sends this client nothing more, and takes nothing from it."""

    reason: str
    has_ended: bool = False
    """The supervisor itself."""


@dataclass(frozen=True)
class Unreadable:
    """Only a ``BeginRun`` has parcels that could go missing, so the client's newest run never began."""

    reason: str


Event = RunProgress | Replay | Reply | Dismissed | Unreadable
