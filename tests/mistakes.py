"""Cells for the warnings' tests: each mistake in several spellings, and healthy patterns that look like them."""

import re

DEFINITIONS = """
import contextlib, copy, gc, itertools, json, pathlib, pickle, numpy as np
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh

X = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, X.sum(1, keepdim=True))
MESH = init_device_mesh(device.type, (world_size,))

def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 1)).to(device)

def sgd(parameters, lr=0.01, **options):
    return torch.optim.SGD(parameters.parameters() if isinstance(parameters, nn.Module) else parameters, lr, **options)

def own_batches(steps=20, seed=None):
    generator = torch.Generator().manual_seed(rank if seed is None else seed)
    for _ in range(steps):
        x = torch.randn(4, 8, generator=generator)
        yield x, x.sum(1, keepdim=True)

def fit(forward, optimizer, batches=None, before=lambda step: None, after=lambda step: None):
    for step, (x, y) in enumerate(own_batches() if batches is None else batches):
        optimizer.zero_grad()
        loss = F.mse_loss(forward(x.to(device)), y.to(device))
        loss.backward()
        before(step)
        optimizer.step()
        after(step)
    return loss

def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor.data)
        tensor.data /= world_size

def by_hand(model, batches, before=lambda: None):
    for x, y in batches:
        model.zero_grad()
        F.mse_loss(model(x.to(device)), y.to(device)).backward()
        before()
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.01 * p.grad

class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        dist.all_reduce(total := part.clone())
        return total

    @staticmethod
    def backward(ctx, gradient):
        return gradient
"""
WRAPPED = "model = nbddp.parallelize(net()); optimizer = sgd(model, momentum=0.9)\n"
PLAIN = "model = net(); optimizer = sgd(model)\n"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), {}, foreach=False)"
JOINED = """
for epoch in range(3):
    with model.join():
        fit(model, optimizer, own_batches(5 + 2 * rank, seed=epoch * 10 + rank))
"""

MISTAKES = {
    "unfrozen after wrapping": (
        "inner = net(); inner[0].requires_grad_(False); model = DDP(inner); inner.requires_grad_(True)\n"
        "fit(model, sgd(model))",
        {"replicas-differ": "in `model`, `0.weight` and 1 other parameter differ after 1 step, .*unfrozen"},
    ),
    "unfrozen late, in a function": (
        "def main():\n"
        "    inner = net(); inner[0].bias.requires_grad_(False); wrapped = DDP(inner)\n"
        "    fit(wrapped, sgd(wrapped), own_batches(30), after=lambda step: step == 25 and inner.requires_grad_(True))\n"
        "main(); import gc; gc.collect();",
        {"replicas-differ": "in the Sequential model, `0.bias` differs"},
    ),
    "a new head after wrapping": (
        "model = DDP(net(), find_unused_parameters=True); model.module[2] = net()[2]; fit(model, sgd(model))",
        {"replicas-differ": "`2.weight` .*added after wrapping"},
    ),
    "model.module": (WRAPPED + "fit(model.module, optimizer)", {"replicas-differ": "goes around the wrapper"}),
    "the wrapper under another name": (
        "model = net(); wrapped = DDP(model); fit(model, torch.optim.Adam(model.parameters()), own_batches(3))",
        {"replicas-differ": "goes around the wrapper"},
    ),
    "a rate for each rank": (
        "model = DDP(net()); fit(model, sgd(model, 0.01 * (rank + 1)))",
        {"replicas-differ": "after 1 step.*the learning rate is 0.01 on rank 0 and 0.02 on rank 1"},
    ),
    "a scheduler on rank 0": (
        WRAPPED + "schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)\n"
        "fit(model, optimizer, after=lambda step: rank == 0 and schedule.step())",
        {"replicas-differ": "after 15 steps.*the learning rate is 0.005 on rank 0"},
    ),
    "a rate that is lowered late": (
        WRAPPED + "def lower(step):\n    if step == 30 and rank: optimizer.param_groups[0]['lr'] = 0.001\n"
        "fit(model, optimizer, own_batches(40), after=lower)",
        {"replicas-differ": "the learning rate is 0.01 on rank 0 and 0.001 on rank 1"},
    ),
    "clipping on one rank": (
        WRAPPED + f"fit(model, optimizer, before=lambda step: rank == 0 and {CLIP.format(0.1)})",
        {"replicas-differ": "as by clipping, on rank 0 only"},
    ),
    "a limit for each rank": (
        WRAPPED + f"fit(model, optimizer, before=lambda step: {CLIP.format('0.1 * (rank + 1)')})",
        {"replicas-differ": "as by clipping, differently on each rank"},
    ),
    "no_sync, off by one": (
        WRAPPED + "for n, (x, y) in enumerate(own_batches()):\n"
        "    with model.no_sync() if n % 4 else contextlib.nullcontext(): F.mse_loss(model(x.to(device)), y.to(device)).backward()\n"
        "    if n % 4 == 3: optimizer.step(); optimizer.zero_grad()",
        {"replicas-differ": "before the update is inside no_sync"},
    ),
    "momentum after join": (WRAPPED + JOINED, {"replicas-differ": r"waits in join\(\)"}),
    "weights loaded on rank 0": (
        WRAPPED + "rank or model.module.load_state_dict(net(1).state_dict()); fit(model, optimizer)",
        {"replicas-differ": "before this cell's first update"},
    ),
    "changed after the last step": (
        WRAPPED + "fit(model, optimizer); model.module[2].bias.data += rank",
        {"replicas-differ": "`2.bias` differs at the end of the cell"},
    ),
    "gradients averaged by hand, from unequal weights": (
        "model = net(rank); fit(model, sgd(model), before=lambda _: average(p.grad for p in model.parameters()))",
        {"replicas-differ": "`model.0.weight` gets the same gradients on all ranks"},
    ),
    "never wrapped": (PLAIN + "fit(model, optimizer)", {"not-wrapped": "`model.0.weight` and 3 other.* 20 steps"}),
    "never wrapped, with the loss averaged": (
        PLAIN + "fit(model, optimizer, after=lambda _: (nbddp.mean(torch.ones((), device=device)), dist.barrier()))",
        {"not-wrapped": "nbddp.parallelize"},
    ),
    "never wrapped, but broadcast, and evaluated together": (
        "model = net(rank); [dist.broadcast(p.data, 0) for p in model.parameters()]; fit(model, sgd(model))\n"
        "nbddp.all_gather(model(X.to(device)).detach());",
        {"not-wrapped": "nothing synchronizes"},
    ),
    "never wrapped, in a function": (
        "def main():\n    own = net(); fit(own, torch.optim.Adam(own.parameters()))\nmain(); import gc; gc.collect();",
        {"not-wrapped": r"a parameter of shape \[24, 8\]"},
    ),
    "never wrapped, and updated by hand": ("model = net(); by_hand(model, own_batches())", {"not-wrapped": "`model."}),
    "a temperature outside": (
        "model = DDP(net()); heat = nn.Parameter(torch.ones((), device=device))\n"
        "fit(lambda x: model(x) * heat, sgd([*model.parameters(), heat]), after=lambda _: nbddp.mean(heat.detach()))",
        {"not-wrapped": "updated `heat` for 20 steps.*\nMake it a part of the model"},
    ),
    "a head outside, with its own optimizer": (
        "model, head = DDP(net()[:2]), net()[2]; second = sgd(head)\n"
        "fit(lambda x: head(model(x)), sgd(model), after=lambda _: (second.step(), second.zero_grad()))",
        {"not-wrapped": "`head.weight` and 1 other"},
    ),
    "a one-GPU loop as it is": (
        PLAIN + "fit(model, optimizer, DataLoader(DATA, 8, shuffle=True))",
        {"same-data": "ranks 0-1 got the same first 8 batches", "not-wrapped": "nothing synchronizes"},
    ),
    "no sampler": (WRAPPED + "fit(model, optimizer, DataLoader(DATA, 8))", {"same-data": "nbddp.loader"}),
    "after a warm-up, beside a scripted model": (
        "scripted = getattr(torch.jit, 'script', copy.copy)(net()); own = DDP(net())\n"
        "fit(own, sgd(own), itertools.chain(own_batches(1), DataLoader(DATA, 8))); del scripted",
        {"same-data": "the same 6 batches in a row"},
    ),
    "the same data, and updates by hand": ("by_hand(DDP(net()), DataLoader(DATA, 8))", {"same-data": "first 8"}),
    "one seed, and dropout that differs": (
        "model = DDP(nn.Sequential(nn.Dropout(), net())); torch.manual_seed(rank)\n"
        "fit(model, sgd(model), own_batches(3, seed=0))",
        {"same-data": "first 3 batches"},
    ),
    "one batch, again and again": (WRAPPED + "fit(model, optimizer, [DATA[:]] * 9)", {"same-data": "first 8"}),
    "the same data by keyword": (
        WRAPPED + "fit(lambda x: model(input=x), optimizer, DataLoader(DATA, 8))",
        {"same-data": "first 8"},
    ),
    "the same data under FSDP2": (
        "model = fully_shard(net(), mesh=MESH); fit(model, sgd(model), DataLoader(DATA, 8))",
        {"same-data": "first 8"},
    ),
    "the same data, averaged by hand": (
        PLAIN + "fit(model, optimizer, DataLoader(DATA, 8), lambda _: average(p.grad for p in model.parameters()))",
        {"same-data": "first 8"},
    ),
    "no set_epoch": (
        WRAPPED + "batches = DataLoader(DATA, 8, sampler=DistributedSampler(DATA))\n"
        "for epoch in range(2): fit(model, optimizer, batches)",
        {"same-order": "still at epoch 0.*\nCall sampler.set_epoch"},
    ),
    "a new sampler for each epoch": (
        WRAPPED + "for epoch in range(2): fit(model, optimizer, DataLoader(DATA, 8, sampler=DistributedSampler(DATA)))",
        {"same-order": "still at epoch 0"},
    ),
    "set_epoch outside the loop, with a worker": (
        WRAPPED + "(sampler := DistributedSampler(DATA)).set_epoch(3)\n"
        "batches = DataLoader(DATA, batch_sampler=torch.utils.data.BatchSampler(sampler, 8, False), num_workers=1)\n"
        "for epoch in range(2): fit(model, optimizer, batches)",
        {"same-order": "still at epoch 3"},
    ),
    "a new model": (
        WRAPPED + "model = DDP(net()); fit(model, optimizer)",
        {"stale-optimizer": "`optimizer` holds none .* so `model` does not learn"},
    ),
    "a new model, for one step": (
        WRAPPED + "model = DDP(net()); fit(model, optimizer, own_batches(1))",
        {"stale-optimizer": "`optimizer`"},
    ),
    "a new model, and the old gradients are left": (
        WRAPPED + "fit(model, optimizer); model = DDP(net()); optimizer.zero_grad = model.zero_grad\n"
        "fit(model, optimizer)",
        {"stale-optimizer": "`optimizer`"},
    ),
    **{
        f"a new model, and the old wrapper is collected at steps {steps}": (
            WRAPPED + "fit(model, optimizer); old, model = [model], DDP(net()); optimizer.zero_grad = model.zero_grad\n"
            f"fit(model, optimizer, after=lambda step: step == {steps}[rank] and (old.clear(), gc.collect()))",
            {"stale-optimizer": "`optimizer`"},
        )
        for steps in [(None, 5), (2, 14)]
    },
    "a new optimizer under another name": (
        WRAPPED + "model = DDP(net()); other = sgd(model); fit(model, optimizer)",
        {"stale-optimizer": "`optimizer`"},
    ),
    "an optimizer from before sharding": (
        PLAIN + "fully_shard(model, mesh=MESH); fit(model, optimizer)",
        {"stale-optimizer": "`optimizer`"},
    ),
    "torch.save": (
        "torch.save(X, 'a.pt')",
        {"same-file": r"ranks 0-1 each overwrite .*/a.pt \(Cell In\[\d+\], line 1"},
    ),
    "open": ("with open('b.json', mode='w') as file: json.dump(1, file)", {"same-file": "b.json"}),
    "two names for one file": (
        "(pathlib.Path.cwd() / 'c.txt' if rank else pathlib.Path('c.txt')).write_text('c');",
        {"same-file": "c.txt"},
    ),
    "NumPy, under a cache's name": ("np.save('cache', X.numpy())", {"same-file": "cache.npy"}),
    "on a thread": (
        "import threading; (t := threading.Thread(target=torch.save, args=(1, 'd.pt'))).start(); t.join()",
        {"same-file": "d.pt"},
    ),
    "a NaN in one rank's batch": (
        WRAPPED + "batches = list(own_batches()); batches[7][0][0, 0] = float('nan') if rank else 0\n"
        "fit(model, optimizer, batches)",
        {"not-finite": "the loss was first NaN at step 7, on rank 1.\n.*--stop-on-nan"},
    ),
    "an infinite target, and the loss logged": (
        WRAPPED + "for n, (x, y) in enumerate(own_batches()):\n"
        "    loss = F.mse_loss(model(x.to(device)), y.to(device) / (rank != 0 or n != 3))\n"
        "    nbddp.log(loss=loss); loss.backward(); optimizer.step(); optimizer.zero_grad()",
        {"not-finite": "the loss was first infinite at step 3, on rank 0"},
    ),
    "a logged value": (
        "for n in range(9): nbddp.log({'val/f1': torch.tensor(0.0, device=device) / (n < 6 - rank)}, step=10 * n)",
        {"not-finite": "the logged value 'val/f1' was first NaN at step 50, on rank 1"},
    ),
}

HEALTHY = {
    "DDP": WRAPPED + f"fit(model, optimizer, own_batches(70), before=lambda step: {CLIP.format(0.1)})",
    "nbddp.loader": WRAPPED + "batches = nbddp.loader(DATA, 8)\nfor epoch in range(3): fit(model, optimizer, batches)",
    "a Job": "import tempfile; dist.broadcast_object_list(folder := [tempfile.mkdtemp(dir='.')])\n"
    "nbddp.Job(folder[0], model=(own := net()), optimizer=sgd(own), step=lambda m, b: F.mse_loss(m(b[0]), b[1]), "
    "train=nbddp.loader(DATA, 8), val=nbddp.loader(DATA, 8, train=False)).start(2)",
    "set_epoch, a peek and a shuffled evaluation": WRAPPED
    + """
batches, held_out = (DataLoader(data, 8, sampler=DistributedSampler(data)) for data in (DATA, TensorDataset(*DATA[:])))
next(iter(batches))
for epoch in range(3):
    batches.sampler.set_epoch(epoch)
    fit(model, optimizer, batches, after=lambda step: step == 2 and [model.module(x.to(device)) for x, _ in held_out])
    with torch.no_grad():
        [model(x.to(device)) for x, _ in held_out]
""",
    "a fixed order on purpose": WRAPPED
    + "for epoch in range(2): fit(model, optimizer, DataLoader(DATA, 8, sampler=DistributedSampler(DATA, shuffle=False)))",
    "several models, each from epoch 0": "batches = DataLoader(DATA, 8, sampler=DistributedSampler(DATA))\n"
    "for lr in (0.01, 0.02): model = DDP(net()); fit(model, sgd(model, lr), batches)",
    "evaluation on the same data": WRAPPED
    + "with torch.no_grad(): [model(x.to(device)) for x, _ in own_batches(seed=0)]",
    "saliency on the same data": WRAPPED
    + "for x, _ in own_batches(seed=0): torch.autograd.grad(model.module(x := x.to(device).requires_grad_()).sum(), x)",
    "saliency by backward": WRAPPED
    + "for x, _ in own_batches(seed=0): model.module(x.to(device).requires_grad_()).sum().backward()",
    "an attack": WRAPPED
    + "delta = torch.zeros(4, 8, device=device, requires_grad=True)\nfit(lambda x: model.module(x + delta), sgd([delta]))",
    "an inner loop": WRAPPED
    + "for task in range(3): fast = copy.deepcopy(model.module); fit(fast, sgd(fast), own_batches(3, seed=2 * task + rank))",
    "sharpness-aware steps": WRAPPED
    + """
for x, y in own_batches():
    with model.no_sync(): F.mse_loss(model(x.to(device)), y.to(device)).backward()
    old = [p.data.clone() for p in model.parameters()]
    for p in model.parameters(): p.data += 0.05 * p.grad
    optimizer.zero_grad(); F.mse_loss(model(x.to(device)), y.to(device)).backward()
    for p, own in zip(model.parameters(), old): p.data.copy_(own)
    optimizer.step(); optimizer.zero_grad()
""",
    "the best so far": "nbddp.log(best_loss=float('inf'))",
    "one grid, and a target for each rank": WRAPPED + "fit(model, optimizer, [(X, X[:, rank : rank + 1])] * 9)",
    "one-hot batches": WRAPPED
    + "fit(model, optimizer, [(torch.eye(8)[torch.arange(4) + (n + rank) % 4], X[:4, :1]) for n in range(9)])",
    "accumulation": WRAPPED
    + """
for n, (x, y) in enumerate(own_batches()):
    with contextlib.nullcontext() if n % 4 == 3 else model.no_sync():
        F.mse_loss(model(x.to(device)), y.to(device)).backward()
    if n % 4 == 3: optimizer.step(); optimizer.zero_grad()
""",
    "join with no momentum": "model = DDP(net()); optimizer = sgd(model)" + JOINED,
    "DDP, updated by hand": "by_hand(DDP(net()), own_batches())",
    "LBFGS": """
model = DDP(net()); optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
for x, y in own_batches(4):
    def closure():
        optimizer.zero_grad(); (loss := F.mse_loss(model(x.to(device)), y.to(device))).backward()
        return nbddp.mean(loss.detach())
    optimizer.step(closure); optimizer.zero_grad()
""",
    "ZeRO": "from torch.distributed.optim import ZeroRedundancyOptimizer as ZeRO\n"
    "model = DDP(net()); fit(model, ZeRO(model.parameters(), torch.optim.Adam))",
    "a GAN whose noise is the same": """
maker, judge = DDP(nn.Linear(8, 8).to(device)), DDP(net())
making, judging = sgd(maker), sgd(judge)
for (real, _), (noise, _) in zip(own_batches(), own_batches(seed=7)):
    fake = maker(noise.to(device))
    judging.zero_grad(); judge(torch.cat([real.to(device), fake.detach()])).square().mean().backward(); judging.step()
    making.zero_grad(); judge(fake).mean().backward(); making.step()
""",
    "an optimizer that idles": """
model, rare = DDP(net()), DDP(nn.Linear(3, 3).to(device)); model.module[0].weight.requires_grad_(True)
idle = sgd(rare); fit(model, sgd(model.module[2]), after=lambda _: idle.step())
""",
    "master weights": """
model = DDP(net()); masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
def give(_):
    for master, p in zip(masters, model.parameters()): master.grad, p.grad = p.grad.clone(), None
def take(_):
    for master, p in zip(masters, model.parameters()): p.data.copy_(master)
fit(model, sgd(masters), before=give, after=take)
""",
    "experts that DDP ignores": "inner = net(rank); DDP._set_params_and_buffers_to_ignore_for_model(inner, ['2.weight'])\n"
    "model = DDP(inner); fit(model, sgd(model))",
    "FSDP2": "model = net(); [fully_shard(part, mesh=MESH) for part in (model[0], model)]; fit(model, sgd(model))",
    "tensor parallelism": """
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
model = nn.Sequential(*net(), nn.Linear(1, 1).to(device))
parallelize_module(model, MESH, {"0": ColwiseParallel(), "2": RowwiseParallel()})
fit(model, sgd(model, foreach=False), own_batches(seed=0))
model.zero_grad(); model.double();  # which swaps its parameters, and so must find no weak reference to them
""",
    "tensor parallelism by hand": "for seed in (rank, 0):\n"
    "    model = net(seed); fit(lambda x: Summed.apply(model(x)), sgd(model), own_batches(seed=0))",
    "a pipeline": """
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
torch.manual_seed(0); stage = nn.Linear(8, 8).to(device); optimizer = sgd(stage)
schedule = ScheduleGPipe(PipelineStage(stage, rank, world_size, device), 2, F.mse_loss)
for x, _ in own_batches(seed=0):
    optimizer.zero_grad(); schedule.step(target=x.to(device)) if rank else schedule.step(x.to(device)); optimizer.step()
""",
    "all-reduce by hand": PLAIN + "fit(model, optimizer, before=lambda _: average(p.grad for p in model.parameters()))",
    "all-reduce and update by hand": "model = net(); by_hand(model, own_batches(), lambda: average(p.grad for p in model.parameters()))",
    "all-reduce by hand, around the wrapper": WRAPPED
    + "fit(model.module, optimizer, before=lambda _: average(p.grad for p in model.parameters()))",
    "a temperature that is averaged now and then": "model = DDP(net()); heat = nn.Parameter(torch.ones((), device=device))\n"
    "fit(lambda x: model(x) * heat, sgd([*model.parameters(), heat]), after=lambda n: n % 8 == 7 and average([heat]))",
    "local SGD by hand": PLAIN
    + "fit(model, optimizer, own_batches(70), after=lambda n: n % 50 == 49 and average(model.parameters()))",
    "local SGD in no_sync": WRAPPED
    + "with model.no_sync(): fit(model, optimizer, after=lambda n: n % 8 == 7 and average(model.parameters()))",
    "local SGD around the wrapper": WRAPPED
    + "fit(model.module, optimizer, after=lambda n: n % 8 == 7 and average(model.parameters()))",
    "torch's local SGD": WRAPPED
    + """
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
model.register_comm_hook(PostLocalSGDState(None, None, 2, post_local_gradient_allreduce=False), post_localSGD_hook)
fit(model, torch.distributed.optim.PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(8, warmup_steps=2)))
""",
    "federated averaging": """
shared = net()
for turn in range(3):
    own = copy.deepcopy(shared); fit(own, sgd(own), own_batches(5))
    dist.all_gather_object(states := [None] * world_size, {name: p.cpu() for name, p in own.state_dict().items()})
    shared.load_state_dict({name: sum(state[name] for state in states) / world_size for name in states[0]})
""",
    "a rate for each rank's own model": "model = net(); fit(model, sgd(model, 0.01 * (rank + 1)))",
    "a decentralized model": """
from nbddp.decentralized import DecentralizedDataParallel
model = DecentralizedDataParallel(net(), lambda named: sgd([p for _, p in named]), topology="ring")
for x, y in own_batches(): F.mse_loss(model(x.to(device)), y.to(device)).backward()
""",
    "a scaler's overflows": WRAPPED
    + """
scaler, scales = torch.amp.GradScaler(device.type, 3e38, backoff_factor=0.001), []
for x, y in own_batches():
    optimizer.zero_grad(); scaler.scale(F.mse_loss(model(x.to(device)), y.to(device)) * 100).backward()
    scaler.unscale_(optimizer); nbddp.log(grad_norm=nn.utils.clip_grad_norm_(model.parameters(), 1))
    scaler.step(optimizer); scaler.update(); scales.append(scaler.get_scale())
assert scales[-1] < 1e38
""",
    "files": """
torch.save(X, f"own{rank}.pt"); rank or torch.save(X, "first.pt")
for name, mode in [("log.txt", "a"), ("run.lock", "w"), ("/dev/null", "w")]:
    with open(name, mode) as file: print(rank, file=file)
%cd -q .
import filelock
with filelock.FileLock("guard"): pass
nbddp.save("whole.ckpt", {"model": DDP(net())})
""",
    "rank, assigned its own meaning": "rank, world_size = dist.get_rank(), dist.get_world_size(); [rank for rank in (4, 8)];",
}


def prepare(cluster, folder):
    cluster.run(f"import os; os.chdir({str(folder)!r})\n{DEFINITIONS}")
    return cluster


def assert_warns(cluster, name):
    code, expected = MISTAKES[name]
    cluster.run(code)
    assert sorted(warning.code for warning in cluster.warnings) == sorted(expected), cluster.warnings
    for warning in cluster.warnings:
        assert re.search(expected[warning.code], warning.text) and warning.text.count("\n") == 1, warning.text


def assert_silent(cluster, name, capsys):
    cluster.run(HEALTHY[name])
    assert cluster.warnings == []
    assert "checks have failed" not in capsys.readouterr().err
