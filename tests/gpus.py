"""Clusters for the tests that need a GPU. One is enough: ranks then share it, over gloo or over NCCL."""

import contextlib
import os

import pytest
import torch

import nbddp
from training import DEFINITIONS

GPUS = torch.cuda.device_count()
IS_SIMULATED = "SIMULATED_GPU_FOLDER" in os.environ
assert GPUS or not IS_SIMULATED, "torch does not see the simulated GPUs, so their tests would all skip"
needs_a_gpu = pytest.mark.skipif(GPUS == 0, reason="needs a GPU; `make test-gpu` simulates some")
needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
needs_the_simulation = pytest.mark.skipif(not IS_SIMULATED, reason="needs a fault that only simulated GPUs can have")
SET_UP = f"""{DEFINITIONS}
one = torch.ones(1, device=device)

def fail_later():
    "By then the other ranks have run as far ahead as they can."
    time.sleep(0.5)
    fail()
"""
CLEAN = "total = torch.ones(1, device=device); dist.all_reduce(total); assert total == world_size"
BUSY = "torch.cuda._sleep(2_000_000_000)"  # clock cycles: about a second
running = []


def needs_real_hardware(what):
    return pytest.mark.skipif(IS_SIMULATED, reason=f"needs real hardware: {what}")


@contextlib.contextmanager
def on_gpus(size, backend, **options):
    with nbddp.Cluster(size, gpus=range(min(GPUS, size)), backend=backend, **options) as cluster:
        cluster.run(SET_UP)
        running.append(cluster)
        try:
            yield cluster
        finally:
            running.remove(cluster)


def fails(cluster, code, kind=nbddp.RankError, ranks=(1,), match=None):
    """Run a cell that must fail in this way, through these ranks and no others, and leave no rank behind."""
    with pytest.raises(kind, match=match) as caught:
        cluster.run(code)
    assert ranks is None or caught.value.ranks == list(ranks), caught.value
    assert kind is nbddp.RankDiedError or all(row.state.startswith("idle") for row in cluster.status())
    return caught.value
