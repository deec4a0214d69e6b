"""One job of a check: ranks of its own on some hosts, which are examined and then ended."""

import time

from nbddp.errors import LaunchError, Stopped
from nbddp.health.bench import Bench
from nbddp.health.exam import Exam
from nbddp.launch import choosing
from nbddp.launch.options import Options
from nbddp.results.metrics import Board
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.membership import Ranks
from nbddp.supervisor.runs.run import Run
from nbddp.supervisor.startup import Startup, greet

_POLL_S = 0.05


class NeverScheduled(LaunchError):
    """Slurm refused the job, or kept it waiting too long. That says nothing of the hosts' health."""


class Job:
    """One short-lived cluster of a ``Survey``. One thread runs it. Others may read its status, and stop it."""

    def __init__(self, options: Options, exam: Exam, queue_timeout_s: float) -> None:
        self._options, self.exam, self._queue_timeout_s = options, exam, queue_timeout_s
        self._ranks: Ranks | None = None
        self._run: Run | None = None
        self._is_stopped = False

    @property
    def status(self) -> str:
        return self._run.status.partition("\n")[0].removeprefix("Starting the cluster: ") if self._run else ""

    @property
    def is_queued(self) -> bool:
        return self._ranks is None or self._ranks.launcher.is_queued

    def run(self) -> None:
        """Raises ``LaunchError`` if no rank was started, and another ``NbddpError`` if it was cut short."""
        if self._is_stopped:
            raise Stopped
        ranks = self._ranks = Ranks(choosing.open_launcher(self._options))
        try:
            run = self._run = Run((), Board(0, []), ranks)
            if self._is_stopped:
                raise Stopped
            _LenientStartup(ranks, self._options, run, self._queue_timeout_s).complete()
            bench = Bench(Driver(ranks, self._options), run, self.exam.describe)
            self.exam.conduct(bench)
        finally:
            ranks.close(farewell=False)

    def stop(self) -> None:
        self._is_stopped = True
        if self._run and not self._run.stop_times:
            self._run.stop()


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
