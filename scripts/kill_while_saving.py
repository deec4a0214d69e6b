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

import nbddp

load, save = nbddp.load, nbddp.save  # imported once, before the forks


def save_for_ever(path: Path, model: torch.nn.Module, step: int, reports: int) -> NoReturn:
    try:
        while True:
            step += 1
            torch.nn.init.constant_(model.weight, step)
            save(path, {"model": model, "step": step})
            os.write(reports, b".")
    finally:
        os._exit(1)


def kill_a_saver(path: Path, model: torch.nn.Module, step: int, after_s: float) -> int:
    """Returns the last step that the saver said it had saved."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        save_for_ever(path, model, step, writer)
    os.close(writer)
    time.sleep(after_s)
    os.kill(pid, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL, "the saver failed by itself"
    with open(reader, "rb") as reports:
        return step + len(reports.read())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills, chance = parser.parse_args().kills, random.Random()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    model, step, lost, partial_files = torch.nn.Linear(2000, 2000, bias=False), 0, 0, set()
    with tempfile.TemporaryDirectory() as folder:
        path, began = Path(folder, "last.pt"), time.monotonic()
        torch.nn.init.zeros_(model.weight)
        save(path, {"model": model, "step": step})
        save_s = time.monotonic() - began
        for _ in range(kills):
            reported = kill_a_saver(path, model, step, chance.uniform(0, 4 * save_s))
            partial_files.update(Path(folder).glob("*.partial-*"))
            step = load(path, {"model": model})["step"]
            lost += step < reported or not bool((model.weight == step).all())
    print(
        f"{kills} kills, {len(partial_files)} of them with a file half written, {step} saves, {lost} checkpoints lost"
    )
    return int(lost > 0)


if __name__ == "__main__":
    sys.exit(main())
