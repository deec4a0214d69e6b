"""SIGKILL a process at random instants while it saves, and check that its last checkpoint is whole each time."""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed.checkpoint
import torch.distributed.tensor
from torch.distributed.fsdp import fully_shard

import nbddp
from nbddp import _torch
from nbddp.train.world import ensure_group

load, save = nbddp.load, nbddp.save  # imported once, before the forks


def save_for_ever(path: Path, model: torch.nn.Module, step: int, sharded: bool, reports: int) -> NoReturn:
    try:
        if sharded:
            ensure_group()
            fully_shard(model)
        while True:
            step += 1
            torch.nn.init.constant_(model.weight, step)
            save(path, {"model": model, "step": step})
            os.write(reports, b".")
    finally:
        os._exit(1)


def kill_a_saver(path: Path, model: torch.nn.Module, step: int, sharded: bool, after_s: float) -> int:
    """Returns the last step that the saver said it had saved."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        save_for_ever(path, model, step, sharded, writer)
    os.close(writer)
    first = os.read(reader, 1)  # from here on, it does nothing but save
    time.sleep(after_s)
    os.kill(pid, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL, "the saver failed by itself"
    with open(reader, "rb") as reports:
        return step + len(first + reports.read())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--sharded", action="store_true", help="save through torch.distributed.checkpoint")
    options, chance = parser.parse_args(), random.Random()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    _torch.preload()  # or every saver would import it anew
    model, step, lost, unfinished = torch.nn.Linear(2000, 2000, bias=False), 0, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        path, began = Path(folder, "last.pt"), time.monotonic()
        torch.nn.init.zeros_(model.weight)
        save(path, {"model": model, "step": step})
        save_s = time.monotonic() - began
        for _ in range(options.kills):
            reported = kill_a_saver(path, model, step, options.sharded, chance.uniform(0, 4 * save_s))
            unfinished += len(os.listdir(folder)) > 1 + options.sharded
            step = load(path, {"model": model})["step"]
            lost += step < reported or not bool((model.weight == step).all())
    print(f"{options.kills} kills, {unfinished} of them in mid-write, {step} saves, {lost} checkpoints lost")
    return int(lost > 0)


if __name__ == "__main__":
    sys.exit(main())
