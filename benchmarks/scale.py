"""How costs grow with the number of ranks: python benchmarks/scale.py [ROW...]

`real` starts ranks through a kernel. `replayed` has none: it feeds their events to the supervisor's and the
notebook's own code, and counts CPU time. It needs Linux.
"""

import asyncio
import contextlib
import io
import pickle
import random
import statistics
import time
from array import array
from collections.abc import Callable, Iterator

from contenders import Nbddp
from meters import cpu_s, memory_mb, number, run_rows

from nbddp.charts import figure
from nbddp.charts.look import Look
from nbddp.client.run import FollowedRun
from nbddp.client.textview import print_outputs
from nbddp.launch.launcher import Launcher
from nbddp.launch.options import Options
from nbddp.protocol import codec
from nbddp.protocol import host as m
from nbddp.protocol import rank as p
from nbddp.protocol.client import RunHeader
from nbddp.results.run_metrics import RunMetrics
from nbddp.supervisor.clock import Changes
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.membership import Phase, Ranks
from nbddp.supervisor.runs.run import Run

LOGGING = "import random, time\nfor _ in range(250): nbddp.log(loss=random.random()); time.sleep(0.02)"
CELLS, TICKS, POINTS_PER_TICK = 20, 100, 10


def _table(sizes: list[int], measure: Callable[[int], dict[str, float]]) -> None:
    columns = [measure(size) for size in sizes]
    print(f"{'ranks':52}" + "".join(f"{size:>9}" for size in sizes))
    for title in columns[0]:
        print(f"{title:52}" + "".join(f"{number(column[title]):>9}" for column in columns))


def _real(ranks: int) -> dict[str, float]:
    with Nbddp(ranks) as notebook:
        cell_s = statistics.median(notebook.run("pass") for _ in range(30))
        kernel = notebook.processes()[:2]
        before_s = cpu_s(kernel)
        logging_s = notebook.run(LOGGING)
        return {
            "start to the first collective (s)": notebook.start_s,
            "an empty cell (ms)": cell_s * 1e3,
            "notebook and supervisor in 5 s of logs (% core)": 100 * (cpu_s(kernel) - before_s) / logging_s,
            "memory of all processes (MB)": memory_mb(notebook.processes()),
        }


class _Replay(Launcher):
    """Answers each task with what ranks that did one collective would send."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size
        self.script: list[bytes] = []

    def rehearse(self, task: int) -> None:
        channel = p.Channel("collective", "0", range(self._size))
        op = p.Op(channel, task, "all_reduce", "all_reduce(float32[1], SUM)")
        finished = p.Finished(task, p.RankState(task, {channel: p.Tally(task, 0)}, (op,)))
        self.script = [pickle.dumps(p.Batch(rank, 0, task, (finished,))) for rank in range(self._size)]

    def ask(self, node: int, request: m.Request) -> None:
        while self.script and isinstance(request, m.Deliver):
            self.on_news(0, pickle.loads(self.script.pop()))

    def close(self) -> None:
        pass


def _tick(rank: int, tick: int) -> bytes:
    """A tenth of a second of training: ten points, a gathered value, and a line that all ranks print."""
    steps = range(tick * POINTS_PER_TICK, (tick + 1) * POINTS_PER_TICK)
    points = p.Points({"loss": len(steps)}, array("q", steps), array("d", (random.random() for _ in steps)), tick / 10)
    return pickle.dumps(
        p.Batch(rank, 0, CELLS + 1, (points, p.Gathered("norm", tick, 1.0), p.Text("stdout", f"{tick}\n")))
    )


@contextlib.contextmanager
def _cpu_ms(samples: list[float]) -> Iterator[None]:
    began = time.process_time()
    yield
    samples.append((time.process_time() - began) * 1e3)


async def _replayed(size: int) -> dict[str, float]:
    ranks, header = Ranks(launcher := _Replay(size), changes := Changes()), RunHeader("run", tuple(range(size)))
    for rank in range(size):
        ranks.start(p.RankSpec(rank, size, "cpu", "gloo", "", 1, "", True, {}))
        ranks.all[rank].advance_to(Phase.MEMBER)
    seen = FollowedRun(header, RunMetrics(size))
    run = Run(header, changes, lambda progress: seen.take(codec.decode(codec.encode(progress))), ranks)
    driver, work = Driver(ranks, Options()), dict.fromkeys(range(size), p.Execute("", 1))
    cells, ticks, pictures, picture = [], [], [], figure.LivePicture()
    for task in range(1, CELLS + 1):
        launcher.rehearse(task)
        with _cpu_ms(cells):
            await driver.perform(run, work)
    ranks.assign(run, work)
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        for tick in range(TICKS):
            batches = [_tick(rank, tick) for rank in range(size)]
            with _cpu_ms(ticks):
                for batch in batches:
                    launcher.on_news(0, pickle.loads(batch))
                await asyncio.sleep(0)
                run.report()
                print_outputs(seen.take_output()[0])
    assert shown.getvalue().splitlines() == [f"[0-{size - 1}] {tick}" for tick in range(TICKS)]
    for _ in range(9):
        with _cpu_ms(pictures):
            picture.draw(seen.metrics.data((p.Points, "loss")), Look())
    return {
        "a cell (ms)": statistics.median(cells),
        "taking in 0.1 s of training (ms)": statistics.median(ticks),
        f"a picture of {TICKS * POINTS_PER_TICK:,} steps (ms)": statistics.median(pictures),
    }


def real() -> None:
    _table([2, 8, 32], _real)


def replayed() -> None:
    _table([32, 128, 512], lambda size: asyncio.run(_replayed(size)))


if __name__ == "__main__":
    run_rows(__doc__, [real, replayed])
