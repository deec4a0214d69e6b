"""One long training run on a kept cluster, whose notebook is lost again and again, at random instants.

CI plays a few rounds. For a long run, where ssh and slurm need root and `tests/testbed.sh install`:

    python tests/losses.py local|ssh|slurm ROUNDS [SEED [SECONDS THAT THE FIRST CUT LINK LASTS]]
"""

import contextlib
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import nbddp
import testbed
from keeping import TRAINING, UNTIL_TOLD, keeping
from support import Kernel

OPTIONS = {
    "local": "--nprocs 2 --device cpu",
    "ssh": "--hosts node1,node2 --nprocs 1 --setup 'export XDG_STATE_HOME={state}'",
    "slurm": "--slurm --nodes 2 --nprocs 1 --time 120",
}
LOSSES = ("SIGKILL", "restart", "cut link")
STEPS = "nbddp.current_cluster().metrics['loss'].steps.tolist()"


class Notebook:
    """A kernel after another, in one folder. ``bed`` is the testbed, if the ranks are on its hosts."""

    def __init__(self, folder, where, bed, kept):
        self._folder, self._where, self._bed = folder, where, bed
        self.init = f"%ddp_init --keep losses --threads 1 {OPTIONS[where].format(state=kept.folder)}"
        self.kernel = self._new()

    def _new(self):
        return self._bed.kernel(self._folder) if self._bed else Kernel(self._folder)

    def lose(self, how, absence_s):
        old = self.kernel
        if how == "restart":
            old.restart()
        elif how == "SIGKILL":
            old.process.kill()
            old.__exit__()
            self.kernel = self._new()
        elif self._where == "ssh":  # the laptop changes networks, and the host is not told
            with self._bed.unplugged("login"):
                time.sleep(absence_s)  # after a long one, each end has given the other up by itself
                for ssh in old.descendants():
                    ssh.kill()
                assert "%ddp_attach losses" in old.run("%ddp_wait\n%ddp pass").traceback
        else:  # a socket on one machine cannot be cut, but its other end can fall silent for good
            old.process.send_signal(signal.SIGSTOP)
            self.kernel = self._new()
            time.sleep(absence_s)
        return old if old is not self.kernel and how == "cut link" else contextlib.nullcontext()

    def come_back(self, by_the_same_line):
        cell = self.kernel.run(self.init if by_the_same_line else "%ddp_attach losses")
        assert cell.error == ("Attached" if by_the_same_line else None), cell.traceback
        assert "is running" in cell.text, cell.text
        return cell


def play(folder, where, bed, kept, losses, seed=0, long_absence_s=0):
    """Returns how long each attach took, and how many steps were trained."""
    chance, notebook, seconds, seen = random.Random(seed), Notebook(folder, where, bed, kept), [], 0
    try:
        notebook.kernel.ok(notebook.init)
        notebook.kernel.ok(f"%%ddp\n{TRAINING}")
        training = notebook.kernel.start(f"%ddp {UNTIL_TOLD}")
        notebook.kernel.until(lambda: "step 1" in training.text)
        for number, how in enumerate(losses):
            time.sleep(chance.uniform(0, 0.5))
            with notebook.lose(how, long_absence_s if number == losses.index("cut link") else 0):
                began = time.monotonic()
                cell = notebook.come_back(by_the_same_line=chance.random() < 0.5)
                seconds.append(time.monotonic() - began)
            steps = notebook.kernel.value(STEPS)
            assert steps == list(range(len(steps))) and len(steps) >= seen, f"round {number}, after {how}"
            printed = Counter(int(line.split()[-1]) for line in cell.lines if "] step " in line)
            assert list(printed) == list(range(1, 100 * len(printed), 100)) and printed, cell.text
            seen = len(steps)
            if chance.random() < 0.7:  # the next loss meets a cell that waits
                notebook.kernel.start("%ddp_wait")
        (folder / "end").touch()
        notebook.kernel.ok("%ddp_wait")
        (count,) = set(notebook.kernel.gather("step"))
        weights = notebook.kernel.gather("weights()")
        notebook.kernel.ok("__import__('numpy').save('losses', nbddp.current_cluster().metrics['loss'].values)")
        notebook.kernel.ok("%ddp_shutdown")
    finally:
        notebook.kernel.__exit__()
    with nbddp.Cluster(2, device="cpu", threads=1) as undisturbed:
        undisturbed.run(f"{TRAINING}\nprint = lambda *_: None\ntrain(lambda: step == {count}, 0); final = weights()")
        assert weights == undisturbed.gather("final")
        assert np.array_equal(np.load(folder / "losses.npy"), undisturbed.metrics["loss"].values)
    return seconds, count


def main(where, rounds, seed=0, long_absence_s=0):
    losses = random.Random(int(seed)).choices(LOSSES, k=int(rounds))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as held:
        bed = None if where == "local" else held.enter_context(testbed.running(Path(folder)))
        kept = held.enter_context(keeping(Path(folder, "state")))
        seconds, steps = play(Path(folder), where, bed, kept, losses, int(seed), float(long_absence_s))
    print(f"{where}: {dict(Counter(losses))}. After {steps:,} steps, weights and points equal an undisturbed run's.")
    print(f"Attaching took {statistics.median(seconds):.2f} s at the median, and {max(seconds):.2f} s at worst.")


if __name__ == "__main__":
    main(*sys.argv[1:])
