"""The same work on nbddp and its peers, by turns: python benchmarks/compare.py [ROW...]

Each figure is a median, with the least and the greatest in brackets. It needs Linux and the `bench` extra.
"""

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from contenders import (
    Contender,
    EarlierNbddp,
    Ipyparallel,
    JupyterDistributed,
    Nbddp,
    NbddpRunningAhead,
    NbddpWithoutRecovery,
    Torchrun,
    TorchrunGivingWay,
)
from meters import cpu_s, gloo_polling_s, memory_mb, number, parse_rows, peak_growth_mb, spread

PUSHED_MB = 256
FLOOD_PATIENCE_S = 45
NOTEBOOKS = (Nbddp, Ipyparallel, JupyterDistributed)
TRAINING = """
import time
from torch import nn
layers = [layer for _ in range({depth}) for layer in (nn.Linear({width}, {width}, device=device), nn.ReLU())]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn({batch}, {width}, device=device)
log = nbddp.log if "nbddp" in globals() else lambda loss: None
def step(fail=False):
    loss = (model(batch) - batch).pow(2).mean()
    assert not fail
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss
step().item();
"""
SMALL = TRAINING.format(depth=4, width=256, batch=320)
ON_A_GPU = {
    "the GPU sets the pace": TRAINING.format(depth=8, width=4096, batch=512),
    "Python sets the pace": TRAINING.format(depth=80, width=1024, batch=64),
}

HEAVY = """
layers = [nn.Linear(1024, 1024, device=device) for _ in range(240)]
heavy = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), gradient_as_bucket_view=True)
heavy_optimizer = torch.optim.SGD(heavy.parameters(), lr=0)
"""
HEAVY_STEP = """
heavy(batch.new_ones(1, 1024) * rank).sum().backward(); heavy_optimizer.step(); heavy_optimizer.zero_grad(False)
time.sleep(0.3); ended_s = time.process_time()
"""

IN_TURNS = """
for _ in range(100): log(loss=step())
for _ in range({turns}):
    if rank == 0:
        with open("turn") as pipe: pipe.read()
    dist.barrier(); log(loss=step())
    began = time.process_time()
    for _ in range(20): log(loss=step())
    total = torch.tensor(time.process_time() - began); dist.all_reduce(total)
    if rank == 0:
        with open("answer", "w") as pipe: pipe.write(repr(total.item() / 40 * 1e3))
"""

Samples = Mapping[str, Sequence[float]]


def timed(statement: str, times: int) -> str:
    """Code whose result is the mean, not the median, since it is the rare slow turns that a dashboard would cause."""
    loop = "for _ in range({}):\n    " + statement + "\n"
    warm_up, measured = loop.format(times // 4), loop.format(times)
    now = "torch.ones(1, device=device).item() and time.perf_counter()"  # once a GPU has caught up
    return f"import time\n{warm_up}began = {now}\n{measured}result = (({now}) - began) / {times}"


def report(title: str, samples: Samples, targets: Mapping[str, float] = {}, most: float | None = None) -> None:
    """``targets`` are the greatest ratios to each peer that meet the goal, and ``most`` the greatest figure."""
    own = statistics.median(samples[Nbddp.name])
    print(f"\n{title}")
    for name, values in samples.items():
        note, median = "", statistics.median(values)
        if name == Nbddp.name and most is not None:
            note = _verdict(own, most)
        elif not name.startswith(Nbddp.name) and median > 0:
            note = f"nbddp is {own / median:.3f}x" + (_verdict(own / median, targets[name]) if name in targets else "")
        print(f"  {name:24}{spread(values):30}n={len(values):<5}{note.lstrip(', ')}", flush=True)


def by_turns(measures: Mapping[str, Callable[[], float]], turns: int) -> dict[str, list[float]]:
    samples = {name: [] for name in measures}
    for turn in range(turns):
        for name in list(measures)[:: -1 if turn % 2 else 1]:
            samples[name].append(measures[name]())
    return samples


def _verdict(value: float, most: float) -> str:
    return f", target {number(most)}: {'met' if value <= most else 'MISSED'}"


class Bench:
    """Each public method is a row."""

    def __init__(self, rounds: int, without: Sequence[str], ranks: int, gpus: int) -> None:
        self._rounds, self._without, self._ranks, self._gpus = rounds, without, ranks, gpus

    def start(self) -> None:
        """One contender is up at a time, so memory and torchrun's relaunch are measured here too."""
        seconds, stepping, memory, mending = (defaultdict(list) for _ in range(4))
        bare_ranks = []
        for _ in range(self._rounds):
            for kind in self._chosen([Nbddp, EarlierNbddp, Torchrun, Ipyparallel, JupyterDistributed]):
                with kind(self._ranks, self._gpus) as contender:
                    seconds[kind.name].append(contender.start_s)
                    first_step_s = contender.run(SMALL)
                    stepping[kind.name].append(contender.start_s + first_step_s)
                    memory[kind.name].append(memory_mb(contender.processes()))
                    if kind is Torchrun:
                        bare_ranks.append(memory_mb(contender.processes()[1:]))
                    if kind is Nbddp:
                        mending["error"] += [_error_to_step_s(contender) for _ in range(3)]
                        mending["Stop"] += [_stop_to_step_s(contender) for _ in range(3)]
        report(
            f"Start to the first collective, {self._ranks} ranks (s)", seconds, {"torchrun": 1.0, "ipyparallel": 0.6}
        )
        report("Start to the first DDP step (s)", stepping)
        if bare_ranks:
            bare_mb = statistics.median(bare_ranks)
            beyond = {name: [mb - bare_mb for mb in values] for name, values in memory.items()}
            report(f"Memory beyond the {bare_mb:.0f} MB of torchrun's ranks (MB)", beyond, {"ipyparallel": 0.5})
            for fault in ("error", "Stop"):
                samples = {"nbddp": mending[fault], "torchrun": stepping["torchrun"]}
                report(f"From {fault} to the next good step, against a relaunch (s)", samples, {"torchrun": 0.1})

    def step(self) -> None:
        def compare(contenders: list[Contender], training: str, title: str, target: float) -> None:
            for contender in contenders:
                contender.run(training)
            samples = self._by_turns(contenders, lambda c: c.value(timed("log(loss=step())", 240)) * 1e3, 2)
            ahead = samples.pop(NbddpRunningAhead.name, None)
            report(f"A logged DDP step, {title} (ms)", samples, {"torchrun": target})
            if ahead:
                report("The same with --run-ahead (ms)", samples | {Nbddp.name: ahead}, {"torchrun": target})

        if self._gpus:
            with self._up([Nbddp, NbddpRunningAhead, Torchrun], self._gpus) as contenders:
                for title, training in ON_A_GPU.items():
                    compare(contenders, training, f"a rank on each of {self._gpus} GPUs: {title}", 1.03)
            return
        for ranks, title, target in [(1, "a spare core", 1.03), (2, "no spare core", 1.05)]:
            with _two_cores(), self._up([*NOTEBOOKS, Torchrun], ranks) as contenders:
                compare(contenders, SMALL, f"{ranks} of 2 cores taken: {title}", target)

    def step_cpu(self) -> None:
        """The CPU time of a logged step with no core spare, in two parts, since the machine drifts within seconds.

        The ranks are compared in turns of 20 steps, within one cell. All other processes are set against the ranks
        over whole cells. Each round has fresh processes, since two that run the same code differ by a few percent.
        """
        steps = "import time\nbegan = time.process_time()\nfor _ in range({}): log(loss=step())\n"
        steps += "total = torch.tensor(time.process_time() - began); dist.all_reduce(total); result = total.item()"

        def with_others(contender: Contender, length: int) -> float:
            processes = contender.processes()
            before_s = cpu_s(processes)
            ranks_s = contender.value(steps.format(length))
            return (cpu_s(processes) - before_s) / ranks_s

        ranks = defaultdict(list)
        for round_left in reversed(range(self._rounds)):
            with _two_cores(), self._up([Torchrun, Nbddp, TorchrunGivingWay, NbddpWithoutRecovery], 2) as contenders:
                for contender in contenders:
                    contender.run(SMALL)
                for name, samples in _steps_by_turns(contenders, turns=40).items():
                    ranks[name] += samples
                if not round_left:
                    others = {n: {c.name: with_others(c, n) for c in contenders} for n in (1000, 3000)}
        report("A logged DDP step on each of 2 ranks and 2 cores: the rank alone (CPU ms)", ranks)
        peers = {kind.name: ranks.pop(kind.name) for kind in (Torchrun, TorchrunGivingWay)}
        for peer, theirs in peers.items():
            ratios = {name: [a / b for a, b in zip(own, theirs, strict=True)] for name, own in ranks.items()}
            report(f"The same, as the ratio within each turn to {peer}", ratios)
            for length, factors in others.items():
                print(f"With the other processes, in a cell of {length:,} steps")
                for name, own in ratios.items():
                    whole = statistics.median(own) * factors[name] / factors[peer]
                    verdict = _verdict(whole, 1.05) if peer == Torchrun.name else ""
                    print(f"  {name:24}they add {factors[name] - 1:.1%}: {whole:.3f}x{verdict}")

    def collective(self) -> None:
        swap = "[work.wait() for work in (dist.isend(x, 1 - rank), dist.irecv(y, 1 - rank))]"
        work = [("all_reduce", "dist.all_reduce(x)", kb) for kb in (4, 256)]
        work += [("isend and irecv", swap, kb) for kb in (4, 256) if not self._gpus]
        ranks = self._gpus or 2
        with self._up([Nbddp, Torchrun], ranks) as contenders:
            for title, statement, kb in work:
                code = f"x, y = torch.zeros(2, {kb * 250}, device=device)\n{timed(statement, 400)}"
                samples = self._by_turns(contenders, lambda c, code=code: c.value(code) * 1e6, 2)
                report(f"One {title} of {kb} kB, {ranks} ranks (µs)", samples)

    def log(self) -> None:
        with self._up([Nbddp], 1) as contenders:
            for title, value, times, most in [
                ("a float", "0.5", 200_000, 5),
                ("a tensor on the rank's device", "torch.ones((), device=device)", 20_000, None),
            ]:
                code = f"value = {value}\n" + timed("nbddp.log(loss=value)", times)
                samples = self._by_turns(contenders, lambda c, code=code: c.value(code) * 1e6)
                report(f"One log call of {title}, its sending included (µs)", samples, most=most)

    def warnings(self) -> None:
        """In CPU time: of the ranks, the supervisor and the kernel together, for each rank's step."""
        with self._up([Nbddp], 2) as (notebook,):

            def cost_ms(steps: int, ignored: str, options: str = "", block: str = "if True") -> float:
                notebook.cell(f"nbddp.current_cluster().configure(**vars(options) | {{'ignore': {ignored!r}}})")
                processes = notebook.processes()
                before_s = cpu_s(processes)
                notebook.cell(f"%%ddp {options}\n{block}:\n    for _ in range({steps}): step()")
                return (cpu_s(processes) - before_s) / steps / notebook.ranks * 1e3

            def compare(title: str, measures: Mapping[str, Callable[[], float]], turns: int, most: float) -> None:
                samples = by_turns(measures, turns)
                without = samples.pop("without")
                extra = {
                    name: [100 * (a / b - 1) for a, b in zip(own, without, strict=True)]
                    for name, own in samples.items()
                }
                report(f"{title}, beyond a step of {number(statistics.median(without))} ms (%)", extra, most=most)

            notebook.cell("import nbddp; options = nbddp.current_cluster().options")
            notebook.run(SMALL)
            measures = {"without": lambda: cost_ms(1000, "all"), Nbddp.name: lambda: cost_ms(1000, "")}
            compare("The warnings over 1,000 steps", measures, 2 * self._rounds, most=1)
            measures = {
                "without": lambda: cost_ms(100, ""),
                Nbddp.name: lambda: cost_ms(100, "", "--stop-on-nan"),
                "detect_anomaly": lambda: cost_ms(100, "", block="with torch.autograd.set_detect_anomaly(True)"),
            }
            compare("--stop-on-nan", measures, 8 * self._rounds, most=3)
            notebook.run(HEAVY)
            ending = "result = (time.process_time() - ended_s) * 1e3"
            samples = self._by_turns([notebook], lambda own: own.run(HEAVY_STEP) and own.value(ending), 2)
            report("From the last line of a cell that trained 1 GB to the first of the next (CPU ms)", samples, most=20)

    def gpu_calls(self) -> None:
        """These need a CUDA build of torch, which has an environment of its own."""
        command = f"COMMAND=python benchmarks/gpu_calls.py {self._rounds}"
        subprocess.run(["make", "--silent", "on-gpus", command], cwd=Path(__file__).parents[1], check=True)

    def cell(self) -> None:
        """While all are up, this also measures idling."""
        with self._up([*NOTEBOOKS, EarlierNbddp, Torchrun], self._ranks) as everyone:
            time.sleep(1)
            for title, meter in [("", cpu_s), (", less gloo's own polling", lambda p: cpu_s(p) - gloo_polling_s(p))]:
                report(f"An idle cluster and its kernel{title} (% of a core)", _idle_percent(everyone, meter), most=1)
            contenders = [contender for contender in everyone if isinstance(contender, NOTEBOOKS)]
            samples = self._by_turns(contenders, lambda contender: contender.run("pass") * 1e3, 50)
            samples["nbddp's kernel alone"] = [contenders[0].cell("pass") * 1e3 for _ in range(50)]
        report(f"An empty cell, {self._ranks} ranks (ms)", samples, {kind.name: 0.7 for kind in NOTEBOOKS})

    def transfer(self) -> None:
        cells = {
            "Push": {"nbddp": "%ddp_push x", "ipyparallel": "view.push({'x': x}, block=True);"},
            "Pull": {"nbddp": "%ddp_pull x", "ipyparallel": "x = client[0].pull('x', block=True)"},
        }
        seconds, copies = (defaultdict(lambda: defaultdict(list)) for _ in range(2))
        with self._up([Nbddp, EarlierNbddp, Ipyparallel], self._ranks) as contenders:
            for contender in contenders:
                contender.cell(f"import torch\nx = torch.ones({PUSHED_MB * 250_000})")
            for contender in contenders * self._rounds:
                for way, spellings in cells.items():
                    contender.run("x = None") if way == "Push" else contender.cell("x = None")
                    with peak_growth_mb(contender.processes()) as growth:
                        seconds[way][contender.name].append(contender.cell(spellings[contender.name.split()[-1]]))
                    copies[way][contender.name].append(max(growth.values()) / PUSHED_MB - 1)
                contender.cell(f"assert x.numel() == {PUSHED_MB * 250_000} and x.min() == 1")
        for way in cells:
            report(f"{way} of a {PUSHED_MB} MB tensor, {self._ranks} ranks (s)", seconds[way], {"ipyparallel": 0.5})
            report(f"{way}: spare copies in the process that grew most", copies[way], most=1.05)

    def flood(self) -> None:
        code, samples = "for line in range(20_000): print(rank, line, flush=True)", {}
        for kind in self._chosen(NOTEBOOKS):
            with kind(self._ranks, self._gpus) as contender:
                try:  # a peer takes most of a minute, and is of no use after giving up on it
                    turns = self._rounds if kind is Nbddp else 1
                    samples[kind.name] = [contender.run(code, FLOOD_PATIENCE_S) for _ in range(turns)]
                except TimeoutError:
                    samples[kind.name] = [FLOOD_PATIENCE_S]
        title = f"20,000 flushed lines from each of {self._ranks} ranks (s; given up at {FLOOD_PATIENCE_S})"
        report(title, samples, {kind.name: 0.2 for kind in NOTEBOOKS})

    def _chosen(self, kinds: Sequence[type[Contender]]) -> list[type[Contender]]:
        return [kind for kind in kinds if kind.name not in self._without]

    @contextlib.contextmanager
    def _up(self, kinds: Sequence[type[Contender]], ranks: int) -> Iterator[list[Contender]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(kind(ranks, self._gpus)) for kind in self._chosen(kinds)]

    def _by_turns(
        self, contenders: list[Contender], measure: Callable[[Contender], float], per_round: int = 1
    ) -> dict[str, list[float]]:
        return by_turns({c.name: functools.partial(measure, c) for c in contenders}, self._rounds * per_round)


@contextlib.contextmanager
def _two_cores() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _steps_by_turns(contenders: list[Contender], turns: int) -> Samples:
    """A rank's CPU milliseconds a step, with all its threads."""

    def take_turn(contender: Contender) -> float:
        (contender.folder / "turn").write_text("")
        return float((contender.folder / "answer").read_text())

    with ThreadPoolExecutor(len(contenders)) as pool:
        for contender in contenders:
            os.mkfifo(contender.folder / "turn")
            os.mkfifo(contender.folder / "answer")
        cells = [pool.submit(contender.run, IN_TURNS.format(turns=turns + 1), 600) for contender in contenders]
        samples = by_turns({c.name: functools.partial(take_turn, c) for c in contenders}, turns + 1)
        for cell in cells:
            cell.result()
    return {name: values[1:] for name, values in samples.items()}  # the first overlaps the other's warm-up


def _idle_percent(contenders: list[Contender], meter: Callable[[list], float]) -> Samples:
    processes = {contender.name: contender.processes() for contender in contenders}
    before_s, began = {name: meter(own) for name, own in processes.items()}, time.perf_counter()
    time.sleep(3)  # ipyparallel's heartbeat has this period
    share = 100 / (time.perf_counter() - began)
    return {name: [share * (meter(own) - before_s[name])] for name, own in processes.items()}


def _error_to_step_s(notebook: Nbddp) -> float:
    return notebook.cell("%ddp step(fail=rank == 0)", raises="RankError") + notebook.run("step().item();")


def _stop_to_step_s(notebook: Nbddp) -> float:
    training_s = 0.3
    threading.Timer(training_s, notebook.manager.interrupt_kernel).start()
    stopped_s = notebook.cell("%%ddp\nwhile True: step()", raises="KeyboardInterrupt") - training_s
    return stopped_s + notebook.run("step().item();")


def main() -> None:
    rows = [name for name in vars(Bench) if not name.startswith("_")]
    peers = [kind.name for kind in (Torchrun, Ipyparallel, JupyterDistributed)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=4, help="for the rows start, cell, transfer and flood")
    parser.add_argument("--gpus", type=int, default=0, help="how many to use; by default the ranks are on the CPU")
    parser.add_argument("--without", action="append", default=[], choices=peers)
    parser.add_argument(
        "--earlier", metavar="SRC", help="another checkout's src, for the rows start, cell and transfer"
    )
    options = parse_rows(parser, rows)
    if options.earlier:
        EarlierNbddp.source = os.path.abspath(options.earlier)
    else:
        options.without.append(EarlierNbddp.name)
    if min(options.rounds, options.ranks) < 1 or options.gpus < 0:
        parser.error("--rounds and --ranks must be at least 1, and --gpus at least 0")
    for row in options.rows:
        getattr(Bench(options.rounds, options.without, options.ranks, options.gpus), row)()


if __name__ == "__main__":
    main()
