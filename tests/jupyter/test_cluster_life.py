import os
import tempfile

import psutil
import pytest

from support import Kernel, has_ended, wait_until

BLOCKED = """%%ddp
import ctypes, pathlib
batches = iter(torch.utils.data.DataLoader(torch.zeros(100), num_workers=1))
next(batches)
pathlib.Path(f"blocked{rank}").touch()
dist.barrier() if rank == 0 else ctypes.PyDLL(None).pause()  # the second holds the GIL
"""


def pids(kernel):
    return kernel.value("[row.pid for row in nbddp.current_cluster().status()]")


def test_init_again_restart_and_shutdown(kernel):
    assert "%ddp_init" in kernel.run("%%ddp\npass").traceback
    assert kernel.value("nbddp.current_cluster()") is None
    started = kernel.ok("%ddp_init --nprocs 1 --device cpu")
    assert any("Starting the cluster" in str(message["content"]) for message in started.messages)

    kernel.ok("%ddp_init --device cpu")  # it has run nothing, so it is replaced
    first = pids(kernel)
    assert len(first) == 2
    kernel.ok("%ddp x = rank")
    for same in ("--device cpu", "-n 2 --device=cpu", "--device cpu --check-collectives --timeout 500"):
        assert "already running" in kernel.ok(f"%ddp_init {same}").text
    kernel.ok("%reload_ext nbddp")
    refusal = kernel.run("%ddp_init --nprocs 3 --device cpu")
    assert (pids(kernel), kernel.gather("x")) == (first, [0, 1])

    line = refusal.traceback.splitlines()[-1]
    assert line.startswith("%ddp_restart --nprocs 3")
    kernel.ok(line)
    assert kernel.gather("'x' in globals()") == [False] * 3
    assert not any(map(psutil.pid_exists, first))
    assert "already running" in kernel.ok("%ddp_init --nprocs 3 --device cpu").text

    kernel.ok("%%ddp\nlog = open(f'log{rank}', 'w')\nlog.write('never closed');")
    kernel.ok("%ddp_shutdown")
    assert kernel.descendants() == []
    assert (kernel.folder / "log2").read_text() == "never closed"
    assert "No cluster" in kernel.ok("%ddp_status").text


@pytest.fixture
def temporary():
    with tempfile.TemporaryDirectory() as folder:  # short, unlike pytest's, so that nbddp uses it
        yield folder


@pytest.mark.parametrize("fork", ["1", "0"])
def test_nothing_outlives_a_killed_kernel(tmp_path, temporary, fork):
    with Kernel(tmp_path, TMPDIR=temporary, NBDDP_FORK=fork) as kernel:
        kernel.ok("%ddp_init --nprocs 2 --device cpu")
        kernel.start(BLOCKED)
        wait_until(lambda: len(list(tmp_path.glob("blocked*"))) == 2)
        started = kernel.descendants()
        assert len(started) >= 6  # keeper, controller, two ranks, two loader workers, and any fork servers
        assert os.listdir(temporary)
        kernel.process.kill()
        wait_until(lambda: all(map(has_ended, started)) and not os.listdir(temporary), timeout_s=5)


def test_nothing_outlives_a_kernel_that_is_killed_during_start_up(tmp_path, temporary):
    with Kernel(tmp_path, TMPDIR=temporary) as kernel:
        kernel.start("%ddp_init")
        started = wait_until(lambda: len(found := kernel.descendants()) >= 2 and found)
        kernel.process.kill()
        wait_until(lambda: all(map(has_ended, started)) and not os.listdir(temporary), timeout_s=5)


def test_stop_during_start_up_leaves_nothing(tmp_path, temporary):
    with Kernel(tmp_path, TMPDIR=temporary) as kernel:
        (tmp_path / "torch.py").write_text("import time; time.sleep(1000)")
        cell = kernel.start("%ddp_init")
        kernel.until(lambda: "importing torch" in cell.shown)
        kernel.stop()
        assert kernel.finish(cell).error == "KeyboardInterrupt"
        assert (kernel.descendants(), os.listdir(temporary)) == ([], [])
