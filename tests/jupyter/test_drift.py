"""The notebook and the ranks do not drift apart in silence. Each piece of advice is followed as it is given."""

import os

import pytest


def edit(path, text):
    later = path.stat().st_mtime + 2
    path.write_text(text)
    os.utime(path, (later, later))


def advised(text):
    return text.rpartition(":\n")[2]


@pytest.fixture
def home(notebook):
    yield notebook
    notebook.ok(f"%ddp --also-local %cd -q {notebook.folder}")


@pytest.mark.parametrize("name", ["project", "my project", "costs $HOME {x}"])
def test_a_later_cd_gets_the_line_to_type_and_so_does_what_it_explains(home, name):
    (folder := home.folder / name).mkdir()
    (folder / f"mine{len(name)}.py").write_text("")
    (folder / "data.txt").write_text("1 2")
    (folder / "out").mkdir()
    line = advised(home.ok(f"import os; os.chdir({name!r})").text).strip()
    assert name != "project" or line == f"%ddp %cd {folder}"
    failing = [
        f"import mine{len(name)}",
        "open('data.txt')",
        "__import__('numpy').loadtxt('data.txt')",
        "open('out/a', 'a')",
    ]
    for code in [*failing, f"%run mine{len(name)}.py"]:
        assert advised(home.run(f"%ddp {code}").traceback) == line
    assert "%cd" not in home.run("%ddp import nowhere").traceback + home.run("%ddp open('nowhere')").traceback
    home.ok(line)
    home.ok("%%ddp\n" + "\n".join(failing))


def test_a_cd_on_both_sides_gets_no_line(home):
    assert home.ok("%%ddp --also-local\n%cd -q ..").text == ""


def test_a_later_import_path_is_named(notebook):
    (notebook.folder / "lib").mkdir()
    (notebook.folder / "lib/far.py").write_text("")
    notebook.ok("import sys; sys.path.append('lib')")
    notebook.ok(advised(notebook.run("%ddp import far").traceback))
    notebook.ok("%ddp import far")


def test_a_later_variable_gets_the_line_to_type_and_a_secret_is_not_shown(notebook):
    said = notebook.ok("%env DATA_ROOT=/some/where").text
    assert advised(said) == "%ddp %env DATA_ROOT=/some/where\n"
    notebook.ok(advised(said))
    said = notebook.ok("import os; os.environ['TOKEN'] = 'hush'[::-1]").text
    failure = notebook.run("%ddp import os; os.environ['TOKEN']").traceback
    assert "hsuh" not in said + failure and advised(said).strip() == advised(failure)
    notebook.ok(advised(said))
    assert notebook.gather("os.environ['DATA_ROOT'], os.environ['TOKEN']") == [("/some/where", "hsuh")] * 2


def test_the_notebooks_autoreload_holds_on_the_ranks(kernel):
    (helper := kernel.folder / "helper.py").write_text("def f(): return 1")
    kernel.ok("%ddp_init -n 2 --device cpu\n%ddp from helper import f")
    kernel.ok("%load_ext autoreload\n%autoreload 2")
    for number in (2, 3):  # the first edit comes before the ranks have heard of autoreload
        edit(helper, f"def f(): return {number}")
        assert kernel.gather("f()") == [number] * 2
    kernel.ok("%autoreload 0")
    edit(helper, "def f(): return 4")
    assert "Warning (stale-module)" in kernel.ok("%ddp assert f() == 3").text
    kernel.ok("%autoreload 2\n%ddp_restart\n%ddp import helper")
    edit(helper, "def f(): return 5")
    assert kernel.gather("helper.f()") == [5, 5]
