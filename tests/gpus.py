"""Clusters for the tests that need a GPU. One is enough: ranks then share it, over gloo or over NCCL."""

import contextlib

import pytest
import torch

import nbddp
from training import DEFINITIONS

GPUS = torch.cuda.device_count()
needs_a_gpu = pytest.mark.skipif(GPUS == 0, reason="needs a GPU")
CLEAN = "total = torch.ones(1, device=device); dist.all_reduce(total); assert total == world_size"


@contextlib.contextmanager
def on_gpus(size, backend, **options):
    with nbddp.Cluster(size, gpus=range(min(GPUS, size)), backend=backend, **options) as cluster:
        cluster.run(DEFINITIONS + "one = torch.ones(1, device=device)")
        yield cluster
