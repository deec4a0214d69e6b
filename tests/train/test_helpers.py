import subprocess
import sys

import numpy as np
import pytest
import torch

import nbddp
from support import torchrun

SCRIPT = """
import torch, nbddp
model = nbddp.parallelize(torch.nn.Linear(2, 1))
loss = model(torch.ones(1, 2)).sum()
loss.backward()
nbddp.log(loss=loss)
nbddp.check_replicas(model)
gathered = nbddp.all_gather(torch.distributed.get_rank(), name="ranks")
if torch.distributed.get_rank() == 0:
    print(type(model).__name__, gathered.tolist())
"""


def test_the_helpers_work_under_torchrun_and_in_one_process(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert torchrun("train.py", 2, tmp_path).splitlines()[-1] == "DistributedDataParallel [0, 1]"
    alone = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True)
    assert [line for line in alone.splitlines() if not line.startswith("[Gloo]")] == ["DistributedDataParallel [0]"]


def gathered(cluster, expression, options=""):
    cluster.run(f"import numpy as np; result = nbddp.all_gather({expression}, {options})")
    return cluster.pull("result", rank=1)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("torch.full((2,), rank).bfloat16()", torch.tensor([[0, 0], [1, 1], [2, 2]]).bfloat16()),
        ("torch.tensor([[rank, 9]]).T", torch.tensor([[[0], [9]], [[1], [9]], [[2], [9]]])),
        ("torch.ones((), requires_grad=True) * rank", torch.tensor([0.0, 1, 2])),
        ("torch.zeros(0, 2)", torch.zeros(3, 0, 2)),
        ("rank == 1", torch.tensor([False, True, False])),
        ("np.int32(rank)", torch.tensor([0, 1, 2])),
        ("0.1 if rank else 0", torch.tensor([0, 0.1, 0.1], dtype=torch.float64)),
    ],
)
def test_tensors_and_numbers_are_stacked(trio, expression, expected):
    torch.testing.assert_close(gathered(trio, expression), expected, rtol=0, atol=0)


def test_dicts_go_by_key_and_objects_by_rank(trio):
    result = gathered(trio, "dict([('n', {'x': rank}), ('who', f'r{rank}')][:: 1 if rank else -1])")
    assert (result["n"]["x"].tolist(), result["who"]) == ([0, 1, 2], ["r0", "r1", "r2"])


def test_shapes_that_differ_are_a_clear_error_or_a_list(trio):
    with pytest.raises(nbddp.RankError, match=r"shape \(1,\) on rank 1.*uneven=True") as caught:
        gathered(trio, "torch.ones(rank)")
    assert caught.value.ranks == [0, 1, 2]
    assert [t.tolist() for t in gathered(trio, "torch.ones(rank)", "uneven=True")] == [[], [1], [1, 1]]
    with pytest.raises(nbddp.RankError, match=r"value\['a'\] is missing on rank 0"):
        gathered(trio, "{'a': 1} if rank else {}")


def test_wrapping_a_model_twice_reduces_once(trio):
    trio.run(
        """
first = nbddp.parallelize(torch.nn.Linear(1, 1), find_unused_parameters=True)
model = nbddp.parallelize(first)
model(torch.tensor([[float(rank)]])).sum().backward()
result = type(model.module).__name__, model.module.weight.grad.item()
"""
    )
    assert trio.gather("result") == [("Linear", 1.0)] * 3


def test_check_replicas_names_tensors_and_ranks(trio):
    trio.run("model = nbddp.parallelize(torch.nn.Sequential(torch.nn.Linear(99, 99), torch.nn.BatchNorm1d(99)))")
    trio.run("model(torch.randn(4, 99)).sum().backward(); nbddp.check_replicas(model)")
    trio.run("model.module[0].weight.data.view(torch.int32)[5, 7] ^= 1;", ranks=2)
    with pytest.raises(nbddp.RankError, match=r"1 parameter:\n  0.weight: ranks 0-1 against rank 2"):
        trio.run("nbddp.check_replicas(model)")


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: nbddp.log(0.5), r"log\(loss=loss\)"),
        (lambda: nbddp.log(loss=torch.ones(3)), r"shape \(3,\).*mean"),
        (lambda: nbddp.log(loss=np.ones(3)), r"shape \(3,\).*mean"),
        (lambda: nbddp.log(loss="0.5"), "is a str"),
        (lambda: nbddp.log(loss=1, step=0.5), "whole number"),
        (lambda: nbddp.parallelize(torch.nn.Linear), r"parallelize\(Net\(\)\)"),
    ],
)
def test_bad_arguments_say_what_to_pass(call, advice):
    with pytest.raises(nbddp.NbddpError, match=advice):
        call()
