import pytest

from training import DEFINITIONS


def test_functions_classes_and_frames_from_cells_go_both_ways(notebook):
    notebook.ok(
        """
import dataclasses, pandas
offset, device = 100, "the notebook's"
@dataclasses.dataclass
class Point:
    x: int
    def shifted(self): return self.x + offset + rank
point, where, frame = Point(1), lambda: str(device), pandas.DataFrame({"a": [1.0, 2.0]})
%ddp_push point where frame
%ddp frame.loc[0, "a"] = 5.0; made = Point(2); torch.save(made, f"point{rank}.pt")
"""
    )
    assert notebook.gather("point.shifted(), where()") == [(101, "cpu"), (102, "cpu")]
    notebook.ok("offset = 200\n%ddp_push point\n%ddp_pull made frame\nframe.loc[1, 'a'] = 6.0")
    assert notebook.gather("point.shifted()") == [201, 202]
    assert notebook.value("made == Point(2), frame.a.tolist()") == (True, [5, 6])


def test_every_dtype(notebook):
    notebook.ok(
        """
import torch
dtypes = {d for d in vars(torch).values() if isinstance(d, torch.dtype) and not str(d).startswith("torch.q")}
sent = [torch.arange(32, dtype=torch.uint8).view(dtype) for dtype in dtypes if dtype != torch.bool]
tensors = [*sent, torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)]
%ddp_push tensors
%ddp_pull tensors --rank 1
assert len(sent) > 20 and tensors.pop().dequantize().tolist() == [1, 1]
assert all(a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(sent, tensors))
"""
    )


def test_a_sharded_model_arrives_whole_and_works(notebook):
    notebook.ok(f"%%ddp\n{DEFINITIONS}build('fsdp2'); train(2); flat = weights(); state = model.state_dict()")
    notebook.ok(
        "%%ddp\nwith torch.no_grad(): expected = model.eval()(torch.ones(2, 8))\nmodel.reshard(); model.train();"
    )
    notebook.ok(
        """
%ddp_pull model state flat expected --rank 1
import torch
assert type(model).__name__ == "Net" and type(model.first) is torch.nn.Linear
assert torch.equal(torch.cat([p.flatten() for p in model.parameters()]), flat)
torch.testing.assert_close(state, model.state_dict())
torch.testing.assert_close(model.eval()(torch.ones(2, 8)), expected)
%ddp train(3)
"""
    )


@pytest.mark.parametrize(
    ("value", "as_list"),
    [
        ("list(range(5))", "data"),
        ("torch.arange(5)", "data.tolist() if data.untyped_storage().nbytes() < 40 else None"),
        ("pandas.DataFrame({'a': range(5)}, index=list('edcba'))", "data.a.tolist()"),
        ("torch.zeros(5, 2), torch.arange(5)", "data[1].tolist()"),
        ("{'x': torch.arange(5).numpy()}", "data['x'].tolist()"),
        ("torch.utils.data.TensorDataset(torch.arange(5))", "[x.item() for x, in data]"),
    ],
)
def test_scatter_splits_by_rank(notebook, value, as_list):
    notebook.ok(f"import pandas, torch; data = {value}\n%ddp_push --scatter data")
    assert notebook.gather(as_list) == [[0, 1, 2], [3, 4]]


def test_scatter_refuses_what_cannot_be_split(notebook):
    assert "n is a int" in notebook.run("n = 5\n%ddp_push --scatter n").traceback


def test_a_large_transfer_shows_progress(notebook):
    notebook.ok(
        "import time\nclass Slow:\n    def __reduce__(self): return time.sleep, (0.6,)\nbig = bytearray(60_000_000), Slow()"
    )
    cell = notebook.ok("%ddp_push big")
    assert any("Sending 60 MB to ranks 0-1 (" in str(message["content"]) for message in cell.messages)
    assert cell.shown == ""


def test_a_class_that_both_sides_have_defined_alike_is_one_class(notebook):
    notebook.ok(
        """%%ddp --also-local
import dataclasses, enum, torch
class Mode(enum.Enum):
    FAST = 1
@dataclasses.dataclass
class Config:
    mode: Mode = Mode.FAST
class Tiny(torch.nn.Module):
    def forward(self, x): return [x for _ in "ab"]
"""
    )
    same = "config == Config() and config.mode is Mode.FAST and type(tiny) is Tiny"
    notebook.ok("config, tiny = Config(), Tiny()\n%ddp_push config tiny\n%ddp_pull config tiny --rank 1")
    assert (notebook.gather(same), notebook.value(same)) == ([True, True], True)
    notebook.ok("class Tiny(torch.nn.Module):\n    def forward(self, x): return 7\ntiny = Tiny()\n%ddp_push tiny")
    assert notebook.gather("tiny(0)") == [7, 7]


def test_a_class_from_the_ranks_can_be_saved_here_and_pushed_back(notebook):
    notebook.ok("%%ddp\nclass Theirs(torch.nn.Module):\n    def forward(self): return rank\ntheirs = Theirs()")
    notebook.ok("%ddp_pull theirs\nimport torch; torch.save(theirs, 'theirs.pt')\n%ddp_push theirs")
    assert notebook.gather("isinstance(theirs, Theirs), theirs()") == [(True, 0), (True, 1)]


def test_a_function_refreshes_constants_but_never_what_the_ranks_may_have_changed(notebook):
    notebook.ok("limit, seen = 1, []\ndef look(): return limit, seen\n%ddp_push look limit\n%ddp seen.append(rank)")
    notebook.ok("limit = 2\n%ddp_push look")
    assert notebook.gather("look()") == [(2, [0]), (2, [1])]


def test_a_pull_takes_an_expression_and_another_name(notebook):
    notebook.ok("%ddp rows = {'a #--all': [rank, 5, 7]}; wrapped = nbddp.parallelize(torch.nn.Linear(1, 1))")
    notebook.ok(
        "rows, last = 'mine', 1\n%ddp_pull rows as theirs\n%ddp_pull rows['a #--all'][:2] as head --all  # it's both"
    )
    notebook.ok(
        "%ddp_pull --rank $last (rank, -rank) as pair, world_size, [wrapped][0] as net\nsize = %ddp_pull len(rows)"
    )
    assert notebook.value("rows, theirs, head") == ("mine", {"a #--all": [0, 5, 7]}, [[0, 5], [1, 5]])
    assert notebook.value("pair, world_size, type(net).__name__, size") == ((1, -1), 2, "Linear", 1)
    assert notebook.ok("%ddp_pull rank + 1 --all").shown == "[1, 2]"
    assert "KeyError: 'b'" in notebook.run("%ddp_pull rows['b'] as b").traceback
    assert "did you mean --all" in notebook.run("%ddp_pull rows --al").traceback
    for line in ("rows as", "rows[ as b", "rows as b.c"):
        assert "Try: %ddp_pull" in notebook.run(f"%ddp_pull {line}").traceback
