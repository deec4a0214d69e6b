"""Step time against torch's DDP and the decent-dp package: python benchmarks/decentralized.py [--ranks N] [CASE...]

It needs the `bench` extra. The case `slow-link` needs Linux and root: it gives each rank a network namespace.

All contenders live in the same processes and take turns, with the same model, buckets and stalls. decent-dp runs twice:
with its own optim_fn_adamw, and with ours, which is fused and which DDP gets too. A ratio is the median over the rounds
of the other's step time over ours in that round, so above 1 ours is faster.
"""

import argparse
import contextlib
import functools
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn

from nbddp.decentralized import DecentralizedDataParallel, optim_fn_adamw

CASES = ("loopback", "stalls", "slow-link")
WIDTH, BLOCKS, BATCH, BUCKET_MB = 256, 4, 128, 2.1
WARM_UP_STEPS, STEPS = 2, 10
STALL_CHANCE, STALL_S = 0.15, 0.1
PATIENCE_S = 3600
Contender = tuple[str, str]  # a name and a topology


class Block(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def contenders(topologies: list[str]) -> dict[Contender, Callable[[], None]]:
    """For each, a function that takes one step."""
    from decent_dp.ddp import DecentralizedDataParallel as DecentDP
    from decent_dp.optim import optim_fn_adamw as their_adamw
    from loguru import logger

    logger.remove()
    x, y = torch.randn(2, BATCH, WIDTH)

    def network() -> nn.Module:
        return nn.Sequential(*(Block() for _ in range(BLOCKS)))

    def backward_of(model: nn.Module) -> Callable[[], None]:
        return lambda: nn.functional.mse_loss(model(x), y).backward()

    ddp = nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=BUCKET_MB, gradient_as_bucket_view=True)
    optimizer = optim_fn_adamw(list(ddp.named_parameters()))

    def ddp_step() -> None:
        optimizer.zero_grad()
        backward_of(ddp)()
        optimizer.step()

    kinds = {
        "decent-dp": (DecentDP, their_adamw),
        "decent-dp, fused": (DecentDP, optim_fn_adamw),
        "nbddp": (DecentralizedDataParallel, optim_fn_adamw),
        "nbddp, clipping": (functools.partial(DecentralizedDataParallel, grad_clip_norm=1.0), optim_fn_adamw),
    }
    return {("DDP", ""): ddp_step} | {
        (name, topology): backward_of(wrap(network(), optim_fn, None, topology, bucket_size_in_mb=BUCKET_MB))
        for topology in topologies
        for name, (wrap, optim_fn) in kinds.items()
        if "clipping" not in name or topology == topologies[0]
    }


def step_time(step: Callable[[], None], stalls: list[float]) -> float:
    """The mean over the ranks. No barrier follows the warm-up, since it would give an exchange a head start."""
    for _ in range(WARM_UP_STEPS):
        step()
    began = time.perf_counter()
    for stall_s in stalls:
        time.sleep(stall_s)
        step()
    total = torch.tensor(time.perf_counter() - began)
    dist.all_reduce(total)
    return total.item() / len(stalls) / dist.get_world_size()


def measure(options: argparse.Namespace) -> None:
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", init_method=options.store, rank=rank, world_size=options.ranks)
    steps, chance = contenders(options.topologies), random.Random(rank)
    for step in steps.values():
        step_time(step, [0])
    for case in options.cases:
        times: dict[Contender, list[float]] = {name: [] for name in steps}
        for number in range(options.rounds):
            stalls = [STALL_S * (case == "stalls" and chance.random() < STALL_CHANCE) for _ in range(STEPS)]
            for name in reversed(steps) if number % 2 else steps:
                times[name].append(step_time(steps[name], stalls))
        if rank == 0:
            report(case, options, times)
    time.sleep(1)  # decent-dp does not wait for its last exchange
    dist.barrier()


def report(case: str, options: argparse.Namespace, times: dict[Contender, list[float]]) -> None:
    for topology in options.topologies:
        ours = times["nbddp", topology]
        print(f"{case}, {options.ranks} ranks, {topology}: {1000 * statistics.median(ours):.0f} ms a step")
        for (name, its_topology), theirs in times.items():
            if name != "nbddp" and its_topology in ("", topology):
                ratios = [other / own for other, own in zip(theirs, ours, strict=True)]
                spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
                print(f"  {statistics.median(ratios):.2f}x the speed of {name} ({spread})", flush=True)


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


@contextlib.contextmanager
def slow_hosts(number: int, mbit: int) -> Iterator[list[list[str]]]:
    """Namespaces on one switch, each sending at most ``mbit`` Mbit/s. Gives the command prefix that enters each."""
    switch, *hosts = (f"nbddp-bench-{os.getpid()}-{place}" for place in ("switch", *range(number)))
    with contextlib.ExitStack() as made:
        for name in (switch, *hosts):
            ip(f"netns add {name}")
            made.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add br0 up type bridge")
        for place, host in enumerate(hosts):
            ip(f"-n {switch} link add port{place} type veth peer name eth0 netns {host}")
            ip(f"-n {switch} link set port{place} master br0 up")
            ip(f"-n {host} address add 10.78.0.{place + 1}/24 dev eth0")
            ip(f"-n {host} link set eth0 up")
            ip(f"-n {host} link set lo up")
            # A connection idles while other contenders run. BBR, or a new slow start, would then throttle its turn.
            ip(f"netns exec {host} sysctl -q net.ipv4.tcp_congestion_control=reno net.ipv4.tcp_slow_start_after_idle=0")
            ip(f"netns exec {host} tc qdisc add dev eth0 root tbf rate {mbit}mbit burst 256kb latency 100ms")
        yield [["ip", "netns", "exec", host] for host in hosts]


def launch(options: argparse.Namespace, cases: list[str], prefixes: list[list[str]], interface: str) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as started:
        command = [sys.executable, __file__, *cases, f"--ranks={options.ranks}", f"--rounds={options.rounds}"]
        command += [f"--store=file://{folder}/store", "--topologies", *options.topologies]
        env = {"WORLD_SIZE": options.ranks, "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0, "OMP_NUM_THREADS": 1}
        env |= {"GLOO_SOCKET_IFNAME": interface, "CUDA_VISIBLE_DEVICES": ""}
        ranks = []
        for rank, prefix in enumerate(prefixes):
            own = os.environ | {name: str(value) for name, value in (env | {"RANK": rank}).items()}
            ranks.append(started.enter_context(subprocess.Popen([*prefix, *command], env=own)))
            started.callback(ranks[-1].kill)
        if any(process.wait(PATIENCE_S) for process in ranks):
            sys.exit("A rank failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "cases", nargs="*", default=CASES, metavar="CASE", help=f"of {', '.join(CASES)}; all by default"
    )
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--mbit", type=int, default=400, help="the slow link's rate")
    parser.add_argument("--topologies", nargs="+", default=["ring", "complete"])
    parser.add_argument("--store", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}. Choose from {', '.join(CASES)}.")
    if "slow-link" in options.cases and os.geteuid():
        parser.error("slow-link needs root. To leave it out, name the others: loopback stalls")
    if options.store:
        measure(options)
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Ended."))  # so that the namespaces are removed
    if local := [case for case in options.cases if case != "slow-link"]:
        launch(options, local, [[]] * options.ranks, "lo0" if sys.platform == "darwin" else "lo")
    if "slow-link" in options.cases:
        with slow_hosts(options.ranks, options.mbit) as prefixes:
            launch(options, ["slow-link"], prefixes, "eth0")


if __name__ == "__main__":
    main()
