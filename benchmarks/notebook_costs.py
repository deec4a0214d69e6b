"""What the notebook's side costs, through a real kernel: python benchmarks/notebook_costs.py

It prints the dashboard's delay, frame rate and share of a core against the same loop with no dashboard, and the peak
memory of JupyterLab's server, the kernel and the cluster during the quick start, and how long attaching takes.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from floods import sent_at
from support import ROOT, Kernel

LOOP = """%%ddp
import random, time
began = time.time()
while nbddp.all_gather(time.time() - began).max() < 20:
    {}
    time.sleep(0.01)
"""
LOGGING = "nbddp.log(loss=random.random(), accuracy=random.random()); nbddp.all_gather(random.random(), name='g')"
BEHIND = """%%ddp
import random, time
for _ in range(500_000): nbddp.log(loss=random.random())
print("logged")
while True: nbddp.log(loss=random.random()); time.sleep(0.01)
"""


def dashboard(kernel: Kernel) -> None:
    kernel.ok("%ddp_init --nprocs 4")
    shares = []
    for body in ("pass", LOGGING):
        cpu_s, began = sum(kernel.process.cpu_times()[:2]), time.time()
        cell = kernel.ok(LOOP.format(body))
        shares.append((sum(kernel.process.cpu_times()[:2]) - cpu_s) / (time.time() - began))
    frames = [sent_at(message) for message in cell.messages if message["buffers"]]
    print(f"first picture {frames[0] - began:.2f} s after the cell began")
    print(f"{len(frames) / 3 / (frames[-1] - frames[0]):.1f} pictures a second for each of 3 panels")
    print(f"the notebook used {shares[1]:.1%} of a core, against {shares[0]:.1%} with nothing logged")


def memory(kernel: Kernel) -> None:
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    peak_bytes = 0

    def sample() -> None:
        nonlocal peak_bytes
        with contextlib.suppress(psutil.Error):
            processes = psutil.Process().children(recursive=True)
            peak_bytes = max(peak_bytes, sum(process.memory_full_info().pss for process in processes))

    with subprocess.Popen(command, cwd=kernel.folder, stderr=subprocess.DEVNULL) as server:
        for source in nbformat.read(ROOT / "notebooks/01-quick-start.ipynb", as_version=4).cells:
            if source.cell_type == "code":
                cell = kernel.start(source.source)
                kernel.until(lambda cell=cell: sample() or cell.done)
                assert cell.error is None, cell.traceback
        server.terminate()
    print(f"the quick start peaked at {peak_bytes / 1e6:.0f} MB (PSS)")


def attaching(kernel: Kernel) -> None:
    kernel.ok(f"%env XDG_STATE_HOME={kernel.folder}\n%ddp_init --nprocs 2 --keep costs")
    try:
        cell = kernel.start(BEHIND)
        kernel.until(lambda: "logged" in cell.text)
        for _ in range(3):
            kernel.restart()
            kernel.ok(f"%env XDG_STATE_HOME={kernel.folder}")
            began = time.time()
            cell = kernel.ok("%ddp_attach costs")
            returned_s = time.time() - began
            kernel.until(lambda cell=cell: any(message["buffers"] for message in cell.messages))
            drawn_s = next(sent_at(message) for message in cell.messages if message["buffers"]) - began
            points = kernel.value("nbddp.current_cluster().metrics['loss'].values.size")
            print(
                f"attaching with {points:,} points behind: {returned_s:.2f} s, and the first picture at {drawn_s:.2f} s"
            )
    finally:
        kernel.ok("%ddp_shutdown")


if __name__ == "__main__":
    for measure in (dashboard, memory, attaching):
        with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as started:
            measure(started)
