"""What the testbed's one small cluster cannot show, against stand-ins for Slurm's commands."""

import os
import shlex
import subprocess
import sys

import pytest

from nbddp.launch.choosing import dry_run
from nbddp.launch.options import Options
from nbddp.launch.slurm import job
from support import Kernel, wait_until

STAND_IN = """#!/bin/sh
name=$(basename "$0"); here=$(dirname "$0")
echo "$name SLURM_CLUSTERS=$SLURM_CLUSTERS $*" >>"$here/calls"
[ $name != sbatch ] || cat >/dev/null
cat "$here/$name.says" 2>/dev/null || :
"""


class StandIns:
    def __init__(self, folder):
        self.folder = folder
        for name in ("sbatch", "squeue", "scancel", "scontrol", "sinfo"):
            self.add(name, STAND_IN)

    def add(self, name, script):
        (self.folder / name).write_text(script)
        (self.folder / name).chmod(0o755)

    def say(self, **texts):
        for name, text in texts.items():
            (self.folder / f"{name}.says").write_text(text + "\n")

    def calls(self, name):
        log = self.folder / "calls"
        return (
            [line.split()[1:] for line in log.read_text().splitlines() if line.startswith(f"{name} ")]
            if log.exists()
            else []
        )


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    return StandIns(tmp_path / "bin")


def row(number=7, state="PENDING", partitions="gpu", reason="Priority"):
    return f"{number}|{state}|N/A|1:00:00|1:00:00|N/A||{partitions}|{reason}"


@pytest.mark.parametrize(
    ("env", "options", "ending"),
    [({"SLURM_CLUSTERS": "far,near"}, "", "stop"), ({"SLURM_CLUSTERS": "near"}, "--cluster far", "kill")],
)
def test_a_job_is_followed_and_cancelled_on_the_cluster_that_took_it(slurm, tmp_path, env, options, ending):
    slurm.say(sbatch="7;far", squeue="CLUSTER: far\n" + row(reason="InvalidAccount"))
    with Kernel(tmp_path, **env) as kernel:
        cell = kernel.start(f"%ddp_init --slurm {options}")
        kernel.until(lambda: cell.done or ("reason" in cell.shown and len(slurm.calls("squeue")) >= 3))
        assert "job 7 of cluster far is PENDING, reason: InvalidAccount" in cell.shown and not slurm.calls("scancel")
        kernel.stop() if ending == "stop" else kernel.process.kill()
        assert wait_until(lambda: slurm.calls("scancel")) == [["SLURM_CLUSTERS=", "--clusters=far", "7"]]
    assert slurm.calls("sbatch")[0][0] == f"SLURM_CLUSTERS={env['SLURM_CLUSTERS']}"
    assert {tuple(call[:2]) for call in slurm.calls("squeue")} == {("SLURM_CLUSTERS=", "--clusters=far")}


@pytest.mark.parametrize(
    ("partitions", "reason", "is_hopeless"),
    [
        ("a", "PartitionTimeLimit", True),
        ("a", "QOSMaxGRESPerJob", True),
        ("a,b", "PartitionTimeLimit", False),
        ("a,b", "AccountNotAllowed", False),
        ("a,b", "DependencyNeverSatisfied", True),
        ("a", "InvalidAccount", False),
        ("a", "InvalidQOS", False),
        ("a", "SomeNewReason", False),
    ],
)
def test_only_a_job_that_surely_cannot_run_is_given_up(slurm, partitions, reason, is_hopeless):
    slurm.say(squeue=row(partitions=partitions, reason=reason))
    state = job.query(job.JobId("7"))
    assert state.is_hopeless == is_hopeless and reason in state.in_queue()


def test_an_arrays_last_task_is_told_from_its_siblings(slurm):
    slurm.say(squeue="\n".join([row(8, "FAILED"), row(7, "RUNNING", reason="Prolog"), row(77, "COMPLETED")]))
    state = job.query(job.JobId("7"))
    assert (state.name, state.is_in_prolog) == ("RUNNING", True)


@pytest.mark.parametrize(
    ("flags", "gpus", "cpus"),
    [
        ("--gres=gpu:2080ti", 1, "--cpus-per-task=2"),
        ("--gres=gpu:3g.40gb", 1, "--cpus-per-task=2"),
        ("--gres=gpu", 1, "--cpus-per-task=2"),
        ("--gres=gpu:1g.10gb:3", 3, "--cpus-per-task=3"),
        ("--gres=gpumem:20,gres/gpu:a100:2,gpu:v100:1,scratch:500", 3, "--cpus-per-task=3"),
        ("--gres=gpu:1 --gres=gpu:4", 4, "--cpus-per-task=4"),
        ("--gres=shard:4", 0, "--cpus-per-task=2"),
        ("--tres-per-task=gres/gpu=4", 4, "--cpus-per-task=4"),
        ("-G 4", 0, "--cpus-per-task=4"),
        ("-G a100:16 -N 2", 0, "--cpus-per-task=8"),
        ("-G 4 -N 1", 4, "--cpus-per-task=4"),
        ("-G 64", 0, "--cpus-per-task=8"),
        ("--gpus-per-n=4", 4, "--cpus-per-task=4"),
        ("--gpus-per-socket=2 --sockets-per-node=2", 4, "--cpus-per-task=4"),
        ("--tres-per-task=gres/gpu=4,cpu=8", 4, None),
        ("--gres=gpu:4 --cpus-per-t=6", 4, "--cpus-per-task=6"),
        ("--exclusive=user", 0, "--cpus-per-task=2"),
        ("--exclusive", 0, None),
        ("--gres=gpu:4 --cpus-per-gpu=3", 4, "--cpus-per-gpu=3"),
    ],
)
def test_gpus_and_cpus_are_counted_in_any_spelling(slurm, flags, gpus, cpus):
    options = Options(slurm=True, sbatch=flags)
    asked = [line.split()[1] for line in dry_run(options).splitlines() if line.startswith("#SBATCH --cpus")]
    assert (options.gpus_asked(), asked) == (gpus, [cpus] if cpus else [])


def test_a_clusters_own_cpus_for_each_gpu_stand(slurm):
    slurm.say(scontrol="JobDefaults             = DefCpuPerGPU=8,DefMemPerGPU=100")
    assert "--cpus-per-task" not in dry_run(Options(slurm=True, gpus_per_node=4))
    assert "--cpus-per-task=9\n" in dry_run(Options(slurm=True, gpus_per_node=1, nprocs=9))


def step_of(slurm, options, **env):
    """The batch script, and the words and environment that its srun gets."""
    slurm.add("srun", f"#!{sys.executable}\nimport os, sys\nprint((sys.argv[1:], dict(os.environ)))")
    script = dry_run(options)
    return script, *eval(subprocess.check_output(["bash", "-c", script], env=os.environ | env, text=True))


def test_only_the_ranks_go_into_a_container_which_sees_the_notebooks_folder(slurm, tmp_path):
    flags = (
        "--container-image=nvcr.io#nvidia/pytorch:25.06-py3 --container-mounts /data:/data --no-container-mount-home"
    )
    script, words, _ = step_of(slurm, Options(slurm=True, sbatch=flags))
    assert not any("container" in line for line in script.splitlines() if line.startswith("#SBATCH"))
    mounts = f"--container-mounts=/data:/data,{tmp_path}:{tmp_path}"
    assert {shlex.split(flags)[0], mounts, "--no-container-mount-home"} <= set(words[: words.index("sh")])


@pytest.mark.parametrize(
    ("sees_the_notebooks", "has_nbddp", "runs"), [(1, 1, "image"), (0, 1, "image"), (0, 0, "image"), (1, 0, "notebook")]
)
def test_in_a_container_the_images_python_comes_first(slurm, monkeypatch, sees_the_notebooks, has_nbddp, runs):
    options = Options(slurm=True, sbatch="--container-image=x")
    step_of(slurm, options)
    slurm.add("python3", f'#!/bin/sh\n[ "$1" != -c ] || exit {1 - has_nbddp}\necho image $3')
    if sees_the_notebooks:
        slurm.add("own python", "#!/bin/sh\necho notebook $3")
    monkeypatch.setattr(sys, "executable", str(slurm.folder / "own python"))
    words = eval(subprocess.check_output(["bash", "-c", dry_run(options)]))[0]
    assert subprocess.check_output(words[words.index("sh") :], text=True) == f"{runs} nbddp.launch.remote.agent\n"


def test_set_up_lines_see_the_jobs_variables_after_a_prolog(slurm):
    slurm.say(scontrol="Prolog                  = /etc/slurm/prolog")
    slurm.add("srun", '#!/bin/sh\necho "step ${SLURM_CPUS_PER_TASK-none} ${THREADS-none}"')
    script = dry_run(Options(slurm=True, setup="export THREADS=$SLURM_CPUS_PER_TASK"))
    done = subprocess.run(["bash", "-c", script], env=os.environ | {"SLURM_CPUS_PER_TASK": "8"}, capture_output=True)
    assert done.stdout == b"step none none\nstep none 8\n"


@pytest.mark.parametrize("old", ["--mem-per-gpu=4G", "--mem-per-c 1G", "--mem=2G"])
def test_more_memory_replaces_any_other_way_of_asking_for_it(old):
    changed = Options(slurm=True, sbatch=f"--qos=high {old}").changed(mem="64G")
    assert changed.sbatch_flags() == ("--mem=64G", "--qos=high")


def test_one_ranks_lack_of_memory_does_not_end_the_step(slurm):
    assert step_of(slurm, Options(slurm=True), SLURM_OOM_KILL_STEP="1")[2]["SLURM_OOM_KILL_STEP"] == "0"
