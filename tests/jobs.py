"""A small training set-up that uses every source of randomness, for ranks and for scripts."""

import os
import random

import numpy as np
import torch
from torch import nn

import nbddp


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size):
        self.x = torch.randn(size, 6, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(6) + random.random() + float(np.random.rand())
        return self.x[index] + 0.1 * noise, self.x[index].sum(0, keepdim=True)


def network(seed=0, dropout=0.2, batchnorm=True):
    torch.manual_seed(seed)
    middle = nn.BatchNorm1d(33) if batchnorm else nn.Identity()
    return nn.Sequential(
        nn.Linear(6, 33), middle, nn.ReLU(), nn.Dropout(dropout), nn.Linear(33, 17), nn.Tanh(), nn.Linear(17, 1)
    )


def step(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def error(model, batch):
    return (model(batch[0]) - batch[1]).abs()


def weights(model):
    """Bytes, so that == means bit for bit."""
    state = model.state_dict().values()
    return [(v.full_tensor() if hasattr(v, "full_tensor") else v).cpu().numpy().tobytes() for v in state]


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0])
    return fully_shard(model)


def in_buckets(model, **options):
    return nbddp.parallelize(model, bucket_cap_mb=0.0005, **options)


def make(folder, seed=0, workers=0, wrap=lambda model: model, step=step, batchnorm=True, **options):
    """A job and its model. An epoch has 15 steps alone, 8 on two ranks and 5 on three."""
    model = wrap(network(seed, batchnorm=batchnorm))
    torch.manual_seed(seed + int(os.environ.get("RANK", 0)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    train, val = nbddp.loader(Noisy(59), 4, num_workers=workers), nbddp.loader(Noisy(13), 3, train=False)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2, 7], 0.7)
    parts = {"model": model, "optimizer": optimizer, "step": step, "train": train, "val": val, "scheduler": scheduler}
    return nbddp.Job(folder, **parts | {"metrics": {"error": error}} | options), model


def step_that(action, at, training=True):
    """A step that does something at its nth call in training, or in validation."""
    calls = []

    def counted(model, batch):
        if model.training == training:
            calls.append(None)
            if len(calls) == at:
                action()
        return step(model, batch)

    return counted
