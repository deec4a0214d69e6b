import pytest

SET_UP = """%%ddp
w = torch.zeros((), requires_grad=True)
optimizer = torch.optim.SGD([w], lr=1)
loss = -1.0  # left over from an earlier cell
def compute():
    loss = 10 * rank - w
    optimizer.zero_grad(); loss.backward()
def whole_step():
    loss = 10 * rank - w
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""


@pytest.mark.parametrize(
    "body",
    [
        "loss = 10 * rank - w; optimizer.zero_grad(); loss.backward(); optimizer.step()",
        "whole_step()",
        "compute(); optimizer.step()",
        "optimizer.step(compute)",
    ],
)
def test_a_variable_is_plotted_at_each_step_wherever_it_lives(notebook, body):
    notebook.ok(SET_UP)
    cell = notebook.ok(f"%%ddp --watch loss\nfor _ in range(3): {body}")
    assert notebook.value("nbddp.current_cluster().metrics['loss'].values.tolist()") == [[0, 10], [-1, 9], [-2, 8]]
    assert "image/png" in cell.displays[0] and len(cell.lines) == 2 and cell.text.startswith("Warning (not-wrapped)")
    assert notebook.ok("%ddp whole_step()").displays == []


def test_what_could_not_be_plotted_is_said(notebook):
    notebook.ok(SET_UP)
    cell = notebook.ok("%%ddp --watch lsos,optimizer --watch w\nwhole_step()")
    assert "--watch lsos: there was no variable" in cell.text and "'optimizer' is a SGD" in cell.text
    assert "w: 1" in cell.shown
    assert "no optimizer stepped" in notebook.ok("%%ddp --watch loss\npass").text


def test_a_decentralized_model_is_plotted_once_a_step_however_many_buckets_it_has(notebook):
    notebook.ok("""%%ddp --watch loss
from nbddp.decentralized import DecentralizedDataParallel, optim_fn_adam
model = DecentralizedDataParallel(torch.nn.Linear(2, 2), optim_fn_adam, bucket_size_in_mb=1e-6)
for step in range(3):
    loss = 0 * model(torch.ones(2)).sum() + step
    loss.backward()""")
    assert notebook.gather("len(model.optimizers)") == [2, 2]
    assert notebook.value("nbddp.current_cluster().metrics['loss'].values.tolist()") == [[0, 0], [1, 1], [2, 2]]
