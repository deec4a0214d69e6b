"""Merging what ranks print alike, while each rank's output keeps its own order."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
HOLD_S = 0.8
"""How long a line waits for the other ranks to print the same."""
_LOOKAHEAD = 200


class Merger(Generic[T]):
    """A queue for each rank. The work for one item does not grow with the number of ranks that lack it."""

    def __init__(self, rank_count: int) -> None:
        self._rank_count = rank_count
        self._queues: dict[int, deque[tuple[float, T]]] = {}
        self._heads: dict[T, set[int]] = defaultdict(set)
        self._behind: dict[T, dict[int, int]] = {}
        """How often each rank has an item queued behind its head."""

    def add(self, rank: int, item: T, now: float) -> None:
        if rank not in self._queues:
            self._queues[rank] = deque()
            self._heads[item].add(rank)
        else:
            counts = self._behind.setdefault(item, {})
            counts[rank] = counts.get(rank, 0) + 1
        self._queues[rank].append((now, item))

    def release(self, rank: int) -> list[T]:
        """All that this rank has queued, unmerged."""
        return [self._pop(rank) for _ in range(len(self._queues.get(rank, ())))]

    def merge(self, now: float | None, emit: Callable[[tuple[int, ...], T], None]) -> None:
        """Emit heads, for as long as some are complete or have waited long enough. ``None`` waits for nothing."""
        while True:
            emitted = False
            for item in self._free_and_due(now):
                self._emit(item, emit)
                emitted = True
            if not emitted:
                if (stuck := self._stuck(now)) is None:
                    return
                self._emit(stuck, emit)

    def _free_and_due(self, now: float | None) -> Iterator[T]:
        """One pass over the ranks, which stays with each for as long as it can go on."""
        held: set[T] = set()
        for rank in sorted(self._queues):
            while rank in self._queues and (item := self._queues[rank][0][1]) not in held:
                if self._is_due(item, now, HOLD_S) and not self._is_awaited(item):
                    yield item
                else:
                    held.add(item)

    def _stuck(self, now: float | None) -> T | None:
        """What to let go of when heads wait for each other, or one has waited for far too long."""
        heads = list(dict.fromkeys(self._queues[rank][0][1] for rank in sorted(self._queues)))
        free = [item for item in heads if not self._is_awaited(item)] or heads
        due = next((item for item in free if self._is_due(item, now, HOLD_S)), None)
        return free[0] if due is None and any(self._is_due(item, now, 2 * HOLD_S) for item in heads) else due

    def _is_due(self, item: T, now: float | None, after_s: float) -> bool:
        ranks = self._heads[item]
        if now is None or len(ranks) >= self._rank_count:
            return True
        return all(now - self._queues[rank][0][0] >= after_s for rank in ranks)

    def _is_awaited(self, item: T) -> bool:
        """A head that another rank has further back should let that rank's head go first, and then merge."""
        others = (self._queues[rank] for rank in self._behind.get(item, ()) if rank not in self._heads[item])
        return any(later == item for queue in others for _, later in itertools.islice(queue, _LOOKAHEAD))

    def _emit(self, item: T, emit: Callable[[tuple[int, ...], T], None]) -> None:
        ranks = tuple(sorted(self._heads[item]))
        popped = [self._pop(rank) for rank in ranks]
        emit(ranks, popped[-1])

    def _pop(self, rank: int) -> T:
        queue = self._queues[rank]
        _, item = queue.popleft()
        self._heads[item].remove(rank)
        if not self._heads[item]:
            del self._heads[item]
        if not queue:
            del self._queues[rank]
            return item
        head = queue[0][1]
        self._heads[head].add(rank)
        counts = self._behind[head]
        counts[rank] -= 1
        if not counts[rank]:
            counts.pop(rank)
            if not counts:
                del self._behind[head]
        return item
