"""Random faults at random ranks and instants, in a real kernel.

CI runs a few rounds. For a long run: python tests/chaos.py ROUNDS [SEED [OPTIONS OF %ddp_init]]
"""

import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from support import Kernel, wait_until
from training import DEFINITIONS

RANKS = 3
PLACES = ["before forward", "after forward", "in backward", "in collective", "after backward", "after step"]
FAULTS = {"raise": "RankError", "stop": "KeyboardInterrupt", "deadlock": "DeadlockError", "kill": "RankDiedError"}
ENDLESS = "%%ddp\nstep(); pathlib.Path(f'training{rank}').touch()\nwhile True: step()"
REPLAY = """%%ddp
build(); distances = []
for path in sorted(pathlib.Path().glob("weights-*.pt")):
    train(int(path.stem.removeprefix("weights-"))); distances.append((weights() - torch.load(path)).abs().max().item())
"""
# With three ranks a sum rounds by its place in a bucket, and buckets start afresh after a copy. The simulation's does not.
ROUNDING = 0 if "SIMULATED_GPU_FOLDER" in os.environ else 1e-5


def schedule(rounds, seed):
    """Each kind of fault comes up in any seven rounds."""
    chance, faults = random.Random(seed), []
    while len(faults) < rounds:
        faults += chance.sample(["raise", "raise", "raise", "stop", "stop", "deadlock", "kill"], 7)
    return [(fault, chance.randrange(RANKS), chance.choice(PLACES), chance.random()) for fault in faults[:rounds]]


def inject(kernel, fault, rank, place, instant):
    """Returns the failed cell, and when the fault struck."""
    steps = int(instant * 3)
    if fault == "raise":
        code = f"%%ddp\nfor i in range(9): step({place!r} if (rank, i) == ({rank}, {steps}) else None)"
    elif fault == "deadlock":
        code = f"%%ddp\nfor i in range({steps} + (rank != {rank})): step()"
    else:
        pid = kernel.value(f"nbddp.current_cluster().status()[{rank}].pid")
        cell = kernel.start(ENDLESS)
        for flag in wait_until(lambda: len(flags := list(kernel.folder.glob("training*"))) == RANKS and flags):
            flag.unlink()
        time.sleep(instant * 0.05)
        struck = time.monotonic()
        kernel.stop() if fault == "stop" else os.kill(pid, signal.SIGKILL)
        return kernel.finish(cell), struck
    struck = time.monotonic()
    return kernel.run(code), struck


def play(kernel, rounds, seed, after_round=lambda: None, options="--device cpu"):
    """After each fault the replicas must be equal, and have a fault-free run's weights.

    Returns, by fault, the seconds until control was back.
    """
    kernel.ok(f"%ddp_init --nprocs {RANKS} {options}")
    kernel.ok(f"%%ddp\n{DEFINITIONS}build()")
    seconds = defaultdict(list)
    for number, (fault, rank, place, instant) in enumerate(schedule(rounds, seed)):
        cell, struck = inject(kernel, fault, rank, place, instant)
        seconds[fault].append(time.monotonic() - struck)
        context = (number, fault, rank, place, cell.text, cell.traceback)
        assert cell.error == FAULTS[fault], context
        assert cell.traceback.count("Traceback") == (fault == "raise"), context
        if fault == "kill":
            kernel.ok(f"%%ddp --ranks {rank}\n{DEFINITIONS}accumulate = False")
            kernel.ok("%ddp_copy model optimizer scheduler")
        for _ in ("after the fault", "after a clean step"):
            states = kernel.gather(
                "hash(tuple(weights().tolist())), scheduler.last_epoch, weights().isfinite().all().item()"
            )
            assert len(set(states)) == 1 and states[0][2], (states, context)
            kernel.ok("%ddp step()")
        kernel.ok("%ddp --ranks 0 torch.save(weights(), f'weights-{scheduler.last_epoch:09}.pt')")
        after_round()
    kernel.ok(REPLAY)
    distances = kernel.gather("distances")[0]
    assert len(distances) == rounds and max(distances) <= ROUNDING, f"from a run with no fault: {distances}"
    return seconds


def usage(kernel):
    processes = [kernel.process, *kernel.descendants()]
    memory_mb = sum(process.memory_full_info().pss for process in processes) / 1e6
    return sum(p.num_fds() for p in processes), sum(p.num_threads() for p in processes), memory_mb


def main(rounds, seed=0, *options):
    rounds, options = int(rounds), " ".join(options) or "--device cpu"
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        samples = []
        seconds = play(kernel, rounds, int(seed), lambda: samples.append(usage(kernel)), options)
    for fault, times in sorted(seconds.items()):
        print(f"{fault}: {len(times)} rounds, median {statistics.median(times):.2f} s, worst {max(times):.2f} s")
    fifth = max(1, rounds // 5)
    for start in range(0, rounds, fifth):
        medians = map(statistics.median, zip(*samples[start : start + fifth], strict=True))
        print("rounds {}+: {:.0f} descriptors, {:.0f} threads, {:.0f} MB".format(start + 1, *medians))
    assert not psutil.Process().children()


if __name__ == "__main__":
    main(*sys.argv[1:])
