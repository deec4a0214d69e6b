"""Starting, restarting and ending the ranks. The old ones go only once the new ones are known to be possible."""

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Iterator, Mapping

from nbddp.errors import LaunchError, Stopped, UsageError
from nbddp.launch import choosing, machine, surroundings
from nbddp.launch.launcher import Launcher
from nbddp.launch.options import Options
from nbddp.protocol import client as c
from nbddp.protocol import host as m
from nbddp.protocol import rank as p
from nbddp.supervisor import placement
from nbddp.supervisor.clock import Changes, now
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.membership import Ranks
from nbddp.supervisor.runs.run import Run
from nbddp.supervisor.startup import Startup, StartupForInspection

OpenLauncher = Callable[[Options], Awaitable[Launcher]]
JOB_SAVE_S = 600.0
_HANDLER_S = 5.0
_PROBE_S = 2.0
_LEAVING_RUN_S = 5.0
_FIXED = ("init_method", "recovery", "interface", "keep")
_UNCHANGED = "The running cluster is unchanged."


class Life:
    """Holds the ranks that are running, if any are. ``work`` gives the run that is in progress on them."""

    def __init__(self, changes: Changes, open_launcher: OpenLauncher, work: Callable[[], Run | None]) -> None:
        self._changes, self._open_launcher, self._work = changes, open_launcher, work
        self._sites: list[placement.SurveyedHost] = []
        self._plans: tuple[placement.Placement, ...] = ()
        self._first_env: Mapping[str, str] = {}
        self.driver: Driver | None = None
        self.has_group = True
        self.folder = ""
        """Where the ranks were started."""

    @property
    def layout(self) -> c.Layout | None:
        if not self.driver:
            return None
        first = self._plans[0]
        return c.Layout(self.driver.options, len(self.driver.ranks.all), first.backend, first.devices[0] != "cpu")

    async def start(self, run: Run, order: c.Start) -> c.Layout | None:
        old, options, before = self.driver, order.options, surroundings.current()
        try:
            if remark := self._adopt(order.surroundings):
                run.notify(remark)
            self._check(options)
            launcher = await self._same_launcher(run, options) or await self._open_launcher(options)
            await self._start_on(Ranks(launcher, self._changes), run, order)
        except BaseException as error:
            if old and self.driver is old:
                surroundings.adopt(surroundings.for_this_host(before))
                _say_unchanged(error)
            raise
        return self.layout

    async def _same_launcher(self, run: Run, options: Options) -> Launcher | None:
        """The running cluster's, with its ranks ended, if it serves. So a Slurm allocation is kept."""
        old = self.driver
        if not (old and options.is_remote and choosing.same_hosts(old.options, options)) or await self._is_lost(old):
            return None
        if options.interface != old.options.interface:
            old.ranks.answers.clear()
            await Startup(old.ranks, options, run).find_networks()
        await self.end(run, keep_hosts=True)
        return old.ranks.launcher

    async def _start_on(self, ranks: Ranks, run: Run, order: c.Start) -> None:
        old, options = self.driver and self.driver.options, order.options
        ranks.show_in(run)
        if order.queue_timeout_s is None:
            startup = Startup(ranks, options, run)
        else:
            startup = StartupForInspection(ranks, options, run, order.queue_timeout_s)
        try:
            if old and old.slurm and options.slurm:  # the new job may need the very nodes that the old one holds
                await startup.await_verdict()
                await self.end(run)
            await startup.prepare(may_open_store=not (old and old.init_method and options.init_method))
            await self.end(run)
            await startup.launch()
        except BaseException:
            await ranks.close(farewell=False)
            raise
        self.driver, self._sites, self._plans = Driver(ranks, options), startup.sites, startup.plans
        self.has_group, self.folder = order.queue_timeout_s is None, surroundings.current().folder

    async def end(self, run: Run, keep_hosts: bool = False) -> None:
        if not (driver := self.driver):
            return
        if work := self._work():
            await self._let_it_save(run, work, driver.ranks)
        self.driver, work = None, self._work()
        await driver.ranks.close(self.has_group and not (work or driver.unsettled), keep_hosts)
        await self._changes.until(lambda: not self._work(), _LEAVING_RUN_S)

    async def _let_it_save(self, run: Run, work: Run, ranks: Ranks) -> None:
        """A ``Job`` saves on Stop. Other code that has had its Stop gets a moment for its handler."""
        ranks.question(ranks.alive(), p.Probe())
        await ranks.until(lambda: all(rank.has_answered for rank in ranks.alive()), _PROBE_S)
        jobs = {rank.state.job for rank in ranks.alive()} - {""}
        if jobs == {"running"} and not work.stop_times:
            work.stop()
        patience_s = JOB_SAVE_S if jobs else _HANDLER_S if work.stop_times else 0
        run.status, began = "Waiting for the Job to save. Stop ends it without." if jobs else "", now()
        await ranks.until(lambda: work.outcome or any(at >= began for at in run.stop_times), patience_s)
        run.status = ""

    async def fit(self, asked: c.Configure) -> c.Fit:
        """If it is ``same``, the options have been taken on."""
        driver, options = self.driver, asked.options
        if driver is None or await self._is_lost(driver):
            return "nothing to lose"
        with self._borrowing(asked.surroundings):
            if self._takes_on(options):
                return "same"
        return "would lose variables" if driver.has_variables else "nothing to lose"

    def attach_with(self, options: Options) -> str:
        """Refuses those that ask for other ranks. Returns what to say of any that have applied in place."""
        assert self.driver is not None
        running = self.driver.options
        with contextlib.suppress(LaunchError, UsageError):
            if options == running:
                return ""
            if self._takes_on(options):
                return f"Your line differs from the last, so now it has {options.flags_from(running)}."
        raise UsageError(
            f"The kept cluster {running.keep} is running with other options: {running.flags_from(Options())}\n"
            f"Nothing was changed. To end it and lose its variables, run `nbddp shutdown {running.keep}`. "
            f"To attach to it as it is:\n%ddp_attach {running.keep}"
        )

    def _takes_on(self, options: Options) -> bool:
        """In place, if they ask for the ranks that are running."""
        assert self.driver is not None
        running = self.driver.options
        try:
            if any(getattr(options, name) != getattr(running, name) for name in _FIXED):
                return False
            if self._plan(options) != self._plans:
                return False
        except LaunchError as error:
            _say_unchanged(error)
            raise
        self.driver.options = options
        return True

    def notice(self) -> str:
        """Of what this torch cannot do, for the options as they are now."""
        assert self.driver is not None
        return placement.notice_of(placement.moved_on(self._sites), self.driver.options, self._plans[0])

    def _check(self, options: Options) -> None:
        """Refuse at once what is known not to work."""
        if not options.is_remote:
            placement.refuse_too_many(options.nprocs, here := machine.describe())
            if self._sites and here.env != self._sites[0].machine.env:
                return  # torch may see other GPUs now
        self._plan(options)

    def _plan(self, options: Options) -> tuple[placement.Placement, ...] | None:
        """``None`` if they need other hosts."""
        if not (self.driver and choosing.same_hosts(self.driver.options, options)):
            return None
        if options.is_remote:
            return placement.lay_out(options, self._sites)
        # The running ranks have taken memory since, which must not count against them.
        site, here = self._sites[0], machine.describe()
        here = dataclasses.replace(site.machine, cores=here.cores, env=here.env)
        return placement.lay_out(options, [dataclasses.replace(site, machine=here)])

    async def _is_lost(self, driver: Driver) -> bool:
        await driver.ranks.end_if_taken_away(suspected=False)
        launcher = driver.ranks.launcher
        has_controllers = all(launcher.is_running(node, m.CONTROLLER) for node in range(len(launcher.hosts)))
        return not has_controllers or not driver.ranks.are_reachable

    def _adopt(self, notebook: c.Surroundings) -> str:
        self._first_env = self._first_env or notebook.env
        if notebook.is_elsewhere:
            return surroundings.adopt(surroundings.for_another_host(notebook, self._first_env, has_first_env=False))
        return surroundings.adopt(surroundings.for_this_host(notebook))

    @contextlib.contextmanager
    def _borrowing(self, notebook: c.Surroundings) -> Iterator[None]:
        before = surroundings.current()
        self._adopt(notebook)
        try:
            yield
        finally:
            surroundings.adopt(surroundings.for_this_host(before))


def _say_unchanged(error: BaseException) -> None:
    if isinstance(error, Stopped):
        error.args = (f"The restart was stopped. {_UNCHANGED}",)
    elif isinstance(error, LaunchError):
        separator = "\n" if "\n" in str(error) else " "
        error.args = (f"{error}{separator}{_UNCHANGED}",)
