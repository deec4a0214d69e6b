import pytest

from support import Kernel, patching_supervisors, wait_until
from training import DEFINITIONS

# With this file there, the ranks get to the agreed collective before a signal is sent, however slow the machine is.
PATIENT = """
import os, nbddp.supervisor.runs.stopping as stopping
class Grace(dict):
    def __getitem__(self, backend): return 60 if os.path.exists("patient") else self.get(backend)
stopping._GRACE_S = Grace(stopping._GRACE_S)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with Kernel(folder, **patching_supervisors(folder, PATIENT)) as notebook:
        notebook.ok("%ddp_init --nprocs 2 --device cpu")
        notebook.ok("%%ddp\n" + DEFINITIONS + "def ready(): pathlib.Path(f'ready{rank}').touch()")
        yield notebook


def start(kernel, code):
    """Returns once both ranks have called ready()."""
    for flag in kernel.folder.glob("ready*"):
        flag.unlink()
    cell = kernel.start(f"%%ddp\n{code}")
    wait_until(lambda: len(list(kernel.folder.glob("ready*"))) == 2)
    return cell


def stopped(kernel, code):
    cell = start(kernel, code)
    kernel.stop()
    assert kernel.finish(cell).error == "KeyboardInterrupt", cell.traceback
    assert "Also" not in cell.traceback
    return cell


@pytest.mark.parametrize(
    "code",
    [
        "ready()\nwhile True: pass",
        "ready()\ntime.sleep(1000) if rank else dist.barrier()",
        "ready()\ntime.sleep(1000) if rank else dist.recv(torch.ones(1))",
        "ready()\ntime.sleep(1000) if rank else dist.new_group()",
        "os.system(f'touch ready{rank}; sleep 1000'); time.sleep(1000)",
        "import re\nready()\nre.match('(a+)+b', 'a' * 99)",
        "import asyncio\nready()\nawait asyncio.sleep(1000)",
        "ready()\nwith torch.no_grad():\n    while True: torch.ones(9).sum()",
        "ready()\n%time time.sleep(1000)",
    ],
)
def test_stop_works_wherever_the_ranks_are(kernel, code):
    cell = stopped(kernel, code)
    assert "keeps its variables" in cell.traceback
    kernel.ok("%%ddp\nimport asyncio\nawait asyncio.sleep(0)\nassert torch.is_grad_enabled()\ndist.barrier()")


def test_stop_when_idle_does_nothing(kernel):
    kernel.stop()
    kernel.ok("%ddp dist.barrier()")


def test_persistent_loader_workers_survive_stop(kernel):
    kernel.ok("%ddp loader = torch.utils.data.DataLoader(range(8), num_workers=1, persistent_workers=True)")
    stopped(kernel, "while True:\n    for batch in loader: ready()")
    assert kernel.gather("sum(loader).item()") == [28, 28]
    kernel.ok("%ddp del loader")


def test_a_loader_that_is_stopped_while_it_wakes_its_workers_works_again(kernel):
    kernel.ok("""%%ddp
class Gated(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index):
        while index and not os.path.exists("gate"): time.sleep(0.01)
        return index
loader = torch.utils.data.DataLoader(Gated(), num_workers=1, persistent_workers=True)
next(iter(loader))""")
    stopped(kernel, "ready(); iter(loader)")
    (kernel.folder / "gate").touch()
    assert kernel.gather("sum(loader).item()") == [6, 6]
    kernel.ok("%ddp del loader")


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_stop_in_training_ends_where_an_unbroken_run_would(kernel, kind):
    kernel.ok(f"%ddp build({kind!r})")
    (flag := kernel.folder / "patient").touch()
    for _ in range(3):
        stopped(kernel, "while True: step(); ready()")
    flag.unlink()
    kernel.ok(f"%ddp train(end := scheduler.last_epoch + 2); resumed = weights(); build({kind!r}); train(end)")
    assert kernel.gather("torch.equal(resumed, weights())") == [True, True]


def test_an_update_is_never_torn(kernel):
    kernel.ok(
        """%%ddp
class Slow(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p += 1
            ready()
            time.sleep(0.3)
values = [torch.zeros(1) for _ in range(3)]
slow = Slow(values, {})
"""
    )
    stopped(kernel, "slow.step(); time.sleep(1000)")
    assert kernel.gather("[value.item() for value in values]") == [[1, 1, 1]] * 2


@pytest.mark.parametrize("optimizer", ["SGD", "LBFGS"])
def test_a_closure_can_be_stopped(kernel, optimizer):
    stopped(kernel, f"torch.optim.{optimizer}([torch.zeros(1)]).step(lambda: (ready(), time.sleep(1000)))")


def test_a_handler_may_clean_up_with_collectives(kernel):
    stopped(
        kernel,
        "try:\n    while True: dist.barrier(); ready()\nfinally:\n    time.sleep(rank); dist.barrier(); saved = True",
    )
    assert kernel.gather("saved") == [True, True]


def test_a_storm_of_stops_does_not_break_recovery(kernel):
    # Pressed from inside the kernel: a real signal that came after the cell would hit ipykernel's own code.
    kernel.ok(
        """
%ddp build()
import glob, threading, time
def storm():
    while len(glob.glob("stormy*")) < 2: time.sleep(0.01)
    run = nbddp.current_cluster()._attachment.latest
    while not run.is_done(within_s=0.005): run.stop()
threading.Thread(target=storm).start()
"""
    )
    cell = kernel.run("%%ddp\ntrain(2); pathlib.Path(f'stormy{rank}').touch()\ntime.sleep(1000) if rank else step()")
    assert cell.error == "KeyboardInterrupt"
    kernel.ok("%ddp train(5); nbddp.check_replicas(model)")


def test_a_rank_stuck_in_c_is_named_and_can_be_replaced_alone(kernel):
    lock = "mutex = ctypes.create_string_buffer(128); lock = ctypes.PyDLL(None).pthread_mutex_lock"
    cell = start(
        kernel, f"import ctypes; kept = rank; {lock}\nready()\n(lock(mutex), lock(mutex)) if rank else dist.barrier()"
    )
    kernel.stop()
    kernel.until(lambda: "Rank 1 is stuck in C code" in cell.shown)
    assert "line 4" in cell.shown
    kernel.stop()
    assert kernel.finish(cell).error == "KeyboardInterrupt"
    assert "%ddp_restart --ranks 1" in cell.traceback
    assert "%ddp_restart --ranks 1" in kernel.run("%ddp pass").traceback
    assert "busy" in kernel.ok("%ddp_status").shown
    kernel.ok("%ddp_restart --ranks 1\n%ddp dist.barrier()")
    assert kernel.gather("globals().get('kept')") == [0, None]
