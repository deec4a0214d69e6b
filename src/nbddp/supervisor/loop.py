"""The one loop that owns a cluster. It knows nothing of sockets or processes, which ``main`` gives it."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Coroutine
from enum import Enum
from typing import TYPE_CHECKING, Any, assert_never

from nbddp.errors import NbddpError, RunIsEnding, Stopped, UsageError
from nbddp.protocol import client as c
from nbddp.supervisor import orders, reports
from nbddp.supervisor.clients import Clients, Send, without_value
from nbddp.supervisor.clock import Changes
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.inspection import InspectionRun
from nbddp.supervisor.life import Life, OpenLauncher
from nbddp.supervisor.live import LiveOrder, LiveRun
from nbddp.supervisor.recovery.recovery import Postponed
from nbddp.supervisor.runs.run import Run
from nbddp.supervisor.status import status_of
from nbddp.supervisor.tracking import Feeds

if TYPE_CHECKING:
    from nbddp.supervisor.history import RunHistory

_log = logging.getLogger(__name__)
_STOPPING_START_S = 120.0


class ClusterState(Enum):
    """The cluster's. Each value ends the sentence "The cluster ..."."""

    EMPTY = "has no ranks"
    STARTING = "is starting"
    READY = "is running"
    SAVING = "is saving its results, as it was idle for so long"
    ENDING = "is shutting down"
    ENDED = "has been shut down"


class Supervisor:
    """``handle`` takes each request. Whatever has to wait becomes a coroutine, so the loop itself never does.

    There are three runs at most: ``work`` on the ranks, a live one between two of its steps, and one that starts or
    ends the ranks. Only a kept cluster has a ``history``.
    """

    def __init__(self, send: Send, open_launcher: OpenLauncher, history: "RunHistory | None", log_path: str) -> None:
        self.clients, self.history, self._log_path = Clients(send), history, log_path
        self._changes = Changes()
        self.transitions = Changes()
        """Of the state, the run in progress and the clients."""
        self.life = Life(self._changes, open_launcher, lambda: self.work)
        self._feeds = Feeds(self._changes, self._notify)
        self.state = ClusterState.EMPTY
        self.work: Run | None = None
        self._life_run: Run | None = None
        self._live_run: Run | None = None
        self._inspection: InspectionRun | None = None
        self._coroutines: set[asyncio.Task[None]] = set()
        self.remark = ""
        """For the next notebook that attaches."""
        self.has_cited_log = False

    # --- Requests

    def handle(self, client: bytes, request: c.ClientRequest) -> None:
        def reply(value: Any = None, error: BaseException | None = None) -> None:
            if request.id:
                self.clients.send(client, c.Reply(request.id, value, error))

        try:
            if isinstance(request.body, c.Attach):
                reply(self._attach(client, request.body))
            elif client not in self.clients.names:
                self.clients.send(client, c.Dismissed("This notebook is no longer attached to the cluster."))
            elif isinstance(request.body, c.Detach):
                self.forget(client)
                reply()
            elif client != self.clients.driver:
                raise UsageError("A terminal only watches. To drive the cluster, attach a notebook.")
            else:
                self._obey(client, request.body, reply)
        except Exception as error:
            reply(error=self._for_user(error))

    def _obey(self, client: bytes, body: c.DriversBody, reply: Callable[..., None]) -> None:
        runs = {run.id: run for run in (self.work, self._live_run, self._life_run) if run}
        match body:
            case c.BeginRun():
                self._begin(client, body.header, body.order)
            case c.StopRun():
                if body.run in runs:
                    runs[body.run].stop()
            case c.AnswerPrompt():
                if body.run in runs:
                    runs[body.run].answer(body.question, body.text)
            case c.Seen():
                if self.history and body.run in self.history.by_id:
                    self.history.by_id[body.run].is_seen = True
            case c.Configure():
                self._spawn(self._reply_with(self._configure(body), reply))
            case c.GetStatus():
                self._spawn(self._reply_with(status_of(self._driver(), self.work), reply))
            case c.GetLayout():
                reply(self.life.layout)
            case c.GetFirstToRaise():
                reply(self._driver().first_to_raise)
            case c.LookUpName():
                self._spawn(self._reply_with(self._driver().ranks.look_up(body), reply))
            case c.CallRanks() | c.Collect() | c.InterruptCall() | c.EndInspection():
                if self._inspection:
                    self._inspection.take(body, reply)
            case _:
                assert_never(body)

    async def _configure(self, asked: c.Configure) -> tuple[c.Fit, str]:
        fit = await self.life.fit(asked)
        return fit, self.life.notice() if fit == "same" and asked.options.check_collectives else ""

    async def _reply_with(self, result: Awaitable[Any], reply: Callable[..., None]) -> None:
        try:
            reply(await result)
        except Exception as error:
            reply(error=self._for_user(error))

    # --- Clients

    def _attach(self, client: bytes, asked: c.Attach) -> c.Welcome:
        if self.state in (ClusterState.ENDING, ClusterState.ENDED):
            raise UsageError(f"The cluster {self.state.value}. Try again in a moment.")
        ranks = self.life.driver.ranks if self.life.driver else None
        lost = ranks.lost if ranks and not ranks.are_reachable else None
        news = str(reports.loss(lost)) if lost else ""
        if asked.options and ranks and not lost:
            news = self.life.attach_with(asked.options)
        for run in filter(None, (self.work, self._life_run)):
            run.report()  # what is replayed must be all that has been published
        if asked.drives and (earlier := self.clients.driver) and earlier != client:
            self.clients.send(earlier, c.Dismissed(f"Another notebook ({asked.who}) has attached, and drives now."))
            self.forget(earlier)
        self.clients.add(client, asked)
        self.transitions.announce()
        if not self.history:
            return c.Welcome(self.life.layout)
        for replay in self.history.replays():
            self.clients.send(client, replay)
        latest, work = self.history.latest, None if self.state is ClusterState.SAVING else self.work
        is_unseen = self.history.has_unseen_end
        current = work.id if work and not is_unseen else latest.header.id if latest else None
        remark, self.remark = self.remark, "" if asked.drives else self.remark
        starting = self._life_run.id if self._life_run else None
        return c.Welcome(
            self.life.layout, starting, current, is_unseen or bool(work), f"{remark} {news}".strip(), bool(lost)
        )

    def forget(self, client: bytes) -> None:
        """It has gone. Its run goes on, unless that was to take each step from it."""
        if client == self.clients.driver and self._inspection:
            self._inspection.take(c.EndInspection({}))
        if client == self.clients.driver and self._live_run:
            self._live_run.stop()  # or the training would wait for nobody
        self.clients.remove(client)
        self.transitions.announce()

    # --- Runs

    def _begin(self, client: bytes, header: c.RunHeader, order: c.Order) -> None:
        if refusal := self._refusal(order, header.is_live):
            self.clients.send(client, c.RunProgress(header.id, c.Moment(), outcome=c.RunOutcome(error=refusal)))
            return
        _log.info("run %s: %s", header.id, type(order).__name__)
        if header.is_live and self.work and isinstance(order, LiveOrder):
            self._begin_live(client, header, order, self.work)
            return
        run = self._new_run(header, client)
        if isinstance(order, c.Start):
            self._life_run = run
            self._enter(ClusterState.STARTING)
            self._spawn(self._conduct(run, self.life.start(run, order)))
        elif isinstance(order, c.Shutdown):
            self._shut_down(run)
        elif isinstance(order, c.Inspect):
            self._inspection = InspectionRun(self._driver(), run, self.life.has_group)
            self._put_to_work(run, self._inspection.conduct())
        else:
            self._put_to_work(run, self._carry_out(run, order, self._driver()))

    def _begin_live(self, client: bytes, header: c.RunHeader, order: LiveOrder, training: Run) -> None:
        """Only the client that asks is shown it, and no history keeps it."""
        driver = self._driver()
        run = self._live_run = Run(header, self._changes, functools.partial(self.clients.send, client), driver.ranks)
        run.ignored = driver.options.ignored
        self._spawn(self._conduct(run, LiveRun(run, training, driver).carry_out(order)))

    def _refusal(self, order: c.Order, is_live: bool) -> UsageError | None:
        if isinstance(order, c.Shutdown):
            allowed = self.state not in (ClusterState.ENDING, ClusterState.ENDED)
        else:
            allowed = self.state is ClusterState.READY or (
                self.state is ClusterState.EMPTY and isinstance(order, c.Start)
            )
        if not allowed:
            return UsageError(f"The cluster {self.state.value}. Try again in a moment.")
        if is_live and not (self.work and self.work.header.label):
            return RunIsEnding("The background run has ended, so nothing was run. Try again.")
        if (self._live_run if is_live else self.work) and not isinstance(order, c.Start | c.Shutdown):
            return UsageError("The ranks are busy with another run. A cluster does one thing at a time.")
        return None

    def _new_run(self, header: c.RunHeader, owner: bytes | None) -> Run:
        """A run without an owner is the supervisor's own, which no client is shown."""
        ranks = self.life.driver.ranks if self.life.driver else None
        if owner:
            self.clients.announce(header, world_size := len(ranks.all) if ranks else 0)
            if self.history:
                self.history.begin(header, world_size)
        return Run(header, self._changes, functools.partial(self._publish, owner), ranks)

    def _publish(self, owner: bytes | None, progress: c.RunProgress) -> None:
        if owner:
            self.clients.publish(progress, owner)
        if self.history:
            self.history.add(without_value(progress))

    def _put_to_work(self, run: Run, job: Awaitable[Any]) -> None:
        self.work, run.ignored = run, self._driver().options.ignored
        self._driver().ranks.show_in(run)
        self.transitions.announce()
        self._spawn(self._conduct(run, job))

    async def _carry_out(self, run: Run, order: orders.Order, driver: Driver) -> Any:
        async with self._feeds.tracking(run):
            return await orders.carry_out(order, run, driver)

    async def _conduct(self, run: Run, job: Awaitable[Any]) -> None:
        """Every run ends here, once, whatever its job does."""
        value, error = None, None
        try:
            value = await job
        except (Exception, Stopped) as raised:
            error = self._for_user(raised)
        driver, is_over = self.life.driver, False
        if run is self.work:
            self.work = self._inspection = None
        elif run is self._live_run:
            self._live_run = None
        elif run is self._life_run:
            self._life_run, is_over = None, driver is None
        run.end(c.RunOutcome(value, error, bool(driver and driver.ranks.assignment_of(run)), is_over))
        if is_over:
            self._enter(ClusterState.ENDED)
        elif self.state is ClusterState.STARTING and not self._life_run:
            self._enter(ClusterState.READY)
        self.transitions.announce()

    # --- The supervisor's own runs

    def shut_down(self) -> None:
        """As on a client's ``Shutdown``."""
        if self.state not in (ClusterState.ENDING, ClusterState.ENDED):
            self._shut_down(self._new_run(c.RunHeader("shutdown"), None))

    def _shut_down(self, run: Run) -> None:
        async def end(starting: Run | None) -> None:
            if starting:
                starting.stop()
                await self._changes.until(lambda: starting.outcome, _STOPPING_START_S)
            await self.life.end(run)
            await self._feeds.finish(run)

        starting, self._life_run = self._life_run, run
        self._enter(ClusterState.ENDING)
        self._spawn(self._conduct(run, end(starting)))

    async def save(self, job: Callable[[Run, Driver], Awaitable[Any]]) -> c.RunOutcome:
        """For the lease, with no run in progress. Clients may attach meanwhile, but can only shut down."""
        driver, result = self._driver(), []

        async def keeping_result() -> None:
            result.append(await job(run, driver))

        run = self._new_run(c.RunHeader("save", tuple(range(len(driver.ranks.all)))), None)
        self._enter(ClusterState.SAVING)
        self._put_to_work(run, keeping_result())
        while not run.outcome:
            await self.transitions.next(1)
        if self.state is ClusterState.SAVING:
            self._enter(ClusterState.READY)
        return c.RunOutcome(next(iter(result), None), run.outcome.error)

    # --- Plumbing

    def _enter(self, state: ClusterState) -> None:
        _log.info("%s -> %s", self.state.name, state.name)
        self.state = state
        self.transitions.announce()

    def _notify(self, text: str) -> None:
        """In the run in progress, or else in the next."""
        if self.life.driver:
            self.life.driver.ranks.notify(text)

    def _driver(self) -> Driver:
        if not self.life.driver:
            raise UsageError(f"The cluster {self.state.value}.")
        return self.life.driver

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._coroutines.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._coroutines.discard)

    def _for_user(self, error: BaseException) -> BaseException:
        """One that pickles, and holds no frame. If the fault is in our machinery, it says where the log is."""
        if isinstance(error, Postponed):
            return Stopped("Stopped while the ranks were at nbddp's own work, which they finish before the next cell.")
        if not isinstance(error, NbddpError | Stopped):
            _log.error("A fault of the supervisor's own", exc_info=error)
            error = reports.ours(NbddpError(f"nbddp's supervisor failed at this: {type(error).__name__}: {error}"))
        if isinstance(error, NbddpError) and error._is_ours:
            _log.error("%s", error)
            error.add_note(f"The supervisor's log: {self._log_path}")
            self.has_cited_log = True
        error.__context__ = error.__cause__ = None
        return error.with_traceback(None)
