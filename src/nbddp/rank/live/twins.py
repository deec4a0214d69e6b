"""The groups in which a live task's collectives run.

Each is a gloo group with the members of one of the user's, and works on copies in the host's memory. So whatever goes
wrong in one, no GPU is left waiting and nothing need be aborted. Before each collective the members compare notes in
the store, which finds a mismatch or an absent rank at once, with no diagnosis.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.errors import UsageError
from nbddp.protocol.rank import Task
from nbddp.rank.collectives.groups import NO_DEADLINE
from nbddp.rank.collectives.signatures import Reader
from nbddp.rank.collectives.waiter_threads import WaiterThreads
from nbddp.rank.reporting.failures import Released
from nbddp.wording import name_ranks, sentence

_POLL_S = 0.02
_waiter_threads = WaiterThreads()


class Twins:
    """For one pause. Dropping it closes its groups, which must wait until every rank is done with them."""

    def __init__(self, store: dist.Store, pause: int, rank: int, raise_if_stopped: Callable[[], None]) -> None:
        self._store, self._rank = dist.PrefixStore(f"live/{pause}", store), rank
        self._raise_if_stopped = raise_if_stopped
        self._groups: dict[str, dist.ProcessGroup] = {}
        self._issued: Counter[str] = Counter()
        self._task: Task
        self.has_work_left = False
        """A wait has been abandoned, and freeing its group would wait too."""

    def begin(self, task: Task) -> None:
        self._task = task
        self._issued.clear()

    def end(self) -> None:
        self._store.set(f"{self._task.id}/left/{self._rank}", "")

    def issue(
        self, reader: Reader, name: str, members: Sequence[int], args: Sequence[Any], proceed: Callable[..., Any]
    ) -> Any:
        """In place of the operator, and returns as that would have once it was complete."""
        if reader.is_message or reader.name == "monitored_barrier":
            raise UsageError(f"A live cell cannot use {reader.name}. Try broadcast, all_gather or barrier.")
        root = reader.root(args)
        self._agree(name, members, reader.signature(args, None if root is None else members[root], strictly=False))
        if name not in self._groups:
            store, place = dist.PrefixStore(name, self._store), members.index(self._rank)
            self._groups[name] = self._aside(lambda: _torch.bare_gloo_group(store, place, len(members), NO_DEADLINE))
        originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def staged(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                copy = value.detach().to("cpu", copy=True)
                originals[id(copy)] = copy, value
                return copy
            return [staged(each) for each in value] if isinstance(value, list) else value

        def unstaged(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(unstaged, value))
            return originals[id(value)][1] if id(value) in originals else value

        at = reader.group_at
        own = [*map(staged, args[:at]), self._groups[name].boxed(), *args[at + 1 :]]
        result = proceed(_torch.keys_of_cpu(), own)
        self._aside(_torch.work_of(result).wait)
        for copy in _torch.leaves(own[0]):  # every operator's outputs come first
            originals[id(copy)][1].data.copy_(copy)
        return unstaged(result)

    def _agree(self, name: str, members: Sequence[int], signature: str) -> None:
        task, store = self._task, self._store
        if absent := set(members) - task.live:
            raise Released(f"{signature} needs {name_ranks(absent)} too. Leave out --ranks.")
        self._issued[name] += 1
        keys = {member: f"{task.id}/{name}/{self._issued[name]}/{member}" for member in members}
        store.set(keys[self._rank], signature)
        pause_s = 0.0002
        for member, key in keys.items():
            while not store.check([key]):
                if store.check([f"{task.id}/left/{member}"]) and not store.check([key]):
                    raise Released(f"Rank {member} left the cell without calling {signature}.")
                self._raise_if_stopped()
                time.sleep(pause_s := min(pause_s * 1.5, _POLL_S))
        theirs = {member: store.get(key).decode() for member, key in keys.items()}
        if other := next((own for own in theirs.values() if own != signature), None):
            who = name_ranks(member for member, own in theirs.items() if own == other)
            raise Released(f"{sentence(who)} called {other} in place of {signature}.")

    def _aside(self, call: Callable[[], Any]) -> Any:
        blocking_call, had_work_left, self.has_work_left = _waiter_threads.start(call), self.has_work_left, True
        while not blocking_call.is_done(_POLL_S):
            self._raise_if_stopped()
        self.has_work_left = had_work_left
        return blocking_call.result()
