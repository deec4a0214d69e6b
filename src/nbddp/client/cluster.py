"""The ``Cluster``: ranks, controller and process group, started and ended together."""

import atexit
import dataclasses
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from nbddp import features
from nbddp.client.status import Status, status_of
from nbddp.client.textview import TextView
from nbddp.errors import LaunchError, RankError, Stopped, UsageError
from nbddp.launch import choosing, machine, versions
from nbddp.launch.launcher import Launcher
from nbddp.launch.options import Options
from nbddp.protocol import rank as p
from nbddp.protocol.host import CONTROLLER
from nbddp.results.metrics import Board, Metrics, Runs
from nbddp.results.tensorboard import EventFiles
from nbddp.results.warnings import RunWarning
from nbddp.supervisor import copying, placement, reports, startup, transfers
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.membership import Ranks
from nbddp.supervisor.runs.run import Run, View
from nbddp.transfer.pickling import pack, unpack
from nbddp.transfer.scattering import shares
from nbddp.wording import name_ranks, parse_ranges, ranges

T = TypeVar("T")
RankList = int | str | Iterable[int] | None
_LEAVING_RUN_S = 5.0


class Cluster:
    """Ranks, one for each device, in one process group. They start at once.

    The arguments are the options of ``%ddp_init``::

        with nbddp.Cluster(nprocs=4) as cluster:
            cluster.run("x = rank * 2")
            assert cluster.gather("x") == [0, 2, 4, 6]
    """

    def __init__(
        self,
        nprocs: int | None = None,
        *,
        device: str = "auto",
        gpus: RankList = None,
        backend: str | None = None,
        init_method: str | None = None,
        threads: int | None = None,
        timeout: float = 120.0,
        check_collectives: bool = False,
        recovery: bool = True,
        run_ahead: bool = False,
        hosts: str | os.PathLike[str] | Iterable[str] | None = None,
        hostfile: str | os.PathLike[str] | None = None,
        slurm: bool = False,
        nodes: int | None = None,
        gpus_per_node: int | str | None = None,
        partition: str | None = None,
        account: str | None = None,
        time: int | str | None = None,
        cpus_per_task: int | None = None,
        mem: int | str | None = None,
        job_name: str | None = None,
        comment: str | None = None,
        nodelist: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        sbatch: str | Sequence[str] = (),
        setup: str | Sequence[str] = (),
        interface: str | None = None,
        python: str | os.PathLike[str] | None = None,
    ) -> None:
        given = dict(locals())
        self._options = Options(**{field.name: given[field.name] for field in dataclasses.fields(Options)})
        self._owner_pid = os.getpid()
        self._driver: Driver | None = None
        self._run: Run | None = None
        self._background: tuple[Run, str] | None = None
        """The run, and how to describe it."""
        self._starting_run = threading.Lock()
        self._warnings: list[RunWarning] = []
        self.metrics = Metrics()
        """Every point that ``nbddp.log`` has recorded, by name."""
        self.runs = Runs()
        """The metrics of each run that was given a name."""
        self._start()

    @property
    def world_size(self) -> int:
        return sum(len(plan.devices) for plan in self._plans)

    @property
    def warnings(self) -> list[RunWarning]:
        """Those of the latest run, each with ``code``, ``ranks`` and ``text``. A pull does not clear them."""
        return list(self._warnings)

    def run(
        self,
        code: str,
        *,
        ranks: RankList = None,
        show: RankList = None,
        background: bool = False,
        name: str | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
    ) -> None:
        """Run IPython code on all ranks, or on some. Raises if a rank does. The options are those of ``%%ddp``."""
        if not isinstance(code, str):
            raise UsageError(f"run takes source code, not a {type(code).__name__}. For a function, use cluster.call.")
        self._execute(p.Execute(code, self._cell_number()), ranks, show, background, name, tensorboard)

    def wait(self) -> None:
        """Wait for the run in the background, if there is one, and raise its error."""
        background, self._background = self._background, None
        if background:
            background[0].join()

    def stop(self) -> str:
        """Stop the run in the background, and say how it ended."""
        if not self._background:
            return "Nothing is running in the background."
        self._background[0].stop()
        try:
            self.wait()
        except Stopped as stopped:
            return str(stopped)
        return "It had already finished."

    def debug(self, rank: int | None = None) -> None:
        """Open pdb where the last error was raised: on this rank, or on the first that raised."""
        chosen = self._choose(self._first_to_raise if rank is None else rank, "--rank")
        self._follow(chosen, lambda run, driver: self._perform(run, driver, p.Debug()))

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Call ``function`` on every rank, and return the results by rank."""
        work = p.Call(pack({"function": function, "args": args, "kwargs": kwargs}))
        results = self._follow(self._choose(None), lambda run, driver: self._perform(run, driver, work))
        return [unpack(result)[0]["the result"] for result in results.values()]

    def push(
        self, variables: Mapping[str, Any], *, ranks: RankList = None, scatter: bool = False, weights: bool = False
    ) -> None:
        """Copy values to the ranks under these names, whole or split by rank. If a rank cannot take them, none does.

        With ``weights``, each is loaded in place into the ranks' own model, optimizer or scheduler of that name.
        """
        transfers.check_names(variables)
        chosen = self._choose(ranks)
        if scatter and weights:
            raise UsageError("--weights gives every rank the whole model, so it cannot go with --scatter.")
        if scatter:
            split = {name: shares(name, value, len(chosen)) for name, value in variables.items()}
            own = [{name: parts[place] for name, parts in split.items()} for place in range(len(chosen))]
            work = {rank: p.Stage(pack(values, rehome=True)) for rank, values in zip(chosen, own, strict=True)}
        else:
            work = dict.fromkeys(chosen, p.Stage(pack(variables, rehome=True), weights))
        self._has_state = True
        self._follow(chosen, lambda run, driver: transfers.push(run, driver, work))

    def pull(self, name: str, rank: int = 0) -> Any:
        """A copy of one rank's variable. Tensors arrive on the CPU, and a wrapped model as its plain module."""
        return self._fetch([name], self._choose(rank, "--rank"))[0][name]

    def gather(self, name: str) -> list[Any]:
        """A copy of every rank's variable, by rank."""
        return [values[name] for values in self._fetch([name], self._choose(None))]

    def copy(self, *names: str, source: int | None = None, ranks: RankList = None) -> None:
        """Give the ranks that were replaced, or ``ranks``, these variables of a survivor's, or else all its models."""
        transfers.check_names(names)
        origin = None if source is None else self._choose(source, "--from")[0]
        targets = None if ranks is None else self._choose(ranks, "--to")
        self._follow(self._choose(None), lambda run, driver: copying.copy(run, driver, names, origin, targets))

    def status(self) -> Status:
        """A table of the ranks. It does not wait for them."""
        return status_of(self._running(), self._in_progress())

    def replace(self, ranks: RankList) -> None:
        """End these ranks and start fresh ones in their place. The others keep their variables."""
        chosen = self._choose(ranks)
        if not self._running().recovers:
            raise UsageError("Without recovery a rank cannot be replaced. %ddp_restart starts them all afresh.")
        self._follow(self._choose(None), lambda run, driver: driver.replace(run, chosen))

    def restart(self, **changes: Any) -> None:
        """Start afresh, with these options changed. The ranks' variables are lost, and ``metrics`` are kept.

        So is a Slurm allocation, if the new options ask Slurm for the same, or only for fewer ranks.
        """
        options = self._options.changed(**changes)
        self._check(options)
        keeps_hosts = self._driver and choosing.same_hosts(self._options, options) and not self._is_lost()
        launcher = self._running().ranks.launcher if keeps_hosts else None
        self._end(keep_hosts=launcher is not None)
        self._options = options
        self._start(launcher)

    def shutdown(self) -> None:
        """End every process, and remove every file, of the cluster. Calling it again does nothing."""
        self._end(keep_hosts=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        state = f"{self.world_size} ranks over {self._plans[0].backend}" if self._driver else "shut down"
        return f"<nbddp.Cluster: {state}>"

    # --- Life

    def _start(self, launcher: Launcher | None = None) -> None:
        self._sites: list[placement.Site] = []
        machine.refuse_windows()
        features.refuse_old_torch(versions.installed("torch"))
        if not self._options.is_remote:
            placement.refuse_too_many(self._options.nprocs, machine.describe())
        ranks = Ranks(launcher or choosing.open_launcher(self._options))
        try:
            self._run = Run((), Board(0, []), ranks)
            self._sites, self._plans = self._run.follow(
                self._view(), lambda run: startup.Startup(ranks, self._options, run).complete()
            )
        except BaseException:
            if self._run:
                self._run.stop()
                self._run.is_done(within_s=_LEAVING_RUN_S)
            ranks.close(farewell=False)
            raise
        self._driver, self._run = Driver(ranks, self._options), None
        self._cells, self._has_state, self._first_to_raise = 0, False, 0
        self._background = None
        atexit.register(self.shutdown)

    def _end(self, keep_hosts: bool) -> None:
        driver, self._driver = self._driver, None
        if driver is None or os.getpid() != self._owner_pid:
            return
        atexit.unregister(self.shutdown)
        run = self._in_progress()
        driver.ranks.close(run is None and driver.unsettled is None, keep_hosts)
        if run:
            run.is_done(within_s=_LEAVING_RUN_S)

    def _check(self, options: Options) -> tuple[placement.Placement, ...] | None:
        """Refuse options that cannot work while there is still a cluster to keep. ``None`` if they need other hosts."""
        if not options.is_remote:
            placement.refuse_too_many(options.nprocs, here := machine.describe())
        if not (self._sites and choosing.same_hosts(self._options, options)):
            return None
        sites = self._sites if options.is_remote else [dataclasses.replace(self._sites[0], machine=here)]
        return placement.lay_out(options, sites)

    def _reconfigure(self, options: Options) -> bool:
        """Take on ``options`` in place, if they ask for the ranks that are running."""
        try:
            same_ranks = self._check(options) == self._plans
        except LaunchError as error:
            raise LaunchError(f"{error} The running cluster is unchanged.") from None
        fixed = ("init_method", "recovery", "interface")
        if not same_ranks or any(getattr(options, name) != getattr(self._options, name) for name in fixed):
            return False
        notice = placement.notice_of(placement.moved_on(self._sites), options, self._plans[0])
        if options.check_collectives and notice:
            print(notice, file=sys.stderr)
        self._options = self._running().options = options
        return True

    def _is_lost(self) -> bool:
        launcher = self._running().ranks.launcher
        has_controllers = all(launcher.is_running(node, CONTROLLER) for node in range(len(launcher.hosts)))
        return not has_controllers or bool(launcher.ending())

    def _running(self) -> Driver:
        if self._driver is None:
            raise UsageError("This cluster has been shut down. Start one with %ddp_init, or with cluster.restart().")
        return self._driver

    # --- Runs

    def _choose(self, ranks: RankList, option: str = "--ranks") -> list[int]:
        everyone = list(range(self.world_size))
        if ranks is None or ranks == "all":
            return everyone
        chosen = sorted(parse_ranges(ranks, option))
        if chosen[-1] >= self.world_size:
            raise UsageError(f"{option} {ranges(chosen)}: this cluster has {name_ranks(everyone)}. Try {option} 0")
        return chosen

    def _view(self, background: bool = False) -> View:
        return TextView(redraws=not background)

    def _cell_number(self) -> int:
        """By which messages name the code that ``run`` is given."""
        self._cells += 1
        return self._cells

    def _advice_on_name(self, name: str) -> str:
        """What to tell a user whose code on the ranks does not find this name."""
        return ""

    def _in_progress(self) -> Run | None:
        return self._run if self._run and not self._run.is_done() else None

    def _new_run(self, ranks: Collection[int], board: Board | None = None, shown: list[int] | None = None) -> Run:
        driver = self._running()
        with self._starting_run:
            self._refuse_if_busy()
            self._run = Run(ranks, board or Board(self.world_size, [self.metrics]), driver.ranks, shown)
            self._warnings = self._run.warnings
            return self._run

    def _refuse_if_busy(self) -> None:
        if (run := self._in_progress()) and self._background and self._background[0] is run:
            raise UsageError(
                f"{self._background[1]} is running in the background. %ddp_wait joins it, and %ddp_stop stops it."
            )
        if run:
            raise UsageError("The ranks are busy with another run. A cluster does one thing at a time.")

    def _follow(self, ranks: Collection[int], job: Callable[[Run, Driver], T]) -> T:
        driver = self._running()
        result: T = self._new_run(ranks).follow(self._view(), lambda run: job(run, driver))
        return result

    def _perform(self, run: Run, driver: Driver, work: p.UserWork) -> dict[int, Any]:
        self._has_state = True
        try:
            return driver.perform(run, dict.fromkeys(run.ranks, work))
        except RankError as error:
            self._first_to_raise = error.ranks[0]
            replaced = [rank.spec.rank for rank in driver.ranks.all if rank.spec.incarnation]
            advice = list(filter(None, map(self._advice_on_name, error._missing_names)))
            if set(error.ranks) <= set(replaced) and len(error.ranks) < self.world_size:
                # A push would overwrite the survivors' own.
                advice = [reports.missing_on_empty_ranks(name, error.ranks) for name in error._missing_names]
            error.args = ("\n".join([error.args[0], *advice]),)
            raise

    def _execute(
        self,
        cell: p.Execute,
        ranks: RankList = None,
        show: RankList = None,
        background: bool = False,
        name: str | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
    ) -> None:
        transfers.check_names(cell.watch)
        driver, chosen, shown = self._running(), self._choose(ranks), self._choose(show, "--show")
        self._refuse_if_busy()
        files, kept = None if tensorboard is None else EventFiles(tensorboard), [self.metrics]
        if name is not None:
            self.runs._by_name[name] = Metrics()
            kept.append(self.runs[name])
        run = self._new_run(chosen, Board(self.world_size, kept, files), [rank for rank in chosen if rank in shown])
        if background:
            self._background = (
                run,
                f"Cell In[{cell.cell_number}] ({name or cell.code.strip().partition(chr(10))[0][:60]})",
            )
        follow = run.follow_in_background if background else run.follow
        follow(self._view(background), lambda run: self._perform(run, driver, cell))

    def _fetch(self, names: Collection[str], ranks: Collection[int]) -> list[dict[str, Any]]:
        transfers.check_names(names)
        earlier = self._warnings
        try:
            payloads = self._follow(ranks, lambda run, driver: transfers.fetch(run, driver, tuple(names), ranks))
        finally:
            if self._warnings is not earlier:
                self._warnings[:0] = earlier
        return [unpack(payload)[0] for payload in payloads]

    def _look_up(self, kind: str, code: str, cursor: int = 0, detail: int = 0) -> Any:
        ranks = self._running().ranks
        fullest = min(ranks.alive(), key=lambda rank: rank.spec.incarnation, default=None)
        return fullest and ranks.look_up(fullest.spec.rank, kind, code, cursor, detail)
