"""Loops for live cells to come between, on the CPU and on GPUs. Each runs until a live cell sets ``last``."""

import contextlib

DEFINITIONS = """
import contextlib, copy, os, pathlib, random, time, numpy as np
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset

class Noisy(Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, index):
        return torch.randn(8) + index + random.random() + np.random.rand(), torch.ones(1) * index / 24

def build(kind="ddp"):
    global net, model, optimizer, scheduler, batches, step, last, autocast
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 1)).to(device)
    if kind == "fsdp2":
        mesh = init_device_mesh(device.type, (world_size,))
        model = [fully_shard(part, mesh=mesh) for part in (net[0], net)][-1]
    else:
        model = nn.parallel.DistributedDataParallel(net)
    if kind == "compiled":
        torch.compiler.reset()
        model = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    torch.manual_seed(rank), random.seed(rank), np.random.seed(rank)
    workers = {"num_workers": 1, "persistent_workers": True, "generator": torch.Generator().manual_seed(rank)}
    batches = DataLoader(Noisy(), 4, shuffle=True, **workers) if kind == "workers" else nbddp.loader(Noisy(), 4)
    step, last, autocast = 0, -1, kind == "autocast"

def weights():
    values = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in net.state_dict().values()]
    return [value.tolist() for value in values], torch.rand(1, device=device).item(), random.random(), np.random.rand()
"""
TRAINING = """
while step != last:
    for x, y in batches:
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = (model(x.to(device)) - y.to(device)).pow(2).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        step += 1
        nbddp.log(loss=loss)
        if step == last:
            break
"""
READING = """
assert nbddp.all_gather(step).tolist() == [scheduler.last_epoch] * world_size
x, y = next(iter(batches))
with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
    model(x.to(device))
model(torch.randn(7, 8, device=device) * random.random() * np.random.rand())
model.eval()
total = model(x.to(device)).sum().detach()
dist.all_reduce(total)
dist.barrier()
"""


@contextlib.contextmanager
def training(cluster, kind="ddp", code=TRAINING):
    cluster.run(f"{DEFINITIONS}\nbuild({kind!r})")
    cluster.run(code, background=True)
    try:
        yield
        cluster.run("last = step + 3", live=True)
        cluster.wait()
    finally:
        cluster.stop()


def check_against_an_undisturbed_run(cluster, kind="ddp"):
    cluster.run(f"disturbed, steps = weights(), step; build({kind!r}); last = steps")
    cluster.run(TRAINING)
    cluster.run("assert weights() == disturbed; del batches")
