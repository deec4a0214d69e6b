"""Calling functions on ranks that may be broken: the client's side of an inspection."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from nbddp.client.attachment import Attachment
from nbddp.client.run import FollowedRun, View
from nbddp.errors import Stopped
from nbddp.protocol import client as c
from nbddp.protocol import rank as p
from nbddp.transfer.pickling import pack

Call = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function, and its arguments."""


def packed(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> p.Call:
    return p.Call(pack({"function": function, "args": args, "kwargs": kwargs}))


class Inspection:
    """What ``Cluster.inspect`` hands out. No call waits for another rank, so the caller sets its own deadlines."""

    def __init__(self, attachment: Attachment, run: FollowedRun) -> None:
        self._connection, self.run, self.options = attachment.connection, run, attachment.layout.options
        self.clean_up: dict[int, Call] = {}
        """A last call for each of these ranks, however the inspection ends."""

    def call(self, calls: Mapping[int, Call]) -> int:
        """Returns the task's id."""
        return int(self._ask(c.CallRanks(_packed(calls))))

    def collect(self, task: int | None = None, wait_s: float = 0) -> c.Collected:
        collected: c.Collected = self._ask(c.Collect(task, wait_s))
        return collected

    def interrupt(self, task: int) -> None:
        """Every task ends with this, which leaves alone the ranks that have finished it."""
        self._connection.tell(c.InterruptCall(task))

    def _ask(self, step: c.InspectionStep) -> Any:
        if (reply := self._connection.ask(step, until=self.run.is_done)) is None:
            raise Stopped  # the run's own error takes its place
        return reply


def inspect(attachment: Attachment, view: View, job: Callable[[Inspection], None]) -> None:
    run = attachment.new_run(range(attachment.layout.world_size))
    inspection, errors = Inspection(attachment, run), list[BaseException]()

    def work() -> None:
        try:
            job(inspection)
        except BaseException as error:
            errors.append(error)
        run.note = ""
        attachment.connection.tell(c.EndInspection(_packed(inspection.clean_up)))

    def begin() -> None:
        attachment.begin(run, c.Inspect())
        thread.start()

    thread = threading.Thread(target=work, name="nbddp-inspect", daemon=True)
    try:
        run.follow(view, begin)
    finally:
        if run.is_done() and thread.ident:
            thread.join()
    for error in errors:
        raise error


def _packed(calls: Mapping[int, Call]) -> dict[int, p.Call]:
    return {rank: packed(function, args, {}) for rank, (function, args) in calls.items()}
