"""What a call costs the thread that feeds a GPU: python benchmarks/gpu_calls.py ROUNDS

This is the `gpu_calls` row of compare.py. It counts that thread's CPU time alone, so simulated GPUs will do.
"""

import functools
import sys

import torch
from compare import by_turns, report
from contenders import Contender, Nbddp, Torchrun

TURNS_PER_ROUND = 7
# A ResNet-50 with SyncBatchNorm issues about a hundred collectives a step. So few calls also never fill a launch queue.
METER = """
import time
def thread_us(call, in_burst=100, bursts=20):
    total_s = 0
    for _ in range(bursts):
        began = time.thread_time()
        for _ in range(in_burst):
            call()
        total_s += time.thread_time() - began
        torch.cuda.synchronize()
    return total_s / (bursts * in_burst) * 1e6
x, scalar = torch.zeros(1000, device=device), torch.zeros((), device=device)
"""


def compare(title: str, calls: dict[str, tuple[Contender, str]], most_ratio: float, rounds: int) -> None:
    measures = {
        name: functools.partial(contender.value, f"result = thread_us(lambda: {call})")
        for name, (contender, call) in calls.items()
    }
    by_turns(measures, 1)  # to warm up
    report(title, by_turns(measures, rounds * TURNS_PER_ROUND), dict.fromkeys(calls, most_ratio))


def main(rounds: int) -> None:
    gpus = min(2, torch.cuda.device_count())
    where = f"a rank on each of {gpus} x {torch.cuda.get_device_name()} (µs of the calling thread's CPU time)"
    with Nbddp(gpus, gpus) as ours, Torchrun(gpus, gpus) as theirs:
        ours.run(METER)
        theirs.run(METER)
        calls = {contender.name: (contender, "dist.all_reduce(x)") for contender in (ours, theirs)}
        compare(f"One synchronous all_reduce, {where}", calls, 2, rounds)
        calls = {ours.name: (ours, "nbddp.log(loss=scalar)"), "add_ under torchrun": (theirs, "scalar.add_(1)")}
        compare(f"One log call of a CUDA scalar, {where}", calls, 3, rounds)


if __name__ == "__main__":
    main(int(sys.argv[1]))
