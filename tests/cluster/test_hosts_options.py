"""What is decided about other machines before any is reached."""

import dataclasses

import pytest

from nbddp import LaunchError, NbddpError
from nbddp.jupyter.arguments import cluster_parser
from nbddp.launch import machine
from nbddp.launch.choosing import dry_run, same_hosts
from nbddp.launch.options import Options
from nbddp.protocol.host import HostFacts
from nbddp.supervisor.placement import SurveyedHost, lay_out, rank_env


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_JOBID"):
        monkeypatch.delenv(name, raising=False)


def parsed(line, **variables):
    return Options(**cluster_parser("%ddp_init").parse(line, variables))


def directives(line):
    return sorted(text for text in dry_run(parsed(line)).splitlines() if "#SBATCH" in text and "--output" not in text)


def site(name, gpus, **env):
    own = dataclasses.replace(machine.describe(), env=env, most_ranks=8)
    return SurveyedHost(name, HostFacts(gpus, frozenset({"gloo", "nccl"})), own)


@pytest.mark.parametrize(
    "line",
    [
        "--slurm -N 2 --gpus_per_node=4 -p gpu -t 2h -q high",
        "--qos=high --nnodes 2 --gpus-per-node 4 --partition gpu --time 120 --slurm",
        "--slurm --nodes 2 --gpus-per-node 4 --partition gpu --time 120m --sbatch '--qos high'",
    ],
)
def test_spellings_of_one_request(line):
    own = [
        "cpus-per-task=4",
        "export=ALL",
        "gpus-per-node=4",
        "job-name=nbddp",
        "no-requeue",
        "nodes=2",
        "ntasks-per-node=1",
    ]
    assert directives(line) == [f"#SBATCH --{text}" for text in (*own, "partition=gpu", "qos=high", "time=120")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--slurm --comment $two_lines", "cannot hold a line break"),
        ("--slurm --qos $two_lines", "cannot hold a line break"),
        ("--slurm --ntasks 8", "Use --nodes and --nprocs"),
        ("--slurm --out log", "--output cannot be passed"),
        ("--slurm --time soon", "Try --time 2:00:00"),
        ("--slurm --gpus 4", "Use --gpus-per-node"),
        ("--slurm --hosts a", "Give one of"),
        ("--partition gpu", "Add --slurm"),
        ("--setup true", "Add --slurm or --hosts"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused(line, message):
    with pytest.raises(NbddpError, match=message):
        parsed(line, two_lines="x\ntouch pwned")


def test_a_restart_keeps_an_allocation_only_if_it_fits():
    held = parsed("--slurm -N 2 -n 2")
    changes = [{"nprocs": 1}, {"threads": 1}, {"nprocs": 3}, {"nodes": 3}, {"hosts": "a"}]
    assert [same_hosts(held, held.changed(**change)) for change in changes] == [True, True, False, False, False]


def test_each_rank_gets_its_own_gpu_whether_or_not_slurm_hides_the_others():
    # On a, a control group hides the other jobs' GPUs and ours are renumbered. On b, only the variable does.
    sites = [site("a", 2, CUDA_VISIBLE_DEVICES="0,1"), site("b", 2, CUDA_VISIBLE_DEVICES="5,7")]
    plans = lay_out(parsed("--slurm -N 2 --gpus-per-node 2"), sites)
    envs = [rank_env(plans, node, local, ("a", 1), "id", True) for node in (0, 1) for local in (0, 1)]
    assert [(env["RANK"], env["NBDDP_DEVICE"]) for env in envs] == [(str(r), f"cuda:{r % 2}") for r in range(4)]
    assert not any("CUDA_VISIBLE_DEVICES" in env for env in envs) and plans[0].backend == "nccl"


def test_all_hosts_take_one_backend_and_one_kind_of_device():
    plans = lay_out(parsed("--hosts a:4,b:2"), [site("a", 2), site("b", 2)])
    assert [(len(plan.devices), plan.backend) for plan in plans] == [(4, "gloo"), (2, "gloo")]
    with pytest.raises(LaunchError, match="but none on b"):
        lay_out(parsed("--hosts a,b"), [site("a", 2), site("b", 0)])


@pytest.mark.parametrize(
    ("line", "comment"),
    [
        ("--comment run#2 -N 3", "run#2"),
        ("--comment 'May 1, 2026 # x' -N 3 # it's over", "May 1, 2026 # x"),
        ('--comment "a \\" #, 1" -N 3# three', 'a " #, 1'),
    ],
)
def test_a_hash_or_a_comma_inside_a_value_is_text(line, comment):
    assert parsed(f"--slurm {line}") == Options(slurm=True, comment=comment, nodes=3)


def test_a_change_drops_what_it_contradicts_and_auto_restores_a_default():
    held = parsed("--gpus 1 --backend nccl --timeout 5 --check-collectives")
    changes = cluster_parser("%ddp_restart").parse("--device cpu --no-recovery --timeout auto", {})
    assert held.changed(**changes) == Options(device="cpu", recovery=False)
    assert Options(device="cpu", backend="gloo").changed(gpus="1") == Options(gpus=(1,), backend="gloo")
