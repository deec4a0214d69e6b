"""Doing live tasks while the loop is paused, apart from all that follows the training."""

import contextlib
import gc
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbddp.errors import UsageError
from nbddp.protocol import rank as p
from nbddp.rank.collectives.groups import Groups
from nbddp.rank.live import loop_variables
from nbddp.rank.live.pause import Pauser, Request
from nbddp.rank.live.rates import RateWatch
from nbddp.rank.live.twins import Twins
from nbddp.rank.models.registry import Models
from nbddp.rank.patches.live import sparing_training
from nbddp.rank.reporting import failures
from nbddp.rank.reporting.reporter import Reporter
from nbddp.rank.safe_points import calls_users_code
from nbddp.rank.shell.variables import Variables
from nbddp.rank.timing.timer import StepTimer

_abandoned: list[Twins] = []


@dataclass
class Visits:
    """``Worker`` makes one, and gives ``visit`` to the ``Pauser``."""

    spec: p.RankSpec
    namespace: dict[str, Any]
    pauser: Pauser
    reporter: Reporter
    groups: Groups
    models: Models
    variables: Variables
    timer: StepTimer
    rates: RateWatch
    followers: Sequence[Callable[[], contextlib.AbstractContextManager[None]]]
    """Each makes something that follows the training look away."""
    perform: Callable[[p.Work], Any]
    finish: Callable[[p.Task, Any, p.Failure | None], p.Finished]

    def visit(self, request: Request, tasks: Iterator[p.Task]) -> None:
        began_at = time.perf_counter()
        self.timer.discard_step()
        self.reporter.flush()  # so that the mark on the charts comes after this step's points
        twins = Twins(self.groups.store, request.id, self.spec.rank, self.pauser.raise_if_stopped)
        with contextlib.ExitStack() as stack:
            for look_away in self.followers:
                stack.enter_context(look_away())
            stack.enter_context(self.groups.diverted(twins))
            stack.callback(self.variables.commit, keep=False)
            for task in tasks:
                self._do(task, twins)
        if twins.has_work_left:
            _abandoned.append(twins)
        self.timer.leave_out(time.perf_counter() - began_at)

    def _do(self, task: p.Task, twins: Twins) -> None:
        with self.reporter.aside(task.id):
            twins.begin(task)
            value, failure = self._attempt(task.work)
            if failure:
                gc.collect()  # the failed cell's frames sit in reference cycles, and the training needs their memory
            with contextlib.suppress(RuntimeError):  # a store that has gone, or a ruined GPU, fails the training too
                twins.end()
                self.reporter.await_gpu(for_evidence=False)
            self.reporter.flush(self.finish(task, value, failure))

    @calls_users_code
    def _attempt(self, work: p.Work) -> tuple[Any, p.Failure | None]:
        stack = loop_variables.users_frames(sys._getframe())
        try:
            with (
                loop_variables.in_view(self._mentions(work), self.namespace, stack),
                self.rates.watching(),
                sparing_training(self.models, self.spec.device),
                contextlib.nullcontext() if isinstance(work, p.Commit) else self.pauser.stoppable(),
            ):
                return self.perform(work), None
        except BaseException as error:
            if isinstance(error, UsageError) and not isinstance(work, p.Execute):
                return None, p.Failure("refusal", "UsageError", str(error))
            return None, failures.describe(error)

    def _mentions(self, work: p.Work) -> str:
        match work:
            case p.Execute():
                return work.code
            case p.Fetch() | p.Stage():
                return " ".join(work.names)
            case p.Commit():
                return " ".join(self.variables.staged_names())
        return ""
