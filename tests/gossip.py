"""Decentralized training for ranks and scripts, and the same in one process, straight from the formulas."""

import copy
import functools
import math
import os

import torch
from torch import nn

from nbddp import decentralized
from nbddp.decentralized import DecentralizedDataParallel

LR, DECAY, WINDOW = 0.01, 0.1, 4
OPTIMIZERS = ["adam", "adamw", "accum_adam", "accum_adamw"]
PRELUDE = f"""
import os, sys, time
sys.path.append({os.path.dirname(__file__)!r})
from gossip import *
from nbddp.decentralized import *
"""


class Net(nn.Module):
    """It has a channels-last kernel, a tied weight, a frozen layer, a layer for some batches and one for none."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.frozen = nn.Linear(12, 12).requires_grad_(False)
        self.first, self.tied, self.sometimes = nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 12)
        self.tied.weight = self.first.weight
        self.last, self.never = nn.Linear(12, 1), nn.Linear(9, 9)

    def forward(self, x, detour=False, in_backward=None):
        hidden = self.first(self.frozen(self.conv(x).flatten(1))).tanh()
        if in_backward:
            hidden.register_hook(lambda _: in_backward())
        hidden = self.tied(hidden).tanh()
        return self.last(self.sometimes(hidden) if detour else hidden)


def network(seed=0):
    torch.manual_seed(seed)
    return Net()


def loss_of(model, rank, step, part=0, **options):
    x = torch.randn(8, 2, 3, 3, generator=torch.Generator().manual_seed(1000 * step + 10 * rank + part))
    x = x.to(next(model.parameters()).device)
    return (model(x, (step + rank) % 3 == 0, **options) - x.mean((1, 2, 3))[:, None] - 1).pow(2).mean()


def wrap(rank, optimizer="adamw", topology="ring", net=None, **options):
    """Ranks build different weights, since the wrapper must start them all from rank 0's."""
    optim_fn = functools.partial(getattr(decentralized, f"optim_fn_{optimizer}"), lr=LR, weight_decay=DECAY, eps=1e-3)
    schedule = functools.partial(decentralized.lr_scheduler_fn_cosine_with_warmup, t_max=20, t_warmup=3)
    options = {"bucket_size_in_mb": 0.0007} | options
    return DecentralizedDataParallel(net or network(rank), optim_fn, schedule, topology, **options)


def train(model, rank, until):
    while model.steps < until:
        loss_of(model, rank, model.steps).backward()
    return weights(model)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).cpu()


def learning_rate(step):
    if step < 3:
        return LR * (0.01 + 0.99 * step / 3)
    return 1e-6 + (LR - 1e-6) * (1 + math.cos(math.pi * (step - 3) / 20)) / 2


def _update(name, x, g, state, lr):
    window, decay = WINDOW if "accum" in name else 1, DECAY if x.dim() > 1 else 0
    x, g = (x * (1 - lr * decay), g) if name.endswith("w") else (x, g + decay * x)
    t, big_m, big_v, b = state.get("t", 0) + 1, state.get("M", 0), state.get("V", 0), state.get("B", 0)
    k = math.ceil(t / window)
    m, v = 0.9 * big_m + 0.1 * g, 0.999 * big_v + 0.001 * g**2
    b = b + g / window
    if t % window == 0:
        big_m, big_v, b = 0.9 * big_m + 0.1 * b, 0.999 * big_v + 0.001 * b**2, 0
    state.update(t=t, M=big_m, V=big_v, B=b)
    return x - lr * (m / (1 - 0.9**k)) / ((v / (1 - 0.999**k)).sqrt() + 1e-3)


def simulate(matrices, steps, optimizer="adamw", clip=math.inf, parts=1, skipped=()):
    """Every rank's weights after x_i <- sum_j W_ij x_j - lr u(g_i). ``skipped`` has the (rank, step) with no u."""
    matrices = torch.tensor(matrices, dtype=torch.float32)
    replicas = [copy.deepcopy(network()) for _ in matrices[0]]
    states = {parameter: {} for replica in replicas for parameter in replica.parameters()}
    for step in range(steps):
        for rank, replica in enumerate(replicas):
            replica.zero_grad()
            for part in range(parts if (rank, step) not in skipped else 0):
                loss_of(replica, rank, step, part).backward()
            nn.utils.clip_grad_norm_(replica.parameters(), clip)
        for alike in zip(*(replica.parameters() for replica in replicas), strict=True):
            mixed = torch.tensordot(matrices[step % len(matrices)], torch.stack(alike).detach(), 1)
            for p, x in zip(alike, mixed, strict=True):
                p.data.copy_(x if p.grad is None else _update(optimizer, x, p.grad, states[p], learning_rate(step)))
    return torch.stack(list(map(weights, replicas)))


def teams(size, *rounds):
    """Matrices in which each team, written as a string of its ranks, takes its mean."""

    def row(rank, teams):
        team = next((team for team in teams.split() if str(rank) in team), str(rank))
        return [(str(other) in team) / len(team) for other in range(size)]

    return [[row(rank, each) for rank in range(size)] for each in rounds]


def assert_close(found, expected):
    torch.testing.assert_close(torch.stack(list(found)), expected, atol=1e-5, rtol=0)
