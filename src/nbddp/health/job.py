"""One job of a check: ranks of its own on some hosts, which are examined and then ended."""

from nbddp.client.cluster import Cluster
from nbddp.client.frontend import Frontend
from nbddp.client.run import FollowedRun, View
from nbddp.errors import Stopped
from nbddp.health.bench import Bench
from nbddp.health.exam import Exam
from nbddp.launch.options import Options


class CheckJob(Frontend):
    """One thread runs it. Others may read its status, and stop it. It is its own cluster's view, and shows nothing."""

    def __init__(self, options: Options, exam: Exam, queue_timeout_s: float) -> None:
        super().__init__()
        self._options, self.exam, self._queue_timeout_s = options, exam, queue_timeout_s
        self._run: FollowedRun | None = None
        self._is_stopped = False

    @property
    def status(self) -> str:
        return self._run.status.partition("\n")[0].removeprefix("Starting the cluster: ") if self._run else ""

    @property
    def is_queued(self) -> bool:
        return self._run is None or self._run.moment.is_queued

    def run(self) -> None:
        """Raises ``LaunchError`` if no rank was started, and another ``NbddpError`` if it was cut short."""
        if self._is_stopped:
            raise Stopped
        with Cluster.for_inspection(self._options, self._queue_timeout_s, frontend=self) as cluster:
            cluster.inspect(lambda inspection: self.exam.conduct(Bench(inspection, self.exam.describe)))

    def stop(self) -> None:
        self._is_stopped = True

    def view(self, background: bool = False) -> View:
        return self

    def open(self, run: FollowedRun) -> None:
        self._run = run

    def update(self, run: FollowedRun) -> None:
        if self._is_stopped and not run.stop_times:
            run.stop()

    def close(self, run: FollowedRun) -> None:
        pass
