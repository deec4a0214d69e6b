import pytest

import nbddp
from support import IS_OLDEST_TORCH

MB = 1_000_000


def test_it_counts_each_storage_once_and_finds_the_graphs(pair):
    pair.run(
        """
import numpy as np
from torch import nn
model = nbddp.parallelize(nn.Linear(1000, 250, bias=False))
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(1, 1000)).sum().backward(); optimizer.step()
alias, part = model.module, (big := torch.zeros(2_000_000 * (rank + 1)))[:10]
again = {"as an array": big.numpy(), "as it is": [big]}
array = np.lib.stride_tricks.sliding_window_view(np.zeros(750_000), 1000)
of_array, _hidden = [torch.from_numpy(array.base.base[9:])], torch.zeros(750_000)
many = [np.zeros(125_000)] + [np.zeros(0) for _ in range(100_001)]
history = [alias(torch.ones(100, 1000)).sum() for _ in range(10)]
odd = [nn.LazyLinear(3), torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.eye(2).to_sparse_csr()]
"""
    )
    memory = pair.memory()
    for rank, own in enumerate(memory):
        sizes = {holder.name: round(holder.device_bytes / MB) for holder in own.largest if holder.device_bytes > 999}
        assert sizes == {"big": 8 * (rank + 1), "array": 6, "_hidden": 3, "model": 2, "optimizer": 2, "many": 1}
        assert [round(nbytes / MB) for nbytes in own.by_role.values()] == [1, 1, 2, 1]
        saved = 0 if IS_OLDEST_TORCH else 4 * MB
        assert [(each.name, each.graphs, each.graph_bytes) for each in own.with_graphs] == [("history", 10, saved)]
    assert "history  10 tensors" + ("\n" if IS_OLDEST_TORCH else ", with 4 MB saved for backward") in repr(memory)
    assert "over 1 MB: it has too many objects" in repr(memory)
    assert "store loss.item() or loss.detach()" in repr(memory)
    pair.run("history = [loss.detach() for loss in history]")
    assert "graph" not in repr(pair.memory())
    pair.run("%reset -f")


def test_looking_runs_no_checkpoint_again(pair):
    pair.run(
        """
from torch.utils.checkpoint import checkpoint
calls = []
loss = checkpoint(lambda x: calls.append(1) or x.exp().sin(), torch.ones(9, requires_grad=True), use_reentrant=False)
"""
    )
    assert pair.memory()[0].with_graphs[0].name == "loss"
    assert pair.pull("calls") == [1]


def test_an_out_of_memory_error_names_the_three_largest(pair):
    code = """
a, b, c = (torch.zeros(n * 250_000) for n in (1, 4, 2))
def step():
    activations = torch.zeros(3 * 250_000)
    torch.empty(10**15)
if rank: step()
"""
    with pytest.raises(nbddp.RankError) as raised:
        pair.run(code)
    assert "What held most on rank 1: b 4 MB, activations (in step) 3 MB, c 2 MB." in str(raised.value)
