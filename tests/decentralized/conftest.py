import pytest
import torch

import nbddp
from gossip import PRELUDE


@pytest.fixture(scope="module")
def ranks(request):
    """Three, or as many as the test's parameter, with ``gossip`` imported."""
    with nbddp.Cluster(getattr(request, "param", 3), device="cpu") as cluster:
        cluster.run(PRELUDE)
        yield cluster


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, and with ranks beside them, several threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
