"""What the scripts share. Each runs under torchrun and on nbddp's ranks, and saves its weights to compare."""

import atexit
import os

import torch
from torch import nn
from torch.utils.data import TensorDataset

ACCELERATOR = os.environ.get("ACCELERATOR", "cpu")
SAMPLES = 64


def net():
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Tanh(), nn.Linear(32, 1))


def dataset():
    x = torch.randn(SAMPLES, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.sum(1, keepdim=True))


def keep(result):
    torch.save(result, f"{os.environ['RESULT']}{os.environ['RANK']}.pt")
    if os.environ["RESULT"] == "theirs":
        atexit.register(os._exit, 0)  # under torchrun, a thread of gloo's may abort a process in which Python is ending


def at_step(number):
    """The tests put a fault here."""
