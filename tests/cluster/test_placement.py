import pytest

from nbddp import LaunchError, NbddpError
from nbddp.launch.options import Options
from nbddp.protocol.host import HostFacts
from nbddp.supervisor.placement import place, rank_env

MASTER = ("127.0.0.1", 1234)


def placed(gpu_count, cores=16, env=None, **options):
    return place(Options(**options), HostFacts(gpu_count, frozenset({"gloo", "nccl"})), cores, env or {})


def test_one_rank_for_each_gpu_over_nccl():
    plan = placed(4)
    assert (plan.devices, plan.backend, plan.threads) == (("cuda:0", "cuda:1", "cuda:2", "cuda:3"), "nccl", 4)
    assert "CUDA_VISIBLE_DEVICES" not in rank_env([plan], 0, 1, MASTER, "id", recovery=True)


@pytest.mark.parametrize("options", [{"gpu_count": 0}, {"gpu_count": 4, "device": "cpu"}])
def test_two_cpu_ranks_over_gloo(options):
    plan = placed(**options)
    assert (plan.devices, plan.backend, plan.notice) == (("cpu", "cpu"), "gloo", None)


def test_more_ranks_than_gpus_share_them_over_gloo():
    plan = placed(2, nprocs=3)
    assert (plan.devices, plan.backend) == (("cuda:0", "cuda:1", "cuda:0"), "gloo")
    assert "`device`" in plan.notice and "\n" not in plan.notice


def test_ranks_that_share_a_gpu_look_like_separate_hosts_to_nccl():
    plan = placed(1, nprocs=2, backend="nccl")
    assert "slow" in plan.notice
    assert len({rank_env([plan], 0, rank, MASTER, "id", recovery=False)["NCCL_HOSTID"] for rank in range(2)}) == 2


def test_every_rank_sees_all_the_chosen_gpus():
    plan = placed(3, env={"CUDA_VISIBLE_DEVICES": "4,GPU-ab,7"}, gpus="2,1")
    assert plan.devices == ("cuda:0", "cuda:1")
    assert {rank_env([plan], 0, rank, MASTER, "id", True)["CUDA_VISIBLE_DEVICES"] for rank in range(2)} == {"7,GPU-ab"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"HIP_VISIBLE_DEVICES": "4,5", "CUDA_VISIBLE_DEVICES": "2,3"}, {"HIP_VISIBLE_DEVICES": "5"}),
        ({"ROCR_VISIBLE_DEVICES": "4,5"}, {"HIP_VISIBLE_DEVICES": "1"}),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, {"CUDA_VISIBLE_DEVICES": "3"}),
    ],
)
def test_on_rocm_gpus_are_chosen_with_the_variable_that_counts(env, expected):
    plan = place(Options(gpus="1"), HostFacts(2, frozenset({"nccl"}), is_rocm=True), 16, env)
    found = rank_env([plan], 0, 0, MASTER, "id", recovery=True)
    assert {name: value for name, value in found.items() if "VISIBLE" in name} == expected


def test_only_recovery_changes_nccls_settings():
    env = rank_env([placed(2)], 0, 0, MASTER, "id", recovery=True)
    assert env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == env["TORCH_NCCL_USE_COMM_NONBLOCKING"] == "0"
    assert not any("NCCL" in name for name in rank_env([placed(2)], 0, 0, MASTER, "id", recovery=False))


@pytest.mark.parametrize(
    ("options", "threads"),
    [
        ({"nprocs": 4, "cores": 2}, 1),
        ({"env": {"OMP_NUM_THREADS": "2"}}, 2),
        ({"env": {"OMP_NUM_THREADS": "64"}}, 8),
        ({"threads": 3}, 3),
    ],
)
def test_threads_are_capped_by_the_cores(options, threads):
    assert placed(0, **options).threads == threads


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_count": 4, "gpus": "0,5"}, "--gpus 0,5: this machine has GPUs 0-3. Try --gpus 0-1"),
        ({"gpu_count": 0, "device": "cuda"}, "sees no GPU"),
        ({"gpu_count": 0, "backend": "nccl"}, "NCCL needs GPUs"),
    ],
)
def test_what_the_machine_lacks_is_refused(options, message):
    with pytest.raises(LaunchError, match=message):
        placed(**options)


@pytest.mark.parametrize("method", ["tcp://10.1.2.3:29500", "tcp://127.0.0.1:99999", "file://", "29500"])
def test_bad_init_methods_are_refused(method):
    with pytest.raises(NbddpError, match="--init-method"):
        Options(init_method=method)


def test_env_init_method_reads_the_notebooks_variables(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    monkeypatch.setenv("MASTER_PORT", "12355")
    assert Options(init_method="env://").store_url() == "tcp://127.0.0.1:12355"
