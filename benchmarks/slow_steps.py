"""Whether the cause of slow steps is found, and at what cost: python benchmarks/slow_steps.py [ROW...]

It runs traceml-ai on the same work, and needs Linux and the `bench` extra.
"""

import contextlib
import io
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from meters import cpu_s, run_rows, spread

import nbddp

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from live_loops import TRAINING, check_against_an_undisturbed_run, training
from slowdowns import LOOP, PLANTED

RUNS, PEERS_RUNS = 5, 2
PEERS_PHASES = {
    "INPUT": ("data",),
    "COMPUTE_STRAGGLER": ("forward", "backward", "optimizer"),
    "RESIDUAL": ("other",),
}
"""By the start of traceml's verdict: the causes for which it counts as right."""
HEALTHY = {
    "an MLP with Adam": ("nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))", "1024, 256", "Adam"),
    "a CNN with BatchNorm": (
        "nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3))",
        "32, 3, 32, 32",
        "SGD",
    ),
    "a Transformer layer": ("nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)", "16, 64, 64", "AdamW"),
}
HEALTHY_LOOP = """
import torch
from torch import nn
model, data = nn.parallel.DistributedDataParallel({}), torch.randn(4, {})
optimizer = torch.optim.{}(model.parameters(), lr=1e-4)
for _ in range(15):
    for x in torch.utils.data.DataLoader(data, None):
        with around_step(model):
            optimizer.zero_grad(); model(x).pow(2).mean().backward(); optimizer.step()
"""
TINY = """
import contextlib, itertools, time, torch
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
batches = iter(torch.utils.data.DataLoader(range(10**9), None))
x = torch.ones(4)
def steps(number, pause_s, around_step=contextlib.nullcontext):
    for _ in zip(range(number), batches):
        with around_step(model):
            model(x).backward(); optimizer.step(); optimizer.zero_grad()
        if pause_s:
            time.sleep(pause_s)
"""
SWITCH = """
import gc
worker = next(each for each in gc.get_objects() if type(each).__name__ == "Worker")
points = [each for each in vars(worker._boundary).values() if type(each) is list]
points += [gc.callbacks, worker._ledger.on_issue]
with_timing, loaders = [list(point) for point in points], torch.utils.data.dataloader._BaseDataLoaderIter
timed_next, on_updated = loaders.__next__, worker._updates.on_updated
def time_steps(is_on):
    for point, listeners in zip(points, with_timing):
        point[:] = [f for f in listeners if is_on or getattr(f, "__self__", None) not in (worker._timer, worker._steps)]
    loaders.__next__ = timed_next if is_on else timed_next.__wrapped__
    worker._updates.on_updated = on_updated if is_on else lambda _: None
"""
BY_TURNS = """
import json
def cost_s(is_on):
    before_s = time.process_time()
    with_or_without(is_on)
    return time.process_time() - before_s
for _ in range(4):
    cost_s(True)
result = [(cost_s(turn % 2 == 0) - cost_s(turn % 2 == 1)) * (-1) ** turn for turn in range({})]
"""
PACES = {"back to back": (100, 0, 300), "20 ms apart": (24, 0.02, 200)}
"""Steps in a turn, the pause after each, and turns."""


@contextlib.contextmanager
def ranks(number: int) -> Iterator[nbddp.Cluster]:
    with contextlib.redirect_stderr(io.StringIO()):
        cluster = nbddp.Cluster(number, device="cpu", threads=1, ignore="all")
    with cluster:
        yield cluster


def under_traceml(code: str, number: int = 2) -> tuple[dict, str]:
    """Its verdict, and what the code wrote to the file `result`."""
    script = (
        "import torch.distributed as dist, traceml_ai\ntraceml_ai.init(mode='auto')\ndist.init_process_group('gloo')\n"
    )
    script += f"around_step = traceml_ai.trace_step\n{code}\ndist.barrier()"
    command = ["traceml", "run", "--nproc-per-node", str(number), "--run-name", "run", "--master-addr", "127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(script)
        Path(folder, "result").touch()
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        subprocess.run(
            [*command, "--aggregator-bind-host", "127.0.0.1", "train.py"], cwd=folder, env=env, capture_output=True
        )
        summary = json.loads(Path(folder, "logs/run/final_summary.json").read_text())
        return summary["step_time"]["diagnosis"], Path(folder, "result").read_text()


def causes() -> None:
    right = close = peers_right = 0
    with ranks(2) as cluster:
        cluster.run(LOOP)
        for fault, planted in PLANTED.items():
            hits, errors, verdicts = 0, [], []
            for _ in range(RUNS):
                cluster.run(f"train({fault!r}, work_s=0.01);")
                timing = cluster.timing
                cluster.run(f"step_s = train({planted.removed!r}, work_s=0.01)")
                hits += (timing.cause, timing.ranks) == planted[:2]
                errors.append(100 * (timing.possible_step_s / cluster.pull("step_s") - 1))
            for _ in range(PEERS_RUNS):
                found, _ = under_traceml(f"{LOOP}\ntrain({fault!r}, work_s=0.01, around_step=around_step)")
                phases = next((own for start, own in PEERS_PHASES.items() if found["kind"].startswith(start)), ())
                named = found["ranks"] if "STRAGGLER" in found["kind"] else [0, 1]
                peers_right += planted.cause in phases and named == planted.ranks
                verdicts.append(f"{found['kind']} {named}")
            right, close = right + hits, close + sum(abs(error) <= 15 for error in errors)
            print(f"  {fault:12}right {hits} of {RUNS}, prediction off by {spread(errors)}%; traceml: {verdicts}")
    runs = RUNS * len(PLANTED)
    print(f"  nbddp: {right} of {runs} right, {close} predictions within 15%")
    print(f"  traceml: {peers_right} of {PEERS_RUNS * len(PLANTED)} right")


def healthy() -> None:
    with ranks(2) as cluster:
        cluster.run("from contextlib import nullcontext as around_step")
        for name, parts in HEALTHY.items():
            timings = []
            for _ in range(10):
                cluster.run(HEALTHY_LOOP.format(*parts))
                timings.append(cluster.timing)
            alarms, step_ms = [own.verdict for own in timings if own.cause], [own.step_s * 1e3 for own in timings]
            verdicts = [under_traceml(HEALTHY_LOOP.format(*parts))[0]["kind"] for _ in range(PEERS_RUNS)]
            print(f"  {name}, {spread(step_ms)} ms a step: {len(alarms)} alarms in 10 {alarms}; traceml: {verdicts}")


def cost() -> None:
    """The rank's CPU time by turns with and without, once the first steps are over. Ours adds the other processes'."""

    def mean(differences_s: list[float], steps: int) -> str:
        each = [seconds / steps * 1e6 for seconds in differences_s]
        return f"{statistics.mean(each):.0f} ± {statistics.stdev(each) / len(each) ** 0.5:.0f}"

    for title, (number, pause_s, turns) in PACES.items():
        steps, others_s = f"steps({number}, {pause_s}", {}
        with ranks(1) as cluster:
            cluster.run(f"{TINY}{SWITCH}\nwith_or_without = lambda is_on: (time_steps(is_on), {steps}))")
            cluster.run(BY_TURNS.format(turns))
            ours, rank = cluster.pull("result"), cluster.status()[0].pid
            others = [psutil.Process(), *(p for p in psutil.Process().children(recursive=True) if p.pid != rank)]
            for is_on in (True, False):
                before_s = cpu_s(others)
                cluster.run(f"for _ in range({turns}): with_or_without({is_on})")
                others_s[is_on] = (cpu_s(others) - before_s) / turns / number
        code = f"{TINY}\nwith_or_without = lambda is_on: {steps}, around_step if is_on else contextlib.nullcontext)"
        code += f"{BY_TURNS.format(turns)}\nopen('result', 'w').write(json.dumps(result))"
        theirs = json.loads(under_traceml(code, 1)[1])
        print(
            f"  steps {title} (µs a step): nbddp {mean(ours, number)} on the rank and "
            f"{(others_s[True] - others_s[False]) * 1e6:.0f} elsewhere; traceml {mean(theirs, number)} on the rank"
        )


def live() -> None:
    chance, loop = random.Random(0), TRAINING.replace("step += 1", "step += 1; time.sleep(0.02)")
    with ranks(2) as cluster, contextlib.redirect_stderr(io.StringIO()):
        starts, ends = [], []
        with contextlib.redirect_stdout(io.StringIO()):
            with training(cluster, code=loop):
                for _ in range(200):
                    time.sleep(chance.uniform(0, 0.05))
                    starts.append(time.time())
                    cluster.run("began = [*globals().get('began', ()), time.time()]", live=True)
                    ends.append(time.time())
            step_s, began = cluster.timing.step_s, cluster.pull("began")
            check_against_an_undisturbed_run(cluster)
        for title, times in (("began", began), ("had returned", ends)):
            waits = [1e3 * (later - start) for start, later in zip(starts, times, strict=True)]
            print(f"  with steps of {step_s * 1e3:.0f} ms, 200 live cells {title} after {spread(waits)} ms")
        print("  the run is bit-equal to an undisturbed one")


if __name__ == "__main__":
    run_rows(__doc__, [causes, healthy, cost, live])
