"""Making the cluster sound again: replace dead ranks, form broken groups anew, and repair the models."""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from typing import Any

from nbddp.audits import RankAudit
from nbddp.errors import NbddpError
from nbddp.protocol import rank as p
from nbddp.results.warnings import RunWarning
from nbddp.supervisor import reports
from nbddp.supervisor.clock import now
from nbddp.supervisor.membership import Phase, Rank, Ranks
from nbddp.supervisor.recovery import repair_warnings, repairs
from nbddp.supervisor.runs.run import Run
from nbddp.supervisor.runs.task import WatchedTask
from nbddp.wording import name_ranks

OWN_WORK_S = 120.0
_STOP_PATIENCE_S = 2.0
_POLL_S = 0.02
_NOTE_AFTER_S = 1.0
_DEFAULT_GROUP = "0"


class Postponed(Exception):
    """The user wants the notebook back, or should hear of a death first. The next command goes on with it."""


class Recovery:
    """``recover`` tells the story in order. Cutting has come before it, while the task still ran."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._generation = 0
        self.has_cut_all = False
        """To free the ranks from a repair or a copy that failed on one. The groups can be formed again."""

    async def recover(self, run: Run, task: WatchedTask | None, start_up_s: float, patience_s: float) -> None:
        """``patience_s`` bounds the wait for a replacement in this call, and ``start_up_s`` its whole start."""
        fault = task.fault() if task else None
        await self._await_replacements(run, start_up_s, patience_s)
        regrouped = await self._regroup(run, task.released if task else ())
        if task and fault:
            await self._repair(run, dataclasses.replace(fault, is_regrouped=fault.is_regrouped or regrouped))
            for kind in set((unsound := task.unsound()).values()):
                text = f"The {kind} was cut in mid-step, and cannot go on. Make it and its stages again, on all ranks."
                run.warn(RunWarning("suspect-state", sorted(unsound), f"{text} Their modules keep their weights."))

    async def _await_replacements(self, run: Run, start_up_s: float, patience_s: float) -> None:
        for rank in list(self._ranks.all):
            if rank.exit:
                self._ranks.replace(rank)
        began = now()

        def ready() -> bool:
            if now() > began + patience_s:
                raise Postponed
            return self._ranks.greet()

        if not self._ranks.greet():
            await self._await(run, "Starting a fresh rank", self._ranks.all, ready, start_up_s)

    async def _regroup(self, run: Run, released: Collection[str]) -> bool:
        everyone = self._ranks.all
        newcomers = {rank.spec.rank for rank in everyone if rank.phase is Phase.READY}
        broken = set(released).union(*(rank.state.failed_groups for rank in everyone))
        is_all_broken, self.has_cut_all = self.has_cut_all or bool(newcomers), False
        if not broken and not is_all_broken:
            return False
        held = await self.perform(run, everyone, p.ListGroups())
        world = p.GroupSpec(_DEFAULT_GROUP, range(len(everyone)), everyone[0].spec.backend, p.NO_DEADLINE_S)
        specs = {_DEFAULT_GROUP: world} | {spec.name: spec for own in held.values() for spec in own}
        if is_all_broken:
            broken |= specs.keys()
        names = {rank: {spec.name for spec in own} for rank, own in held.items()}
        whole = [
            spec
            for name, spec in specs.items()
            if name in broken and all(member in newcomers or name in names[member] for member in spec.members)
        ]
        self._generation += 1
        dropped = await self.perform(
            run, everyone, p.Reform(self._generation, tuple(whole), frozenset(broken - {s.name for s in whole}))
        )
        for rank in everyone:
            rank.advance_to(Phase.MEMBER)
        if any(dropped.values()):
            run.notify(
                "CUDA graphs that held collectives were dropped with their process group. Capture them again. "
                "If torch.compile made them, call torch.compiler.reset() on every rank."
            )
        return True

    async def _repair(self, run: Run, fault: repairs.RunFault) -> None:
        """Audit, plan, repair and say so. A run that trained nothing costs only the first, short audit."""
        took_part = [self._ranks.all[number] for number in fault.ran]
        first = p.Audit(fault.run, released=fault.cut - fault.raised)
        audits: dict[int, RankAudit] = await self.perform(run, took_part, first)
        active = frozenset(key for audit in audits.values() for key in audit.trainings)
        is_used = any(wrapper.used for audit in audits.values() for wrapper in audit.wrappers.values())
        has_trained = bool(active) or any(audit.has_run_backward for audit in audits.values())
        if is_used or has_trained:
            audits = await self.perform(run, self._ranks.all, p.Audit(fault.run, active, with_followers=has_trained))
            repair = repairs.plan(audits, fault)
            await self.perform(run, self._ranks.all, repair)
            for warning in repair_warnings.explain(audits, fault, repair):
                run.warn(warning)
        for warning in repair_warnings.of_aborts(fault, is_any_model_used=is_used):
            run.warn(warning)

    async def perform(self, run: Run, ranks: Iterable[Rank], work: p.OwnWork) -> dict[int, Any]:
        """Work of our own. Unlike the user's it has a deadline, and Stop does not interrupt it."""
        chosen = {rank.spec.rank: rank for rank in ranks}
        results = self._ranks.assign(run, dict.fromkeys(chosen, work)).results

        def failures() -> dict[int, p.Failure]:
            return {number: result.failure for number, result in results.items() if result.failure}

        try:
            await self._await(
                run, "Recovering", chosen.values(), lambda: bool(failures()) or len(results) == len(chosen), OWN_WORK_S
            )
            if failed := failures():
                # A rank that crashed is the likelier cause, and its end is reported a moment later.
                await self._ranks.until(lambda: len(self._ranks.alive()) < len(self._ranks.all), 0.1)
                raise NbddpError(reports.tracebacks(failed))
        except NbddpError:
            self._ranks.send(self._ranks.alive(), p.Release(None))  # nobody is left waiting for the one that failed
            self.has_cut_all = not isinstance(work, p.ListGroups | p.Reform)
            raise
        return {number: result.value for number, result in results.items()}

    async def _await(
        self, run: Run, doing: str, ranks: Iterable[Rank], done: Callable[[], bool], timeout_s: float
    ) -> None:
        began = now()
        while not done():
            if self._ranks.lost:
                raise reports.loss(self._ranks.lost)
            if ended := [(rank.spec.rank, rank.exit) for rank in ranks if rank.exit]:
                raise NbddpError(reports.death(*ended[0]))
            if now() > began + timeout_s:
                late = name_ranks(rank.spec.rank for rank in ranks)
                raise reports.ours(NbddpError(f"{doing} on {late} took more than {timeout_s:g} s."))
            if run.stop_times and run.stop_times[-1] > began and now() > run.stop_times[-1] + _STOP_PATIENCE_S:
                raise Postponed
            if now() > began + _NOTE_AFTER_S:
                run.status = f"{doing} ({now() - began:.0f} s)"
            await self._ranks.news(_POLL_S)
