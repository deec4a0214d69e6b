import re
import stat
import subprocess
import sys

import pytest

import stories
from commands import NBDDP, write_notebook
from support import ROOT, patching_supervisors, wait_until

COMMENT = """it's "$(touch pwned)" `id` \\ # 100%j"""
TELLING_THE_KEY = """
import pathlib
from nbddp.launch.remote.curve import Invitation
write = Invitation.write
Invitation.write = lambda self, path: (pathlib.Path("told").write_text(f"{self.key} {self.port}"), write(self, path))
"""


@pytest.fixture(scope="module")
def kernel(testbed, tmp_path_factory):
    env = patching_supervisors(tmp_path_factory.mktemp("patch"), TELLING_THE_KEY)
    with testbed.kernel(tmp_path_factory.mktemp("it's 100%j"), SBATCH_PARTITION="urgent", **env) as started:
        started.ok(f"comment = {COMMENT!r}")
        yield started


@pytest.fixture(scope="module")
def cluster(kernel):
    options = "--slurm --nodes 2 --gpus-per-node 2 --partition debug --time 2:00:00 --threads 1 --exclude node1"
    cell = kernel.ok(f"%ddp_init {options} --comment $comment --job-name 'my job' --nice 7 --setup 'export READY=yes'")
    assert "torch sees none" in cell.text
    return kernel


def test_two_nodes_reach_the_weights_of_a_local_run(cluster):
    stories.reaches_the_local_weights(cluster)


def test_the_job_is_what_was_asked_for(testbed, cluster):
    assert testbed.queue("%j|%P|%N|%l|%y|%C|%k") == [f"my job|debug|node[2-3]|2:00:00|7|4|{COMMENT}"]
    assert not (cluster.folder / "pwned").exists()
    names = ("SLURM_NODEID", "SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "READY")
    assert cluster.gather(f"[__import__('os').environ[name] for name in {names}]") == [
        [str(rank // 2), f"node{2 + rank // 2}", "0,1", "yes"] for rank in range(4)
    ]
    assert re.search(r"Slurm job \d+ on node\[2-3\]: (1:5\d:\d\d|2:00:00) left", cluster.ok("%ddp_status").shown)


def test_the_key_is_nowhere_and_a_stranger_is_not_heard(testbed, cluster):
    key, port = (cluster.folder / "told").read_text().split()
    script = testbed.run("login", "scontrol", "write", "batch_script", testbed.queue()[0], "-")
    assert "srun" in script and key not in script
    assert not any(
        key in str([p.cmdline(), list(p.environ().values())]) for p in testbed.processes("nbddp.(launch|supervisor)")
    )
    (folder,) = cluster.folder.glob(".nbddp-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    wait_until(lambda: not (folder / "invitation").exists())
    stranger = f"""
import zmq
for key in (None, zmq.curve_keypair()[0]):
    dealer = zmq.Context().socket(zmq.DEALER)
    if key:
        dealer.curve_serverkey, (dealer.curve_publickey, dealer.curve_secretkey) = key, zmq.curve_keypair()
    events = dealer.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
    dealer.connect("tcp://login:{port}")
    print(int.from_bytes(events.recv_multipart()[0][:2], "little") == zmq.EVENT_DISCONNECTED, flush=True)
__import__("os")._exit(0)
"""
    assert testbed.run("node1", sys.executable, "-c", stranger).split() == ["True", "True"]


def test_mistakes_cost_one_cell_across_nodes(cluster):
    stories.recovers_from_a_raise_stop_and_a_death(cluster)


def test_a_large_value_goes_both_ways(cluster):
    cluster.ok(
        "import numpy as np; data = np.arange(2_000_000)\n%ddp_push data\n%ddp data += rank\n%ddp_pull data --rank 3"
    )
    assert cluster.value("bool((data == np.arange(2_000_000) + 3).all())")


def test_a_restart_keeps_the_allocation_and_shutdown_ends_it(testbed, cluster):
    jobs = testbed.queue()
    cluster.ok("%ddp_restart --nprocs 1")
    assert stories.total(cluster) == [2, 2] and testbed.queue() == jobs
    cluster.ok("%ddp_shutdown")
    testbed.await_clean()
    assert not list(cluster.folder.glob(".nbddp*"))


def test_the_dry_run_is_a_script_that_slurm_reads_as_we_mean_it(testbed, kernel):
    script = kernel.ok("%ddp_init --slurm --dry-run -N 2 --time 90m --comment $comment --sbatch --hold").text
    assert "#SBATCH --nodes=2\n" in script and testbed.queue() == []
    job = testbed.run("login", "sbatch", "--parsable", input=script).strip()
    assert testbed.queue("%l|%r|%k") == [f"1:30:00|JobHeldUser|{COMMENT}"]
    testbed.run("login", "scancel", job)


def test_a_queued_job_is_shown_and_stop_cancels_it(testbed, kernel):
    cell = kernel.start("%ddp_init --slurm --begin now+1hour --timeout 0.1")
    kernel.until(
        lambda: cell.done or re.search(r"job \d+ is PENDING, reason: BeginTime.*Estimated start: 2", cell.shown)
    )
    (invitation,) = kernel.folder.glob(".nbddp-*/invitation")
    assert stat.S_IMODE(invitation.stat().st_mode) == 0o600
    kernel.stop()
    assert kernel.finish(cell).error == "KeyboardInterrupt"
    assert testbed.queue() == [] and not invitation.parent.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--partition nope", "Slurm refused:\n.*[Ii]nvalid partition"),
        ("--requeue", "Use it with nbddp run --detach"),
        ("--nprcs 2", "unrecognized option '--nprcs=2'"),
        ("--nodes 9 --partition debug", "can never run.*Partition.* nodes|Node count specification invalid"),
        ("--partition urgent --time 99", "can never run.*Partition.* time"),
        (
            "--setup 'module load cuda'",
            r"before the ranks had started.\nThe end of its log:\n.*module: command not found",
        ),
    ],
)
def test_a_job_that_cannot_run_gives_slurms_words(testbed, kernel, options, message):
    cell = kernel.run(f"%ddp_init --slurm {options}")
    assert cell.error == "LaunchError" and re.search(message, cell.traceback), cell.traceback
    testbed.await_clean()


def test_inside_an_allocation_nothing_is_submitted_and_a_node_has_all_its_gpus(testbed, tmp_path):
    script = """
import os, subprocess, nbddp
with nbddp.Cluster(2, slurm=True, partition="urgent") as cluster:
    print(cluster.call(lambda: (os.environ["SLURMD_NODENAME"], os.environ["CUDA_VISIBLE_DEVICES"])))
    print("--partition changed nothing" in cluster.status().note)
    print(subprocess.check_output(["squeue", "-ho", "%i"], text=True).split() == [os.environ["SLURM_JOB_ID"]])
"""
    salloc = ("salloc", "--nodelist=node[1-2]", "--nodes=2", "--ntasks-per-node=2", "--gpus-per-task=1")
    printed = testbed.run("login", *salloc, sys.executable, "-c", script, cwd=tmp_path)
    assert printed.splitlines() == [str([("node1", "0,1")] * 2 + [("node2", "0,1")] * 2), "True", "True"]
    assert list(tmp_path.iterdir()) == []


def test_what_an_allocation_lacks_is_refused(testbed, tmp_path):
    script = """
import nbddp
for more in ({"gpus_per_node": 1}, {"nodes": 2}):
    try:
        nbddp.Cluster(slurm=True, **more)
    except nbddp.LaunchError as error:
        print(error)
"""
    printed = testbed.run("login", "salloc", sys.executable, "-c", script, cwd=tmp_path)
    assert re.findall("which has (.*?)[.]", printed) == ["no GPU", "1 node"]


def test_a_detached_run_takes_the_notebooks_constants_and_refuses_to_guess(testbed, tmp_path):
    command = testbed.command("login", *NBDDP, "run", tmp_path / "a.ipynb", "--slurm", "--detach", "--dry-run")
    write_notebook(tmp_path / "a.ipynb", "N = 3", "%ddp_init --slurm --nodes {N} --account me")
    assert "--nodes=3\n#SBATCH --account=me\n" in subprocess.check_output(command, text=True)
    write_notebook(tmp_path / "a.ipynb", "N = 3\nN += 1", "%ddp_init --slurm --nodes {N} --account me")
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 2 and "only plain constants" in refused.stderr


def test_a_killed_kernel_cancels_its_queued_job(testbed, tmp_path):
    with testbed.kernel(tmp_path) as kernel:
        cell = kernel.start("%ddp_init --slurm --hold")
        kernel.until(lambda: "JobHeldUser" in cell.shown)
        kernel.process.kill()
        testbed.await_clean()
    assert not list(tmp_path.glob(".nbddp*"))


def test_the_tutorial_runs(testbed):
    tutorial = ROOT / "notebooks/08-from-laptop-to-slurm.ipynb"
    assert "1 passed" in testbed.run("login", sys.executable, "-m", "pytest", "--nbmake", tutorial, cwd=ROOT)
