"""The ``Cluster``: ranks, controller and process group, started and ended together."""

import atexit
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Self, TypeVar

from nbddp import protocol as p
from nbddp.cluster import placement, startup
from nbddp.cluster.driver import Driver
from nbddp.cluster.metrics import Board, Metrics
from nbddp.cluster.options import Options
from nbddp.cluster.ranks import Ranks
from nbddp.cluster.run import Run, View
from nbddp.cluster.status import Status, status_of
from nbddp.cluster.textview import TextView
from nbddp.errors import LaunchError, UsageError
from nbddp.launch import machine
from nbddp.launch.messages import CONTROLLER
from nbddp.transfer.pickling import pack, unpack
from nbddp.wording import name_ranks, parse_ranges, ranges

T = TypeVar("T")
RankList = int | str | Iterable[int] | None


class Cluster:
    """Ranks on this machine, one for each device, in one process group. They start at once.

    The arguments are the options of ``%ddp_init``::

        with nbddp.Cluster(nprocs=4) as cluster:
            cluster.run("x = rank * 2")
            assert cluster.gather("x") == [0, 2, 4, 6]
    """

    _view: Callable[[], View] = TextView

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
    ) -> None:
        chosen = None if gpus is None else parse_ranges(gpus, "--gpus")
        self._options = Options(
            nprocs, device, chosen, backend, init_method, threads, timeout, check_collectives, recovery
        )
        self._owner_pid = os.getpid()
        self._driver: Driver | None = None
        self._run: Run | None = None
        self._starting_run = threading.Lock()
        self.metrics = Metrics()
        """Every point that ``nbddp.log`` has recorded, by name."""
        self._start()

    @property
    def world_size(self) -> int:
        return len(self._placement.devices)

    def run(self, code: str, *, ranks: RankList = None) -> None:
        """Run IPython code on all ranks, or on some. Raises if a rank does."""
        if not isinstance(code, str):
            raise UsageError(f"run takes source code, not a {type(code).__name__}. For a function, use cluster.call.")
        self._cells += 1
        self._execute(p.Execute(code, self._cells), ranks)

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Call ``function`` on every rank, and return the results by rank."""
        payload = pack({"function": function, "args": args, "kwargs": kwargs})
        results = self._perform(dict.fromkeys(self._choose(None), p.Call(payload)))
        return [unpack(result)[0]["the result"] for result in results.values()]

    def push(self, variables: Mapping[str, Any], *, ranks: RankList = None) -> None:
        """Copy values to the ranks, under these names. If any rank cannot take them, none does."""
        _check_names(variables)
        chosen, work = self._choose(ranks), p.Stage(pack(variables, rehome=True))
        self._has_state = True
        self._follow(chosen, lambda run, driver: _deliver(run, driver, dict.fromkeys(chosen, work)))

    def pull(self, name: str, rank: int = 0) -> Any:
        """A copy of one rank's variable. Tensors arrive on the CPU, and a wrapped model as its plain module."""
        return self._fetch([name], self._choose(rank, "--rank"))[0][name]

    def gather(self, name: str) -> list[Any]:
        """A copy of every rank's variable, by rank."""
        return [values[name] for values in self._fetch([name], self._choose(None))]

    def copy(self, *names: str, source: int | None = None, ranks: RankList = None) -> None:
        """Give the ranks that were replaced last, or ``ranks``, these variables of a survivor's."""
        _check_names(names)
        self._follow(self._choose(None), lambda run, driver: self._copy(run, driver, names, source, ranks))

    def status(self) -> Status:
        """A table of the ranks. It does not wait for them."""
        return status_of(self._running(), busy=self._run is not None and not self._run.is_done())

    def replace(self, ranks: RankList) -> None:
        """End these ranks and start fresh ones in their place. The others keep their variables."""
        chosen = self._choose(ranks)
        if not self._options.recovery:
            raise UsageError("With --no-recovery a rank cannot be replaced. %ddp_restart starts them all afresh.")
        self._follow(self._choose(None), lambda run, driver: driver.replace(run, chosen))

    def restart(self, **changes: Any) -> None:
        """Start afresh, with these options changed. The ranks' variables are lost, and ``metrics`` are kept."""
        options = self._options.changed(**changes)
        self._check(options)
        self.shutdown()
        self._options = options
        self._start()

    def shutdown(self) -> None:
        """End every process, and remove every file, of the cluster. Calling it again does nothing."""
        driver, self._driver = self._driver, None
        if driver is None or os.getpid() != self._owner_pid:
            return
        atexit.unregister(self.shutdown)
        idle = self._run is None or self._run.is_done()
        if not idle:
            driver.ranks.launcher.close()
            assert self._run is not None
            self._run.is_done(within_s=5)
        driver.ranks.close(farewell=idle and driver.unsettled is None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        state = f"{self.world_size} ranks over {self._placement.backend}" if self._driver else "shut down"
        return f"<nbddp.Cluster: {state}>"

    # --- Life

    def _start(self) -> None:
        startup.refuse_too_many(self._options)
        ranks = Ranks(startup.keeper_env(self._options))
        try:
            run = Run((), Board(0, self.metrics), "", ranks.wake)
            self._host, self._placement = run.follow(
                self._view(), lambda run: startup.Startup(ranks, self._options, run).complete()
            )
        except BaseException:
            ranks.close(farewell=False)
            raise
        self._driver, self._run = Driver(ranks, self._options), None
        self._cells, self._has_state = 0, False
        atexit.register(self.shutdown)

    def _check(self, options: Options) -> placement.Placement:
        """Refuse options that cannot work while there is still a cluster to keep."""
        startup.refuse_too_many(options)
        return placement.place(options, self._host, machine.usable_cores(), os.environ)

    def _reconfigure(self, options: Options) -> bool:
        """Take on ``options`` in place, if they ask for the ranks that are running."""
        try:
            same_ranks = self._check(options) == self._placement
        except LaunchError as error:
            raise LaunchError(f"{error} The running cluster is unchanged.") from None
        if not same_ranks or (options.init_method, options.recovery) != (
            self._options.init_method,
            self._options.recovery,
        ):
            return False
        self._options = self._running().options = options
        return True

    def _is_lost(self) -> bool:
        return not self._running().ranks.launcher.is_running(CONTROLLER)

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

    def _follow(self, ranks: Collection[int], job: Callable[[Run, Driver], T]) -> T:
        driver = self._running()
        with self._starting_run:
            if self._run is not None and not self._run.is_done():
                raise UsageError("The ranks are busy with another run. A cluster does one thing at a time.")
            logs = f"{driver.ranks.launcher.folder}/rank*.std*"
            run = self._run = Run(ranks, Board(self.world_size, self.metrics), logs, driver.ranks.wake)
        result: T = run.follow(self._view(), lambda run: job(run, driver))
        return result

    def _perform(self, work: Mapping[int, p.UserWork]) -> dict[int, Any]:
        self._has_state |= not all(isinstance(own, p.Fetch) for own in work.values())
        return self._follow(work.keys(), lambda run, driver: driver.perform(run, work))

    def _execute(self, cell: p.Execute, ranks: RankList) -> None:
        _check_names(cell.watch)
        self._perform(dict.fromkeys(self._choose(ranks), cell))

    def _fetch(self, names: Collection[str], ranks: Collection[int]) -> list[dict[str, Any]]:
        _check_names(names)
        return [unpack(payload)[0] for payload in self._perform(dict.fromkeys(ranks, p.Fetch(tuple(names)))).values()]

    def _copy(self, run: Run, driver: Driver, names: tuple[str, ...], source: int | None, ranks: RankList) -> None:
        driver.settle(run)
        targets = sorted(driver.replaced - {source}) if ranks is None else self._choose(ranks, "--to")
        if not targets:
            raise UsageError("No rank has been replaced, so none needs a copy. To copy all the same, add --to RANKS.")
        survivors = [rank for rank in range(self.world_size) if rank not in targets]
        origin = next(iter(survivors), None) if source is None else self._choose(source, "--from")[0]
        if origin is None or origin in targets:
            advice = f"Try --from {survivors[0]}" if survivors else "Run your set-up cells again."
            raise UsageError(f"The copy is for {name_ranks(targets)}, and must come from another rank. {advice}")
        payload = driver.perform(run, {origin: p.Fetch(names, for_rank=True)})[origin]
        models = _deliver(run, driver, dict.fromkeys(targets, p.Stage(payload)))[targets[0]]
        # A newcomer has no history of backward passes, so every rank starts again from the same buckets.
        fresh = tuple(p.ModelRepair(key, rebuild_reducer=True, sync_buffers=True) for key in models)
        driver.recovery.perform(run, driver.ranks.all, p.Repair(fresh))
        driver.note_refill()
        run.notify(f"Copied {', '.join(names)} from rank {origin} to {name_ranks(targets)}.")


def _deliver(run: Run, driver: Driver, work: Mapping[int, p.Stage]) -> dict[int, Any]:
    try:
        driver.perform(run, work)
    except BaseException:
        if not driver.ranks.lost:
            driver.ranks.assign(dict.fromkeys(work, p.Commit(keep=False)), check_collectives=False)
        raise
    return driver.recovery.perform(run, [driver.ranks.all[rank] for rank in work], p.Commit(keep=True))


def _check_names(names: Collection[str]) -> None:
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()):
            raise UsageError(f"{name!r} is not the name of a variable. Assign it to one first, and use that name.")
