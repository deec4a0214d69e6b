"""Long runs and floods, through a real kernel: python benchmarks/steadiness.py [ROW...]

It exits with 1 if something leaks, or if a flood would trip Jupyter's limits. It needs Linux.
"""

import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from meters import peak_growth_mb, resident_mb, run_rows

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import floods
from support import Kernel

RANKS = 2
FLOOD_S = 8


@contextlib.contextmanager
def _notebook() -> Iterator[tuple[Kernel, dict[str, psutil.Process]]]:
    """A kernel with ranks, and its processes by role."""
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.ok(f"%ddp_init --nprocs {RANKS} --device cpu")
        kernel.ok("%ddp nbddp.log(warm=1.0)")
        rank = psutil.Process(kernel.value("nbddp.current_cluster().status()[0].pid"))
        controller = next(p for p in kernel.descendants() if "controller" in p.cmdline()[-3])
        (supervisor,) = kernel.process.children()
        yield kernel, {"notebook": kernel.process, "supervisor": supervisor, "controller": controller, "rank 0": rank}


def _memory(processes: dict[str, psutil.Process]) -> str:
    return ", ".join(f"{role} {resident_mb(process):.1f} MB" for role, process in processes.items())


def _repeat(kernel: Kernel, source: str, times: int) -> None:
    for number in range(times):
        reply = kernel.client.execute_interactive(source.format(number), output_hook=lambda _: None, timeout=60)
        assert reply["content"]["status"] == "ok", reply["content"]


def cells() -> None:
    with _notebook() as (kernel, processes):
        for done in range(2000, 10_001, 2000):
            _repeat(kernel, "%%ddp\nx = torch.ones(1); dist.all_reduce(x); print({})", 2000)
            print(f"after {done:,} cells: {_memory(processes)}")
        _repeat(kernel, "x = 1; print({})", 2000)
        print(f"after 2,000 more that nbddp has no part in: {_memory(processes)}")


def points() -> None:
    total = 10_000_000
    for steps, argument in [("steps counted", ""), ("steps given, ten apart", ", step=10 * i")]:
        with _notebook() as (kernel, processes):
            before_mb = resident_mb(kernel.process)
            print(f"{steps}, before: {_memory(processes)}")
            with peak_growth_mb(list(processes.values())) as peaks:
                kernel.ok(f"%%ddp\nfor i in range({total // RANKS}): nbddp.log(loss=1 / (i + 1){argument})")
            each = (resident_mb(kernel.process) - before_mb) * 1e6 / total
            print(f"  after {total:,} points: {_memory(processes)}; {each:.1f} bytes a point")
            print("  peaks above the start:", ", ".join(f"{r} {peaks[p.pid]:.0f} MB" for r, p in processes.items()))
            assert kernel.value("int((nbddp.current_cluster().metrics['loss'].values > 0).sum())") == total
            assert each <= 16


def flood() -> None:
    print(f"{FLOOD_S} s of each. Growth is in the second half, in the process that grew most.")
    print(f"{'':34}{'Stop':>8}{'messages/s':>12}{'kB/s':>8}{'saved':>10}{'growth':>10}")
    with _notebook() as (kernel, processes):
        for name, statement in (floods.PRINTING | floods.LOGGING).items():
            cell, sizes = kernel.start(floods.endless(statement)), []
            for _ in range(2):
                end = time.monotonic() + FLOOD_S / 2
                kernel.until(lambda end=end: time.monotonic() > end)
                sizes.append(list(map(resident_mb, processes.values())))
            pressed = time.monotonic()
            kernel.stop()
            assert kernel.finish(cell).error == "KeyboardInterrupt", cell.traceback
            stop_s, (messages, sent) = time.monotonic() - pressed, floods.busiest_window(cell)
            growth_mb, role = max((late - early, role) for early, late, role in zip(*sizes, processes, strict=True))
            rates = f"{messages / floods.WINDOW_S:12.0f}{sent / floods.WINDOW_S / 1e3:8.0f}"
            print(
                f"{name:34}{stop_s:6.2f} s{rates}{floods.saved_bytes(cell) / 1e3:7.0f} kB{growth_mb:7.1f} MB ({role})"
            )
            assert messages <= floods.MOST_MESSAGES and sent <= floods.MOST_BYTES
            kernel._cells.clear()


def huge() -> None:
    size, check = 4_400_000_000, "assert x.numel() == {} and (x[::4093] == 7).all() and x[-1] == 9"
    with _notebook() as (kernel, _):
        kernel.ok(f"import torch\nx = torch.full(({size},), 7, dtype=torch.uint8); x[-1] = 9")
        began = time.monotonic()
        kernel.ok("nbddp.current_cluster().push({'x': x}, ranks=0); del x")
        pushed = time.monotonic()
        kernel.ok("%ddp_pull x")
        print(
            f"{size / 1e9} GB went to a rank in {pushed - began:.1f} s, and back in {time.monotonic() - pushed:.1f} s"
        )
        kernel.ok(check.format(size))


def cycles() -> None:
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder), TMPDIR=folder) as kernel:
        first = None
        for done in range(1, 101):
            kernel.ok(f"%ddp_init -n {RANKS} --device cpu\n%ddp dist.barrier(); nbddp.log(x=1.0)\n%ddp_shutdown")
            kernel.ok("pass")
            held = {
                "processes": len(kernel.descendants()),
                "threads": kernel.process.num_threads(),
                "descriptors": kernel.process.num_fds(),
                "files": sum(not path.name.startswith(".") for path in Path(folder).iterdir()),
            }
            first = first or held
            if done == 1 or done % 10 == 0:
                print(f"after {done} cycles: {held}, {resident_mb(kernel.process):.1f} MB")
        assert all(held[kind] <= first[kind] for kind in held) and not held["processes"] + held["files"]


if __name__ == "__main__":
    run_rows(__doc__, [cells, points, flood, huge, cycles])
