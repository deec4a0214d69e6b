"""A training loop into which a cause of slowness can be planted. The tests and benchmarks/slow_steps.py share it."""

from typing import NamedTuple

LOOP = """
import contextlib, gc, io, time
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.data import DataLoader, Dataset

def train(fault=None, delay_s=0.04, steps=40, work_s=0.005, wrap=nn.parallel.DistributedDataParallel, around_step=contextlib.nullcontext):
    "Returns the seconds that a step took. Each pass works for work_s, and a fault costs about delay_s."
    rank = dist.get_rank()
    def delay(kind, only=None):
        return delay_s if fault == kind and only in (None, rank) else 0

    class Samples(Dataset):
        def __len__(self):
            return 10**6
        def __getitem__(self, index):
            if wait_s := delay("loader") + delay("one loader", 1):
                time.sleep(wait_s / 4)
            return torch.ones(16) * (index % 7 + rank)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(16, 64), nn.Linear(64, 1)
        def forward(self, x, length_s):
            time.sleep(length_s + delay("forward", 1))
            hidden = self.first(x)
            hidden.register_hook(lambda _: time.sleep(work_s + delay("backward", 1)))
            return self.last(hidden.relu())

    class SGD(torch.optim.SGD):
        def step(self):
            time.sleep(delay("optimizer", 1))
            super().step()

    def over_a_slow_link(_, bucket):
        time.sleep(delay_s / passes)
        return default_hooks.allreduce_hook(None, bucket)

    def by_hand():
        while True:
            time.sleep(delay("generator", 0))
            yield torch.ones(4, 16) * rank

    torch.manual_seed(0)
    model, passes = wrap(Net()), 4 if str(fault).endswith("no_sync") else 1
    optimizer = SGD(model.parameters(), lr=1e-4)
    if fault in ("link", "no no_sync", "no_sync"):
        model.register_comm_hook(None, over_a_slow_link)
    batches = by_hand() if fault == "generator" else iter(DataLoader(Samples(), 4))
    litter = [[] for _ in range(int(delay("garbage", 1) * 2e7))]
    state = [torch.ones(8) for _ in range(int(delay("saving", 0) * 2e4))]
    for step in range(steps + 2):
        if step == 2:
            began = time.perf_counter()
        is_long = (step + step // 3) % dist.get_world_size() == rank
        extra_s = {"uneven": 2 * delay_s * is_long, "even": 2 * delay_s / dist.get_world_size()}.get(fault, 0)
        xs = [next(batches) for _ in range(passes)]
        with around_step(model):
            for number, x in enumerate(xs, 1):
                with model.no_sync() if fault == "no_sync" and number < passes else contextlib.nullcontext():
                    model(x, work_s + extra_s).pow(2).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if litter:
                gc.collect()
            if state:
                torch.save(state, io.BytesIO())
            if delay("logging", 1):
                time.sleep(delay_s)  # as a tracker that waits for its server
    return (time.perf_counter() - began) / steps
"""


class Planted(NamedTuple):
    cause: str
    ranks: list[int]
    words: str
    """That the verdict has."""
    removed: str | None = None
    """The same loop with the fault mended."""


PLANTED = {
    "loader": Planted("data", [0, 1], "num_workers"),
    "one loader": Planted("data", [1], "time.sleep(wait_s / 4)"),
    "generator": Planted("data", [0], 'delay("generator", 0)'),
    "forward": Planted("forward", [1], 'delay("forward", 1)'),
    "backward": Planted("backward", [1], 'delay("backward", 1)'),
    "optimizer": Planted("optimizer", [1], 'delay("optimizer", 1)'),
    "link": Planted("communication", [0, 1], "%ddp_check"),
    "no no_sync": Planted("communication", [0, 1], "reduced 4 times for one update", removed="no_sync"),
    "uneven": Planted("forward", [0, 1], "like length", removed="even"),
    "garbage": Planted("other", [1], "garbage collector"),
    "saving": Planted("other", [0], "Save less often"),
    "logging": Planted("other", [1], "a tracker"),
}
