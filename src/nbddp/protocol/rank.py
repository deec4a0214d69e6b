"""The records that pass between the supervisor and a rank.

Commands go down to a rank, and events come back up. Both ends run the same nbddp, and
nothing here is stored, so the records need no version.
"""

import signal
import socket
import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nbddp.audits import TrainingRepair, WrapperRepair
from nbddp.features import Moved
from nbddp.protocol.evidence import Code, Evidence, NanReport
from nbddp.protocol.timing import StepTimes

# --- Starting a rank

STACK_SIGNAL = getattr(signal, "SIGURG", 0)
"""Makes a rank write its stack to a file, even while C code holds the GIL. Nobody else uses this signal."""
RUN_STARTS = struct.Struct("qq")
"""A rank's file ``starts``: where in its stdout and its stderr the latest run began."""


def loopback_interface() -> str:
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


@dataclass(frozen=True)
class RankSpec:
    """All that a new rank must know."""

    rank: int
    world_size: int
    device: str
    backend: str
    store_url: str
    threads: int
    folder: str
    recovery: bool
    env: Mapping[str, str]
    incarnation: int = 0
    """How many times this rank has been replaced."""
    without: Moved = field(default_factory=dict)
    node: int = 0
    """Its host's place among the hosts."""
    is_remote: bool = False

    @property
    def name(self) -> str:
        return f"rank{self.rank}.{self.incarnation}"

    def log_path(self, stream: str) -> str:
        return f"{self.folder}/{self.name}.{stream}"


@dataclass(frozen=True)
class RankInfo:
    """What a rank says of itself once it has started."""

    rank: int
    host: str
    pid: int
    device: str
    backend: str


# --- What a rank has issued. Some of these are made for every collective, hence the tuples.

ANY_SOURCE = -1
NO_DEADLINE_S = 3650 * 86400.0
IN_BACKWARD = "\n      in its backward pass"
"""Ends the site of an operation that a library issued on autograd's own thread."""


OnStream = Literal["", "blocks", "starts", "awaits"]
"""What an operation of NCCL's, which returned at once, does when the GPU's queue gets to it.

A synchronous one ``blocks`` all that is queued behind it. An asynchronous one only ``starts``, and is listed once more
where a ``wait()`` ``awaits`` it.
"""


class Channel(NamedTuple):
    """A sequence of operations in which every member must take part, in the same order."""

    kind: Literal["collective", "message", "formation"]
    group: str
    members: Sequence[int]
    """Global ranks. For messages: the sender, which may be ``ANY_SOURCE``, and the receiver."""
    tag: int = 0


class Op(NamedTuple):
    """One operation that a rank issued."""

    channel: Channel
    number: int
    """Its place in the channel, from 1."""
    name: str
    signature: str
    """What every member must agree on."""
    root: int | None = None
    site: str = ""
    """The line of the user's code that issued it, and under that the library's, if it came from one."""
    on_stream: OnStream = ""


class Tally(NamedTuple):
    """How far a rank has come in one channel."""

    issued: int
    digest: int
    """A checksum of all the signatures so far."""


@dataclass(frozen=True)
class GroupSpec:
    """All that is needed to form a process group again."""

    name: str
    members: Sequence[int]
    backend: str
    timeout_s: float


@dataclass(frozen=True)
class RankState:
    """A snapshot of one rank's part in the process groups."""

    serial: int = 0
    """Snapshots come from several threads, so they may arrive out of order."""
    tallies: Mapping[Channel, Tally] = field(default_factory=dict)
    recent: tuple[Op, ...] = ()
    """This run's latest operations, oldest first."""
    waiting: Op | None = None
    """The operation that the rank certainly cannot get past until it completes."""
    site: str = ""
    """The line of the user's code that the rank is at."""
    failed_groups: frozenset[str] = frozenset()
    """Groups in which an operation raised, or that were cut."""
    threaded_groups: frozenset[str] = frozenset()
    """Groups whose latest operation came from a live thread of the user's, which may outlast the cell."""
    groups_made: int = 0
    interrupted: bool = False
    """Stop has reached the user's code."""
    spoiled: bool = False
    """In this run its GPU has gone on, or is about to, from a collective that was aborted."""
    timeouts_s: Mapping[str, float] = field(default_factory=dict)
    """Of the NCCL groups that the user gave one."""
    parking: int = 0
    """While its handler of Stop waits for ``Resume``: how many times it has done so."""
    is_newcomer: bool = False
    """It has taken a dead rank's place, and has not wrapped or trained a model along with the other ranks since."""
    is_empty: bool = False
    """Nor has one been copied to it."""
    job: Literal["", "running", "ending"] = ""
    """Of a ``Job``. One that is ending has had a signal and is about to save, unless Stop comes on top."""
    steps: int = 0
    """That it has taken in this run."""
    step_s: float = 0.0
    paused_for: int = 0
    """The id of the ``Pause`` at which it stands."""


# --- Work for a rank's main thread

LARGE_BYTES = 50_000_000
"""A transfer of this size shows its progress."""


@dataclass(frozen=True)
class Payload:
    """Pickled values. Large buffers travel beside the pickle, uncopied."""

    data: bytes | memoryview
    buffers: tuple[Any, ...] = ()
    parcel: str = ""
    """A file that holds it, for as long as this object lasts."""

    @property
    def nbytes(self) -> int:
        return len(self.data) + sum(memoryview(buffer).nbytes for buffer in self.buffers)


@dataclass(frozen=True)
class Autoreload:
    """How ``%autoreload`` and ``%aimport`` are set."""

    is_on: bool
    takes_all: bool
    adds_names: bool
    marked: frozenset[str]
    skipped: frozenset[str]


@dataclass(frozen=True)
class Habits:
    """The ways of the notebook that a cell comes from."""

    autoreload: Autoreload | None = None
    is_auto: bool = False
    is_command: bool = False
    """The cell is a shell command, which this rank runs for its whole host."""


@dataclass(frozen=True)
class Execute:
    """Run a cell. ``first_line`` is the editor's number for the first line of ``code``."""

    code: str
    cell_number: int
    first_line: int = 1
    watch: tuple[str, ...] = ()
    stop_on_nan: bool = False
    outdated: frozenset[str] = frozenset()
    """Variables that the notebook has changed since it pushed them."""
    habits: Habits = Habits()


@dataclass(frozen=True)
class Call:
    """Call the ``function`` in the payload, with its ``args`` and ``kwargs``."""

    payload: Payload


@dataclass(frozen=True)
class Stage:
    """Unpickle variables, but leave the namespace alone until every rank has managed to."""

    payload: Payload
    as_weights: bool = False
    """Each is to be loaded into the model that has its name."""
    names: tuple[str, ...] = ()
    """Of the variables, so that a live push finds those of the running loop."""


@dataclass(frozen=True)
class Commit:
    """Its result is ``Committed``."""

    keep: bool


@dataclass(frozen=True)
class Committed:
    """What a ``Commit`` has changed."""

    models: tuple[str, ...] = ()
    """The keys of the wrappers that have arrived from another rank."""
    displaced: tuple[str, ...] = ()
    """Variables that held a model, optimizer or scheduler in training, and now hold a copy that is not."""


@dataclass(frozen=True)
class Fetch:
    """Pickle these variables or expressions. Its result is a ``Payload``."""

    names: tuple[str, ...]
    for_rank: bool = False
    """They go to another rank, so wrappers and devices are kept."""
    together: bool = False
    """All ranks have this work, so shards can be gathered. Without it, the result for shards is ``None``."""
    keep: bool = True
    in_place: tuple[str, ...] = ()
    """The other rank has its own of these, and what refers to them must arrive referring to those."""


@dataclass(frozen=True)
class MeasureMemory:
    """Its result is a ``RankMemory``."""


class Holder(NamedTuple):
    """A variable, and the memory that it holds and that no variable before it does."""

    name: str
    device_bytes: int
    host_bytes: int
    """Of a rank on a GPU."""
    graphs: int
    """How many of its tensors keep a graph alive."""
    graph_bytes: int
    is_partial: bool
    """It has too many objects to look at them all."""


@dataclass(frozen=True)
class RankMemory:
    """An item of ``cluster.memory()``."""

    device: str
    largest: tuple[Holder, ...]
    with_graphs: tuple[Holder, ...]
    by_role: Mapping[str, int]
    resident_bytes: int
    allocated_bytes: int | None
    reserved_bytes: int | None


@dataclass(frozen=True)
class Debug:
    """A post-mortem of the last error."""


@dataclass(frozen=True)
class Join:
    """Form the first process group."""


@dataclass(frozen=True)
class ListGroups:
    """Its result is a ``GroupSpec`` for each group that the rank is in."""


@dataclass(frozen=True)
class Reform:
    """Its result is how many CUDA graphs had to be dropped."""

    generation: int
    groups: tuple[GroupSpec, ...]
    forget: frozenset[str]
    """Groups that never came to be on all their members."""


@dataclass(frozen=True)
class Audit:
    """Its result is a ``RankAudit``."""

    run: int
    examined: frozenset[str] = frozenset()
    """Of other trainings than these, it only says which were active."""
    with_followers: bool = False
    released: frozenset[int] = frozenset()
    """The ranks whose error came from a cut. A rank cannot tell, as a peer's cut may reach it before its own."""


@dataclass(frozen=True)
class Repair:
    """Carry out the plan that was made from the audits."""

    run: int | None = None
    """Ranks that had no part in it keep all their state."""
    wrappers: Mapping[str, WrapperRepair] = field(default_factory=dict)
    trainings: Mapping[str, TrainingRepair] = field(default_factory=dict)


@dataclass(frozen=True)
class ListHoldings:
    """Its result is ``Holdings``."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Fill:
    """Give the targets' own objects of these names the state of the source's."""

    names: tuple[str, ...]
    source: int
    targets: tuple[int, ...]


@dataclass(frozen=True)
class ListTrained:
    """Its result is the names under which ``Save`` would store this rank's models and optimizers."""


@dataclass(frozen=True)
class Save:
    """Write a checkpoint of all that this rank has trained into ``folder``, with a copy of its logs."""

    folder: str
    file: str | None
    """``None`` if there is nothing but the logs."""
    together: bool
    """All ranks have this work, and the same objects."""


UserWork = Execute | Call | Stage | Fetch | MeasureMemory | Debug | ListTrained | Save
OwnWork = Commit | Join | ListGroups | Reform | Audit | Repair | ListHoldings | Fill
Work = UserWork | OwnWork


# --- Commands


@dataclass(frozen=True)
class Settings:
    """How a task of the user's is to be watched."""

    check_collectives: bool = False
    run_ahead: bool = False
    checks: frozenset[Code] = frozenset()
    """The warnings for which the rank gathers evidence."""


@dataclass(frozen=True)
class Task:
    """Work for the main thread. Answered with ``Finished``."""

    id: int
    work: Work
    ranks: int
    """How many ranks have this task."""
    settings: Settings
    groups_made: int
    epochs: dict[str, int]
    """Like ``groups_made``, the highest count on any rank, for the others to catch up with."""
    alone: frozenset[int] = frozenset()
    """The ranks that have this task, if all of them are newcomers and some others are not."""
    only_reads: bool = False
    """It comes between a fault and the recovery, and must leave the rank's evidence for that as it is."""
    live: frozenset[int] = frozenset()
    """The ranks that have this task, if it is for the ``Pause`` at which they stand."""


@dataclass(frozen=True)
class Hello:
    """Answered with ``Ready``."""


@dataclass(frozen=True)
class Probe:
    """Answered with ``StateReport``."""


@dataclass(frozen=True)
class Hold:
    """Issue no further collective until ``Stop`` comes. Answered with ``StateReport``."""

    task: int


@dataclass(frozen=True)
class Stop:
    """Catch up with ``issued``, then stop at the next collective, or anywhere once ``grace_s`` has passed."""

    task: int
    issued: Mapping[Channel, int]
    grace_s: float
    parks: bool = False
    """The first collective of the user's clean-up then waits for ``Resume``."""


@dataclass(frozen=True)
class Halt:
    """``--stop-on-nan`` has stopped another rank, in this one of its backward ``passes``. Make no update from there."""

    task: int
    passes: int


@dataclass(frozen=True)
class Resume:
    """The groups and the models are sound again, so a handler of Stop can go on."""


@dataclass(frozen=True)
class Pause:
    """Stop between two steps, once so many are done, and take live tasks. Answered with ``StateReport``.

    Another with the same id moves the step on.
    """

    id: int
    step: int


@dataclass(frozen=True)
class Proceed:
    """The pause is over. A live task that is still at work is interrupted."""


@dataclass(frozen=True)
class Seal:
    """On NCCL, before ``Release``: start nothing more in these groups. Answered with ``StateReport``.

    A rank whose GPU does not finish its queue within ``drain_s`` is spoiled. So, at once, is one that has issued
    more collectives than the ``final_counts`` of those that can complete.
    """

    groups: frozenset[str] | None
    final_counts: Mapping[Channel, int]
    drain_s: float


@dataclass(frozen=True)
class Release:
    """Cut these groups, so that whoever waits in them raises. ``None`` means every group."""

    groups: frozenset[str] | None
    unsealed: frozenset[int] = frozenset()
    """Ranks that did not answer ``Seal`` in time. An abort elsewhere may reach their GPU first, so they are spoiled."""


@dataclass(frozen=True)
class Exit:
    """End the process once it is idle, and run its exit handlers."""


@dataclass(frozen=True)
class Answer:
    """To the ``Ask`` of this number."""

    number: int
    text: str | None
    """``None`` is the end of input."""


LookUpKind = Literal["complete", "inspect", "exists", "folder", "variable"]


@dataclass(frozen=True)
class LookUp:
    """Answered with ``Found``, unless an earlier one is still at work."""

    id: int
    kind: LookUpKind
    code: str
    cursor: int = 0
    detail: int = 0


Command = Task | Hello | Probe | Hold | Stop | Halt | Resume | Pause | Proceed | Seal | Release | Exit | Answer | LookUp


# --- Events


@dataclass(frozen=True)
class Ready:
    """The rank hears commands."""

    info: RankInfo


@dataclass(frozen=True)
class Text:
    """What was written to stdout or stderr, or a notice of ours: stderr in a terminal, but not red in a notebook."""

    stream: Literal["stdout", "stderr", "notice"]
    text: str
    skipped_bytes: int = 0
    """How much came before ``text`` that was too much to send."""


@dataclass(frozen=True)
class Display:
    """A rich output, in plain JSON types."""

    data: Mapping[str, Any]
    metadata: Mapping[str, Any]
    display_id: str | None = None
    update: bool = False


@dataclass(frozen=True)
class Clear:
    """IPython's ``clear_output``."""

    wait: bool


@dataclass(frozen=True)
class Ask:
    """The rank waits in ``input()`` or in a debugger, for an ``Answer``."""

    number: int
    prompt: str
    password: bool
    debugger: bool


@dataclass(frozen=True)
class Found:
    """The answer to the ``LookUp`` with this id."""

    id: int
    value: Any


@dataclass(frozen=True)
class Activity:
    """What a large transfer is doing."""

    text: str


@dataclass(frozen=True)
class Vitals:
    """A rank's readings, for the dashboard's strip."""

    waiting_in: str
    memory_bytes: int
    gpu_bytes: int | None
    gpu_percent: int | None


@dataclass(frozen=True)
class Redrawn:
    """A ``Job`` logs a mean over the ranks from its first step again, and trains on after ``step``."""

    folder: str
    step: int

    def own(self, name: str) -> str:
        """The name under which each rank sends its own value of that mean. No user's name begins so."""
        return f"\0{self.folder}\0{name}"


def mean_of(name: str) -> str | None:
    """The metric that this is a rank's own value of, if it is one."""
    return name.rpartition("\0")[2] if name.startswith("\0") else None


@dataclass(frozen=True)
class Points:
    """What a rank has logged since its last batch. With thousands of names, an object for each would be too slow."""

    counts: Mapping[str, int]
    """How many of the steps and values belong to each name, in their order."""
    steps: "array[int]"
    values: "array[float]"
    time_s: float
    """When the last of them was collected, on the rank's monotonic clock."""
    afresh: Mapping[str, Redrawn] = field(default_factory=dict)
    """Names whose earlier points in this run are to be dropped."""
    numbered: frozenset[str] = frozenset()
    """Names whose steps were given, and not counted from 0."""

    def parts(self) -> Iterator[tuple[str, slice]]:
        end = 0
        for name, count in self.counts.items():
            yield name, slice(end, end := end + count)


@dataclass(frozen=True)
class Block:
    """A tensor, flattened and cut into stretches of ``width`` elements. One that holds a NaN has that for both."""

    shape: tuple[int, ...]
    width: int
    least: tuple[float, ...]
    greatest: tuple[float, ...]


GatheredValue = float | tuple[float, ...] | Block | str


@dataclass(frozen=True)
class Gathered:
    """This rank's latest contribution to a named ``all_gather``."""

    name: str
    calls: int
    value: GatheredValue


@dataclass(frozen=True)
class Trained:
    """The run trains a model that this rank knows by this random word, in every run."""

    model: str


@dataclass(frozen=True)
class Mark:
    """A live run came after this step of this metric. With no name: after the latest step of each. No rank sends it."""

    name: str | None = None
    step: int = 0


Charted = Points | Gathered | Trained | Mark


@dataclass(frozen=True)
class StateReport:
    """Sent when asked for, and when the rank stalls in a collective."""

    state: RankState
    is_answer: bool = False


class Missing(NamedTuple):
    """Something that an error says is not there, and that the notebook may have."""

    kind: Literal["module", "file", "variable"]
    name: str
    folder: str
    """Where the rank works."""


@dataclass(frozen=True)
class Failure:
    """How a task ended, if not well."""

    kind: Literal["error", "refusal", "interrupt", "group"]
    """``refusal`` is ours, with no traceback. ``group`` means that a collective failed, usually through a peer."""
    name: str
    message: str
    traceback: str = ""
    site: str = ""
    ruined_device: bool = False
    missing_name: str | None = None
    """Of a ``NameError``."""
    missing: tuple[Missing, ...] = ()
    is_guess: bool = False
    """Only its words say that it comes from a group. It does so only if a group has really been broken."""
    handled: "Failure | None" = None
    """The user's own error, if this one came in its handler or in a ``finally``."""
    unsound: str = ""
    """An object of torch's that the failure has left in mid-step, and that cannot be reset."""
    nan: NanReport | None = None
    """If ``--stop-on-nan`` raised it."""
    holders: str = ""
    """If it ran out of memory: the variables that held most."""


@dataclass(frozen=True)
class Handling:
    """The rank is issuing collectives from the handler of this error, and may die of them. ``None`` if no more."""

    failure: Failure | None


@dataclass(frozen=True)
class Finished:
    """The end of a task on one rank. It comes after all of that task's output and points."""

    task: int
    state: RankState
    failure: Failure | None = None
    value: Any = None
    epochs: Mapping[str, int] = field(default_factory=dict)


Event = (
    Ready | Text | Display | Clear | Ask | Found | Activity | Vitals | Points | Gathered | StateReport | Handling
) | (Finished | Evidence | StepTimes | Trained)


@dataclass(frozen=True)
class Batch:
    """All that a rank sends is one of these."""

    rank: int
    incarnation: int
    task: int
    """The one that the rank was at, or had last been at."""
    events: tuple[Event, ...]
