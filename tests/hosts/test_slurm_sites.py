"""Real Slurm, set up as real sites have it."""

import os
import re
import sys

import pytest

import testbed as testbeds
from support import make_environment, wait_until

SITE = """
PartitionName=generous Nodes=ALL DefCpuPerGPU=2
PartitionName=short Nodes=ALL MaxTime=1
SrunPortRange=60001-60100
Prolog={prolog}
"""
SHOW_CPUS = "--setup 'echo CPUs: $SLURM_JOB_CPUS_PER_NODE; false'"
WHERE = """
import os, nbddp
with nbddp.Cluster(1, slurm=True, device="cpu") as cluster:
    print(cluster.call(lambda: (os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"])))
    print(cluster.status().note)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A node's prolog lasts for as long as there is a file hold-NODE."""
    folder = tmp_path_factory.mktemp("site")
    prolog = folder / "prolog"
    prolog.write_text(f"#!/bin/sh\nwhile [ -e {folder}/hold-$SLURMD_NODENAME ]; do /bin/sleep 0.1; done\n")
    prolog.chmod(0o755)
    with testbeds.running(folder, SITE.format(prolog=prolog)) as started, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        started.folder = folder
        yield started
        started.await_clean()


@pytest.fixture(scope="module")
def kernel(site, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with site.kernel(home, HOME=str(home), SBATCH_EXPORT="NONE", NOTE="from the notebook") as started:
        yield started


@pytest.mark.parametrize(
    ("options", "cpus"),
    [
        ("-p generous --gpus-per-node 2", "4"),
        ("-p generous --gres gpu:1 --nprocs 3", "3"),
        ("-p generous --gpus-per-node 2 --cpus-per-task 1", "1"),
        ("--nodes 2 --gpus-per-node 2 --nprocs 3", "3(x2)"),
        ("-p generous -G 4 --nodes 2", "4(x2)"),
        ("-p debug,generous --gpus-per-node 2", "4"),
        ("--exclusive=user --nprocs 3", "3"),
    ],
)
def test_a_job_gets_the_sites_cpus_for_its_gpus_and_at_least_one_a_rank(site, kernel, options, cpus):
    assert f"CPUs: {cpus}\n" in kernel.run(f"%ddp_init --slurm {options} {SHOW_CPUS}").traceback
    site.await_clean()


def test_a_job_that_one_of_its_partitions_can_run_waits(site, kernel):
    blocker = site.run("login", "sbatch", "--parsable", "-N3", "--exclusive", "-o/dev/null", "--wrap=sleep 200").strip()
    cell = kernel.start(f"%ddp_init --slurm --partition debug,short --time 5 {SHOW_CPUS}")
    kernel.until(lambda: cell.done or re.search(r"is PENDING, reason: \w+", cell.shown))
    site.run("login", "scancel", blocker)
    assert "CPUs: 2\n" in kernel.finish(cell).traceback
    site.await_clean()


def test_the_prolog_is_slurms_wait_and_not_ours(site, kernel):
    holds = [site.folder / f"hold-{node}" for node in ("node1", "node2")]
    for hold in holds:
        hold.touch()
    cell = kernel.start("%ddp_init --slurm -N 2 -w node[1-2] --timeout 0.5")
    for hold, waited in zip(holds, (r"0:0[2-9]", r"0:(0[5-9]|[1-5]\d)"), strict=True):
        kernel.until(lambda waited=waited: cell.done or re.search(rf"reason: Prolog.*\nWaited .*{waited}", cell.shown))
        assert not cell.done, cell.traceback
        hold.unlink()
    assert "after 0.5 s" in kernel.finish(cell).traceback
    site.await_clean()


def test_a_working_day_with_conda_a_firewall_and_a_rank_that_is_killed(site, kernel):
    environment = make_environment(kernel.folder / "envs/x")
    (kernel.folder / ".bashrc").write_text(
        'case $- in *i*) ;; *) return ;; esac\necho Welcome\nexport ENVS=~/envs NOTE=other\nconda() { export CONDA_PREFIX="$ENVS/$2"; }\n'
    )
    kernel.ok("%ddp_init --slurm --nprocs 2 --setup 'conda activate x'")
    assert kernel.gather("__import__('sys').prefix") == [str(environment)] * 2
    assert kernel.gather("__import__('os').environ['NOTE']") == ["from the notebook"] * 2
    (line,) = site.run(
        "login", "ss", "-Htn", "state", "established", "sport >= :60001 and sport <= :60100"
    ).splitlines()
    assert "10.77.0.10:60" in line
    killed = kernel.run("%ddp if rank: __import__('os').kill(__import__('os').getpid(), 9)")
    advice = re.search(r"%ddp_restart --mem SIZE", killed.traceback)[0]
    kernel.ok(advice.replace("SIZE", "3G") + " --nprocs 1")
    wait_until(lambda: site.queue("%m") == ["3G"])
    kernel.ok("%ddp_shutdown")
    site.await_clean()


def test_a_login_that_has_only_the_id_of_an_arrays_last_task(site, tmp_path):
    array = site.run(
        "login", "sbatch", "--parsable", "--array=1-2", "--exclusive", "-o/dev/null", "--wrap=sleep 200"
    ).strip()
    wait_until(lambda: site.queue("%T") == ["RUNNING"] * 2, pause_s=0.2)
    node = dict(row.split() for row in site.queue("%A %N"))[array]
    site.run("login", "scancel", f"{array}_1")
    inherited = {"SLURM_NTASKS_PER_TRES": "1", "SLURM_EXACT": "1", "SRUN_CPUS_PER_TASK": "9", "SLURM_CLUSTERS": "other"}
    printed = site.run(
        node, sys.executable, "-c", WHERE, cwd=tmp_path, env=os.environ | inherited | {"SLURM_JOB_ID": array}
    )
    assert printed.startswith(f"{[(array, node)]}\nSlurm job {array} on {node}: ")
    site.run("login", "scancel", array)
    site.await_clean()


def test_the_id_of_a_job_that_has_ended_is_named_and_the_advice_works(site, kernel):
    text = kernel.run("%env SLURM_JOB_ID=4242\n%ddp_init --slurm").traceback
    assert "Slurm job 4242, which is not running" in text
    kernel.ok(re.search("%env .*", text)[0])
    assert "CPUs: 2\n" in kernel.run(f"%ddp_init --slurm {SHOW_CPUS}").traceback
