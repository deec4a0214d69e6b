"""The ranks as the supervisor knows them: how to reach each, what it last said, and what it has been given to do."""

import asyncio
import dataclasses
import itertools
import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from nbddp.launch.launcher import Launcher
from nbddp.protocol import client as c
from nbddp.protocol import host as m
from nbddp.protocol import rank as p
from nbddp.supervisor.clock import Changes
from nbddp.supervisor.runs.run import Run

_FAREWELL_S = 2.0
_MOST_UNSHOWN = 10_000
_log = logging.getLogger(__name__)


class Phase(Enum):
    """Where one incarnation of a rank is in its life. It only moves down this list."""

    STARTING = auto()
    READY = auto()
    """It hears commands, but is in no process group yet."""
    MEMBER = auto()
    DEAD = auto()
    """The user has yet to be told."""
    RETIRED = auto()
    """The user knows of its death, or has asked for it."""


@dataclasses.dataclass(eq=False)
class Rank:
    """One incarnation of a rank."""

    spec: p.RankSpec
    phase: Phase = Phase.STARTING
    info: p.RankInfo | None = None
    state: p.RankState = dataclasses.field(default_factory=p.RankState)
    epochs: Mapping[str, int] = dataclasses.field(default_factory=dict)
    answers: int = 0
    questions: int = 0
    located: m.Located | None = None
    exit: m.Exited | None = None
    handling: p.Failure | None = None
    """The user's error in whose handler it last issued a collective."""
    resumed: int = 0
    """The last of its parkings that has been ended."""

    def advance_to(self, phase: Phase) -> None:
        if phase.value > self.phase.value:
            _log.info("%s: %s", self.spec.name, phase.name)
            self.phase = phase

    @property
    def is_parked(self) -> bool:
        return self.state.parking > self.resumed

    @property
    def has_answered(self) -> bool:
        return self.answers >= self.questions


@dataclasses.dataclass(eq=False)
class Assignment:
    """One task that has been sent. Its results and its points come here, whatever has been sent since."""

    id: int
    run: Run
    ranks: dict[int, Rank]
    results: dict[int, p.Finished] = dataclasses.field(default_factory=dict)

    def busy(self) -> list[Rank]:
        return [rank for number, rank in self.ranks.items() if number not in self.results and rank.exit is None]


class Ranks:
    """It takes in the launcher's news as they come, on the loop, whether or not a run is in progress."""

    def __init__(self, launcher: Launcher, changes: Changes) -> None:
        self.launcher, self._changes = launcher, changes
        self._loop, launcher.on_news = asyncio.get_running_loop(), self._on_news
        self.log_pattern = ""
        self.answers: dict[tuple[int, type], Any] = {}
        """What each host has said during start-up, by kind."""
        self._lookups: dict[int, p.Found | None] = {}
        self._ids = itertools.count(1)
        self._open: dict[int, Assignment] = {}
        self._showing: Run | None = None
        self._unshown: deque[Callable[[Run], None]] = deque(maxlen=_MOST_UNSHOWN)
        self._by_name: dict[str, Rank] = {}
        self._groups_made = 0
        self.all: list[Rank] = []
        self.lost: m.Exited | None = None
        """Set when a process that the cluster cannot do without has ended."""
        self.lost_on = 0
        self.changes = 0
        """Counts the news that could change a diagnosis."""

    def note_folders(self, folders: Sequence[str]) -> None:
        folder = folders[0] if len(folders) == 1 else f"{os.path.dirname(folders[0])}/nbddp-*"
        self.log_pattern = f"{folder}/rank*.std*" + (" on the rank's host" if self.launcher.is_remote else "")

    def alive(self) -> list[Rank]:
        return [rank for rank in self.all if rank.exit is None]

    def states(self) -> dict[int, p.RankState]:
        return {rank.spec.rank: rank.state for rank in self.alive()}

    @property
    def are_reachable(self) -> bool:
        """The store is needed only to form groups."""
        return self.lost is None or self.lost.name == m.STORE

    def assignment_of(self, run: Run) -> Assignment | None:
        """One that ranks are still at."""
        return next((assignment for assignment in self._open.values() if assignment.run is run), None)

    def new_id(self) -> int:
        return next(self._ids)

    # --- Down to the ranks

    def ask(self, request: m.StartRank | m.Interrupt | m.Kill | m.Locate) -> None:
        _log.info("%s: %s", request.spec.name, type(request).__name__)
        self.launcher.ask(request.spec.node, request)

    def start(self, spec: p.RankSpec) -> None:
        rank = self._by_name[spec.name] = Rank(spec)
        self.all[spec.rank : spec.rank + 1] = [rank]
        self.ask(m.StartRank(spec))

    def replace(self, rank: Rank) -> None:
        del self._by_name[rank.spec.name]
        self.start(dataclasses.replace(rank.spec, incarnation=rank.spec.incarnation + 1))

    def send(self, ranks: Iterable[Rank], command: p.Command) -> None:
        names: dict[int, list[str]] = {}
        for rank in ranks:
            if rank.exit is None:
                names.setdefault(rank.spec.node, []).append(rank.spec.name)
        if isinstance(command, p.Stop | p.Halt | p.Seal | p.Release | p.Resume | p.Pause):
            _log.info("%.300s to %s", command, names)
        for node, own in names.items():
            self.launcher.ask(node, m.Deliver(own, command))

    def greet(self) -> bool:
        """Whether all have answered. A message to an engine that has not connected yet is lost, so ask again."""
        silent = [rank for rank in self.all if rank.info is None]
        self.send(silent, p.Hello())
        return not silent

    def assign(
        self,
        run: Run,
        work: Mapping[int, p.Work],
        settings: p.Settings | None = None,
        only_reads: bool = False,
        is_live: bool = False,
    ) -> Assignment:
        """Give each rank its work. A rank does its tasks in the order of their ids."""
        assignment = Assignment(next(self._ids), run, {number: self.all[number] for number in work})
        if assignment.busy():
            self._open[assignment.id] = assignment
        alike: dict[int, list[Rank]] = {}
        for number, own in work.items():
            alike.setdefault(id(own), []).append(self.all[number])
        epochs: Counter[str] = Counter()
        for other in self.all:
            epochs |= Counter(other.epochs)
        newcomers = {rank.spec.rank for rank in self.all if rank.state.is_newcomer}
        alone = frozenset(work if work.keys() <= newcomers and len(work) < len(self.all) else ())
        for ranks in alike.values():
            own = work[ranks[0].spec.rank]
            _log.info("run %s: task %d, %s on %d ranks", run.id, assignment.id, type(own).__name__, len(ranks))
            task = p.Task(
                assignment.id,
                own,
                len(work),
                settings or p.Settings(),
                self._groups_made,
                dict(epochs),
                alone,
                only_reads,
                frozenset(work if is_live else ()),
            )
            self.send(ranks, task)
        return assignment

    def question(self, ranks: Iterable[Rank], command: p.Probe | p.Hold | p.Halt | p.Seal | p.Pause) -> None:
        """Ask for fresh states. A rank that has not answered the last probe is not sent another."""
        asked = [r for r in ranks if r.info and (r.has_answered or command != p.Probe())]
        for rank in asked:
            rank.questions += 1
        self.send(asked, command)

    def reply(self, rank: int, answer: p.Answer) -> None:
        self.send([self.all[rank]], answer)

    async def look_up(self, asked: c.LookUpName) -> Any:
        """On the rank that has lived longest, and so has the most variables."""
        request = p.LookUp(next(self._ids), asked.kind, asked.code, asked.cursor, asked.detail)
        self._lookups[request.id] = None
        self.send(sorted(self.alive(), key=lambda rank: rank.spec.incarnation)[:1], request)
        await self.until(lambda: self._lookups[request.id], asked.timeout_s)
        found = self._lookups.pop(request.id)
        return found and found.value

    async def end_if_taken_away(self, suspected: bool) -> None:
        """If a scheduler is ending the hosts, give them back at once, and count the cluster as lost."""
        if self.launcher.is_remote and (cause := await asyncio.to_thread(self.launcher.ending, suspected)):
            self.lost = m.Exited(m.KEEPER, 1, "", f"{cause}.")
            await asyncio.to_thread(self.launcher.close)

    async def close(self, farewell: bool, keep_hosts: bool = False) -> None:
        """With ``farewell``, idle ranks first get a moment to close their files and run their exit handlers."""
        if farewell:
            self.send(self.all, p.Exit())
            await self.until(lambda: not self.alive(), _FAREWELL_S)
        self._take_in(0, m.Exited(m.KEEPER, 0, ""))  # for a run that is in progress
        if keep_hosts:
            for node in range(len(self.launcher.hosts)):
                self.launcher.ask(node, m.End())
        else:
            await asyncio.to_thread(self.launcher.close)

    # --- Up from the ranks

    async def news(self, timeout_s: float) -> None:
        await self._changes.next(timeout_s)

    async def until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        await self._changes.until(lambda: condition() or not self.are_reachable, timeout_s)
        return bool(condition())

    def show_in(self, run: Run) -> None:
        """From now on it takes the output of no task's, or of a run that has ended, and what has waited for a run."""
        self._showing = run
        while self._unshown:
            self._unshown.popleft()(run)

    def notify(self, text: str) -> None:
        self._show(lambda run: run.notify(text))

    def _show(self, add: Callable[[Run], None]) -> None:
        if self._showing and not self._showing.outcome:
            add(self._showing)
        else:
            self._unshown.append(add)

    def _on_news(self, node: int, news: m.News) -> None:
        """In the launcher's threads. It is their only way to the loop."""
        self._loop.call_soon_threadsafe(self._take_in, node, news)

    def _take_in(self, node: int, news: m.News) -> None:
        if isinstance(news, p.Batch):
            if rank := self._by_name.get(f"rank{news.rank}.{news.incarnation}"):
                for event in news.events:
                    self._take_event(rank, news.task, event)
            return
        _log.info("host %d: %s", node, news)
        match news:
            case m.Exited() if news.name in self._by_name:
                self._by_name[news.name].exit = news
                self._by_name[news.name].advance_to(Phase.DEAD)
                self._open = {task: own for task, own in self._open.items() if own.busy()}
                self.changes += 1
            case m.Exited() if self.are_reachable:
                self.lost, self.lost_on = news, node
            case m.Located() if news.name in self._by_name:
                self._by_name[news.name].located = news
            case m.Remark(text=text):
                self.notify(text)
            case _ if isinstance(news, m.Answer):
                self.answers[node, type(news)] = news
        self._changes.announce()

    def _take_event(self, rank: Rank, task: int, event: p.Event) -> None:
        match event:
            case p.Ready():
                rank.info = event.info
                rank.advance_to(Phase.READY)
            case p.Handling():
                rank.handling = event.failure
            case p.Found():
                if event.id in self._lookups:
                    self._lookups[event.id] = event
            case p.StateReport():
                self._take_state(rank, event.state)
                rank.answers += event.is_answer
            case p.Finished():
                self._take_state(rank, event.state)
                self._take_result(rank, event)
            case _:
                self._take_output(rank.spec.rank, self._open.get(task), event)
                return
        self._changes.announce()

    def _take_state(self, rank: Rank, state: p.RankState) -> None:
        if state.serial > rank.state.serial:
            rank.state = state
        self._groups_made = max(self._groups_made, state.groups_made)
        self.changes += 1

    def _take_result(self, rank: Rank, result: p.Finished) -> None:
        rank.epochs, rank.handling = result.epochs, None
        if failure := result.failure:
            _log.info("%s: task %d ended in %s (%s)", rank.spec.name, result.task, failure.name, failure.kind)
        if assignment := self._open.get(result.task):
            assignment.results[rank.spec.rank] = result
            if not assignment.busy():
                del self._open[result.task]

    def _take_output(self, number: int, assignment: Assignment | None, event: p.Event) -> None:
        """Points stay with their run even after its end. Text then goes to the next, whose cell can still show it."""
        if assignment and (not assignment.run.outcome or isinstance(event, p.Charted)):
            assignment.run.record(number, event)
        elif isinstance(event, p.Text | p.Display | p.Clear | p.Ask):
            self._show(lambda run: run.record(number, event))
