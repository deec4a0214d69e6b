import pytest

import nbddp
from gpus import needs_a_gpu, needs_two_gpus, on_gpus
from live_loops import READING, check_against_an_undisturbed_run, training
from support import regroupings, stop_when

pytestmark = needs_a_gpu
STEPS = """
from torch.distributed.fsdp import fully_shard
class Slow(nn.Linear):
    def forward(self, x):
        torch.cuda._sleep(200_000_000 * rank)
        return super().forward(x)
model, x = {wrap}(Slow(8, 8).to(device)), torch.randn(8, 8, device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10):
    model(x).sum().backward(); optimizer.step(); optimizer.zero_grad()
torch.cuda.synchronize()
"""


@pytest.fixture(scope="module")
def nccl_pair():
    with on_gpus(2, "nccl") as cluster:
        yield cluster


@pytest.mark.parametrize("wrap", ["nbddp.parallelize", "fully_shard"])
def test_a_slow_gpu_is_found_though_its_host_never_waits_in_forward(nccl_pair, wrap):
    nccl_pair.run(STEPS.format(wrap=wrap))
    timing = nccl_pair.timing
    assert (timing.cause, timing.ranks) == ("forward", [1]), timing
    assert timing.shares["waiting"][0] > timing.shares["waiting"][1] + 0.2


@needs_two_gpus
def test_steps_are_timed_while_another_gpu_is_the_current_one(nccl_pair):
    nccl_pair.run(
        """
model, x = nn.Linear(8, 8).to(device), torch.randn(8, 8, device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10):
    model(x).sum().backward()
    with torch.cuda.device(1 - local_rank):
        optimizer.step()
torch.cuda.synchronize()
"""
    )
    assert sum(own[0] for own in nccl_pair.timing.shares.values()) == pytest.approx(1)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_live_cells_that_read_fail_or_are_stopped_leave_the_run_bit_equal(nccl_pair, kind, tmp_path):
    before, flag = regroupings(nccl_pair), tmp_path / "flag"
    with training(nccl_pair, kind):
        nccl_pair.run(READING, live=True)
        nccl_pair.run("total = torch.ones(2, device=device); dist.all_reduce(total); assert total[0] == 2", live=True)
        assert nccl_pair.pull("model")[0].weight.shape == (16, 8)
        with pytest.raises(nbddp.RankError, match="ZeroDivisionError"):
            nccl_pair.run("1 / rank; model(x.to(device)); dist.all_reduce(total)", live=True)
        with stop_when(flag.exists), pytest.raises(KeyboardInterrupt):
            nccl_pair.run(
                f"if rank: dist.all_reduce(total)\npathlib.Path('{flag}').touch(); time.sleep(600)", live=True
            )
    assert regroupings(nccl_pair) == before
    check_against_an_undisturbed_run(nccl_pair, kind)


def test_memory_tells_the_gpus_from_the_hosts(nccl_pair):
    nccl_pair.run("on_gpu, on_host = torch.zeros(2_000_000, device=device), torch.zeros(1_000_000)")
    memory = nccl_pair.memory()
    sizes = {holder.name: holder[1:3] for holder in memory[1].largest}
    assert sizes["on_gpu"] == (8_000_000, 0) and sizes["on_host"] == (0, 4_000_000)
    assert memory[1].reserved_bytes >= memory[1].allocated_bytes >= 8_000_000 and "torch's cache" in repr(memory)
