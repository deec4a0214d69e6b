"""Live runs: work for the ranks between two steps of the background run. ``rank/live`` has the ranks' part."""

from collections.abc import Collection, Mapping
from typing import Any

from nbddp.errors import DeadlockError, NbddpError, RankError, RunIsEnding, Stopped, UsageError
from nbddp.features import Feature
from nbddp.protocol import client as c
from nbddp.protocol import rank as p
from nbddp.supervisor import reports, transfers
from nbddp.supervisor.clock import now
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.membership import Assignment, Rank
from nbddp.supervisor.recovery import diagnosis
from nbddp.supervisor.runs.run import Run
from nbddp.wording import at, name_ranks, sentence

LiveOrder = p.Execute | p.MeasureMemory | c.PushValues | c.PullValues
PATIENCE_S, PATIENT_STEPS = 5.0, 3
"""The ranks have the longer of these to come to the end of a step."""
_MOST_STEPS_APART = 32
_POLL_S = 0.02
_PROBE_S = 0.25
_STUCK_AFTER_S = 2.0


class LiveRun:
    """Whatever happens to ``run``, the ranks are told to proceed with ``training``."""

    def __init__(self, run: Run, training: Run, driver: Driver) -> None:
        self._run, self._training, self._driver, self._ranks = run, training, driver, driver.ranks
        self._everyone, self._id = list(driver.ranks.all), driver.ranks.new_id()
        self._task: Assignment | None = None
        """The training's."""

    async def carry_out(self, order: LiveOrder) -> Any:
        if not self._driver.recovers:
            raise UsageError("Without recovery no steps are seen, so this must wait for the background run: %ddp_wait")
        self._driver.require(Feature.LIVE)
        try:
            await self._pause()
            match order:
                case p.Execute():
                    self._training.mark()
                    await self.perform(self._run, dict.fromkeys(self._run.ranks, order))
                case p.MeasureMemory():
                    return list((await self.perform(self._run, dict.fromkeys(self._run.ranks, order))).values())
                case c.PullValues():
                    return await transfers.fetch(self._run, self, order.names, self._run.ranks, len(self._everyone))
                case c.PushValues():
                    await self.perform(self._run, order.work)
                    self._training.mark()
                    committed = await self.perform(self._run, dict.fromkeys(order.work, p.Commit(keep=True)))
                    transfers.warn_of_copies(self._run, committed, len(self._everyone), live=True)
        finally:
            self._ranks.send(self._everyone, p.Proceed())
        return None

    # --- Bringing the ranks to the same step

    async def _pause(self) -> None:
        """Each stops at the end of its step, which keeps its peers from going far. Those behind then catch up."""
        ranks, began_at = self._ranks, now()
        while not (task := ranks.assignment_of(self._training)):
            await self._await_news(began_at, PATIENCE_S, self._everyone)
        self._task = task
        ranks.question(self._everyone, p.Pause(self._id, 0))
        while late := [rank for rank in self._everyone if not rank.has_answered]:
            await self._await_news(began_at, PATIENCE_S, late)
        reached = [rank.state.steps + (rank.state.paused_for != self._id) for rank in task.busy()]
        step = max(reached, default=0)
        if step - min(reached, default=0) > _MOST_STEPS_APART:
            self._run.notify("The ranks do not keep in step, so each has paused after a step of its own.")
            step = 0
        patience_s = max(PATIENCE_S, *(PATIENT_STEPS * rank.state.step_s for rank in self._everyone))
        ranks.question(self._everyone, p.Pause(self._id, step))
        probed_at = now()
        while True:
            late = [rank for rank in self._everyone if not self._has_paused(rank, step)]
            furthest = max((rank.state.steps for rank in task.busy() if step), default=0)
            if (further := max(furthest, self._step_for(late))) > step:
                ranks.question(self._everyone, p.Pause(self._id, step := further))
            elif not late:
                return
            elif now() > probed_at + _PROBE_S:
                probed_at = now()
                ranks.question(late, p.Probe())
            await self._await_news(began_at, patience_s, late)

    def _has_paused(self, rank: Rank, step: int) -> bool:
        is_training = self._task is not None and rank in self._task.busy()
        is_there = rank.state.steps >= step or not is_training
        return rank.has_answered and rank.state.paused_for == self._id and is_there

    def _step_for(self, late: list[Rank]) -> int:
        """A rank may be paused in work of its own, such as an evaluation, that the others wait for. It must go on."""
        if not all(rank.has_answered for rank in self._everyone):
            return 0
        waits = diagnosis.waits(self._ranks.states())
        awaited = {peer for rank in late if rank.spec.rank in waits for peer in waits[rank.spec.rank][1]}
        in_the_way = [rank for rank in self._everyone if rank.spec.rank in awaited and rank not in late]
        return max((rank.state.steps + 1 for rank in in_the_way), default=0)

    async def _await_news(self, began_at: float, patience_s: float, late: Collection[Rank]) -> None:
        self._raise_if_ending()
        if self._run.stop_times:
            raise Stopped("Stopped before anything ran. The training goes on.")
        if now() > began_at + patience_s:
            sites = reports.by_ranks({rank.spec.rank: rank.state.site for rank in late})
            where = "".join(f"\n  {name_ranks(own)}: running{at(site)}" for site, own in sites.items() if site)
            raise UsageError(
                f"The background run has taken no step in {patience_s:.0f} s, so there was no moment between two, and "
                f"nothing was run. Try again once it trains, or after %ddp_wait or %ddp_stop.{where}"
            )
        await self._ranks.news(_POLL_S)

    def _is_ending(self) -> bool:
        training, task = self._training, self._task
        has_ended = task is not None and (not task.busy() or any(own.failure for own in task.results.values()))
        is_broken = self._ranks.lost or any(rank.exit for rank in self._everyone)
        return bool(training.outcome or training.stop_times or has_ended or is_broken)

    def _raise_if_ending(self) -> None:
        if self._is_ending():
            raise RunIsEnding("The background run is ending, so nothing was run. Try again after %ddp_wait.")

    # --- Tasks

    async def perform(self, run: Run, work: Mapping[int, p.Work]) -> dict[int, Any]:
        self._raise_if_ending()
        task, stops, stopped_at = self._ranks.assign(run, work, is_live=True), 0, None
        may_stop = not all(isinstance(own, p.Commit) for own in work.values())
        while task.busy() and self._ranks.are_reachable:
            if (wanted := len(run.stop_times) * may_stop + self._is_ending()) > stops:
                if stopped_at is not None and now() > stopped_at + _STUCK_AFTER_S:
                    raise Stopped(_stuck(task))
                stops, stopped_at, run.status = wanted, stopped_at or now(), "Stopping..."
                run.prompts.close()
                self._ranks.send(self._everyone, p.Proceed())
            elif stopped_at is not None and now() > stopped_at + _STUCK_AFTER_S:
                run.status = f"{_stuck(task)}\nPress Stop again to get the notebook back."
            await self._ranks.news(_PROBE_S)
        if error := self._error(task, was_stopped=stopped_at is not None):
            raise error
        return {number: task.results[number].value for number in work}

    read = perform

    def _error(self, task: Assignment, was_stopped: bool) -> BaseException | None:
        failures = {number: result.failure for number, result in task.results.items() if result.failure}

        def of_kind(kind: str) -> dict[int, p.Failure]:
            return {number: failure for number, failure in failures.items() if failure.kind == kind}

        if len(task.results) < len(task.ranks) or (failures and was_stopped and not self._run.stop_times):
            return NbddpError("This was cut short, as the background run is ending. %ddp_wait says how.")
        if refusals := of_kind("refusal"):
            return reports.refusal(refusals)
        if errors := of_kind("error"):
            error = RankError(f"{reports.rank_error(errors)}\n\nThe training goes on.", errors)
            error._missing_names = sorted({failure.missing_name or "" for failure in errors.values()} - {""})
            return error
        if of_kind("interrupt") or (was_stopped and self._run.stop_times):
            return Stopped("Stopped. The training goes on.")
        if released := of_kind("group"):
            texts = reports.by_ranks({rank: own.message + at(own.site) for rank, own in released.items()})
            lines = [f"  {name_ranks(ranks)}: {text}" for text, ranks in texts.items()]
            return DeadlockError(
                "\n".join(["A collective could not complete. The training goes on.", *lines]), released
            )
        return None


def _stuck(task: Assignment) -> str:
    who = sentence(name_ranks(rank.spec.rank for rank in task.busy()))
    return f"{who}: the live cell runs on, in C code or a handler of Stop. The training waits until it returns."
