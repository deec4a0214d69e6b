"""The CUDA and NCCL paths. Most need one GPU; those that need NCCL between ranks need two."""

import subprocess
import sys

import pytest
import torch

import nbddp
from support import stop_when
from training import DEFINITIONS

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(GPUS == 0, reason="needs a GPU")
two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def cluster(request):
    with nbddp.Cluster(request.param, gpus=range(min(GPUS, request.param))) as started:
        started.run(DEFINITIONS)
        yield started


def test_each_rank_is_bound_to_its_device_and_sees_all_the_chosen_ones(cluster):
    gpus = min(GPUS, cluster.world_size)
    cluster.run("seen = device.index, torch.cuda.current_device(), torch.cuda.device_count(), str(dist.get_backend())")
    backend = "nccl" if gpus == cluster.world_size else "gloo"
    assert cluster.gather("seen") == [(r % gpus, r % gpus, gpus, backend) for r in range(cluster.world_size)]
    cluster.run(
        "assert [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)] == [device.index]"
    )


def test_log_takes_a_snapshot_and_does_not_synchronize(cluster):
    cluster.run(
        "value = torch.zeros((), device=device); torch.cuda.set_sync_debug_mode('error')\n"
        "for _ in range(100): nbddp.log(value=value); value += 1\ntorch.cuda.set_sync_debug_mode('default')"
    )
    assert cluster.metrics["value"].values[:, 0].tolist() == list(range(100))


def test_pull_gives_cpu_tensors_and_push_puts_gpu_tensors_on_each_ranks_device(cluster):
    cluster.run("build(); train(2)")
    assert {p.device.type for p in cluster.pull("model").parameters()} == {"cpu"}
    cluster.push({"pushed": torch.ones(2, device="cuda")})
    cluster.run("assert pushed.device == device == next(model.parameters()).device == nbddp.all_gather(pushed).device")


@pytest.mark.parametrize("place", ["before forward", "after forward", "in backward", "after backward"])
def test_an_error_costs_one_cell(cluster, place):
    cluster.run("build(); train(6); expected = weights(); build()")
    with pytest.raises(nbddp.RankError):
        cluster.run(f"train(6, {{(0, 3): {place!r}}})")
    cluster.run("train(6); torch.testing.assert_close(weights(), expected); nbddp.check_replicas(model)")


def test_stop_drains_and_aborts_nothing(cluster, tmp_path, capsys):
    with stop_when((tmp_path / "flag").exists), pytest.raises(KeyboardInterrupt):
        cluster.run(f"build()\nwhile True: step(); pathlib.Path('{tmp_path}/flag').touch()")
    assert "aborted" not in capsys.readouterr().out
    cluster.run("step(); nbddp.check_replicas(model)")


def test_memory_comes_back_after_running_out(cluster):
    cluster.run("def hog():\n    held = []\n    while True: held.append(torch.empty(2**28, device=device))")
    cluster.run("before = torch.cuda.memory_allocated()")
    with pytest.raises(nbddp.RankError, match="OutOfMemoryError"):
        cluster.run("hog()", ranks=0)
    cluster.run("assert torch.cuda.memory_allocated() <= before; torch.cuda.empty_cache()")


def test_a_device_side_assert_replaces_the_rank(cluster):
    with pytest.raises(nbddp.RankDiedError, match="CUDA context is ruined"):
        cluster.run("torch.zeros(2, device=device)[torch.tensor([9], device=device)].cpu()", ranks=0)
    cluster.run(DEFINITIONS + "build(); train(2)")


@two_gpus
def test_a_lone_nccl_collective_is_caught_and_batched_messages_work_afterwards():
    with nbddp.Cluster(2) as cluster:
        with pytest.raises(nbddp.DeadlockError):
            cluster.run("one = torch.ones(1, device=device)\nif rank: dist.all_reduce(one * 100)")
        cluster.run("dist.all_reduce(one); assert one.item() == 2")
        cluster.run(
            "ops = [dist.P2POp(dist.isend, one, 1 - rank), dist.P2POp(dist.irecv, got := one * 0, 1 - rank)]\n"
            "[work.wait() for work in dist.batch_isend_irecv(ops)]; assert got.item() == 2"
        )


def test_the_notebook_makes_no_cuda_context():
    code = "import nbddp, sys\nwith nbddp.Cluster(1) as c: c.run('torch.ones(1).cuda()')\nassert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@two_gpus
def test_rooted_collectives_and_unmatched_messages_on_nccl():
    with nbddp.Cluster(2) as cluster:
        cluster.run("dist.gather_object(rank, [None, None] if rank == 0 else None, group=dist.new_group())")
        for _ in ("before the pair has connected", "after"):
            with pytest.raises(nbddp.DeadlockError):
                cluster.run("one = torch.ones(1, device=device); dist.recv(one, 1 - rank); one.item()")
            cluster.run("dist.send(one, 1) if rank == 0 else dist.recv(one, 0)")
