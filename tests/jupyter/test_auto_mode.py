import pytest


@pytest.fixture
def auto(notebook):
    notebook.ok("where = 'notebook'\n%ddp where = 'ranks'\n%ddp_auto on")
    yield notebook
    notebook.ok("%ddp_auto off")
    assert notebook.ok("print(where)").lines == ["notebook"]


@pytest.mark.parametrize(
    ("cell", "lines"),
    [
        ("print(where)", ["[0-1] ranks"]),
        ("\n# a comment\n%time pass\nwhere", ["[0-1] 'ranks'"]),
        ("%%capture\nprint('hidden')", []),
        ("%%ddp --ranks 1\nprint(where)", ["[1] ranks"]),
        ("%%local\nprint(where)", ["notebook"]),
        ("%%local  # here\n%%time\nprint(where)", ["notebook"]),
        ("# a comment\n%%local\nprint(where)", ["notebook"]),
        ("%%writefile once.txt\ntext", ["Writing once.txt"]),
        ("%%local\n%time print(where)", ["notebook"]),
        ("%load_ext nbddp\n%ddp_auto", ["Plain cells run on the ranks; %%local keeps one here."]),
    ],
)
def test_where_each_kind_of_cell_runs(auto, cell, lines):
    noise = ("CPU times", "Wall time", "already loaded", "%reload_ext")
    assert [line for line in auto.ok(cell).lines if not any(word in line for word in noise)] == lines


def test_our_magics_stay_local_in_the_middle_of_a_cell(auto):
    auto.ok("made = rank + 5\n%ddp_pull made --all\nmade = None")
    assert auto.ok("%%local\nprint(made)").lines == ["[5, 6]"]


def test_errors_fail_the_cell_with_the_editors_line_numbers(auto):
    assert "line 3\n    1 / 0" in auto.run("x = 1\n%ddp_status\n1 / 0").traceback
    assert auto.run("%%local\n1 / 0").error == "ZeroDivisionError"


@pytest.mark.parametrize("flags", [{"silent": True}, {"store_history": False}], ids=["JupyterLab", "VS Code"])
def test_a_front_ends_hidden_requests_stay_local(auto, flags):
    auto.reply(auto.client.execute("hidden = where", **flags))
    assert auto.ok("%%local\nprint(hidden)\ndel hidden").lines == ["notebook"]


@pytest.mark.parametrize("mode", ["on", "off"])
@pytest.mark.parametrize(
    "above", ["#@title Train\n", '# @title It\'s { display-mode: "form" }\n#@markdown 100%\n\n', "# %%\n  # more\n"]
)
def test_comments_may_stand_above_the_magic_and_lines_keep_their_numbers(notebook, mode, above):
    notebook.ok(f"%ddp_auto {mode}")
    try:
        assert notebook.ok(f"{above}%%ddp --ranks 1\nprint(rank)").lines == ["[1] 1"]
        assert notebook.ok(f"{above}%%ddp\n%%capture\nprint(rank)").lines == []
        line = above.count("\n") + 3
        assert f"line {line}\n    1 / 0" in notebook.run(f"{above}%%ddp\n\n1 / 0").traceback
    finally:
        notebook.ok("%ddp_auto off")


def test_also_local_defines_things_on_both_sides(notebook):
    notebook.ok("%%ddp --also-local\nimport inspect\ndef double(x): return 2 * x")
    assert (notebook.value("double(2)"), notebook.gather("double(rank)")) == (4, [0, 2])
    assert notebook.value("inspect.getsource(double)") == "def double(x): return 2 * x\n"
