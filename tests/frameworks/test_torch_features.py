import pytest
import torch

from training import DEFINITIONS

DATASET = """
import dataclasses
@dataclasses.dataclass
class Sample:
    value: float
class Squares(torch.utils.data.Dataset):
    def __len__(self): return 6
    def __getitem__(self, index): return Sample(scaled(index) + table[index].item())
def scaled(index): return index * index * factor
factor, table = rank + 1, torch.ones(6)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_loader_workers_use_classes_from_cells(pair, method):
    pair.run(DATASET)
    pair.run(
        f"batches = list(torch.utils.data.DataLoader(Squares(), 6, num_workers=1, collate_fn=lambda b: b, multiprocessing_context={method!r}))\n"
        "values = [sample.value for sample in batches[0] if isinstance(sample, Sample)]"
    )
    assert pair.gather("values") == [[i * i * factor + 1 for i in range(6)] for factor in (1, 2)]


def test_classes_from_cells_are_saved_gathered_and_have_source(pair, tmp_path):
    pair.run(DATASET)
    pair.run(
        f"""
import inspect
torch.save(Sample(rank), path := f"{tmp_path}/{{rank}}.pt")
dist.all_gather_object(everyone := [None, None], torch.load(path, weights_only=False))
assert everyone == [Sample(0), Sample(1)]
sources = [inspect.getsource(thing) for thing in (Sample, Squares, scaled)]
"""
    )
    sample, squares, scaled = pair.pull("sources")
    assert sample.endswith("class Sample:\n    value: float\n")
    assert squares.startswith("class Squares") and squares.count("\n") == 3
    assert scaled == "def scaled(index): return index * index * factor\n"


def test_fsdp2_on_a_mesh_saves_and_loads_a_distributed_checkpoint(pair, tmp_path):
    pair.run(
        DEFINITIONS
        + f"""
import torch.distributed.checkpoint as dcp
build("fsdp2"); train(3); saved = weights()
saving = dcp.async_save(model.state_dict(), checkpoint_id="{tmp_path}/a", process_group=dist.new_group())
"""
    )
    pair.run(
        f"""
saving.result(); build("fsdp2")
assert not torch.equal(weights(), saved)
dcp.load(state := model.state_dict(), checkpoint_id="{tmp_path}/a")
model.load_state_dict(state)
assert torch.equal(weights(), saved)
"""
    )


def test_torch_compile_with_inductor_and_our_helpers_inside(pair):
    pair.run(
        """
model = nbddp.parallelize(torch.nn.Linear(4, 1))
def step(x):
    loss = model(x).square().mean()
    nbddp.log(loss=loss)
    return loss
x, compiled = torch.randn(8, 4), torch.compile(step)
with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
    for _ in range(12): compiled(x).backward()
torch.testing.assert_close(compiled(x), step(x))
"""
    )
    assert pair.metrics["loss"].values.shape == (14, 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(pair, dtype):
    pair.run(
        f"""
model = nbddp.parallelize(torch.nn.Linear(4, 1))
optimizer, scaler, moved = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 4.0), []
for step in range(3):
    before = model.module.weight.clone()
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.{dtype}):
        output = model(torch.ones(2, 4) * (3e38 if (rank, step) == (1, 1) else 1))
    scaler.scale(output.float().square().sum()).backward()
    scaler.step(optimizer); scaler.update()
    moved.append(not torch.equal(before, model.module.weight))
result = moved, scaler.get_scale(), output.dtype
"""
    )
    assert pair.gather("result") == [([True, False, True], 2.0, getattr(torch, dtype))] * 2
