"""Lending the ranks to a client for calls of its own, in which one rank's hang or death costs only its own answer."""

import asyncio
from collections.abc import Callable
from typing import Any

from nbddp.errors import NbddpError, RankDiedError
from nbddp.features import Feature
from nbddp.protocol import client as c
from nbddp.protocol import rank as p
from nbddp.supervisor import reports
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.membership import Assignment, Rank
from nbddp.supervisor.runs.run import Run
from nbddp.supervisor.runs.task import WatchedTask
from nbddp.wording import name_ranks

_INTERRUPT_S = 5.0


class InspectionRun:
    """One run, which takes steps from its client. ``has_group`` is false for ranks that were started only for this."""

    def __init__(self, driver: Driver, run: Run, has_group: bool) -> None:
        self._driver, self._ranks, self._run, self._has_group = driver, driver.ranks, run, has_group
        self._steps: asyncio.Queue[tuple[c.InspectionStep, Callable[[Any], None]]] = asyncio.Queue()
        self._calls: dict[int, tuple[Assignment, set[int]]] = {}
        """Each that is under way, and the ranks whose results have been handed out."""
        self._interrupted: list[Assignment] = []
        self._stuck_earlier: list[Rank] = []
        self._dead = 0

    def take(self, step: c.InspectionStep, reply: Callable[[Any], None] = lambda _: None) -> None:
        """A step that comes too late gets no reply. Its client hears of the run's end."""
        self._steps.put_nowait((step, reply))

    async def conduct(self) -> None:
        if self._has_group:
            await self._begin()
        while True:
            step, reply = await self._steps.get()
            match step:
                case c.CallRanks():
                    assignment = self._ranks.assign(self._run, step.calls)
                    self._calls[assignment.id] = assignment, set()
                    reply(assignment.id)
                case c.Collect():
                    reply(await self._collect(step))
                case c.InterruptCall():
                    self._interrupt(step.task)
                case c.EndInspection():
                    return await self._end(step) if self._has_group else None

    async def _begin(self) -> None:
        self._driver.require(Feature.HEALTH_CHECK)
        earlier = self._driver.unsettled
        if earlier and earlier.was_stopped and await earlier.advance(self._run):
            self._stuck_earlier = earlier.busy()  # likely the very reason for the check
        else:
            await self._settle()

    async def _collect(self, step: c.Collect) -> c.Collected:
        results = {}
        if step.task is not None:
            assignment, handed_out = self._calls[step.task]
            await self._ranks.until(lambda: assignment.results.keys() - handed_out, step.wait_s)
            results = {number: result for number, result in assignment.results.items() if number not in handed_out}
            handed_out.update(results)
        # A rank that Slurm has ended along with its job says nothing of its device.
        while not self._ranks.lost:
            known, self._dead = self._dead, self._count_dead()
            await self._ranks.end_if_taken_away(suspected=self._dead > known)
            if self._count_dead() == self._dead:
                break
        if lost := self._ranks.lost:  # a check's own ranks have no variables to be sorry for
            raise NbddpError(lost.cause) if lost.cause and not self._has_group else reports.loss(lost)
        silent = self._ranks.launcher.silent_nodes()
        facts = (
            c.RankFacts(
                host=self._ranks.launcher.hosts[rank.spec.node],
                local_rank=int(rank.spec.env["LOCAL_RANK"]),
                device=rank.spec.device,
                backend=rank.spec.backend,
                has_started=rank.info is not None,
                exit=rank.exit,
                silent_s=silent.get(rank.spec.node, 0),
                is_stuck=rank in self._stuck_earlier,
            )
            for rank in self._ranks.all
        )
        return c.Collected(tuple(facts), results)

    def _count_dead(self) -> int:
        return len(self._ranks.all) - len(self._ranks.alive())

    def _interrupt(self, task: int) -> None:
        assignment, _ = self._calls.pop(task)
        if busy := assignment.busy():
            self._interrupted.append(assignment)
            self._ranks.question(busy, p.Hold(task))
            self._ranks.send(busy, p.Stop(task, {}, 0))

    def _stuck(self) -> list[int]:
        return sorted({rank.spec.rank for assignment in self._interrupted for rank in assignment.busy()})

    async def _end(self, step: c.EndInspection) -> None:
        for task in list(self._calls):
            self._interrupt(task)
        await self._ranks.until(lambda: not self._stuck(), _INTERRUPT_S)
        stuck = self._stuck()
        clean_up = self._ranks.assign(self._run, {n: call for n, call in step.clean_up.items() if n not in stuck})
        await self._ranks.until(lambda: not clean_up.busy(), _INTERRUPT_S)
        if stuck:
            if not self._driver.unsettled:
                behind = {number: step.clean_up.get(number, p.Fetch(())) for number in stuck}
                self._driver.unsettled = _BehindStuckCalls(self._ranks, self._run, behind)
            offer = reports.offer_to_replace(stuck, self._driver.recovers)
            self._run.notify(
                f"The check could not interrupt {name_ranks(stuck)}.\n{self._ranks.launcher.alert() or offer}"
            )
        elif not self._stuck_earlier and not self._ranks.lost and not self._run.stop_times:
            await self._settle()

    async def _settle(self) -> None:
        try:
            await self._driver.settle(self._run)
        except RankDiedError as error:
            self._run.notify(reports.after_death(error.ranks, len(self._ranks.all), self._driver.recovers))
            await self._driver.settle(self._run)


class _BehindStuckCalls(WatchedTask):
    """Queued behind the calls that ranks are stuck in. Until it is done, later cells are refused, and do not hang."""

    @property
    def was_stopped(self) -> bool:
        return True
