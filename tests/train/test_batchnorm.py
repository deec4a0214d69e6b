import copy

import pytest
import torch
from torch import nn

from support import torchrun

WRAPS = {
    "parallelize": "nbddp.parallelize(net, sync_batchnorm=True)",
    "torch's own": "torch.nn.parallel.DistributedDataParallel(torch.nn.SyncBatchNorm.convert_sync_batchnorm(net))",
}


def test_the_statistics_are_those_of_the_whole_batch_under_torchrun_too(tmp_path):
    (tmp_path / "norm.py").write_text(
        """
import torch, nbddp
model = nbddp.parallelize(torch.nn.BatchNorm1d(1, momentum=1), sync_batchnorm=True)
model(torch.tensor([[0.0], [2.0]]) + 10 * (rank := torch.distributed.get_rank())).sum().backward()
rank or print(f"{model.module.running_mean.item():.2f} {model.module.running_var.item():.2f}")
"""
    )
    assert torchrun("norm.py", 2, tmp_path).splitlines()[-1] == "6.00 34.67"


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("sizes", [(4, 4, 4), (5, 0, 1)])
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}])
def test_it_equals_plain_batchnorm_on_the_whole_batch(trio, wrap, sizes, options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, **options), nn.Tanh(), nn.Conv2d(3, 1, 1))
    x = torch.randn(sum(sizes), 2, 4, 4) + 5
    trio.push({"net": copy.deepcopy(net), "shares": x.split(sizes)})
    trio.run(
        f"""
model, x = {WRAPS[wrap]}, shares[rank].clone().requires_grad_()
for _ in range(2):
    (output := model(x)).square().sum().backward()
gradients = [p.grad * world_size for p in model.parameters()]
result = output.detach(), x.grad, model.eval().module(x).detach()
"""
    )
    x.requires_grad_()
    for _ in range(2):
        (output := net(x)).square().sum().backward()
    close = {"atol": 1e-4, "rtol": 1e-4}
    whole = [torch.cat(parts) for parts in zip(*trio.gather("result"), strict=True)]
    torch.testing.assert_close(whole[:2], [output.detach(), x.grad], **close)
    torch.testing.assert_close(trio.pull("gradients"), [p.grad for p in net.parameters()], **close)
    pulled = trio.pull("model", rank=1)
    torch.testing.assert_close(pulled.state_dict(), net.state_dict(), **close)
    torch.testing.assert_close(pulled(x), net.eval()(x), **close)
    if "track_running_stats" not in options:
        torch.testing.assert_close(whole[2], net(x), **close)
