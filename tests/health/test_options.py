import shlex

import pytest

import nbddp
from nbddp.cli.check import parse
from nbddp.errors import UsageError
from nbddp.health import check, nodes
from nbddp.health.settings import Settings
from nbddp.launch.choosing import slurm_request

SINFO = """\
gpu-64|gpu*|allocated|gpu:a100:8(S:0,1)|none
gpu-65|gpu*|drained|gpu:a100:8(S:0,1)|bad fan | ticket 7
gpu-66|gpu*|idle|gpu:a100:8(S:0,1)|none
gpu-67|gpu*|idle|gpu:a100:8(S:0,1)|none
gpu-68|gpu*|idle|gpu:a100:6,gpu:t4:2,shard:16|none
gpu-69|gpu*|idle|gpu:8|none
login|gpu*|idle|(null)|none
cpu-1|cpu|idle|(null)|none
"""
GPU_TESTERS = (
    "--cluster slurm --job_name my_test --partition gpu --gpu_per_node 4 --nodes 2 --output_folder my_results "
    "--job_timeout 45 --job_comment a_b --test_kind simple_forward --parallel_tests 50 --exclude 'gpu-[66-67]'"
)


class Planned(Exception):
    pass


@pytest.fixture
def plan(monkeypatch):
    """What a command line would test, on the cluster above."""

    def survey(fleet, settings):
        raise Planned(fleet, settings)

    def planned(line):
        with pytest.raises(Planned) as raised:
            nbddp.check(**parse(shlex.split(line)))
        return raised.value.args

    monkeypatch.setattr(nodes, "listed", lambda cluster: nodes.parse(SINFO))
    monkeypatch.setattr(check, "Survey", survey)
    for name in ("SLURM_JOB_ID", "SLURM_JOBID", "SBATCH_PARTITION"):
        monkeypatch.delenv(name, raising=False)
    return planned


def test_gpu_testers_command_line_in_both_spellings(plan):
    dashed = " ".join(word.replace("_", "-") if word.startswith("--") else word for word in GPU_TESTERS.split())
    fleet, settings = plan(GPU_TESTERS)
    assert plan(dashed) == (fleet, settings) and parse(shlex.split(dashed))["output_folder"] == "my_results"
    assert settings == Settings("simple_forward", 0, 45, 50)
    assert (fleet.hosts, fleet.size) == (("gpu-68", "gpu-69", "gpu-64"), 2)
    assert fleet.out_of_service == {"gpu-65": "Slurm has it as drained (bad fan | ticket 7)"}
    asked = set(slurm_request(fleet.options_for(fleet.hosts[:2])).options)
    assert asked >= {"--job-name=my_test", "--partition=gpu", "--gpus-per-node=4", "--comment=a_b", "--nodes=2"}
    assert "--nodelist=gpu-68,gpu-69" in asked


def test_a_partition_alone_chooses_slurm_and_an_idle_node_with_all_its_gpus(plan):
    fleet, _ = plan("--partition gpu --qos high")
    options = fleet.options_for(fleet.hosts)
    assert (options.slurm, options.nodelist, options.gpus_per_node, options.sbatch) == (
        True,
        "gpu-66",
        "8",
        ("--qos=high",),
    )
    assert "For all of them: --nodes 2 --nodelist 'gpu-[64-69]'" in fleet.note


def test_a_node_list_is_tested_whole(plan):
    fleet, _ = plan("--nodelist gpu-[66-69]")
    assert (len(fleet.hosts), fleet.size) == (4, 4)
    fleet, _ = plan("--nodelist gpu-[66-69] --nodes=2")
    assert (len(fleet.hosts), fleet.size) == (4, 2)


def test_inside_an_allocation_its_nodes_are_tested(plan, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "gpu-[64-65]")
    assert plan("--slurm")[0].hosts == ("gpu-64", "gpu-65")


def test_ssh_hosts_can_be_paired_and_excluded_too(plan):
    fleet, _ = plan("--hosts a:4,b,c:2 --nodes 2 --exclude b")
    assert fleet.options_for(fleet.hosts).hosts == (("a", 4), ("c", 2)) and not fleet.options.slurm


@pytest.mark.parametrize("text", ["5400", "90m", "1.5h", "1h30m", "1:30:00", "90:00", " 90 MIN "])
def test_spellings_of_a_duration(text):
    assert Settings.checked("ddp", text, 150, 1).duration_s == 5400


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--partition gpus", "one of: cpu, gpu"),
        ("--partition gpu --nodes 9", "Try --nodes 6"),
        ("--partition gpu --nodelist gpu-[69-70]", "has no gpu-70"),
        ("--partition cpu --exclude cpu-1", "leaves no host"),
        ("--nodelist gpu-[67-66]", "rising ranges"),
        ("--cluster ssh", "needs --hosts"),
        ("--cluster local --partition gpu", "option for Slurm"),
        ("--parallel-tests 0", "from 1 to 128"),
        ("--duration=-1", "expected seconds"),
        ("--duration inf", "expected seconds"),
        ("--job-timeout 0", "no time"),
        ("--nodes 0", "from 1 up"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(plan, line, advice):
    with pytest.raises(UsageError, match=advice):
        plan(line)


def test_a_misspelt_argument_gets_a_suggestion():
    with pytest.raises(UsageError, match="Did you mean partition"):
        nbddp.check(partiton="gpu")
