import pytest

from support import READS_SHELL_ASSIGNMENTS, plain

BARS = {
    "tqdm": "from tqdm import tqdm as bar",
    "auto": "from tqdm.auto import tqdm as bar",
    "rich": "from rich.progress import track as bar",
}


@pytest.mark.parametrize("kind", BARS)
def test_progress_bars_are_live_and_by_rank(notebook, kind):
    cell = notebook.start(
        f"%%ddp\nimport os, time\n{BARS[kind]}\nfor i in bar(range(4)):\n    time.sleep(0.15)\n"
        f"    while i == 1 + rank and not os.path.exists('{kind}'): time.sleep(0.01)"
    )

    def bars_show():
        lines = cell.shown.splitlines()
        return len(lines) == 2 and "[0]" in lines[0] and "25%" in lines[0] and "[1]" in lines[1] and "50%" in lines[1]

    notebook.until(bars_show)
    (notebook.folder / kind).touch()
    lines = plain(notebook.finish(cell).text).splitlines()
    assert 1 <= len(lines) <= 2 and all("100%" in line for line in lines)


def test_another_widget_says_that_it_cannot_be_shown(notebook):
    assert (
        "[0-1] A widget made on a rank cannot be shown"
        in notebook.ok("%ddp import ipywidgets; ipywidgets.IntSlider()").text
    )


def test_update_display_acts_on_its_own_ranks_output(notebook):
    cell = notebook.ok("%%ddp\nhandle = display('old', display_id='same id')\nif rank: handle.update('new')")
    assert sorted(cell.shown.splitlines()) == ["'new'", "'old'"]
    notebook.ok("%%ddp --ranks 0\nhandle.update('later')")


@pytest.mark.parametrize("wait", [False, True])
def test_clear_output_acts_on_its_own_ranks_output(notebook, wait):
    cell = notebook.start(
        f"""%%ddp
import os, time
from IPython.display import HTML, clear_output
print("both"); nbddp.log(loss=1); display(HTML(f"{{rank}}"))
while not os.path.exists("clear{wait}"): time.sleep(0.01)
for i in range(1000 * rank):
    clear_output(wait={wait})
    print("step", i)
"""
    )
    notebook.until(lambda: "[0-1] both" in cell.lines and len(cell.displays) == 3)
    (notebook.folder / f"clear{wait}").touch()
    assert notebook.finish(cell).lines == ["[0] both", "[0]", "[1] step 999"]
    assert [data.get("text/html", "chart") for data in cell.displays if "%ddp_plot" not in str(data)] == ["chart", "0"]


def test_show_hides_the_other_ranks_but_never_their_errors(notebook):
    cell = notebook.run("%%ddp --show 0\nran = True\nprint('hello', rank)\n1 / (1 - rank);")
    assert cell.lines == ["[0] hello 0"] and "rank 1 raised ZeroDivisionError" in cell.traceback
    assert notebook.gather("ran") == [True, True]


def test_ipythons_own_magics_work_on_ranks(notebook):
    (notebook.folder / "sub").mkdir()
    (notebook.folder / "sub/helper.py").write_text("def f(): return 1")
    assert "Wall time" in notebook.ok("%%ddp\n%%time\ntimed = 1").text
    assert notebook.ok("%%ddp\n%%capture caught\nprint('quiet', rank)").text == ""
    ask = "!echo $$COLOUR {rank}" if READS_SHELL_ASSIGNMENTS else "%sx echo $$COLOUR {rank}"
    notebook.ok(f"%%ddp\n%cd -q sub\n%env COLOUR=red\nsaid = {ask}\nimport helper\n%cd -q ..")
    assert notebook.gather("caught.stdout, said[0], helper.f()") == [(f"quiet {r}\n", f"red {r}", 1) for r in range(2)]


def test_autoreload_works_on_ranks(notebook):
    pytest.importorskip("IPython.extensions.autoreload", reason="IPython 7's needs imp, which Python 3.12 lacks")
    (notebook.folder / "reloaded.py").write_text("def f(): return 1")
    notebook.ok("%%ddp\n%load_ext autoreload\n%autoreload 2\nimport reloaded")
    (notebook.folder / "reloaded.py").write_text("def f(): return 22")
    assert notebook.gather("reloaded.f()") == [22, 22]
    notebook.ok("%ddp %autoreload 0")


@pytest.mark.parametrize(
    "showing",
    [
        "display(pandas.DataFrame({'a': [value]}).style.highlight_max())",
        "plt.plot([0, value]); plt.show()",
        "plt.scatter([0, 1], [0, value]); plt.savefig(file := io.StringIO(), format='svg'); plt.close(); display(SVG(file.getvalue()))",
    ],
)
def test_figures_and_styled_tables_that_are_alike_are_shown_once(notebook, showing):
    notebook.ok("%ddp import io, time, pandas, matplotlib.pyplot as plt; from IPython.display import SVG")
    for before, expected in [("value = 1", 1), ("value = 1; time.sleep(2 * rank)", 1), ("value = rank + 1", 2)]:
        displays = notebook.ok(f"%%ddp\n{before}\n{showing}").displays
        assert sum(bool(data.keys() & {"text/html", "image/png", "image/svg+xml"}) for data in displays) == expected
