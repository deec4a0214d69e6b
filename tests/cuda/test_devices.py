"""What a GPU changes when nothing goes wrong."""

import ipaddress
import subprocess
import sys

import psutil
import pytest

import nbddp
from gpus import BUSY, GPUS, IS_SIMULATED, needs_a_gpu, needs_real_hardware, on_gpus
from support import ROOT, connections

pytestmark = needs_a_gpu


@pytest.fixture(scope="module", params=["1 nccl", "2 gloo", "2 nccl"])
def cluster(request):
    size, backend = request.param.split()
    with on_gpus(int(size), backend) as started:
        yield started


def test_each_rank_is_bound_to_its_device_and_sees_all_the_chosen_ones(cluster):
    gpus = min(GPUS, cluster.world_size)
    cluster.run("seen = device.index, torch.cuda.current_device(), torch.cuda.device_count()")
    assert cluster.gather("seen") == [(r % gpus, r % gpus, gpus) for r in range(cluster.world_size)]
    cluster.run(
        "assert [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)] == [device.index]"
    )


def test_ranks_are_forked_and_listen_on_loopback_only(cluster):
    cluster.run("build(); train(2)")
    ranks = [psutil.Process(row.pid) for row in cluster.status()]
    assert all(rank.cmdline() == rank.parent().cmdline() for rank in ranks)
    addresses = [c.laddr.ip for rank in ranks for c in connections(rank, "inet") if c.status == psutil.CONN_LISTEN]
    assert addresses or (IS_SIMULATED and cluster.status()[0].backend == "nccl")  # the simulated one has no sockets
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_log_takes_a_snapshot_and_does_not_wait_for_the_gpu(cluster):
    cluster.run(
        f"""
value = torch.zeros((), device=device); value += 0; nbddp.log(warm=value)
{BUSY}
for _ in range(100): nbddp.log(value=value); value += 1
assert not torch.cuda.current_stream().query()
"""
    )
    assert cluster.metrics["value"].values[:, 0].tolist() == list(range(100))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int64", "uint8", "bool"])
def test_log_takes_any_real_number_from_the_gpu(cluster, dtype):
    cluster.run(
        f"""
numbers = torch.tensor([0, 1, 165, float("nan" if torch.{dtype}.is_floating_point else 3)], device=device).to(torch.{dtype})
with torch.inference_mode():
    for n in range(600): nbddp.log(value=numbers[n % 4].reshape([1] * (n % 3)))
expected = numbers.double().tolist() * 150
"""
    )
    assert cluster.metrics["value"].values[:, 0].tolist() == pytest.approx(cluster.pull("expected"), nan_ok=True)


def test_a_profiler_sees_every_collective(cluster):
    cluster.run(
        """
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile: dist.all_reduce(one * 1)
assert "c10d::allreduce_" in {event.name for event in profile.events()}
"""
    )


def test_gathered_values_arrive_whatever_their_device(cluster):
    cluster.run(
        """
numbers = list(range(world_size))
assert nbddp.all_gather(torch.tensor(rank), name="cpu").tolist() == numbers
assert nbddp.all_gather(torch.tensor(rank, device=device), name="gpu").tolist() == numbers
assert nbddp.all_gather(rank).tolist() == numbers
"""
    )


def test_a_cuda_graph_can_be_captured_while_metrics_are_on_their_way(cluster):
    if cluster.status()[0].backend == "gloo":
        pytest.skip("gloo's collectives cannot be captured")
    cluster.run(
        """
value, graph = torch.ones(1, device=device), torch.cuda.CUDAGraph()
dist.all_reduce(value * 2); nbddp.log(before=value)
with torch.cuda.graph(graph):
    time.sleep(1.5)  # several ticks of the reporter, and a reading of the vitals
    dist.all_reduce(value)
graph.replay(); graph.replay()
assert value == world_size ** 2
del graph
"""
    )
    assert cluster.metrics["before"].values.min() == 1


def test_the_vitals_show_the_gpu(cluster):
    cluster.run("held = torch.empty(2**26, device=device); time.sleep(1.5); del held")
    assert all(
        vitals.gpu_bytes >= 2**28 and vitals.gpu_percent is not None
        for vitals in cluster._attachment.latest.moment.vitals.values()
    )


def test_synchronized_batchnorm_sees_every_ranks_batch(cluster):
    cluster.run(
        """
whole = torch.randn(4 * world_size, 3, generator=torch.Generator().manual_seed(0))
norm = nbddp.parallelize(nn.BatchNorm1d(3), sync_batchnorm=True)
torch.testing.assert_close(norm(whole.chunk(world_size)[rank].to(device)).cpu(), nn.BatchNorm1d(3)(whole).chunk(world_size)[rank])
del norm
"""
    )


@pytest.mark.parametrize("options", ["", "workers=1", "precision='fp16'", "wrap=jobs.sharded, batchnorm=False"])
def test_a_job_that_failed_resumes_to_the_weights_of_an_unbroken_one(cluster, tmp_path, options):
    """Dropout draws from the GPU's generator, so that must be saved too."""
    if "sharded" in options and cluster.status()[0].backend == "gloo":
        pytest.skip("torch's FSDP2 needs NCCL on a GPU")
    cluster.run(f"import sys; sys.path.append('{ROOT}/tests'); import jobs")
    cluster.run(f"job, net = jobs.make('{tmp_path}/whole', {options}); job.start(2); expected = jobs.weights(net)")
    with pytest.raises(nbddp.RankError, match="bad batch"):
        cluster.run(
            f"jobs.make('{tmp_path}/cut', step=jobs.step_that(fail, at=4 + 14 // world_size), {options})[0].start(2)"
        )
    cluster.run(f"job, net = jobs.make('{tmp_path}/cut', seed=1, {options}); job.resume(epochs=2)")
    cluster.run("assert jobs.weights(net) == expected and next(net.parameters()).device == device; del job, net")


@needs_real_hardware("the speed of its matrix products")
def test_healthy_gpus_pass_the_check():
    report = nbddp.check(device="cuda")
    assert report.exit_code == 0, report
    assert all(row.uuid and row.memory_tested_bytes > 1e8 and row.counters for row in report.devices)


def test_the_notebook_makes_no_cuda_context():
    code = "import nbddp, sys\nwith nbddp.Cluster(1) as c: c.run('torch.ones(1).cuda()')\nassert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
