"""The simulated GPUs must be right for the other tests to mean anything. Most of this holds on real ones too."""

import pytest

from gpus import BUSY, fails, needs_a_gpu, needs_the_simulation

pytestmark = needs_a_gpu
DTYPES = ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64"]


def test_a_training_step_is_computed_behind_a_busy_stream(cluster):
    cluster.run(
        f"""
for options in (dict(foreach=True), dict(fused=True), dict(foreach=False)):
    results = []
    for place in ("cpu", device):
        torch.manual_seed(0)
        net, x = nn.Sequential(nn.Linear(8, 30), nn.ReLU(), nn.Linear(30, 3)).to(place), torch.randn(16, 8).to(place)
        labels, adam = torch.randint(3, (16,)).to(place), torch.optim.Adam(net.parameters(), **options)
        for n in range(4):
            if n == 3 and place != "cpu": {BUSY}
            adam.zero_grad(); nn.functional.cross_entropy(net(x), labels).backward(); adam.step()
        assert place == "cpu" or not torch.cuda.current_stream().query()
        results.append(torch.nn.utils.parameters_to_vector(net.parameters()).cpu())
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)
"""
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_reduction(cluster, dtype):
    cluster.run(
        f"""
parts = torch.tensor([[2, 7, 4, 1], [6, 3, 4, 9]], dtype=torch.{dtype})
ops = dist.ReduceOp
expected = [(ops.SUM, parts.sum(0)), (ops.PRODUCT, parts.prod(0)), (ops.MIN, parts.amin(0)), (ops.MAX, parts.amax(0)), (ops.AVG, parts.sum(0) / 2)]
for op, whole in expected:
    dist.all_reduce(found := parts[rank].to(device), op)
    dist.reduce_scatter(half := found[:2] * 0, list(parts[rank].to(device).chunk(2)), op)
    assert found.tolist() == whole.tolist() and half.tolist() == whole.chunk(2)[rank].tolist(), op
"""
    )


def test_large_messages_arrive_whole(cluster):
    cluster.run(
        """
base = torch.arange(3_000_001, device=device)
dist.all_reduce(total := base + rank); dist.broadcast(copy := base * rank, 1)
dist.send(base, 1) if rank == 0 else dist.recv(base.zero_(), 0)
assert torch.equal(total, base * 2 + 1) and torch.equal(copy, base) and base[-1] == 3_000_000
"""
    )


def test_synchronized_batchnorm_has_the_gradients_and_statistics_of_one_process(cluster):
    cluster.run(
        """
whole = torch.randn(8, 3, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
own = whole.detach().chunk(2)[rank].to(device).requires_grad_()
alone, norm = nn.BatchNorm1d(3), nbddp.parallelize(nn.BatchNorm1d(3), sync_batchnorm=True)
alone(whole).sin().sum().backward(); norm(own).sin().sum().backward()
torch.testing.assert_close(own.grad.cpu(), whole.grad.chunk(2)[rank], atol=1e-5, rtol=0)
torch.testing.assert_close(norm.module.weight.grad.cpu() * 2, alone.weight.grad, atol=1e-4, rtol=0)
torch.testing.assert_close(norm.module.running_var.cpu(), alone.running_var)
del norm
"""
    )


def test_tensors_on_two_devices_do_not_mix(cluster):
    fails(cluster, "one + torch.ones(2)", ranks=[0, 1], match="same device")


@needs_the_simulation
def test_what_is_not_simulated_fails_loudly(cluster):
    code = "torch.ops.aten._thnn_fused_lstm_cell(*(torch.ones(1, n, device=device) for n in (4, 4, 1)))"
    fails(cluster, code, ranks=[0, 1], match="the simulated GPU does not support")
