"""Whether healthy ranks are ever accused: python benchmarks/false_alarms.py [--runs 50] [--nprocs 3] [--hogs 0]

It checks one running cluster again and again, beside ``--hogs`` processes that take the cores in bursts. It prints the
alarms, and how far the slowest device and link of a check were behind the fastest.
"""

import argparse
import contextlib
import io
import statistics
import subprocess
import sys
import time

import nbddp

HOG = """
import random, time
while True:
    until = time.monotonic() + random.uniform(0, 2)
    while time.monotonic() < until:
        pass
    time.sleep(random.uniform(0, 1))
"""


def spread(speeds: list[float]) -> float:
    return min(speeds) / max(speeds)


def main(runs: int, nprocs: int, hogs: int) -> int:
    alarms, seconds, devices, links = 0, [], [], []
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(nbddp.Cluster(nprocs))
        for _ in range(hogs):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", HOG])).kill)
        for _ in range(runs):
            began = time.monotonic()
            with contextlib.redirect_stderr(io.StringIO()):
                report = nbddp.check(cluster)
            seconds.append(time.monotonic() - began)
            if report.exit_code:
                alarms += 1
                print(report)
                continue
            devices.append(spread([row.forward_flop_per_s for row in report.devices]))
            links.append(spread([row.all_reduce_bytes_per_s for row in report.links]))
    print(f"{alarms} alarms in {runs} checks of {nprocs} ranks; median {statistics.median(seconds):.1f} s a check")
    for name, shares in [("device", devices), ("link", links)]:
        print(f"slowest {name} against the fastest: median {statistics.median(shares):.2f}, least {min(shares):.2f}")
    return min(alarms, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for option, default in [("--runs", 50), ("--nprocs", 3), ("--hogs", 0)]:
        parser.add_argument(option, type=int, default=default)
    sys.exit(main(**vars(parser.parse_args())))
