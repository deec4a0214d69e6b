"""Planting NaNs and infinities for ``--stop-on-nan``: in the data, the forward pass, the loss and the backward pass."""

import random
import re

import pytest

import nbddp

DEFINITIONS = """
import contextlib, copy, math
from torch import nn
from torch.nn import functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh

MESH = init_device_mesh(device.type, (world_size,))
due = None

class Broken(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * math.nan

class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.linear, self.norm = number, nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        h = F.dropout(self.norm(self.linear(x)), 0.5, self.training)
        h = h + torch.sqrt(h.relu()).sum(1, keepdim=True) * 0.01  # its backward has infinities that relu's takes out
        scores = (h @ h.T).masked_fill(torch.ones(len(h), len(h), dtype=torch.bool, device=device).triu(1), -math.inf)
        kind = due[0] if due and due[1] == self.number else None
        if kind == "log": h = torch.log(h - 100)
        if kind == "exp": h = (h + 1000).exp()
        if kind == "div": h = h / (h * 0)
        if kind == "setitem": h = h.clone(); h[0, 1] = math.inf
        if kind == "softmax": scores = scores.masked_fill(scores > -math.inf, -math.inf)
        if kind == "sqrt": h = h + (h * 0).sqrt()
        if kind == "where": h = torch.where(h > 1e9, (h - 1e3) ** 0.5, h)
        if kind == "function": h = Broken.apply(h)
        if kind == "hook": (h := h.mul(1)).register_hook(lambda gradient: gradient / 0)
        return x + scores.softmax(1) @ h

def build(kind):
    global model, net, optimizer, scaler, accumulate
    torch.manual_seed(0)
    net = nn.Sequential(Block(0), Block(1), Block(2), nn.Linear(6, 1)).to(device)
    if kind == "fsdp2":
        model = [fully_shard(part, mesh=MESH) for part in (net[0], net)][-1]
    else:
        model = net if kind == "by hand" else nbddp.parallelize(net, sync_batchnorm=kind == "SyncBatchNorm")
    optimizer, accumulate = torch.optim.Adam(model.parameters(), 0.01), 1 + (kind == "no_sync")
    scaler = torch.amp.GradScaler(device.type, 4.0, enabled=kind == "scaler")
    torch.manual_seed(rank)

def state():
    tensors = [*net.state_dict().values(), *(t for own in optimizer.state.values() for t in own.values())]
    return [(t.to_local() if hasattr(t, "to_local") else t).detach().cpu().clone() for t in tensors]

def train(steps, fault=None, at=None):
    global due, last_good
    for step in range(steps):
        last_good = state()
        for part in range(accumulate):
            due = fault if (rank, step, part) == (*(at or ()), accumulate - 1) else None
            kind = due[0] if due else None
            x, y = torch.randn(5, 6, device=device), torch.randn(5, 1, device=device)
            if kind in ("nan input", "inf input"): x[due[1], 2] = float(kind[:3])
            if kind == "target": y[due[1]] = math.nan
            with model.no_sync() if part < accumulate - 1 else contextlib.nullcontext():
                output = model(x)
                loss = F.mse_loss(output, y) + (math.inf if kind == "constant" else 0)
                if kind == "no labels": loss = F.cross_entropy(output, torch.full((5,), -100, device=device))
                if kind == "norm": loss = loss + (output * 0).square().sum().sqrt()
                scaler.scale(loss).backward()
        if model is net and not hasattr(net, "unshard"):
            for p in net.parameters(): dist.all_reduce(p.grad)
        scaler.step(optimizer); scaler.update(); optimizer.zero_grad()

def is_as_last_good():
    return len(now := state()) == len(last_good) and all(map(torch.equal, now, last_good))
"""
IN_BLOCK = r", in `net\.{}` \(Block\)\n +at Cell In\[\d+\], line \d+: "
AT_BACKWARD = r".*\n +at Cell In\[\d+\], line \d+: scaler.scale\(loss\).backward\(\)"
PLACES = {
    "nan input": r"the model's input `input` already held NaN\n +at .*output = model\(x\)",
    "inf input": r"the model's input `input` already held inf\n +at .*output = model\(x\)",
    "log": "`log` gave NaN" + IN_BLOCK + 'if kind == "log"',
    "exp": "`exp` gave inf" + IN_BLOCK + 'if kind == "exp"',
    "div": "`(true)?div` gave NaN" + IN_BLOCK + 'if kind == "div"',
    "setitem": "`setitem` gave inf" + IN_BLOCK + 'if kind == "setitem"',
    "softmax": "`softmax` gave NaN" + IN_BLOCK + "return x",
    "target": "the loss was NaN" + AT_BACKWARD,
    "constant": "the loss was inf" + AT_BACKWARD,
    "no labels": "the loss was NaN" + AT_BACKWARD,
    "norm": "the loss was finite, but its own backward was not" + AT_BACKWARD,
    "sqrt": r"the backward of `sqrt` gave \S+" + IN_BLOCK + 'if kind == "sqrt"',
    "where": "the backward of `pow` gave NaN" + IN_BLOCK + 'if kind == "where"',
    "function": "the backward of `Broken` gave NaN" + IN_BLOCK.replace(r"\d+: ", r"\d+"),
    "hook": r"a hook on the result of `mul` gave \S+" + IN_BLOCK + 'if kind == "hook"',
}
IN_BACKWARD = ("norm", "sqrt", "where", "function", "hook")


def plant(cluster, model, kind, rank=1, step=2, block=1):
    """Returns whether the place was right. The rank, the step and the state must be."""
    with pytest.raises(nbddp.RankError) as caught:
        cluster.run(f"build({model!r}); train({step + 2}, ({kind!r}, {block}), ({rank}, {step}))", stop_on_nan=True)
    text = str(caught.value)
    assert caught.value.ranks == [rank] and f"step {step} has a NaN or an infinity" in text, (model, kind, text)
    cluster.run("assert is_as_last_good() and nan_batch.shape == (5, 6); del nan_batch")
    return bool(re.search(PLACES[kind].format(block), text)) or print(model, kind, text)


def play(cluster, rounds, seed):
    """Returns the share of places that were right."""
    chance, right = random.Random(seed), 0
    for _ in range(rounds):
        model, kind = chance.choice(["ddp", "ddp", "no_sync", "SyncBatchNorm"]), chance.choice(list(PLACES))
        right += bool(plant(cluster, model, kind, *map(chance.randrange, (cluster.world_size, 3, 3))))
    return right / rounds
