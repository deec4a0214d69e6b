"""The warnings in a real kernel: the docs' examples, names that have gone stale, and following each one's advice."""

import re

import pytest

import nans
from nbddp.protocol.evidence import CODES
from support import ROOT

PAGE = (ROOT / "docs/warnings.md").read_text()
SET_UP = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0]
EXAMPLES = {
    section.partition("\n")[0]: re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    for section in PAGE.split("\n## ")
    if re.match(r"[a-z]+-[a-z]+\n", section)
}


def codes(cell):
    return re.findall(r"Warning \(([a-z-]+)\)", cell.text)


def follow(kernel, cell):
    """Type the command with which the warning ends."""
    return kernel.ok(re.findall(r": (%ddp.*)", cell.text)[-1])


def write_module(kernel, name, text):
    (kernel.folder / f"{name}.py").write_text(text)
    kernel.ok("%ddp import importlib; importlib.invalidate_caches()")


@pytest.mark.parametrize("code", [code for code in CODES if code not in ("repaired", "suspect-state", "slow-step")])
def test_each_code_has_a_wrong_example_that_gets_it_and_a_right_one_that_does_not(notebook, code):
    if code == "stale-module":
        write_module(notebook, "helpers", "def greet(): print('old')")
        notebook.ok("%ddp import helpers")
        write_module(notebook, "helpers", "def greet(): print('newer')")
    for example, expected in zip(EXAMPLES[code], ([code], []), strict=True):
        notebook.ok("%ddp rank = dist.get_rank()")
        notebook.ok(f"%%ddp\n{SET_UP}")
        assert codes(notebook.ok(example if "%ddp" in example else f"%%ddp\n{example}")) == expected


@pytest.mark.parametrize(
    "use",
    [
        "outer.twice()",
        "from outer import twice; twice()",
        "wrapper()",
        "thing.size()",
        "%time wrapper()",
    ],
)
def test_an_edited_module_is_noticed_however_the_cell_reaches_it(notebook, use):
    write_module(notebook, "inner", "def one(): return 1")
    write_module(
        notebook,
        "outer",
        "import inner\ndef twice(): return 2 * inner.one()\nclass Thing:\n    def size(self): return inner.one()",
    )
    notebook.ok(
        "%%ddp\nimport importlib, inner, outer; importlib.reload(inner)\nthing = outer.Thing()\ndef wrapper(): return outer.twice()"
    )
    write_module(notebook, "inner", "def one(): return 1")  # saved again, unchanged
    assert codes(notebook.ok(f"%%ddp\n{use}")) == []
    write_module(notebook, "inner", "def one(): return 100")
    assert codes(notebook.ok("%ddp other = 'inner'")) == []
    cell = notebook.ok(f"%%ddp\n{use}")
    assert codes(cell) == ["stale-module"] and "uses inner" in cell.text
    assert codes(follow(notebook, cell)) == codes(notebook.ok(f"%%ddp\n{use}")) == []
    assert notebook.gather("wrapper()") == [200, 200]


def test_a_constant_from_an_edited_module_is_noticed(notebook):
    write_module(notebook, "settings", "RATE = 0.1")
    notebook.ok("%ddp from settings import RATE")
    write_module(notebook, "settings", "RATE = 0.25")
    assert codes(notebook.ok("%ddp RATE;")) == ["stale-module"]


def test_an_edited_module_is_named_beside_the_error_that_it_causes(notebook):
    write_module(notebook, "young", "")
    notebook.ok("%ddp import young")
    write_module(notebook, "young", "added = 1")
    cell = notebook.run("%ddp young.added")
    assert cell.error == "RankError" and codes(cell) == ["stale-module"]


@pytest.mark.parametrize(
    ("value", "change"),
    [
        ("{'lr': 0.1, 'layers': [1, 2]}", "value['layers'].append(3)"),
        ("types.SimpleNamespace(lr=0.1)", "value.lr = 0.2"),
        ("types.SimpleNamespace(lr=0.1)", "value.decay = 0.2"),
        ("numpy.ones((5000, 40))", "value /= 255"),
        ("torch.zeros(3000, 3, 9)", "value.add_(1);"),
        ("torch.nn.Linear(2, 2)", "value.reset_parameters()"),
        ("pandas.DataFrame({'a': range(500)})", "value['b'] = 0"),
        ("lambda: 1", "value = lambda: 2"),
    ],
)
def test_a_pushed_value_that_has_changed_is_noticed(notebook, value, change):
    notebook.ok(f"import numpy, pandas, torch, types\nvalue = {value}\n%ddp_push value")
    notebook.ok(f"repr(value); value = {value}" if "Linear" not in value else "value(torch.ones(2));")
    notebook.ok("%%ddp\ndef look(): return value")
    assert codes(notebook.ok("%ddp look();")) == []
    notebook.ok(change)
    assert codes(notebook.ok("%ddp other = 1")) == []
    cell = notebook.ok("%ddp look();")
    assert codes(cell) == ["stale-value"]
    follow(notebook, cell)
    assert codes(notebook.ok("%ddp look();")) == []


def test_a_variable_that_went_along_with_a_function_counts_as_pushed(notebook):
    notebook.ok("factor = 2\ndef scaled(x): return x * factor\n%ddp_push scaled\nfactor = 3")
    follow(notebook, notebook.ok("%ddp scaled(1);"))
    assert notebook.gather("scaled(1)") == [3, 3]


@pytest.mark.parametrize(
    "cells",
    [
        ["%ddp items = items + [2]", "items = [3]"],
        ["%ddp items.append(2)", "%ddp_pull items"],
        ["%%ddp --also-local\nitems.append(2)"],
        ["del items"],
        ["items = [3]", "%%ddp\nitems = [4]\nprint(items)"],
    ],
)
def test_a_value_that_is_not_stale_gets_no_warning(notebook, cells):
    for cell in ["items = [1]\n%ddp_push items", *cells, "%ddp len(items);"]:
        assert codes(notebook.ok(cell)) == []


@pytest.mark.parametrize(
    "mistake", ["for rank in range(world_size): pass", "world_size = 'big'", "rank = torch.ones(3)"]
)
def test_a_shadowed_name_is_told_until_it_is_put_back(notebook, mistake):
    assert codes(notebook.ok(f"%ddp {mistake}")) == ["shadowed-name"]
    assert codes(notebook.ok("%ddp other = 1")) == []
    cell = notebook.ok("%ddp rank, world_size;")
    assert codes(cell) == ["shadowed-name"] and codes(follow(notebook, cell)) == []
    assert notebook.gather("rank, world_size") == [(0, 2), (1, 2)]


def test_a_warning_comes_while_the_cell_runs_once_and_outlasts_cleared_and_scrolled_output(notebook):
    notebook.ok(f"%%ddp\n{SET_UP}")
    loop = "for _ in range(2): epoch(model.module, optimizer)\nwhile not os.path.exists('seen'): time.sleep(0.01)"
    cell = notebook.start(f"%%ddp\nimport os, time, IPython\n{loop}\nIPython.display.clear_output()")
    notebook.until(lambda: codes(cell))
    (notebook.folder / "seen").touch()
    assert codes(notebook.finish(cell)) == ["replicas-differ"]

    cell = notebook.ok("%%ddp --background\nepoch(model, optimizer); time.sleep(0.3)\nfor n in range(300): print(n)")
    notebook.ok("%ddp_wait")
    notebook.until(lambda: "299" in cell.shown)
    assert cell.shown.count("Warning (replicas-differ)") == 1


def test_ignoring_applies_in_place(notebook):
    wrong = "%%ddp\ntorch.save(1, 'one.pt')\nepoch(model, optimizer, DataLoader(data, 8))"
    notebook.ok(f"%%ddp\n{SET_UP}")
    for option, expected in [
        ("--ignore same-data", ["same-file"]),
        ("--ignore Same_Data, same-file", []),
        ("--ignore=all", []),
        ("", ["same-data", "same-file"]),
    ]:
        notebook.ok(f"%ddp_init --nprocs 2 --device cpu {option}")
        assert sorted(codes(notebook.ok(wrong))) == expected
    assert "Did you mean same-data?" in notebook.run("%ddp_init --ignore same-date").traceback


def test_after_stop_on_nan_the_batch_and_the_debugger_are_at_the_place(notebook):
    notebook.ok(f"%%ddp\n{nans.DEFINITIONS}")
    failed = notebook.run("%ddp --stop-on-nan build('ddp'); train(3, ('log', 1), (1, 2))")
    assert failed.error == "RankError" and "Traceback" not in failed.traceback and codes(failed) == []
    notebook.ok(re.search(r"%ddp_pull nan_batch --rank 1", failed.traceback)[0])
    assert notebook.value("tuple(nan_batch.shape)") == (5, 6)
    debugging = notebook.start("%ddp_debug")
    notebook.answer("p rank, self.number, bool(h.isfinite().all())")
    notebook.answer("q")
    assert "(1, 1, True)" in notebook.finish(debugging).text
