"""Set-up lines in a real bash, and the interpreter that they leave the ranks with."""

import subprocess
import sys

import pytest

from nbddp.launch.remote import preamble
from support import make_environment

ONLY_IN_A_TERMINAL = "case $- in *i*) ;; *) return ;; esac\n"
CONDA = 'conda() { export CONDA_PREFIX=~/"$2" CONDA_DEFAULT_ENV=$2 PATH=~/"$2"/bin:$PATH; }\n'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("my home")
    for name in ("x", "venv", "base"):
        make_environment(home / name)
    (home / "no-python").mkdir()
    (home / "anaconda").mkdir()
    (home / "anaconda/conda").write_text(f"#!/bin/sh\n[ $1 = shell.bash ] || exit 1\ncat <<'END'\n{CONDA}END\n")
    (home / "anaconda/conda").chmod(0o755)
    (home / "anaconda/activate").write_text(CONDA + 'conda activate "${1-base}"\n')
    (home / "prepare.sh").write_text("conda activate x\n")
    return home


def chosen(home, setup, files, python=None, then="", **env):
    for name in (".bashrc", ".bash_profile"):
        (home / name).write_text(files.get(name, ""))
    script = "\n".join([*preamble.lines(setup, python), f"echo {preamble.PYTHON}{then}"])
    env = {"HOME": str(home), "PATH": "/usr/bin:/bin"} | env
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True, start_new_session=True)
    return done.stdout.strip().replace(str(home), "~") or done.stderr


@pytest.mark.parametrize(
    ("setup", "files", "python"),
    [
        (["conda activate x"], {".bashrc": ONLY_IN_A_TERMINAL + CONDA}, "~/x/bin/python"),
        (["conda activate x"], {".bash_profile": "echo Welcome\n" + CONDA}, "~/x/bin/python"),
        (["source ~/prepare.sh"], {".bashrc": CONDA}, "~/x/bin/python"),
        (
            ["module load anaconda && conda activate x"],
            {".bash_profile": 'module() { PATH=~/"$2":$PATH; }'},
            "~/x/bin/python",
        ),
        (["source ~/venv/bin/activate"], {}, "~/venv/bin/python"),
        (["conda activate x", ". ~/venv/bin/activate"], {".bashrc": CONDA}, "~/venv/bin/python"),
        (["source ~/.bashrc"], {".bashrc": CONDA + "conda activate base"}, sys.executable),
        (["conda activate base"], {".bashrc": CONDA}, "~/base/bin/python"),
        (["source ~/anaconda/activate"], {}, "~/base/bin/python"),
        (["set -eu", "conda activate x"], {".bashrc": CONDA}, "~/x/bin/python"),
        (
            ["if command -v mamba >/dev/null; then mamba activate base; else conda activate x; fi"],
            {".bashrc": CONDA},
            "~/x/bin/python",
        ),
        (["type conda &>/dev/null && conda activate x"], {".bashrc": CONDA}, "~/x/bin/python"),
        (["type module || source ~/venv/bin/activate"], {}, "~/venv/bin/python"),
        (["conda activate no-python"], {".bashrc": CONDA}, sys.executable),
        (["module load cuda"], {".bashrc": "module() { :; }\nexport CONDA_PREFIX=~/base"}, sys.executable),
    ],
)
def test_an_environment_that_is_activated_gives_its_python(home, setup, files, python):
    assert chosen(home, setup, files) == python


def test_an_environment_that_the_notebook_inherited_counts_only_if_it_is_activated(home):
    inherited = {"CONDA_PREFIX": str(home / "x"), "VIRTUAL_ENV": str(home / "venv")}
    assert chosen(home, ["true"], {}, **inherited) == sys.executable
    assert chosen(home, ["conda activate x"], {".bashrc": CONDA}, **inherited) == "~/x/bin/python"
    assert chosen(home, ["source ~/anaconda/activate x"], {}, **inherited) == "~/x/bin/python"
    assert chosen(home, ["source ~/venv/bin/activate"], {}, **inherited) == "~/venv/bin/python"


def test_a_named_python_wins(home):
    assert chosen(home, ["source ~/venv/bin/activate"], {}, python="~/base/bin/python") == "~/base/bin/python"


def test_a_terminals_variables_are_added_and_replace_none(home):
    files = {".bashrc": "module() { :; }\nexport OWN=theirs MODULEPATH='/a b' PATH=/theirs:$PATH"}
    assert (
        chosen(home, ["module load x"], files, "p", ' $OWN "$MODULEPATH" ${PATH%%:*}', OWN="ours")
        == "p ours /a b /usr/bin"
    )


def test_the_shells_own_variables_are_as_in_any_script(home):
    line = "[[ ab =~ (b) ]]; : last; found=$_; false; found=$found$?${BASH_REMATCH[1]}"
    assert chosen(home, [line], {}, "p", " $found") == "p last1b"


def test_a_command_that_no_shell_has_fails_its_line(home):
    assert "spack: command not found\nnbddp: this set-up line failed: spack load x" in chosen(
        home, ["spack load x"], {}
    )
