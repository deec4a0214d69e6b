"""What the notebook's side costs, through a real kernel: python benchmarks/notebook_costs.py [ROW...]

It prints the dashboard's delay, frame rate and share of a core against the same loop with no dashboard, and the peak
memory of JupyterLab's server, the kernel and the cluster during the quick start, and how long attaching,
a reload and the explorer take.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import psutil
from meters import spread

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import browser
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


def explorer(kernel: Kernel) -> None:
    """From a control's message to the new picture, on a million points."""
    changes = [("Smoothing", 0.99), ("Log scale", True), ("Steps", [1000, 400_000]), ("Ranks", "1"), ("Ranks", "")]
    changes += [("At step", 5000), ("Smoothing", 0), ("Steps", [0, 499_999]), ("Log scale", False)]
    kernel.ok("%ddp_init --nprocs 2")
    for title, step in [("the same steps", "i"), ("steps of their own", "2 * i + rank")]:
        kernel.ok(f"%%ddp\nimport random\nfor i in range(500_000): nbddp.log(loss=random.random(), step={step})")
        kernel.ok("%ddp_plot")
        delays_s = []
        for control, value in changes:
            data = {"method": "update", "state": {"value": value}}
            message = kernel.client.session.msg(
                "comm_msg", {"comm_id": kernel.widgets[control]["comm_id"], "data": data}
            )
            began = time.perf_counter()
            kernel.client.shell_channel.send(message)
            while not kernel.client.get_iopub_msg(timeout=10)["buffers"]:
                pass
            delays_s.append(time.perf_counter() - began)
            kernel.ok("pass")
        print(f"the explorer redrew two ranks with {title} in {spread(delays_s)} s")


def reloading(kernel: Kernel) -> None:
    """In JupyterLab and Chromium, during a foreground run. Most of it is JupyterLab's own start."""
    cells = [
        "%load_ext nbddp\n%ddp_init --nprocs 2",
        LOOP.replace("< 20", "< 999").format("nbddp.log(loss=random.random())"),
    ]
    with browser.jupyterlab(kernel.folder, cells) as page:
        browser.run(page, 0)
        browser.run(page, 1).locator("img.widget-image").wait_for()
        page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        for how in ("a reload", "reopening the tab") * 3:
            address = page.url
            if how != "a reload":
                page.goto("about:blank")
                time.sleep(2)
            began = time.perf_counter()
            page.goto(address) if how != "a reload" else page.reload()
            browser.cell(page, 1).wait_for()
            shown_s = time.perf_counter() - began
            browser.cell(page, 1).get_by_role("button", name="Stop").wait_for()
            print(f"after {how}: cells at {shown_s:.1f} s, Stop at {time.perf_counter() - began:.1f} s")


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
    for measure in (dashboard, explorer, reloading, memory, attaching):
        if sys.argv[1:] and measure.__name__ not in sys.argv:
            continue
        with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as started:
            measure(started)
