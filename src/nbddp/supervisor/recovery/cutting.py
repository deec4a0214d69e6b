"""Cutting process groups for a task, so that the ranks that wait in them raise."""

import math
from collections.abc import Callable

from nbddp.protocol import rank as p
from nbddp.supervisor.clock import now
from nbddp.supervisor.membership import Rank, Ranks
from nbddp.supervisor.recovery import diagnosis

_DRAIN_S = 1.0
_SEAL_S = 1.0
_DEAF_S = 5.0


class Cutter:
    """``busy`` gives the ranks that are still at the task."""

    def __init__(self, ranks: Ranks, busy: Callable[[], list[Rank]]) -> None:
        self._ranks, self._busy = ranks, busy
        self.released: set[str] = set()
        """The groups that have been cut."""
        self._unsealed: dict[Rank, int] = {}
        """The ranks that did not answer the last seal in time, and which of their answers that will be."""
        self._sealed_at = math.inf

    async def release(self, groups: frozenset[str]) -> None:
        if groups := groups - self.released:
            self.released |= groups
            await self._cut(groups)

    async def release_all(self) -> None:
        self.released |= {channel.group for state in self._ranks.states().values() for channel in state.tallies}
        await self._cut(None)

    def forget(self) -> None:
        """The groups have been formed again."""
        self.released, self._unsealed, self._sealed_at = set(), {}, math.inf

    def deaf(self) -> list[Rank]:
        """Ranks that cannot be released: C code waits for the GPU with the GIL held, so they cannot abort."""
        is_late = now() > self._sealed_at + _DEAF_S
        return [rank for rank in self._busy() if is_late and rank.answers < self._unsealed.get(rank, 0)]

    async def _cut(self, groups: frozenset[str] | None) -> None:
        alive, spec = self._ranks.alive(), self._ranks.all[0].spec
        if spec.device != "cpu" and spec.recovery:
            await self._seal(alive, groups)
        self._ranks.send(alive, p.Release(groups, frozenset(rank.spec.rank for rank in self._unsealed)))

    async def _seal(self, alive: list[Rank], groups: frozenset[str] | None) -> None:
        """On NCCL no rank may abort until every rank knows whether that spoils it. ``rank/nccl`` says why."""
        states = self._ranks.states()
        gone = states.keys() - {rank.spec.rank for rank in self._busy() if not rank.is_parked}
        self._ranks.question(alive, p.Seal(groups, diagnosis.final_counts(states, gone, groups or ()), _DRAIN_S))
        await self._ranks.until(lambda: all(r.has_answered or r.exit for r in alive), _DRAIN_S + _SEAL_S)
        self._unsealed = {rank: rank.questions for rank in alive if rank.info and not rank.has_answered}
        self._sealed_at = now()
