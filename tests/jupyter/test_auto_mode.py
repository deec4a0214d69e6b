import pytest

from nbddp.jupyter import segments
from nbddp.rank.shell.habits import NOTEBOOK_MAGICS
from support import READS_SHELL_ASSIGNMENTS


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
        ("%ddp_auto", ["Plain cells run on the ranks; %%local keeps one here."]),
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


@pytest.mark.parametrize(
    "first", ["%load_ext nbddp", "%reload_ext nbddp", "%ddp_init -n 2 --device cpu", "%%local\n%load_ext nbddp"]
)
def test_a_second_run_all_uses_the_edited_values(notebook, first):
    for scale in (2, 10):
        said = notebook.ok(f"{first}\nbase = {scale}" if "local" in first else f"base = {scale}\n{first}").text
        assert ("Auto mode is off again" in said) == (scale == 10)
        for cell in ("scale = base", "%ddp_push scale", "%ddp_auto on"):
            notebook.ok(cell)
        assert notebook.ok("print(scale)").lines == [f"[0-1] {scale}"]
    notebook.ok("%ddp_auto off")


@pytest.mark.parametrize(
    ("cell", "rows"),
    [
        ("!echo a >> rows", ["a"]),
        ("word = 'b'\n!sleep 0.2; \\\n  echo {word} >> rows\nassert open('rows').read() == 'b\\n'", ["b"]),
        ("%%bash\necho c >> rows", ["c"]),
        ("%%time\n!echo d$WORLD_SIZE $(printenv | grep -c ^RAN[K]=) >> rows", ["d2", "0"]),
        ("%time !echo a >> rows", ["a"]),
        ("!echo a >> rows; false\nassert _exit_code == 1", ["a"]),
        ("%%bash\nfor rank in c; do echo $rank >> rows; done", ["c"]),
        ("!echo {rank} >> rows", ["0", "1"]),
        ("!echo $LOCAL_RANK >> rows", ["0", "1"]),
        ("if True:\n    !echo e >> rows", ["e", "e"]),
        ("%%ddp\n!echo f >> rows", ["f", "f"]),
    ],
)
def test_a_shell_command_runs_once_unless_it_differs_by_rank(auto, cell, rows):
    (auto.folder / "rows").unlink(missing_ok=True)
    said = auto.ok(cell).text
    assert sorted((auto.folder / "rows").read_text().split()) == sorted(rows)
    assert ("run once, on rank 0" in said) == (rows[0][0] in "abcd")
    assert auto.gather("__import__('os').environ['RANK']") == ["0", "1"]


@pytest.mark.skipif(not READS_SHELL_ASSIGNMENTS, reason="this IPython cannot read `a = !b`")
def test_every_rank_gets_the_output_of_a_command_that_ran_once(auto):
    auto.ok("lines = !echo x >> counted; cat counted")
    assert auto.gather("list(lines)") == [["x"], ["x"]]


def test_the_ways_of_a_plain_notebook_hold(auto):
    auto.ok("rank + 20")
    assert auto.ok("_ + 1").lines == ["[0] 21", "[1] 22"]
    assert "rank + 20\n_ + 1" in auto.ok("%history -l 2").text
    (auto.folder / "deeper").mkdir()
    try:
        assert "still work in" not in auto.ok("%cd deeper").text
        auto.ok("%%writefile here.py\nloaded = 5")
        assert (auto.folder / "deeper/here.py").exists() and auto.ok("import here").text == ""
        auto.ok("%%ddp\n%cd ..\nname = 'named'")
        auto.ok("%%writefile {name}.txt\ntext")
        auto.ok("assert open('named.txt').read() == 'text\\n'\n%cd deeper")
        (payload,) = auto.reply(auto.client.execute("%load here.py"))["payload"]
        assert payload["text"] == "# %load here.py\nloaded = 5\n" and payload["replace"]
    finally:
        auto.ok(f"%cd {auto.folder}")


def test_a_timed_or_captured_cell_may_hold_lines_for_the_notebook(auto):
    cell = auto.ok("%%time\n%pip --version\nmade = where\n%ddp_pull made")
    assert [line[:4] for line in cell.lines if "pip " in line] == ["pip "] and cell.text.count("Wall time") == 1
    assert auto.ok("%%capture\n!pip --version\nprint(made)").text == ""
    auto.ok("%%capture heard\n!echo hi")
    auto.ok("%%bash --out said\necho ho")
    auto.ok("assert 'hi' in heard.stdout and said == 'ho\\n'")
    assert "line 3\n    1 / 0" in auto.run("%%time\n%ddp_status\n1 / 0").traceback


@pytest.mark.parametrize(
    ("cell", "places"),
    [
        ("text = '''\n%ddp_pull x\n!ls\n'''\n%ddp_pull text", "RN"),
        ('text = f"""{1}\n%pip install x\n"""', "R"),
        ("same = (1\n!= 2)\n!ls", "RH"),
        ("rest = 5 \\\n%ddp_size\n", "R"),
        ("if a:\n    !echo don't\n%pip list\nb = 1", "RNR"),
        ("# it's\n%ddp_status\n# the end", "N"),
        ("%%html\n%ddp_pull x", "R"),
        ("%%time\ntext = '''\n%pip\n'''", "R"),
        ("value = %ddp_pull a.b\n%load_ext autoreload\n%debug f()", "NR"),
        ("pip install x", "N"),
        ("mkdir -p a/b", "H"),
        ("cp = 1\nrm (2)", "R"),
    ],
)
def test_cells_are_split_by_their_statements(cell, places):
    assert "".join(part.place.name[0] for part in segments.split(cell)) == places


def test_a_magic_that_reaches_a_rank_says_where_it_belongs(auto):
    names = auto.ok(
        "%%local\nm = get_ipython().magics_manager.registry['DDPMagics'].magics\nprint(*m['line'], *m['cell'])"
    )
    assert set(names.text.split()) == set(NOTEBOOK_MAGICS)
    for cell in ("%%ddp\n%ddp_pull where", "if True:\n    %ddp_pull where", "%%ddp\n%load_ext nbddp\n%ddp_init"):
        assert "belongs in the notebook" in auto.run(cell).traceback
    auto.ok("%%local\nif True:\n    %ddp_pull rank")
