"""What the benchmarks share: memory and CPU time from Linux's /proc, figures as text, and the command line."""

import argparse
import contextlib
import re
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import psutil


def _mb(process: psutil.Process, file: str, field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{process.pid}/{file}").read_text())[1]) * 1024 / 1e6


def memory_mb(processes: Iterable[psutil.Process]) -> float:
    """Anonymous memory, with pages that a fork shares counted once. Unlike PSS, no other program can move it."""
    return sum(_mb(process, "smaps_rollup", "Pss_Anon") for process in processes)


def resident_mb(process: psutil.Process) -> float:
    """Anonymous memory, shared or not: what grows in a leak, but not when a fork's pages are written to."""
    return _mb(process, "status", "RssAnon")


@contextlib.contextmanager
def peak_growth_mb(processes: Sequence[psutil.Process]) -> Iterator[dict[int, float]]:
    """By pid, how far resident memory, mapped files included, rose during the block."""
    growth: dict[int, float] = {}
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    before = [_mb(process, "status", "VmRSS") for process in processes]
    yield growth
    growth.update((p.pid, _mb(p, "status", "VmHWM") - mb) for p, mb in zip(processes, before, strict=True))


def cpu_s(processes: Iterable[psutil.Process]) -> float:
    """To the nanosecond, and with the threads that have ended."""
    return sum(time.clock_gettime((~process.pid << 3) | 2) for process in processes)  # clock_getcpuclockid(3)


def gloo_polling_s(processes: Iterable[psutil.Process]) -> float:
    """The CPU time of gloo's event loops, which wake a hundred times a second under any launcher."""
    threads = [thread for process in processes for thread in Path(f"/proc/{process.pid}/task").iterdir()]
    polling = [thread for thread in threads if (thread / "comm").read_text().startswith("gloo_tcp_loop")]
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in polling) / 1e9


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(samples: Sequence[float]) -> str:
    """The median, and the least and the greatest."""
    ends = f" ({number(min(samples))} to {number(max(samples))})" if len(samples) > 1 else ""
    return number(statistics.median(samples)) + ends


def run_rows(description: str, rows: Sequence[Callable[[], None]]) -> None:
    """Run the rows that the command line names, or all."""
    by_name = {row.__name__: row for row in rows}
    for name in parse_rows(argparse.ArgumentParser(description=description), list(by_name)).rows:
        print(f"\n{name}")
        by_name[name]()


def parse_rows(parser: argparse.ArgumentParser, rows: Sequence[str]) -> argparse.Namespace:
    parser.add_argument("rows", nargs="*", metavar="ROW", default=rows, help=f"of {', '.join(rows)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"there is no row {unknown.pop()}. The rows: {', '.join(rows)}")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that kernels are ended: ipyparallel would outlive us
    return options
