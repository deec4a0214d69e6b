"""Feeding a run's points to its trackers. The loop only ever writes to a pipe, which does not wait."""

import asyncio
import contextlib
import os
import pickle
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Callable

from nbddp.launch.local.children import python_command
from nbddp.protocol import client as c
from nbddp.protocol import rank as p
from nbddp.results.trackers.adapters import Ending
from nbddp.results.trackers.choosing import SETTINGS
from nbddp.results.trackers.main import Batch, Opening
from nbddp.supervisor.clock import Changes
from nbddp.supervisor.runs.run import Run

_CELL_WAITS_S = 20.0
_AFTER_STOP_S = 0.3
_SHUTDOWN_WAITS_S = 30.0
_LAST_POINTS_S = 600.0


class _Feed:
    """One tracker's process, for one run."""

    def __init__(self, option: str, process: Process) -> None:
        assert process.stdin and process.stdout
        self.option, self.process, self.stdin, self.stdout = option, process, process.stdin, process.stdout

    def send(self, message: Opening | Batch | Ending) -> None:
        if not self.stdin.is_closing():
            self.stdin.write(pickle.dumps(message))

    def take(self, rank: int, points: p.Points) -> None:
        self.send(Batch(rank, points, time.time()))


class Feeds:
    """A tracker that is behind when its run ends goes on while the next ones run."""

    def __init__(self, changes: Changes, notify: Callable[[str], None]) -> None:
        self._changes, self._notify = changes, notify
        self._listeners: dict[_Feed, asyncio.Task[None]] = {}

    @contextlib.asynccontextmanager
    async def tracking(self, run: Run) -> AsyncIterator[None]:
        feeds = [feed for tracking in run.header.trackings if (feed := await self._open(tracking, run))]
        run.on_points = [feed.take for feed in feeds]
        ending: Ending = "failed"
        try:
            yield
            ending = "finished"
        finally:
            run.on_points = []
            for feed in feeds:
                feed.send("stopped" if run.stop_times else ending)
                asyncio.get_running_loop().call_later(_LAST_POINTS_S, feed.stdin.close)
            if behind := await self._await(feeds, run, _AFTER_STOP_S if run.stop_times else _CELL_WAITS_S):
                run.notify(f"{behind}: The last points are still being sent, while you go on.")

    async def finish(self, run: Run) -> None:
        """Before the supervisor ends."""
        if behind := await self._await(list(self._listeners), run, _SHUTDOWN_WAITS_S):
            run.notify(f"{behind}: Not all points could be sent in time. They are in the cluster's metrics.")

    async def _await(self, feeds: list[_Feed], run: Run, timeout_s: float) -> str:
        """Or until a further Stop. Returns the options of those that are not done."""

        def behind() -> str:
            return ", ".join(dict.fromkeys(feed.option for feed in feeds if feed in self._listeners))

        stops = len(run.stop_times)
        if behind():
            run.status = f"{behind()}: Sending the last points. Stop ends this wait."
            await self._changes.until(lambda: not behind() or len(run.stop_times) > stops, timeout_s)
        return behind()

    async def _open(self, tracking: c.Tracking, run: Run) -> _Feed | None:
        env = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS[tracking.tracker])}
        try:
            process = await asyncio.create_subprocess_exec(
                *python_command("nbddp.results.trackers.main", "main"),
                stdin=PIPE,
                stdout=PIPE,
                stderr=DEVNULL,
                cwd=tracking.folder if os.path.isdir(tracking.folder) else None,
                env=env | dict(tracking.env),
                start_new_session=True,
            )
        except OSError as error:
            run.notify(f"--{tracking.tracker}: Nothing is tracked, and the run goes on. {error}")
            return None
        feed = _Feed(f"--{tracking.tracker}", process)
        feed.send(Opening(tracking, run.header.name, len(run.ranks)))
        self._listeners[feed] = asyncio.create_task(self._listen(feed))
        return feed

    async def _listen(self, feed: _Feed) -> None:
        """An empty line is its last, if it ends as it meant to."""
        while (line := await feed.stdout.readline()).strip():
            self._notify(f"{feed.option}: {line.decode().strip()}")
        if not line:
            self._notify(f"{feed.option}: Its process has ended early. The points are in the cluster's metrics.")
        feed.stdin.close()
        await feed.process.wait()
        del self._listeners[feed]
        self._changes.announce()
