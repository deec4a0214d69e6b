"""Following a kept cluster's runs without driving it, as a terminal does."""

import contextlib
import queue
import sys

from nbddp.client import finding
from nbddp.client.connection import SupervisorConnection
from nbddp.client.run import FollowedRun
from nbddp.client.textview import TextView
from nbddp.errors import Detached, UsageError
from nbddp.protocol import client as c
from nbddp.results.run_metrics import RunMetrics

_REFRESH_S = 0.1


def watch(name: str) -> None:
    """The last run, and each that follows, until the cluster ends or Ctrl-C comes."""
    runs: queue.SimpleQueue[FollowedRun] = queue.SimpleQueue()

    def on_replay(replay: c.Replay) -> FollowedRun:
        runs.put(run := FollowedRun(replay.header, RunMetrics(replay.world_size)))
        return run

    with finding.running(name) as (place, record):
        connection = SupervisorConnection(finding.dial(place, record), name, on_replay)
    try:
        found = connection.attach(drives=False)
        _say(f"Following {name}. Ctrl-C detaches, and leaves it running. {found.remark}")
        wanted = {found.current, found.starting} - {None}
        while wanted:
            if (run := runs.get()).header.id in wanted:
                wanted.remove(run.header.id)
                _show(run, is_start=run.header.id == found.starting)
        while not (connection.ending and runs.empty()):
            with contextlib.suppress(queue.Empty):
                _show(runs.get(timeout=_REFRESH_S))
        if not isinstance(connection.ending, UsageError):
            raise connection.ending
        _say(f"{name} has been shut down.")
    except KeyboardInterrupt:
        _say(f"Detached. {name} goes on.")
    finally:
        connection.detach()


def _show(run: FollowedRun, is_start: bool = False) -> None:
    if not (run.header.label or is_start):
        return
    _say(f"--- {run.header.label or 'Starting'}")
    view = TextView()
    while not run.is_done(_REFRESH_S):
        run.note = f"Rank {run.question.rank} waits for input, which a notebook can give." if run.question else ""
        view.update(run)
    view.close(run)
    if not isinstance(run.error, Detached):
        _say(f"{type(run.error).__name__}: {run.error}" if run.error else "Done.")


def _say(text: str) -> None:
    print(text.strip(), file=sys.stderr, flush=True)
