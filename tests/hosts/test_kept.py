import subprocess
import sys

import losses
from commands import NBDDP
from keeping import TRAINING
from support import wait_until


def test_over_ssh_training_outlives_the_laptops_network_and_its_kernel(testbed, kept, tmp_path):
    losses.play(tmp_path, "ssh", testbed, kept, ["cut link", "restart"])
    assert not list(kept.folder.glob("nbddp/*/*.json"))


def test_the_first_host_drives_and_the_laptop_can_list_and_end_it(testbed, kept, tmp_path):
    init = f"%ddp_init --keep far --hosts node1,node2 --nprocs 1 --setup 'export XDG_STATE_HOME={kept.folder}'"
    with testbed.kernel(tmp_path, XDG_STATE_HOME=str(laptop := tmp_path / "laptop"), NOTE="hello") as kernel:
        with testbed.link_cut("node1", "node2"):
            assert "With --keep, node1 drives the other hosts" in kernel.run(init).traceback
        assert not kept.records()
        kernel.ok(init)
        kernel.ok("import numpy as np; data = np.arange(2_000_000)\n%ddp_push data\n%ddp data += rank\n%ddp_pull data --rank 1")  # fmt: skip
        assert kernel.value("int(data[-1])") == 2_000_000
        assert kernel.gather("__import__('os').environ['NOTE']") == ["hello"] * 2
        kernel.ok("%ddp print('last words')")
        assert kept.records()["far"]["host"] == "node1" and [p.name() for p in kernel.descendants()] == ["ssh"]
    on_laptop = ["env", f"XDG_STATE_HOME={laptop}", *NBDDP]
    assert "2 ranks: node1 cpu; node2 cpu" in testbed.run("login", *on_laptop, "list")
    with subprocess.Popen(
        testbed.command("login", *on_laptop, "attach"), stdout=subprocess.PIPE, text=True
    ) as terminal:
        assert terminal.stdout.readline() == "[0-1] last words\n"
        assert "far has ended" in testbed.run("login", *on_laptop, "shutdown", "far")
        assert terminal.wait(30) == 0
    assert "no kept cluster" in testbed.run("login", *on_laptop, "list")


def test_on_slurm_the_allocation_stays_until_it_is_idle_and_another_node_is_told_where(testbed, kept, tmp_path):
    with testbed.kernel(tmp_path) as kernel:
        kernel.ok("%ddp_init --keep job --slurm --nodes 2 --nprocs 1")
        kernel.ok(f"%%ddp\n{TRAINING}train(lambda: step == 3)")
        (job,) = testbed.queue()
        assert kept.records()["job"]["idle_s"] == 1800
        assert "unchanged" in kernel.run("%ddp_restart --partition nowhere").traceback
        kernel.restart()
        asking = "import nbddp\ntry: nbddp.attach()\nexcept nbddp.UsageError as error: print(error)"
        assert "is on login, and this is node3" in testbed.run("node3", sys.executable, "-c", asking)
        kernel.ok("%ddp_init --keep job --slurm --nodes 2 --nprocs 1 --idle 1")
        assert (kernel.gather("step"), testbed.queue()) == ([3, 3], [job])
        kernel.process.kill()
    wait_until(lambda: kept.records()["job"]["ending"])
    testbed.await_clean()
    assert len(list(tmp_path.glob("nbddp-job-*/checkpoint.pt"))) == 1
