"""A run with no fault is torchrun's run."""

import pytest
import torch

import nbddp
from support import torchrun

SCRIPT = """
import sys, torch, torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters

dist.init_process_group("gloo")
torch.set_num_threads(1)
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 600), nn.BatchNorm1d(600), nn.Dropout(), nn.Linear(600, 600), nn.Linear(600, 1))
model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1)
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(dist.get_rank())

def step(x):
    optimizer.zero_grad()
    loss = model(x).pow(2).mean()
    loss.backward()
    optimizer.step()
    total = loss.detach().clone()
    dist.all_reduce(total)
    dist.all_reduce(total, async_op=True).wait()
    return total

compiled = torch.compile(step, backend="eager")
losses = [(step if i < 5 else compiled)(torch.randn(4, 8)).item() for i in range(20)]
compiling = sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"], counters["frames"]["total"]
torch.save((losses, net.state_dict(), compiling), f"{sys.argv[1]}{dist.get_rank()}.pt")
dist.barrier()
dist.destroy_process_group()
"""


def test_the_same_numbers_and_graphs_as_under_torchrun_and_no_more_breaks(tmp_path, trio):
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun("train.py", 3, tmp_path, "torchrun")
    trio.run(f"%run {tmp_path}/train.py {tmp_path}/nbddp")
    for rank in range(3):
        ours, theirs = (torch.load(tmp_path / f"{name}{rank}.pt") for name in ("nbddp", "torchrun"))
        torch.testing.assert_close(ours[:2], theirs[:2], rtol=0, atol=0)
        (breaks, graphs, frames), (their_breaks, their_graphs, their_frames) = ours[2], theirs[2]
        assert 0 < breaks <= their_breaks and graphs == their_graphs and frames <= their_frames


def test_no_recovery_leaves_torch_alone(trio):
    def changed():
        intercepted = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")
        wrapped = hasattr(torch.nn.parallel.DistributedDataParallel.__init__, "__wrapped__")
        return intercepted, wrapped, hasattr(torch.distributed.Work.wait, "__wrapped__")

    assert trio.call(changed)[0] == (True, True, True)
    with nbddp.Cluster(2, device="cpu", recovery=False) as cluster:
        assert cluster.call(changed) == [(False, False, False)] * 2
        with pytest.raises(nbddp.RankError):
            cluster.run("kept = rank; dist.barrier(); 1 / 0")
        with pytest.raises(nbddp.RankDiedError, match="%ddp_restart"):
            cluster.run("import os; rank and os._exit(1); dist.barrier()")
        assert cluster.pull("kept") == 0
