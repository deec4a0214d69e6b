"""Each way in which Slurm, or the network, can end a cluster."""

import os
import re
import time

import pytest

import stories
from commands import NBDDP, write_notebook
from support import ROOT, wait_until

WITH_JOBS = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])}


@pytest.fixture
def kernel(testbed, tmp_path):
    with testbed.kernel(tmp_path, **WITH_JOBS) as started:
        yield started
    testbed.await_clean()


def test_a_job_saves_on_notice_and_on_preemption(testbed, kernel):
    kernel.ok("%ddp_init --slurm --nodes 2 --nprocs 1")
    cell = stories.start_job(kernel, ranks=2)
    testbed.run("login", "scancel", "--signal=USR1", *testbed.queue())
    assert "Ended by SIGUSR1 at step" in kernel.finish(cell).text and "Slurm sent SIGUSR1" in cell.text
    assert stories.total(kernel) == [2, 2]

    cell = stories.start_job(kernel, ranks=2, how="resume")
    testbed.run("login", "sbatch", "-p", "urgent", "-N", "3", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    assert "was preempted" in kernel.finish(cell).traceback
    assert os.path.exists(kernel.folder / re.search(r"Ended by SIGTERM at step \d+ and saved (\S+)\. ", cell.text)[1])


def test_a_detached_run_that_is_preempted_resumes_by_itself(testbed, tmp_path):
    train = """%%ddp
import glob, os, pathlib, time, jobs
is_requeued = bool(os.environ.get("SLURM_RESTART_COUNT"))
epochs = int(nbddp.all_gather(len(glob.glob("run/epoch-*.pt")))[0]) + 1 if is_requeued else 10**6
def step(model, batch):
    pathlib.Path("stepping").touch()
    time.sleep(0 if is_requeued else 0.5)
    return jobs.step(model, batch)
job, model = jobs.make("run", step=step)
job.resume(epochs=epochs)
straight, reference = jobs.make("straight")
straight.start(epochs=epochs)
print("equal:", jobs.weights(model) == jobs.weights(reference), world_size)
"""
    write_notebook(
        tmp_path / "train.ipynb", "%load_ext nbddp\n%ddp_init --nprocs 1 --setup 'export A=1' --slurm", train
    )
    words = ("run", "train.ipynb", "--slurm", "--nodes", "2", "--requeue", "--detach")
    printed = testbed.run("login", *NBDDP, *words, cwd=tmp_path, env=os.environ | WITH_JOBS)
    (job,) = testbed.queue()
    assert f"Submitted Slurm job {job}" in printed
    log = tmp_path / f"nbddp-{job}.log"
    wait_until((tmp_path / "stepping").exists, 120)
    testbed.run("login", "sbatch", "-p", "urgent", "-N", "3", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    wait_until(lambda: "equal:" in log.read_text() or not testbed.queue(), 150, pause_s=0.5)
    assert "and saved" in log.read_text() and "equal: True 2" in log.read_text(), log.read_text()
    testbed.await_clean()
    assert "equal: True" in (tmp_path / "train.ipynb").read_text()


def test_scancel_and_nodes_that_go_down_are_reported(testbed, kernel):
    kernel.ok("%ddp_init --slurm --nprocs 2")
    cell = kernel.start("%%ddp\nprint('going')\nwhile True: dist.barrier()")
    kernel.until(lambda: "going" in cell.text)
    (job,) = testbed.queue()
    testbed.run("login", "scancel", job)
    assert f"Slurm job {job} was cancelled from outside" in kernel.finish(cell).traceback
    assert "cancelled" in kernel.run("%ddp 1").traceback

    kernel.ok("%ddp_init --slurm --nodes 2 --nodelist node[2-3] --nprocs 1 --no-kill\n%ddp mine = 7")
    with testbed.down("node3"):
        stories.await_status(kernel, "node3 is lost: Slurm has taken it out of job")
        assert kernel.run("%ddp 1").error == "RankDiedError"
        kernel.ok("%ddp_pull mine")
        assert kernel.value("mine") == 7
        with testbed.down("node2"):
            stories.await_status(kernel, "lost a node, which Slurm reports as down")


def test_suspension_is_survived_and_the_time_limit_is_announced_and_then_reported(testbed, kernel):
    assert "Warning" not in kernel.ok("%ddp_init --slurm --nprocs 1 --time 30").shown
    (job,) = testbed.queue()
    testbed.run("login", "scontrol", "suspend", job)
    stories.await_status(kernel, f"Slurm has suspended job {job}")
    testbed.run("login", "scontrol", "resume", job)
    testbed.run("login", "scontrol", "update", f"job={job}", "timelimit=9")
    stories.await_status(kernel, f"Warning: Slurm ends job {job} in ")
    cell = kernel.start("%ddp __import__('time').sleep(1000)")
    kernel.until(lambda: "Warning: Slurm ends job" in cell.text)
    testbed.run("login", "scontrol", "update", f"job={job}", "endtime=now")
    assert "reached its time limit" in kernel.finish(cell).traceback
    assert "reached its time limit" in kernel.ok("%ddp_status").shown


def test_a_pause_of_30_s_loses_nothing_and_a_killed_kernel_ends_its_job(testbed, kernel):
    kernel.ok("%ddp_init --slurm --nodes 2 --nodelist node[1-2] --nprocs 1")
    kernel.ok(
        "%%ddp --background\nimport os, time\nwhile not nbddp.all_gather(os.path.exists('end')).all(): time.sleep(0.1)"
    )
    with testbed.unplugged("node2"):
        ends_at = time.monotonic() + 30
        stories.await_status(kernel, "node2: unreachable for")
        time.sleep(max(0, ends_at - time.monotonic()))
    (kernel.folder / "end").touch()
    kernel.ok("%ddp_wait")
    assert stories.total(kernel) == [2, 2]
    kernel.process.kill()
    testbed.await_clean()
    assert not list(kernel.folder.glob(".nbddp*"))


def test_a_vanished_notebook_and_its_nodes_give_each_other_up(testbed, kernel):
    kernel.ok("%ddp_init --slurm --nprocs 1 --nodelist node1")
    with testbed.unplugged("login"):
        cell = kernel.start("%ddp 1")
        kernel.until(lambda: "node1: unreachable for" in cell.shown)
        assert "node1 is lost: it has not answered for 60 s" in kernel.finish(cell).traceback
        wait_until(lambda: not testbed.processes("nbddp.launch.remote.agent"), pause_s=0.5)
        wait_until(lambda: testbed.queue("%T") in ([], ["COMPLETING"]), what="the notebook's scancel", pause_s=0.5)
    # Slurm's controller was unplugged too, and takes up to minutes to ask the node again. A reset settles it at once.
    with testbed.down("node1"):
        testbed.await_clean()
