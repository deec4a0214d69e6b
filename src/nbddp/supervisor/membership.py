"""The cluster's processes as the notebook sees them: how to reach each, and what it last said."""

import contextlib
import dataclasses
import itertools
import os
import queue
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from nbddp.launch.launcher import Launcher
from nbddp.protocol import host as m
from nbddp.protocol import rank as p
from nbddp.supervisor.runs.run import Run

_FAREWELL_S = 2.0
_LOOKUP_S = 1.0
_LONGEST_PUMP_S = 0.02


@dataclasses.dataclass(eq=False)
class Rank:
    """One incarnation of a rank."""

    spec: p.RankSpec
    info: p.RankInfo | None = None
    state: p.RankState = dataclasses.field(default_factory=p.RankState)
    finished: p.Finished | None = None
    epochs: Mapping[str, int] = dataclasses.field(default_factory=dict)
    answers: int = 0
    questions: int = 0
    located: m.Located | None = None
    exit: m.Exited | None = None
    in_group: bool = False
    handling: p.Failure | None = None
    """The user's error in whose handler it last issued a collective."""
    resumed: int = 0
    """The last of its parkings that has been ended."""

    @property
    def is_parked(self) -> bool:
        return self.state.parking > self.resumed

    def has_finished(self, task: int) -> bool:
        return self.finished is not None and self.finished.task == task

    @property
    def has_answered(self) -> bool:
        return self.answers >= self.questions


class Ranks:
    """Only the thread that drives the current run may call this, but for ``wake``, ``reply`` and ``look_up``."""

    def __init__(self, launcher: Launcher) -> None:
        self._events: queue.SimpleQueue[tuple[int, m.News | None]] = queue.SimpleQueue()
        self.launcher, launcher.on_news = launcher, self._on_news
        self.log_pattern = ""
        self.answers: dict[tuple[int, type], Any] = {}
        """What each host has said during start-up, by kind."""
        self._lookups: dict[int, Future[Any]] = {}
        self._lookup_ids = itertools.count()
        self._remarks: list[str] = []
        self._unshown: list[tuple[int, p.Event]] = []
        self._by_name: dict[str, Rank] = {}
        self._tasks = self._groups_made = 0
        self.all: list[Rank] = []
        self.lost: m.Exited | None = None
        """Set when a process that the cluster cannot do without has ended."""
        self.lost_on = 0
        self.changes = 0
        """Counts the news that could change a diagnosis."""

    def note_folders(self, folders: Sequence[str]) -> None:
        folder = folders[0] if len(folders) == 1 else f"{os.path.dirname(folders[0])}/nbddp-*"
        self.log_pattern = f"{folder}/rank*.std*" + " on the rank's host" * self.launcher.is_remote

    def ask(self, request: m.StartRank | m.Interrupt | m.Kill | m.Locate) -> None:
        self.launcher.ask(request.spec.node, request)

    def start(self, spec: p.RankSpec) -> None:
        rank = self._by_name[spec.name] = Rank(spec)
        self.all[spec.rank : spec.rank + 1] = [rank]
        self.ask(m.StartRank(spec))

    def replace(self, rank: Rank) -> None:
        del self._by_name[rank.spec.name]
        self.start(dataclasses.replace(rank.spec, incarnation=rank.spec.incarnation + 1))

    def alive(self) -> list[Rank]:
        return [rank for rank in self.all if rank.exit is None]

    def states(self) -> dict[int, p.RankState]:
        return {rank.spec.rank: rank.state for rank in self.alive()}

    def send(self, ranks: Iterable[Rank], command: p.Command) -> None:
        names: dict[int, list[str]] = {}
        for rank in ranks:
            if rank.exit is None:
                names.setdefault(rank.spec.node, []).append(rank.spec.name)
        for node, own in names.items():
            self.launcher.ask(node, m.Deliver(own, command))

    def assign(self, work: Mapping[int, p.Work], check_collectives: bool = False, run_ahead: bool = False) -> int:
        """Give each rank its work, and return the task's id."""
        self._tasks += 1
        alike: dict[int, list[Rank]] = {}
        for rank, own in work.items():
            alike.setdefault(id(own), []).append(self.all[rank])
        epochs: Counter[str] = Counter()
        for other in self.all:
            epochs |= Counter(other.epochs)
        newcomers = {rank.spec.rank for rank in self.all if rank.state.is_newcomer}
        alone = frozenset(work if work.keys() <= newcomers and len(work) < len(self.all) else ())
        for ranks in alike.values():
            own = work[ranks[0].spec.rank]
            task = p.Task(
                self._tasks, own, len(work), check_collectives, run_ahead, self._groups_made, dict(epochs), alone
            )
            self.send(ranks, task)
        return self._tasks

    def question(self, ranks: Iterable[Rank], command: p.Probe | p.Hold | p.Seal) -> None:
        """Ask for fresh states. A rank that has not answered the last probe is not sent another."""
        asked = [r for r in ranks if r.info and (r.has_answered or command != p.Probe())]
        for rank in asked:
            rank.questions += 1
        self.send(asked, command)

    def wake(self) -> None:
        self._events.put((0, None))

    def reply(self, rank: int, answer: p.Answer) -> None:
        self.send([self.all[rank]], answer)

    def look_up(self, rank: int, kind: Any, code: str, cursor: int, detail: int) -> Any:
        """``None`` if the rank does not answer in time."""
        request = p.LookUp(next(self._lookup_ids), kind, code, cursor, detail)
        found = self._lookups[request.id] = Future()
        self.send([self.all[rank]], request)
        try:
            return found.result(_LOOKUP_S)
        except TimeoutError:
            return None
        finally:
            del self._lookups[request.id]

    def _on_news(self, node: int, news: m.News) -> None:
        if not (isinstance(news, p.Batch) and isinstance(answer := news.events[0], p.Found)):
            self._events.put((node, news))
        elif found := self._lookups.get(answer.id):
            found.set_result(answer.value)

    def pump(self, run: Run | None, timeout_s: float) -> None:
        """Take in what has arrived, waiting up to ``timeout_s`` for the first of it."""
        while run is not None and self._unshown:
            run.record(*self._unshown.pop(0))
        while run is not None and self._remarks:
            run.notify(self._remarks.pop(0))
        with contextlib.suppress(queue.Empty):
            self._take_in(run, *self._events.get(timeout=timeout_s))
            deadline = time.monotonic() + _LONGEST_PUMP_S  # a flood must not keep Stop waiting
            while time.monotonic() < deadline:
                self._take_in(run, *self._events.get_nowait())

    def pump_until(self, run: Run | None, condition: Callable[[], object], timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not condition() and not self.lost and (left_s := deadline - time.monotonic()) > 0:
            self.pump(run, left_s)
        return bool(condition())

    def end_if_taken_away(self, suspected: bool) -> None:
        """If a scheduler is ending the hosts, give them back at once, and count the cluster as lost."""
        if cause := self.launcher.ending(suspected):
            self.lost = m.Exited(m.KEEPER, 1, "", f"{cause}.")
            self.launcher.close()

    def close(self, farewell: bool, keep_hosts: bool = False) -> None:
        """With ``farewell``, idle ranks first get a moment to close their files and run their exit handlers."""
        if farewell:
            self.send(self.all, p.Exit())
            self.pump_until(None, lambda: not self.alive(), _FAREWELL_S)
        if keep_hosts:
            for node in range(len(self.launcher.hosts)):
                self.launcher.ask(node, m.End())
        else:
            self.launcher.close()
        self._events.put((0, m.Exited(m.KEEPER, 0, "")))  # for a run that is in progress

    def _take_in(self, run: Run | None, node: int, news: m.News | None) -> None:
        match news:
            case p.Batch():
                if rank := self._by_name.get(f"rank{news.rank}.{news.incarnation}"):
                    for event in news.events:
                        self._take_event(run, rank, event)
            case m.Exited() if news.name in self._by_name:
                self._by_name[news.name].exit = news
                self.changes += 1
            case m.Exited() if not self.lost:
                self.lost, self.lost_on = news, node
            case m.Located() if news.name in self._by_name:
                self._by_name[news.name].located = news
            case m.Remark() if run is None:
                self._remarks.append(news.text)
            case m.Remark() if run is not None:
                run.notify(news.text)
            case _ if isinstance(news, m.Answer):
                self.answers[node, type(news)] = news

    def _take_event(self, run: Run | None, rank: Rank, event: p.Event) -> None:
        if isinstance(event, p.Ready):
            rank.info = event.info
        elif isinstance(event, p.Handling):
            rank.handling = event.failure
        elif isinstance(event, p.StateReport | p.Finished):
            if event.state.serial > rank.state.serial:
                rank.state = event.state
            if isinstance(event, p.Finished):
                rank.finished, rank.epochs, rank.handling = event, event.epochs, None
            elif event.is_answer:
                rank.answers += 1
            self._groups_made = max(self._groups_made, event.state.groups_made)
            self.changes += 1
        elif run is not None:
            run.record(rank.spec.rank, event)
        else:
            self._unshown.append((rank.spec.rank, event))
