"""Each test does just what a message says, and checks the result."""

import re

import pytest

SET_UP = """
import os
from torch import nn
torch.manual_seed(0)
model = nbddp.parallelize(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
x = torch.randn(8, 4, generator=torch.Generator().manual_seed(rank))

def train(steps):
    for _ in range(steps):
        optimizer.zero_grad(); (model(x) - 1).square().mean().backward(); optimizer.step(); scheduler.step()

def weights():
    return [p.tolist() for p in model.parameters()]
"""


def advised(text, magic):
    """The last such command in a message."""
    return re.findall(rf"{magic}(?: --ranks [\d,-]+| --\w+(?: \d)?| (?!and |on )\w+)*", text)[-1]


def kill(kernel, rank):
    cell = kernel.run(f"%ddp rank == {rank} and os._exit(1); train(1)")
    assert cell.error == "RankDiedError"
    return cell.traceback


@pytest.fixture
def expected(notebook):
    """The weights after eight steps. The ranks are left after five."""
    notebook.ok(f"%%ddp\n{SET_UP}train(8)")
    weights = notebook.gather("weights()")
    notebook.ok(f"%%ddp\n{SET_UP}train(5)")
    return weights


@pytest.mark.parametrize("dead", [0, 1])
@pytest.mark.parametrize("last_line", ["", "train(5)"], ids=["set-up alone", "set-up and training in one cell"])
def test_the_way_back_from_a_death(notebook, expected, dead, last_line):
    text = kill(notebook, dead)
    notebook.ok(f"{advised(text, '%%ddp')}\n{SET_UP}{last_line}")
    notebook.ok(advised(text, "%ddp_copy"))
    assert notebook.gather("train(3) or weights()") == expected


def test_training_before_the_copy_is_refused_and_costs_nothing(notebook, expected):
    notebook.ok(f"{advised(kill(notebook, 1), '%%ddp')}\n{SET_UP}")
    notebook.ok(advised(notebook.run("%ddp train(3)").traceback, "%ddp_copy"))
    assert notebook.gather("train(3) or weights()") == expected


def test_a_copy_before_the_set_up_cell_is_no_trap(notebook, expected):
    text = kill(notebook, 1)
    notebook.ok("%ddp_copy")
    notebook.ok(f"{advised(text, '%%ddp')}\n{SET_UP}")
    notebook.ok(advised(notebook.run("%ddp train(3)").traceback, "%ddp_copy"))
    assert notebook.gather("train(3) or weights()") == expected


@pytest.mark.parametrize("is_frozen_at_first", [False, True])
@pytest.mark.parametrize("inner", ["", "net = model.module"], ids=["wrapper alone", "and its module"])
def test_a_model_that_was_wrapped_again_since_the_set_up_cell_comes_back(notebook, is_frozen_at_first, inner):
    wrap = "model.module[0].requires_grad_({}); model = nbddp.parallelize(model.module)\n"
    set_up = f"{SET_UP}{wrap.format(not is_frozen_at_first)}{inner}\n"
    history = f"%%ddp\n{set_up}train(2)\n{wrap.format(is_frozen_at_first)}train(2); model.eval()"
    notebook.ok(history)
    expected = notebook.gather("train(3) or (weights(), model.training)")
    notebook.ok(history)
    notebook.ok(f"{advised(kill(notebook, 1), '%%ddp')}\n{set_up}")
    notebook.ok("%ddp_copy")
    assert notebook.gather("train(3) or (weights(), model.training)") == expected
    notebook.ok("%ddp globals().pop('net', None);")


def test_a_count_of_steps_comes_back_with_the_model_and_a_running_total_does_not(notebook):
    set_up = f"{SET_UP}done, total = 0, torch.zeros(1)"
    notebook.ok(f"%%ddp\n{set_up}")
    notebook.ok("%%ddp\nwhile done < 4: train(1); done += 1; total += 2")
    notebook.ok(f"{advised(kill(notebook, 1), '%%ddp')}\n{set_up}")
    notebook.ok("%ddp_copy")
    assert notebook.gather("done, total.item()") == [(4, 8), (4, 0)]
    notebook.ok("%ddp del done, total")


def test_a_name_that_an_empty_rank_lacks_is_copied_and_not_pushed(notebook, expected):
    notebook.ok("model = 'the notebook has one too'")
    kill(notebook, 1)
    text = notebook.run("%ddp model").traceback
    assert "%ddp_push" not in text
    notebook.ok(advised(text, "%ddp_copy"))
    notebook.ok("%ddp_copy train weights")
    notebook.ok("%ddp --ranks 1 x = torch.randn(8, 4, generator=torch.Generator().manual_seed(rank))")
    assert notebook.gather("train(3) or weights()") == expected


def test_a_set_up_cell_with_a_collective_is_not_sent_to_the_survivors(notebook, expected):
    text = notebook.run(f"{advised(kill(notebook, 0), '%%ddp')}\n{SET_UP}dist.barrier()").traceback
    assert "Do not run this cell on all ranks" in text
    notebook.ok(advised(text, "%ddp_copy"))
    assert notebook.gather("train(3) or weights()") == expected


def test_a_copy_reaches_a_rank_that_is_still_empty_from_an_earlier_death(trio):
    trio.run(SET_UP + "train(3)")
    trio.run("before = weights()", ranks=2)
    for rank in (0, 1):
        trio.replace(rank)
    trio.run(SET_UP, ranks=[0, 1])
    trio.copy()
    trio.run("now = weights(); train(2); nbddp.check_replicas(model)")
    assert trio.gather("now") == [trio.pull("before", 2)] * 3


def test_a_model_takes_its_optimizer_along_so_they_stay_tied(notebook, expected):
    notebook.ok("%ddp --ranks 1 model.module[0].bias.data += 1; optimizer.state.clear()")
    assert "model, optimizer, scheduler" in notebook.ok("%ddp_copy model --from 0 --to 1").text
    assert notebook.gather("train(3) or weights()") == expected


def test_hooks_that_a_copy_cannot_carry_are_named(notebook, expected):
    register = "model.module[0].weight.register_hook(torch.zeros_like)"
    notebook.ok(f"%ddp {register}")
    notebook.ok(f"{advised(kill(notebook, 1), '%%ddp')}\n{SET_UP}")
    text = notebook.ok("%ddp_copy").text
    assert "model.module.0.weight" in text
    notebook.ok(f"{advised(text, '%%ddp')}\n{register}")
    assert notebook.gather("train(1) or model.module[0].weight.grad.any().item()") == [False, False]
    assert "Hooks" not in notebook.ok("%ddp_copy").text


@pytest.mark.parametrize("names", ["model", "optimizer", "scheduler", "model optimizer scheduler"])
def test_a_push_that_unties_what_is_in_training_says_how_to_undo_that(notebook, expected, names):
    notebook.ok(advised(notebook.ok(f"%ddp_pull {names}\n%ddp_push {names}").text, "%ddp_push"))
    assert notebook.gather("train(3) or weights()") == expected


def test_a_push_that_is_half_undone_names_the_other_half(notebook, expected):
    notebook.ok("%ddp_pull model optimizer\n%ddp_push model optimizer")
    notebook.ok(advised(notebook.ok("%ddp_push model --weights").text, "%ddp_push"))
    assert notebook.gather("train(3) or weights()") == expected


def test_pushed_state_takes_a_model_and_its_optimizer_back_in_time(notebook, expected):
    notebook.ok("%ddp_pull model optimizer scheduler\n%ddp train(2)")
    assert not notebook.ok("%ddp_push model optimizer scheduler --weights").text
    assert notebook.gather("train(3) or weights()") == expected


def test_pushed_weights_go_into_the_model_in_training_or_change_nothing(notebook, expected):
    notebook.ok("%ddp_pull model\nimport torch\nright, model[2] = model[2], torch.nn.Linear(6, 2)")
    before = notebook.gather("weights()")
    assert "does not fit" in notebook.run("%ddp_push model --weights").traceback
    assert notebook.gather("weights()") == before
    assert not notebook.ok("model[2] = right; right.bias.data.fill_(5)\n%ddp_push model --weights").text
    assert notebook.gather("weights()[-1]") == [[5], [5]]
    notebook.ok("%ddp train(1); nbddp.check_replicas(model); assert weights()[-1] != [5]")


@pytest.mark.parametrize(
    "shard",
    [
        "parallelize_module(net, mesh, {'0': ColwiseParallel(), '2': RowwiseParallel()})",
        "fully_shard(net, mesh=mesh)",
    ],
)
def test_a_pulled_sharded_model_runs_and_its_weights_can_be_pushed_back(notebook, shard):
    notebook.ok(
        f"""%%ddp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
torch.manual_seed(0)
mesh, net = dist.init_device_mesh("cpu", (2,)), nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
net = {shard}
"""
    )
    output = "net(torch.ones(4)).item()"
    (on_ranks, _) = notebook.gather(output)
    notebook.ok("import torch\n%ddp_pull net")
    assert notebook.value(output) == pytest.approx(on_ranks)
    notebook.ok("net[2].bias.data += 1\n%ddp_push net --weights")
    assert notebook.gather(output) == pytest.approx([on_ranks + 1] * 2)
    notebook.ok("%ddp del net")


def test_uneven_batches_are_blamed_only_when_they_are_the_cause(notebook, expected):
    text = notebook.run("%ddp for batch in torch.utils.data.DataLoader(range(2 + rank)): train(1)").traceback
    assert "numbers of batches differ" in text and "nbddp.loader" in text and "join" not in text.split("\n")[-1]
    notebook.ok("%%ddp\nfor batch in nbddp.loader(range(5), 1): train(1)\nnbddp.check_replicas(model)")

    text = notebook.run("%%ddp\nfor i in range(4):\n    train(1)\n    if (rank, i) == (0, 2): dist.barrier()").traceback
    assert "Look for a condition around its line" in text

    notebook.ok("%ddp normed = nbddp.parallelize(nn.BatchNorm1d(4))")
    text = notebook.run("%%ddp\ntrain(2)\nif rank == 0: normed(x)").traceback
    assert "batches" not in text and "`if rank == 0:`" in text and "call model.module" in text
    assert re.search(r"if rank == 0: normed\(x\)\n +in DistributedDataParallel.\w+ \(torch/nn/parallel/", text)
    notebook.ok("%%ddp\nif rank == 0: normed.module(x)\ndel normed")


def test_messages_name_cells_by_the_notebooks_numbers(notebook):
    def number(cell):
        return next(m["content"]["execution_count"] for m in cell.messages if m["msg_type"] == "execute_input")

    defining = notebook.ok("%%ddp\ndef meet():\n    dist.barrier()")
    notebook.ok("'one that the ranks do not see'")
    assert f"Cell In[{number(defining)}], line 3: dist.barrier()" in notebook.run("%ddp rank or meet()").traceback
    failing = notebook.run("%ddp 1 / 0")
    assert f"Cell In[{number(failing)}], line 1" in failing.traceback
