"""Doing the user's work on the ranks, and leaving the cluster fit for the next, however it ends."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from nbddp import features
from nbddp.errors import NbddpError, RankDiedError, RankError, Stopped, UsageError
from nbddp.features import Feature
from nbddp.launch.options import Options
from nbddp.protocol import host as m
from nbddp.protocol import rank as p
from nbddp.protocol.evidence import Code
from nbddp.results.warnings import RunWarning
from nbddp.supervisor import reports
from nbddp.supervisor.advice.adviser import codes_to_check
from nbddp.supervisor.clock import now
from nbddp.supervisor.membership import Phase, Rank, Ranks
from nbddp.supervisor.recovery.recovery import Postponed, Recovery
from nbddp.supervisor.runs.run import Run
from nbddp.supervisor.runs.task import RecoverInRun, WatchedTask, death_error
from nbddp.wording import name_ranks

_REPLACEMENT_PATIENCE_S = 1.0
_PATIENCE_BEFORE_READING_S = 10.0
_KILL_S = 30.0
_STUCK_PATIENCE_S = 0.5


class Driver:
    """A cluster that has started. One run at a time uses it."""

    def __init__(self, ranks: Ranks, options: Options) -> None:
        self.ranks, self.options = ranks, options
        self.recovery = Recovery(ranks)
        self.unsettled: WatchedTask | None = None
        """A task that ended badly, and that ranks are still in or that has not been recovered from yet."""
        self.last_replaced: set[int] = set()
        self.has_variables = False
        self.first_to_raise = 0

    @property
    def recovers(self) -> bool:
        """It may not though the options ask for it, if torch has moved what that needs."""
        return self.ranks.all[0].spec.recovery

    @property
    def is_sound(self) -> bool:
        """All ranks are there, in groups that work."""
        are_members = all(rank.phase is Phase.MEMBER and not rank.state.failed_groups for rank in self.ranks.all)
        return are_members and not (self.unsettled or self.ranks.lost or self.recovery.has_cut_all)

    def require(self, feature: Feature) -> None:
        features.require(feature, self.ranks.all[0].spec.without)

    async def run_code(self, run: Run, work: p.Execute | p.Call | p.Debug, ranks: Collection[int]) -> dict[int, Any]:
        if isinstance(work, p.Execute) and work.stop_on_nan and not self.recovers:
            raise UsageError("--stop-on-nan needs recovery, which this cluster lacks. Try %ddp_restart --recovery")
        self.has_variables = True
        checks = codes_to_check(run.ignored, len(ranks), len(self.ranks.all))
        try:
            return await self.perform(run, dict.fromkeys(ranks, work), () if isinstance(work, p.Debug) else checks)
        except RankError as error:
            self.first_to_raise = error.ranks[0]
            replaced = {rank.spec.rank for rank in self.ranks.all if rank.spec.incarnation}
            if set(error.ranks) <= replaced and len(error.ranks) < len(self.ranks.all):
                # The notebook would advise a push, which would overwrite the survivors' own.
                advice = [reports.missing_on_empty_ranks(name, error.ranks) for name in error._missing_names]
                error.args, error._missing_names = ("\n".join([error.args[0], *advice]),), ()
            raise

    async def perform(self, run: Run, work: Mapping[int, p.UserWork], checks: Iterable[Code] = ()) -> dict[int, Any]:
        """Each rank's result, or the error that the run ends with."""
        await self.settle(run)
        task = self._begin(run, work, checks)
        await task.wait(run, self._recover_in_run)
        if task.has_stopped_on_nan:  # its error says it better
            run.ignored = (*run.ignored, "not-finite")
        run.adviser.conclude()
        run.profile.conclude()
        error = await task.error(run)
        self._retire(task.dead())
        if error is None and not any(rank.state.failed_groups for rank in self.ranks.all):
            return task.values()
        self.unsettled = task
        if not task.busy() and not self.ranks.lost:
            await self._recover(run, _REPLACEMENT_PATIENCE_S)
        if error is not None:
            raise error
        return task.values()

    async def read(self, run: Run, work: Mapping[int, p.UserWork]) -> dict[int, Any]:
        """Work that changes nothing and needs no group. A living rank does it, whatever has happened to the others."""
        await self.ranks.end_if_taken_away(bool(self._untold_deaths()))
        if earlier := self.unsettled:
            await self._outwait(run, earlier, work.keys())
            if not (earlier.busy() or self.ranks.lost or self._untold_deaths()):
                await self._recover(run, _PATIENCE_BEFORE_READING_S)
        if self.is_sound or not self.ranks.are_reachable or any(self.ranks.all[number].exit for number in work):
            return await self.perform(run, work)
        if self.unsettled:
            text = "The cluster has not recovered from its last fault yet, so a model may be in the middle of a step."
            run.warn(RunWarning("suspect-state", sorted(work), text))
        task = self._begin(run, work, is_alone=True)
        await task.wait(run, None)
        error = await task.error(run)
        if task.busy():
            self.unsettled = self.unsettled or task
        self._retire(task.dead())
        if error is not None:
            raise error
        return task.values()

    async def settle(self, run: Run) -> None:
        """Finish whatever an earlier run left open, and report what has happened since."""
        await self.ranks.end_if_taken_away(bool(self._untold_deaths()))
        if self.unsettled:
            await self._outwait(run, self.unsettled, range(len(self.ranks.all)))
        if self.ranks.lost:
            raise reports.loss(self.ranks.lost)
        if dead := self._untold_deaths():
            error = death_error(dead, {}, len(self.ranks.all))
            self._retire(dead)
            await self._recover(run, _REPLACEMENT_PATIENCE_S)
            raise RankDiedError(f"This happened between cells, and this one was not run.\n{error}", error.ranks)
        is_whole = all(rank.phase is Phase.MEMBER for rank in self.ranks.all) and not self.recovery.has_cut_all
        if self.unsettled or not is_whole:
            await self._recover(run, math.inf)
            if (self.unsettled or self._untold_deaths()) and not run.stop_times:  # a rank died meanwhile
                await self.settle(run)

    async def replace(self, run: Run, numbers: Collection[int]) -> None:
        if not self.recovers:
            raise UsageError("Without recovery a rank cannot be replaced. %ddp_restart starts them all afresh.")
        if self.ranks.launcher.lost_nodes:
            raise NbddpError(f"{self.ranks.launcher.alert()}\nSo no rank can be replaced. %ddp_restart starts afresh.")
        if self.ranks.lost:
            raise reports.loss(self.ranks.lost)
        doomed = [self.ranks.all[number] for number in numbers]
        self._retire(doomed)
        for rank in doomed:
            self.ranks.ask(m.Kill(rank.spec))
        if not await self.ranks.until(lambda: all(rank.exit for rank in doomed), _KILL_S) and not self.ranks.lost:
            raise NbddpError(
                f"SIGKILL did not end {name_ranks(numbers)} in {_KILL_S:g} s. Its driver or disk may hang."
            )
        await self.settle(run)
        self._refuse_absent(numbers)
        run.notify(reports.after_death(numbers, len(self.ranks.all), recovery=True))

    def _begin(
        self, run: Run, work: Mapping[int, p.UserWork], checks: Iterable[Code] = (), is_alone: bool = False
    ) -> WatchedTask:
        self._refuse_absent(work)
        if run.stop_times:
            raise Stopped("Stopped before anything ran.")
        settings = p.Settings(self.options.check_collectives, self.options.run_ahead, frozenset(checks))
        return WatchedTask(self.ranks, run, work, settings, is_alone)

    def _refuse_absent(self, numbers: Iterable[int]) -> None:
        if absent := [self.ranks.all[number] for number in numbers if self.ranks.all[number].exit]:
            raise death_error(absent, {}, len(self.ranks.all))

    def _untold_deaths(self) -> list[Rank]:
        return [rank for rank in self.ranks.all if rank.phase is Phase.DEAD]

    def _retire(self, dead: list[Rank]) -> None:
        for rank in dead:
            rank.advance_to(Phase.RETIRED)
        self.last_replaced = {rank.spec.rank for rank in dead} or self.last_replaced

    @property
    def _recover_in_run(self) -> RecoverInRun | None:
        """For a run whose ranks are all in handlers of Stop."""

        async def recover(run: Run, task: WatchedTask) -> None:
            try:
                await self.recovery.recover(run, task, self.options.timeout, patience_s=0)
            except (NbddpError, Postponed) as error:
                self.ranks.send(self.ranks.alive(), p.Release(None))  # their collectives must not seem to work
                run.notify(f"The cluster could not be mended in time for the handler of Stop. {error}")

        return recover if self.recovers else None

    async def _outwait(self, run: Run, task: WatchedTask, needed: Collection[int]) -> None:
        """Until the ``needed`` ranks are out of an earlier task."""
        give_up_at = now() + _STUCK_PATIENCE_S if task.was_stopped else math.inf
        while await task.advance(run) and any(rank.spec.rank in needed for rank in task.busy()):
            if now() >= give_up_at:
                raise NbddpError(f"Nothing was run. {task.still_busy(task.busy())}")
            if give_up_at < math.inf:
                await self.ranks.news(give_up_at - now())
            elif run.stop_times:
                await task.wait(run, self._recover_in_run)
                if not task.busy():
                    await self._recover(run, _REPLACEMENT_PATIENCE_S)
                raise Stopped(task.still_busy(task.busy()) if task.busy() else "Stopped the earlier cell.")
            else:
                ranks = name_ranks(rank.spec.rank for rank in task.busy())
                run.status = f"Waiting for {ranks} to finish an earlier cell. Stop interrupts that."
                await task.pause(run)
        run.status = ""

    async def _recover(self, run: Run, patience_s: float) -> None:
        if not self.recovers or self.ranks.launcher.lost_nodes:
            self.unsettled = None
            return
        members = [rank for rank in self.ranks.all if rank.phase is Phase.MEMBER]
        try:
            await self.recovery.recover(run, self.unsettled, self.options.timeout, patience_s)
        except Postponed:
            return
        except NbddpError as error:
            if any(rank.exit for rank in members):
                return  # the next command reports this new death, and tries again
            for rank in self._untold_deaths():
                rank.advance_to(Phase.RETIRED)
            advice = "The variables are still there: %ddp_pull what you need, then %ddp_restart"
            if self.recovery.has_cut_all:
                advice = "The ranks can go on. Before you train, see whether they differ: nbddp.check_replicas(model)"
            text = f"The cluster could not be mended, and its replicas may differ:\n{error}\n{advice}"
            run.warn(RunWarning("suspect-state", list(range(len(self.ranks.all))), text))
        except Exception:
            self.unsettled = None  # or every later command would end in it too
            raise
        finally:
            run.status = ""
        self.unsettled = None
