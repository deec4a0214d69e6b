"""Watching one piece of the user's work on the ranks until it ends, and saying how it ended."""

import functools
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from nbddp.errors import DeadlockError, NbddpError, RankDiedError, RankError, Stopped
from nbddp.protocol import host as m
from nbddp.protocol import rank as p
from nbddp.supervisor import reports
from nbddp.supervisor.advice.nans import stopped_on_nan
from nbddp.supervisor.clock import now
from nbddp.supervisor.membership import Rank, Ranks
from nbddp.supervisor.recovery import deadlocks, diagnosis
from nbddp.supervisor.recovery.cutting import Cutter
from nbddp.supervisor.recovery.repairs import RunFault
from nbddp.supervisor.runs.run import Run
from nbddp.supervisor.runs.stopping import Stopping
from nbddp.wording import name_ranks, sentence

WAITING_NOTE_S = 10.0
_SURVIVORS_S = 1.5
_CONFIRM_S = 0.3
_TESTIFY_S = 2.0
_HALT_S = 5.0
_ERROR_SHOWS_S = 0.2
_ALERT_S = 1.0
_ALERT_POLL_S = 0.01
_IDLE_POLL_S = 0.25
RecoverInRun = Callable[[Run, "WatchedTask"], Awaitable[None]]


class WatchedTask:
    """One that ``is_alone`` needs no other rank and no group, so their troubles are none of its own."""

    def __init__(
        self,
        ranks: Ranks,
        run: Run,
        work: Mapping[int, p.UserWork],
        settings: p.Settings | None = None,
        is_alone: bool = False,
    ) -> None:
        self._ranks, self._is_alone = ranks, is_alone
        self._everyone = list(ranks.all)  # these incarnations, even after one is replaced
        self._assignment = ranks.assign(run, work, settings, is_alone)
        self.id, self.chosen = self._assignment.id, self._assignment.ranks
        self._results: dict[int, p.Finished] = {}
        """Those of the assignment's that have been acted on."""
        self._unprovoked: set[int] = set()
        """Ranks whose error sounded like a broken group's, though we had cut none."""
        self._stopping: Stopping | None = None
        self._deadlock: DeadlockError | None = None
        self._judged_changes = -1
        self._trouble_at: float | None = None
        self._death_at: float | None = None
        self._waits_since: dict[tuple[int, p.Op], float] = {}
        self._probed_at, self._began = 0.0, now()
        self._already_dead = {rank.spec.rank for rank in ranks.all if rank.exit}
        # Not a bound method: in a cycle, this would hold pulled gigabytes until Python next collects garbage.
        self.busy = functools.partial(_busy, self.chosen, self._results)
        self._cutter = Cutter(ranks, self.busy)
        self._timeout: RankError | None = None

    @property
    def released(self) -> set[str]:
        return self._cutter.released

    def still_at_work(self) -> list[Rank]:
        """Unlike ``busy``, this does not wait for ``advance``."""
        return self._assignment.busy()

    def dead(self) -> list[Rank]:
        concerned = self.chosen.values() if self._is_alone else self._everyone
        return [rank for rank in concerned if rank.exit and rank.spec.rank not in self._already_dead]

    def values(self) -> dict[int, Any]:
        return {number: self._results[number].value for number in self.chosen}

    def fault(self) -> RunFault:
        living = {number for number, rank in self.chosen.items() if rank.exit is None}
        states = {rank.spec.rank: rank.state for rank in self._everyone}
        states |= {number: result.state for number, result in self._results.items()}
        return RunFault(
            run=self.id,
            ran=frozenset(living),
            cut=frozenset(living - (self._results.keys() - self._failures().keys())),
            raised=frozenset(self._own_errors()),
            is_coupled=bool(self.released) or any(states[number].recent for number in living),
            is_regrouped=bool(self.released),
            aborted={number: diagnosis.unmatched(states, number) for number in living if states[number].spoiled},
        )

    def unsound(self) -> dict[int, str]:
        return {number: failure.unsound for number, failure in self._failures().items() if failure.unsound}

    async def wait(self, run: Run, recover: RecoverInRun | None) -> None:
        """Until all ranks are done; or the user gives up on one; or survivors of a death have had their moment."""
        while await self.advance(run):
            if run.stop_times:
                self._stopping = self._stopping or Stopping(
                    self._ranks, self._assignment, self._cutter.release, bool(recover)
                )
                if recover and self._death_at is None and all(rank.is_parked for rank in self.busy()):
                    await self._recover_under_handlers(run, recover)
                elif await self._stopping.advance(run, self.busy()):
                    break
            elif self._death_at is not None and now() > self._death_at + _SURVIVORS_S:
                break
            elif deaf := self._cutter.deaf():
                run.notify(reports.deaf([rank.spec.rank for rank in deaf]))
                break
            else:
                await self._enforce_timeouts()
                run.status = self._ranks.launcher.alert() or self._status() or self._progress(run)
            await self.pause(run)
        run.status = ""

    async def _recover_under_handlers(self, run: Run, recover: RecoverInRun) -> None:
        """Every rank has ended, or is in a handler of Stop that needs the others."""
        parked = self.busy()
        await self._cutter.release(diagnosis.unequal_groups(self._ranks.states()))
        try:
            await recover(run, self)
            self._cutter.forget()
        finally:
            for rank in parked:
                rank.resumed = max(rank.resumed, rank.state.parking)
        self._ranks.send(self._ranks.alive(), p.Resume())

    async def advance(self, run: Run) -> bool:
        """Act on the news so far. Returns whether any rank is still at work."""
        changes = self._ranks.changes
        for number, rank in self.chosen.items():
            if number in self._assignment.results and number not in self._results:
                self._results[number] = self._assignment.results[number]
                failure = self._results[number].failure
                if failure and failure.is_guess and not self.released:
                    self._unprovoked.add(number)
                run.endings[number] = "done" if not failure else "failed" if failure.kind == "error" else "stopped"
                if failure:
                    self._trouble_at = now()
                    if failure.nan:
                        await self._halt(failure.nan.passes)
                    if failure.ruined_device:
                        await self._end_ruined(rank)
        if self._death_at is None and self.dead():
            self._death_at = self._trouble_at = now()
            await self._cutter.release_all()
        if self._judged_changes != changes and self._death_at is None:
            self._judged_changes = changes
            if not self._is_alone:
                await self._judge()
        return bool(self.busy()) and not self._loss()

    def _loss(self) -> m.Exited | None:
        return None if self._is_alone and self._ranks.are_reachable else self._ranks.lost

    async def pause(self, run: Run) -> None:
        alert = self._trouble_at is not None and now() < self._trouble_at + _ALERT_S
        if alert and now() > self._probed_at + _ALERT_POLL_S:
            self._probe()  # ranks report a stall by themselves, but only after a tick or two
        has_news = self._judged_changes != self._ranks.changes and self._death_at is None
        if not has_news and (self._stopping or not run.stop_times):
            await self._ranks.news(_ALERT_POLL_S if alert or self._stopping else _IDLE_POLL_S)

    def _probe(self) -> None:
        self._probed_at = now()
        self._ranks.question(self._ranks.alive(), p.Probe())

    async def _halt(self, passes: int) -> None:
        """The others must know before any cut, which may reach them through a peer's sockets first."""
        busy = self.busy()
        self._ranks.question(busy, p.Halt(self.id, passes))
        await self._ranks.until(lambda: all(rank.has_answered or rank.exit for rank in busy), _HALT_S)

    async def _end_ruined(self, rank: Rank) -> None:
        self._ranks.ask(m.Kill(rank.spec))
        await self._ranks.until(lambda: rank.exit, timeout_s=30)

    # --- Deadlocks

    def _failures(self, *kinds: str) -> dict[int, p.Failure]:
        return {n: r.failure for n, r in self._results.items() if r.failure and (not kinds or r.failure.kind in kinds)}

    def _diagnose(self) -> diagnosis.Finding | None:
        states = self._ranks.states()
        gone = states.keys() - {rank.spec.rank for rank in self.busy() if not rank.is_parked}
        finding = diagnosis.diagnose(states, gone, self._failures().keys())
        # Once a group is cut its counts mean nothing, but what was issued in it before still does.
        is_news = finding and (finding.groups - self.released or finding.cause == "mismatch")
        return finding if is_news else None

    async def _judge(self) -> None:
        finding = self._diagnose()
        unexplained = not self._failures("error", "refusal", "interrupt") and not self._stopping
        unexplained = unexplained and not self._unprovoked
        if finding and finding.ops and unexplained and not self._deadlock and not self._timeout:
            # Fresh states, both for the report and because a thread may have moved an idle rank on.
            self._probe()
            await self._ranks.until(lambda: all(r.has_answered for r in self._ranks.alive()), _TESTIFY_S)
            finding = None if self.dead() else self._diagnose()
            if finding and finding.ops and not self._had_given_up(finding):
                done = [n for n in sorted(self._assignment.results) if n not in self._failures("group")]
                text = deadlocks.report(finding, self._ranks.states(), self.chosen, done)
                self._deadlock, self._trouble_at = DeadlockError(text, finding.ops), now()
        if finding:
            await self._cutter.release(finding.groups)

    def _had_given_up(self, finding: diagnosis.Finding) -> bool:
        """The operations had raised already, as on the user's own timeout. That error is still on its way."""
        states = self._ranks.states()
        failed = (states[rank].failed_groups - self.released for rank in finding.ops)
        return finding.cause == "absent" and all(groups & finding.groups for groups in failed)

    # --- Timeouts

    async def _enforce_timeouts(self) -> None:
        """A ``timeout=`` that the user gave an NCCL group. gloo enforces its own."""
        if self._timeout or self.released or not self._overdue():
            return
        self._probe()
        await self._ranks.until(lambda: all(rank.has_answered for rank in self._ranks.alive()), _TESTIFY_S)
        if overdue := self._overdue():
            self._timeout = RankError(reports.timed_out(self._ranks.states(), overdue), overdue)
            self._trouble_at = now()
            await self._cutter.release(frozenset(op.channel.group for op, _ in overdue.values()))

    def _overdue(self) -> dict[int, tuple[p.Op, set[int]]]:
        states, at = self._ranks.states(), now()
        if not any(state.timeouts_s for state in states.values()):
            return {}
        return {
            rank: (op, late)
            for rank, (op, late) in diagnosis.waits(states).items()
            if at - self._waits_since.get((rank, op), at) > states[rank].timeouts_s.get(op.channel.group, math.inf)
        }

    # --- What to tell the user

    def _progress(self, run: Run) -> str:
        done = f"{len(self._results)} of {len(self.chosen)} ranks done, " if len(self.chosen) > 1 else ""
        return run.activity and f"{run.activity} ({done}{now() - self._began:.0f} s)"

    def _status(self) -> str:
        at = now()
        if self.has_stopped_on_nan:  # its cause may be on a rank that is still busy
            rest = name_ranks(rank.spec.rank for rank in self.busy())
            is_slow = at > (self._trouble_at or 0) + _ALERT_S
            return f"--stop-on-nan has found a NaN or an infinity. Waiting for {rest} to stop too." if is_slow else ""
        if self._trouble_at is not None and (error := self._fault(certain_only=True)):
            if at < self._trouble_at + _ERROR_SHOWS_S and len(self._failures()) < 2:
                return ""
            rest = sentence(name_ranks(rank.spec.rank for rank in self.busy()))
            return f"{type(error).__name__}: {error}\n\n{rest} will finish first. Stop interrupts them."
        if at < self._began + _CONFIRM_S:  # most cells are over by then
            return ""
        waits = diagnosis.waits(self._ranks.states())
        self._waits_since = {(r, op): self._waits_since.get((r, op), at) for r, (op, _) in waits.items()}
        for_s = at - min(self._waits_since.values(), default=at)
        silent = [r.spec.rank for r in self._ranks.alive() if not r.has_answered and at > self._probed_at + _CONFIRM_S]
        if for_s > WAITING_NOTE_S - 1 and at > self._probed_at + 1 and not silent:
            self._probe()
        return reports.waiting(self._ranks.states(), waits, silent, for_s) if for_s >= WAITING_NOTE_S else ""

    async def error(self, run: Run) -> BaseException | None:
        """How it ended, if not well."""
        if self.dead() or self._failures():
            await self._ranks.end_if_taken_away(suspected=bool(self.dead()))
        if loss := self._loss():
            return reports.loss(loss)
        is_unexplained = self._failures("group") and not self._fault(certain_only=True) and not self._stopping
        if (is_unexplained or self._unprovoked) and not self.dead():
            # A dying rank's sockets close a moment before its death is reported.
            await self._ranks.until(self.dead, _CONFIRM_S)
            await self.advance(run)
        fault = self._fault(certain_only=self._stopping is not None)
        if isinstance(fault, RankDiedError) or not (self._stopping or self._failures("interrupt")):
            return fault
        text = reports.stopped(self._failures())
        if self._stopping and (busy := self.busy()):
            text = self.still_busy(busy)
        elif not self._stopping and fault:
            return fault
        return Stopped(f"{text}\n\nAlso, {type(fault).__name__}: {fault}" if fault else text)

    def still_busy(self, busy: list[Rank]) -> str:
        numbers = [rank.spec.rank for rank in busy]
        doing = self._stopping.description if self._stopping else ""
        doing = doing or f"An earlier cell is still running on {name_ranks(numbers)}."
        return f"{doing}\n{reports.offer_to_replace(numbers, busy[0].spec.recovery)}"

    @property
    def has_stopped_on_nan(self) -> bool:
        return any(failure.nan for failure in self._failures().values())

    @property
    def was_stopped(self) -> bool:
        """Or given up on, so that the next cell should not wait for it."""
        return self._stopping is not None or bool(self._cutter.deaf())

    def _own_errors(self) -> dict[int, p.Failure]:
        """A dying rank's sockets close a moment before its death is known, and that is no error of its peers'."""
        errors = {n: f for n, f in self._failures("error").items() if not f.ruined_device}
        unprovoked = {n: f for n, f in self._failures("group").items() if n in self._unprovoked}
        return errors if self.dead() or errors else unprovoked

    def _handled_errors(self) -> dict[int, p.Failure]:
        """Those in whose handler a rank was released, stopped or killed. Its code might have dealt with them."""
        handled = {number: failure.handled for number, failure in self._failures().items() if failure.handled}
        return handled | {rank.spec.rank: rank.handling for rank in self.dead() if rank.handling}

    def _fault(self, certain_only: bool) -> NbddpError | None:
        errors, handled = self._own_errors(), self._handled_errors()
        if dead := self.dead():
            death = death_error(dead, self._failures(), len(self._everyone))
            if errors or handled:
                death.args = (f"{death}\n\nAlso, {reports.rank_error(handled | errors)}",)
            return death
        if refusals := self._failures("refusal"):
            return reports.refusal(refusals)
        if nans := {number: failure.nan for number, failure in errors.items() if failure.nan}:
            stop = stopped_on_nan(nans)
            if unrelated := {number: failure for number, failure in errors.items() if not failure.nan}:
                stop.args = (f"{stop}\n\nAlso, {reports.rank_error(unrelated)}",)
            return stop
        if handled and not errors:
            then = self._timeout or self._deadlock
            return RankError(reports.rank_error(handled) + reports.in_handler(then), handled)
        if errors:
            others = {number: failure for number, failure in handled.items() if number not in errors}
            error = RankError(reports.rank_error(errors) + reports.also_handling(others), errors)
            error._missing_names = sorted({failure.missing_name or "" for failure in errors.values()} - {""})
            error._missing = sorted({missing for failure in errors.values() for missing in failure.missing})
            return error
        if self._timeout or self._deadlock or certain_only:
            return self._timeout or self._deadlock
        # With no other cause in sight, a collective's own failure is the error: a timeout that the user set, say.
        failures = self._failures("group")
        return (
            RankError(reports.rank_error(failures), failures) if failures and not self._failures("interrupt") else None
        )


def _busy(chosen: Mapping[int, Rank], results: Mapping[int, p.Finished]) -> list[Rank]:
    return [rank for number, rank in chosen.items() if number not in results and rank.exit is None]


def death_error(dead: list[Rank], failures: Mapping[int, p.Failure], world_size: int) -> RankDiedError:
    texts = []
    for rank in dead:
        number, failure = rank.spec.rank, failures.get(rank.spec.rank)
        assert rank.exit is not None
        texts.append(
            reports.ruin(number, failure) if failure and failure.ruined_device else reports.death(number, rank.exit)
        )
    numbers = [rank.spec.rank for rank in dead]
    if dead[0].spec.incarnation and dead[0].info is None:
        after = reports.not_replaced(numbers)
    elif any(rank.exit and rank.exit.cause for rank in dead):
        after = reports.after_lost_host(numbers)
    else:
        after = reports.after_death(numbers, world_size, dead[0].spec.recovery)
    error = RankDiedError("\n".join([*dict.fromkeys(texts), "", after]), numbers)
    error._advice = f"\n\n{after}"
    return error
