"""One job of a check: a cluster of its own on some hosts, which is examined and then ended."""

import dataclasses
import threading
import time

from nbddp.cluster.cluster import Cluster
from nbddp.cluster.driver import Driver
from nbddp.cluster.options import Options
from nbddp.cluster.ranks import Ranks
from nbddp.cluster.run import Run, View
from nbddp.cluster.startup import Startup, greet
from nbddp.errors import LaunchError, NbddpError
from nbddp.health.bench import Bench
from nbddp.health.exam import Exam

_POLL_S = 0.02


class NeverScheduled(LaunchError):
    """Slurm refused the job, or kept it waiting too long. That says nothing of the hosts' health."""


class Job:
    """It is also the view of its own runs, of which it keeps the status and shows nothing."""

    def __init__(self, options: Options, exam: Exam, queue_timeout_s: float, stopping: threading.Event) -> None:
        self._options, self._exam, self._stopping = options, exam, stopping
        self.queue_timeout_s = queue_timeout_s
        self.status = "waiting for its turn"

    def run(self) -> None:
        """Raises ``LaunchError`` if no rank was started, and another ``NbddpError`` if it was cut short."""
        if self._stopping.is_set():
            raise NbddpError("The check was stopped.")
        with _Cluster(self, self._options) as cluster:
            cluster._follow((), self._examine)

    def _examine(self, run: Run, driver: Driver) -> None:
        self._exam.conduct(Bench(driver, run, lambda step: setattr(run, "status", self._exam.describe(step))))

    def update(self, run: Run) -> None:
        run.take_output()
        self.status = run.status.partition("\n")[0] or self.status
        if self._stopping.is_set() and not run.stop_times:
            run.stop()

    def close(self, run: Run) -> None:
        pass


class _Cluster(Cluster):
    def __init__(self, job: Job, options: Options) -> None:
        self._job = job
        super().__init__(**dataclasses.asdict(options))

    def _view(self, background: bool = False) -> View:
        return self._job

    def _startup(self, ranks: Ranks, run: Run) -> Startup:
        return _LenientStartup(ranks, self._options, run, self._job.queue_timeout_s)


class _LenientStartup(Startup):
    """A rank that fails to start is a finding. No default group is formed, since one bad device would spoil it."""

    def __init__(self, ranks: Ranks, options: Options, run: Run, queue_timeout_s: float) -> None:
        super().__init__(ranks, options, run)
        self._queue_timeout_s, self._submitted_at = queue_timeout_s, time.monotonic()

    def _raise_if_failed(self) -> None:
        launcher = self._launcher
        if launcher.is_queued and launcher.failure:
            raise NeverScheduled(str(launcher.failure))
        if launcher.is_queued and time.monotonic() > self._submitted_at + self._queue_timeout_s:
            raise NeverScheduled(f"not scheduled in {self._queue_timeout_s:g} s: {launcher.waiting}")
        super()._raise_if_failed()

    def _join_ranks(self) -> None:
        ranks, deadline = self._ranks, time.monotonic() + self._options.timeout
        while not all(rank.info or rank.exit for rank in ranks.all) and time.monotonic() < deadline:
            if self._run.stop_times or ranks.lost:
                self._raise_if_failed()
            self._run.status = f"starting the ranks, {sum(bool(r.info) for r in ranks.all)} of {len(ranks.all)} ready"
            greet(ranks)
            ranks.pump(self._run, _POLL_S)
