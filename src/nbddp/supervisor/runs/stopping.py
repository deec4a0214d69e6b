"""The supervisor's part in Stop: agree on a last collective, interrupt, and escalate for ranks that do not respond."""

from collections import Counter
from collections.abc import Awaitable, Callable

from nbddp.protocol import host as m
from nbddp.protocol import rank as p
from nbddp.supervisor import reports
from nbddp.supervisor.clock import now
from nbddp.supervisor.membership import Assignment, Rank, Ranks
from nbddp.supervisor.recovery import diagnosis
from nbddp.supervisor.runs.run import Run

_HOLD_S = 0.15
_GRACE_S = {"gloo": 0.25, "nccl": 1.0}  # aborting NCCL costs more than cutting gloo, so it is worth a longer wait
_FORCE_AFTER_S = 0.3
_STUCK_AFTER_S = 1.0
_LAST_CHANCE_S = 0.3


class Stopping:
    """One task, from the first press of Stop. ``release`` cuts groups."""

    def __init__(
        self, ranks: Ranks, assignment: Assignment, release: Callable[[frozenset[str]], Awaitable[None]], may_park: bool
    ) -> None:
        self._may_park = may_park
        self._ranks, self._assignment, self._task, self._release = ranks, assignment, assignment.id, release
        self._interrupted_at: float | None = None
        self._presses_handled = 0
        self._forced = False
        self._stuck_since: float | None = None
        self.description = ""

    async def advance(self, run: Run, busy: list[Rank]) -> bool:
        """Take the next step that is due. Returns whether the user has given up waiting."""
        run.prompts.close()
        if self._interrupted_at is None:
            await self._begin(run, busy)
            return False
        if now() < self._interrupted_at + _FORCE_AFTER_S:
            self._presses_handled = len(run.stop_times)  # a double click is one Stop
        elif len(run.stop_times) > self._presses_handled:
            self._presses_handled = len(run.stop_times)
            self._ranks.send(busy, p.Stop(self._task, {}, 0, self._may_park))
        elif not self._forced:
            await self._force(busy)
        elif now() > self._interrupted_at + _STUCK_AFTER_S:
            await self._describe(run, [rank for rank in busy if not rank.is_parked] or busy)
            last_press = run.stop_times[-1] if run.stop_times else 0
            return last_press > self._interrupted_at + _FORCE_AFTER_S and now() > last_press + _LAST_CHANCE_S
        return False

    async def _begin(self, run: Run, busy: list[Rank]) -> None:
        run.status = "Stopping..."
        self._ranks.question(busy, p.Hold(self._task))
        await self._ranks.until(lambda: all(rank.has_answered or rank.exit for rank in busy), _HOLD_S)
        furthest: Counter[p.Channel] = Counter()
        for rank in busy:
            furthest |= Counter({channel: tally.issued for channel, tally in rank.state.tallies.items()})
        collectives = any(rank.state.recent for rank in busy)
        grace_s = _GRACE_S["nccl" if "nccl" in busy[0].spec.backend else "gloo"] if collectives else 0
        self._ranks.send(busy, p.Stop(self._task, dict(furthest), grace_s, self._may_park))
        self._interrupted_at, self._presses_handled = now() + grace_s, len(run.stop_times)

    async def _force(self, busy: list[Rank]) -> None:
        self._forced = True
        self._ranks.question(busy, p.Probe())
        await self._ranks.until(lambda: all(rank.has_answered or rank.exit for rank in busy), _HOLD_S)
        untouched = [rank for rank in busy if not rank.state.interrupted]
        if not untouched:
            return  # what they do now is their own clean-up
        groups = diagnosis.unequal_groups(self._ranks.states())
        if not all(rank.has_answered for rank in busy):
            groups |= {rank.state.waiting.channel.group for rank in busy if rank.state.waiting}
        await self._release(groups)
        for rank in untouched:
            # From outside, this reaches a subprocess that the rank waits for, and C code that holds the GIL.
            if not rank.state.waiting and rank.spec.rank not in self._assignment.results:
                self._ranks.ask(m.Interrupt(rank.spec))

    async def _describe(self, run: Run, busy: list[Rank]) -> None:
        if self._stuck_since is None or now() > self._stuck_since + _STUCK_AFTER_S:
            self._ranks.question(busy, p.Probe())
            for rank in busy:
                rank.located = None
                self._ranks.ask(m.Locate(rank.spec))
            await self._ranks.until(lambda: all(rank.located or rank.exit for rank in busy), _LAST_CHANCE_S)
            self._stuck_since = now()
            states = {rank.spec.rank: rank.state for rank in busy}
            stuck = (reports.stuck(r.spec.rank, states, r.located, r.has_answered) for r in busy)
            self.description = self._ranks.launcher.alert() or "\n".join(stuck)
        run.status = f"{self.description}\nPress Stop again to get the notebook back, with an offer to replace it."
