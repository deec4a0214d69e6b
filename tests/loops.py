"""Training loops of many kinds, for the ranks. ``loop_faults`` draws them at random, and says where each fails."""

import contextlib
import functools
import os
import pathlib
import sys
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

STEPS = 7
OVERFLOWING_STEP = 2
FROZEN_STEPS = range(2, 4)
NAMES = ["model", "optimizer", "scheduler", "scaler", "ema", "critic", "critic_optimizer"]


@dataclass(frozen=True)
class Loop:
    kind: str
    """ddp, join, zero, fsdp2, tensor parallel, reduced by hand, or differing: each rank has its own weights and rate."""
    optimizer: str = "sgd"
    scheduler: str = ""
    micro_batches: int = 1
    critic: str = ""
    """A second model with its own optimizer. It steps ``together`` with the first, or they step ``in turns``."""
    freezes: bool = False
    has_ema: bool = False
    is_tied: bool = False
    has_scaler: bool = False
    zeroes_first: bool = False

    @property
    def is_sharded(self):
        return self.kind in ("fsdp2", "tensor parallel")

    def steps_of(self, rank):
        return STEPS - 3 * (self.kind == "join" and rank == 0)


@dataclass(frozen=True)
class Fault:
    kind: str
    """error, stop, deadlock, leaving (which is a deadlock for the others) or death."""
    rank: int
    step: int
    instant: float
    """How far through that step's points."""


class Net(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.first, self.up, self.down, self.last = nn.Linear(8, 8), nn.Linear(8, 12), nn.Linear(12, 8), nn.Linear(8, 8)
        if is_tied:
            self.last.weight = self.first.weight

    def forward(self, x, at):
        hidden = self.up(self.first(x).tanh()).tanh()
        at("in forward")
        if hidden.requires_grad:
            hidden.register_hook(lambda _: at("in backward"))
        return self.last(self.down(hidden))


def wrap(loop, net, device):
    if loop.kind == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
        return [fully_shard(part, mesh=mesh) for part in (net.up, net.down, net)][-1]
    if loop.kind == "tensor parallel":
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
        return parallelize_module(net, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if loop.kind in ("reduced by hand", "differing"):
        return net
    return nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.0003, find_unused_parameters=loop.freezes)


def make_optimizer(loop, model):
    cls, settings = (torch.optim.SGD, {"momentum": 0.9}) if loop.optimizer == "sgd" else (torch.optim.AdamW, {})
    settings["lr"] = 0.02 * (1 + dist.get_rank() * (loop.kind == "differing"))
    if loop.kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(list(model.parameters()), cls, **settings)
    return cls(model.parameters(), foreach=False if loop.kind == "tensor parallel" else None, **settings)


def make_scheduler(kind, optimizer):
    if kind == "one cycle":
        return lr_scheduler.OneCycleLR(
            optimizer, 0.05, total_steps=2 * STEPS, cycle_momentum=not hasattr(optimizer, "optim")
        )
    if kind == "warm-up":
        phases = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.ExponentialLR(optimizer, 0.9)]
        return lr_scheduler.SequentialLR(optimizer, phases, [3])
    return lr_scheduler.ExponentialLR(optimizer, 0.9)


def build(loop, variables):
    """What a set-up cell does."""
    for name in NAMES:
        variables.pop(name, None)
    device = variables["device"]
    torch.manual_seed(dist.get_rank() * (loop.kind == "differing"))
    net, critic = Net(loop.is_tied).to(device), nn.Linear(8, 1).to(device)
    if loop.has_ema:
        variables["ema"] = torch.optim.swa_utils.AveragedModel(net)
    variables["model"] = wrap(loop, net, device)
    variables["optimizer"] = make_optimizer(loop, variables["model"])
    if loop.scheduler:
        variables["scheduler"] = make_scheduler(loop.scheduler, variables["optimizer"])
    if loop.has_scaler:
        variables["scaler"] = torch.amp.GradScaler(device.type, init_scale=16.0, growth_interval=2)
    if loop.critic:
        variables["critic"] = nn.parallel.DistributedDataParallel(critic)
        variables["critic_optimizer"] = torch.optim.Adam(critic.parameters(), 0.01)


def step(loop, variables, number, at, is_half_done=False):
    model, optimizer, scheduler, scaler, ema, critic, critic_optimizer = map(variables.get, NAMES)
    net, optimizers = getattr(model, "module", model), [optimizer, *[critic_optimizer][: loop.critic == "together"]]

    def batch(part):
        own = 0 if loop.kind == "tensor parallel" else dist.get_rank()
        generator = torch.Generator().manual_seed(number * 100 + part * 10 + own)
        return torch.randn(4, 8, generator=generator).to(variables["device"])

    def zero_grad():
        for each in optimizers:
            each.zero_grad()

    if loop.freezes:
        net.up.requires_grad_(number not in FROZEN_STEPS)
    if loop.critic == "in turns" and not is_half_done:
        critic.requires_grad_(True).zero_grad()
        critic(batch(9)).square().mean().backward()
        at("before the critic's update")
        critic_optimizer.step()
    if loop.critic == "in turns":
        critic.requires_grad_(False)
    if loop.zeroes_first:
        zero_grad()
    for part in range(loop.micro_batches):
        with contextlib.ExitStack() as stack:
            for each in [model, critic] if part < loop.micro_batches - 1 else ():
                stack.enter_context(getattr(each, "no_sync", contextlib.nullcontext)())
            at("before forward")
            output = model(batch(part), at)
            if critic:
                output = (critic if loop.critic == "together" else critic.module)(output)
            loss = (output - 1).square().mean()
            at("after forward")
            overflow = float("inf") if scaler and number == OVERFLOWING_STEP else 1
            (scaler.scale(loss * overflow) if scaler else loss).backward()
            at("after backward")
    for parameter in net.parameters() if loop.kind == "reduced by hand" else ():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad)
            at("between reductions")
    if scaler:
        scaler.unscale_(optimizer)
        at("after unscale")
    for each in optimizers:
        scaler.step(each) if scaler else each.step()
        at("after an update")
    if scaler:
        scaler.update()
        at("after the scaler")
    if scheduler:
        scheduler.step()
        at("after the scheduler")
    if ema:
        ema.update_parameters(net)
    if not loop.zeroes_first:
        zero_grad()
    if loop.kind == "differing":
        dist.all_reduce(loss.detach().clone())
    at("at the end")


def train(loop, variables, start=0, at=lambda number, place: None, after_step=lambda number: None, is_half_done=False):
    with variables["model"].join() if loop.kind == "join" else contextlib.nullcontext():
        for number in range(start, loop.steps_of(dist.get_rank())):
            step(loop, variables, number, functools.partial(at, number), is_half_done and number == start)
            after_step(number)


def rehearse(loop, variables):
    """With no fault: the state before each step and at the end, and the points of each step."""
    build(loop, variables)
    states, points = [state(variables)], [[] for _ in range(STEPS)]
    train(loop, variables, 0, lambda n, place: points[n].append(place), lambda _: states.append(state(variables)))
    return {"states": states, "points": points, "end": state(variables)}


def train_until_fault(loop, variables, fault, point, flag):
    passed, variables["done"] = [], 0

    def at(number, place):
        if (dist.get_rank(), number) == (fault.rank, fault.step):
            passed.append(place)
            if len(passed) == point + 1:
                strike(fault.kind, variables, flag)

    train(loop, variables, 0, at, lambda number: variables.update(done=number + 1))


def strike(kind, variables, flag):
    if kind == "error":
        raise ValueError("bad batch")
    if kind == "deadlock":
        dist.barrier(variables["unused_group"])
    if kind == "stop":
        pathlib.Path(flag).touch()
        while True:
            time.sleep(0.01)
    sys.exit(0) if kind == "leaving" else os._exit(1)


def state(variables):
    """All the numbers in each object, as text."""
    return {name: repr(contents(variables[name])) for name in NAMES if name in variables}


def contents(value):
    if isinstance(value, torch.Tensor):
        return (value.to_local() if hasattr(value, "to_local") else value).tolist()
    if isinstance(value, nn.Module):
        return contents([*value.parameters(), *value.buffers()])
    if isinstance(value, torch.optim.Optimizer):
        inner = getattr(value, "optim", value)
        own = [inner.state.get(parameter) or {} for group in inner.param_groups for parameter in group["params"]]
        return contents([own, [{**group, "params": None} for group in value.param_groups]])
    if hasattr(value, "state_dict"):
        return contents({key: each for key, each in value.state_dict().items() if key != "_step_count"})
    if isinstance(value, dict):
        return sorted((key, contents(each)) for key, each in value.items())
    return list(map(contents, value)) if isinstance(value, list | tuple) else value
