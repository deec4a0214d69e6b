"""Cells for the recovery tests: a model with several buckets and BatchNorm, and a step that can be made to fail."""

DEFINITIONS = """
import contextlib, os, pathlib, time
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh

class Net(nn.Module):
    def __init__(self, spare=False):
        super().__init__()
        self.first, self.norm = nn.Linear(8, 300), nn.BatchNorm1d(300)
        self.middle, self.last = nn.Linear(300, 300), nn.Linear(300, 1)
        self.spare = nn.Linear(2, 2) if spare else None

    def forward(self, x, in_backward=None):
        hidden = self.norm(self.first(x))
        if in_backward:
            hidden.register_hook(lambda _: in_backward())
        return self.last(self.middle(hidden).tanh())

def counted_hook(calls, bucket):
    calls.append(bucket.index())
    del calls[:-10]
    return default_hooks.allreduce_hook(None, bucket)

def build(kind="ddp", group=None):
    global model, optimizer, scheduler, accumulate, hook_calls
    torch.manual_seed(0)
    net, accumulate = Net(spare=kind == "find_unused_parameters").to(device), kind == "no_sync"
    if kind == "fsdp2":
        mesh = init_device_mesh(device.type, (world_size,))
        model = [fully_shard(part, mesh=mesh) for part in (net.first, net.middle, net)][-1]
    else:
        flags = {kind: True} if kind in ("find_unused_parameters", "static_graph", "gradient_as_bucket_view") else {}
        model = nbddp.parallelize(net, bucket_cap_mb=0.001, process_group=group, **flags)
    if kind == "comm_hook":
        model.register_comm_hook(hook_calls := [], counted_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

def fail():
    raise ValueError("bad batch")

def step(where=None, fault=fail):
    "There is no zero_grad at the start, so a gradient that leaks from a broken step shows in the weights."
    def at(place):
        if place == where:
            fault()
    generator = torch.Generator().manual_seed(scheduler.last_epoch * 10 + rank)
    x = torch.randn(4, 8, generator=generator).to(device)
    if accumulate:
        with model.no_sync():
            model(x * 2).pow(2).mean().backward()
    at("before forward")
    loss = model(x, fault if where == "in backward" else None).pow(2).mean()
    at("after forward")
    if where == "in collective":
        dist.all_gather([torch.zeros(1)] * 99, torch.zeros(1))
    loss.backward()
    at("after backward")
    optimizer.step()
    at("after step")
    scheduler.step()
    optimizer.zero_grad()

def train(until, faults={}, fault=fail):
    while scheduler.last_epoch < until:
        step(faults.get((rank, scheduler.last_epoch)), fault)

def weights():
    return torch.cat([(p.full_tensor() if hasattr(p, "full_tensor") else p).detach().flatten() for p in model.parameters()]).cpu()
"""
