import csv
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import nbddp


def test_importing_nbddp_is_light():
    check = "import sys, nbddp; print(sorted({'torch', 'IPython', 'matplotlib', 'numpy', 'zmq'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "[]\n"


def test_run_call_push_pull_gather(pair, capsys):
    pair.push({"factor": 3})
    pair.run("x = rank * factor; print('x is', x)")
    assert capsys.readouterr().out == "[0] x is 0\n[1] x is 3\n"
    assert (pair.pull("x", rank=1), pair.gather("x")) == (3, [0, 3])
    assert pair.call(lambda a, b=0: rank + a + b, 10, b=100) == [110, 111]  # noqa: F821


def test_an_error_in_a_call_names_its_ranks(pair):
    with pytest.raises(nbddp.RankError, match="ZeroDivisionError") as caught:
        pair.call(lambda: 1 / torch.distributed.get_rank())
    assert caught.value.ranks == [0]


def test_ranks_do_not_share_random_numbers(pair):
    pair.run("import random, numpy; draws = (random.random(), numpy.random.rand(), torch.rand(1).item())")
    assert all(first != second for first, second in zip(*pair.gather("draws"), strict=True))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64, torch.uint16, torch.float8_e4m3fn]
)
def test_tensors_make_the_round_trip(pair, dtype):
    tensor = torch.arange(6.0).view(2, 3).to(dtype)
    pair.push({"tensors": [tensor, tensor.T, tensor[:0]]})
    whole, turned, empty = pair.pull("tensors", rank=1)
    assert (whole.dtype, empty.shape) == (dtype, (0, 3))
    assert torch.equal(whole.view(torch.uint8), tensor.view(torch.uint8))
    assert turned.data_ptr() == whole.data_ptr() and turned.stride() == (1, 3)


def test_what_arrives_is_writable_and_each_ranks_own(pair):
    pair.push({"array": np.zeros(100_000), "tensor": torch.zeros(100_000), "sparse": torch.eye(3).to_sparse()})
    pair.run("array += rank; tensor += rank; tensor.resize_(200_000);")
    assert [array.sum() for array in pair.gather("array")] == [0, 100_000]
    assert pair.pull("array").flags.writeable
    assert torch.equal(pair.pull("sparse").to_dense(), torch.eye(3))


def test_pulling_a_ddp_model_gives_the_plain_module_and_leaves_the_ranks_own(pair):
    pair.run(
        """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def forward(self, x):
        return torch.tanh(self.layer(x)) * gain
gain = 2
model = nbddp.parallelize(Net())
compiled = torch.compile(model, backend="eager")
expected = model(torch.ones(1, 2)).detach()
"""
    )
    for name in ("model", "compiled"):
        pulled = pair.pull(name)
        assert type(pulled).__name__ == "Net"
        assert torch.equal(pulled(torch.ones(1, 2)), pair.pull("expected"))
    pair.push({"back": pulled})
    pair.run("gain = 0; assert model(torch.ones(1, 2)).item() == 0")  # its class still reads the ranks' variables
    pair.run(
        "model(torch.ones(1, 2)).sum().backward(); assert isinstance(model, torch.nn.parallel.DistributedDataParallel)"
    )


def test_a_failed_transfer_names_the_part_and_changes_nothing(pair):
    pair.run("a = 'old'; import threading; state = {'locks': [1, threading.Lock()]}")
    with pytest.raises(nbddp.NbddpError, match=r"b\['lock'\], a lock, does not pickle"):
        pair.push({"a": "new", "b": {"lock": threading.Lock()}})
    with pytest.raises(nbddp.NbddpError, match=r"state\['locks'\]\[1\]"):
        pair.pull("state")

    class FailsOnRankOne:
        def __reduce__(self):
            return eval, ("1 / (1 - __import__('torch').distributed.get_rank())",)

    with pytest.raises(nbddp.RankError):
        pair.push({"a": "new", "b": FailsOnRankOne()})
    assert pair.gather("a") == ["old", "old"]


def test_metrics_keep_every_point_by_rank_and_step(pair, tmp_path):
    pair.run("for i in range(50_000): nbddp.log(loss=i + rank / 2)\nif rank: nbddp.log({'=val/acc': 0.5}, step=7)")
    loss = pair.metrics["loss"]
    assert np.array_equal(loss.steps, np.arange(50_000))
    assert np.array_equal(loss.values, np.arange(50_000)[:, None] + [0, 0.5])

    pair.run("w = torch.zeros(()); nbddp.log(loss=w); w += 1; nbddp.log(loss=w)")
    assert pair.metrics["loss"].values.tolist() == [[0, 0], [1, 1]]  # steps restart, and values are snapshots
    np.testing.assert_equal(pair.metrics["=val/acc"].values, [[np.nan, 0.5]])

    pair.metrics.to_csv(tmp_path / "metrics.csv")
    with open(tmp_path / "metrics.csv") as file:
        rows = list(csv.reader(file))
    assert (rows[0], rows[-1], len(rows)) == (["metric", "step", "rank", "value"], ["'=val/acc", "7", "1", "0.5"], 6)
    assert pair.metrics.to_pandas().groupby("metric").value.sum().to_dict() == {"loss": 2, "=val/acc": 0.5}
    assert [len(axes.lines) for axes in pair.metrics.plot().axes] == [3, 1]
    with pytest.raises(KeyError, match="'loss'"):
        pair.metrics["lost"]


def test_a_cluster_that_was_shut_down_says_so():
    with nbddp.Cluster(1) as cluster:
        pass
    cluster.shutdown()
    with pytest.raises(nbddp.NbddpError, match="shut down"):
        cluster.run("pass")
