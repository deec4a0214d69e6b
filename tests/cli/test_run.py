import signal
import subprocess

import jupytext
import nbformat
import psutil
import pytest
import torch

from commands import NBDDP, command, write_notebook
from nbddp.cli.main import main
from support import ROOT, has_ended, wait_until

JOBS = f"import os, sys, nbddp; sys.path.append({str(ROOT / 'tests')!r}); import jobs\n"
DIES_ONCE = """
def die():
    if os.environ["RANK"] == "1" and not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), 9)
jobs.make("run", step=jobs.step_that(die, 12))[0].resume(epochs=2)
jobs.make("unbroken")[0].start(epochs=2)
"""


def cells_of(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    return notebook.cells


def test_a_script_gets_its_arguments_and_gives_its_exit_code(tmp_path):
    (tmp_path / "it's $here").mkdir()
    (tmp_path / "it's $here/beside.py").write_text("CODE = 3")
    (tmp_path / "it's $here/train.py").write_text(
        "import sys, beside, torch.distributed as dist\ndist.init_process_group()\n"
        "print(__name__, dist.get_world_size(), sys.argv[1:])\nsys.exit(beside.CODE * (dist.get_rank() == 2))"
    )
    done = command(tmp_path, "run", "it's $here/train.py", "-n", "3", "--device", "cpu", "--", "-n", "{a} 'b'")
    assert done.returncode == 3, done.stderr
    assert """] __main__ 3 ['-n', "{a} 'b'"]""" in done.stdout


@pytest.mark.parametrize("file", ["train.py", "train.ipynb"])
def test_after_a_death_it_starts_again_and_the_job_resumes(tmp_path, file):
    (tmp_path / "train.py").write_text(JOBS + DIES_ONCE)
    write_notebook(tmp_path / "train.ipynb", "%load_ext nbddp\n%ddp_init", "%%ddp\n" + JOBS + DIES_ONCE)
    done = command(tmp_path, "run", file, "--nprocs=2", "--device=cpu", "--max-restarts", "2")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("starting again") == 1
    assert "Rank 1 was killed" in done.stderr and (file.endswith("ipynb") or "%ddp" not in done.stderr)
    assert "Resumed from run/epoch-0001.pt" in done.stderr
    resumed, unbroken = (torch.load(tmp_path / name / "epoch-0002.pt")["model"] for name in ("run", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_a_notebook_is_saved_with_its_outputs_up_to_its_error(tmp_path):
    write_notebook(
        tmp_path / "a.ipynb",
        "%load_ext nbddp\n%ddp_init --nprocs 5 --gpus 0",
        "%%ddp\nprint('of', world_size)\nnbddp.log(loss=1.5)",
        "1 / 0",
        "print('skipped')",
        "%%ddp\nassert rank == 0, 'on purpose'",
        "print('too late')",
        tags={3: ["raises-exception"], 4: ["skip-execution"]},
    )
    before = (tmp_path / "a.ipynb").read_bytes()
    done = command(tmp_path, "run", "a.ipynb", "-n", "2", "--device", "cpu", "-o", "b.ipynb", "--max-restarts", "1")
    assert done.returncode == 1
    assert "of 2" in done.stdout
    assert "cell 5 failed with RankError" in done.stderr
    assert "starting again" not in done.stderr
    cells = cells_of(tmp_path / "b.ipynb")
    assert [cell.execution_count for cell in cells] == [1, 2, 3, None, 4, None]
    assert "of 2" in "".join(output.get("text", "") for output in cells[1].outputs)
    assert any("image/png" in output.get("data", {}) for output in cells[1].outputs)
    assert "on purpose" in cells[4].outputs[-1].evalue
    assert (tmp_path / "a.ipynb").read_bytes() == before


def test_a_background_run_is_waited_for(tmp_path):
    cell = "%%ddp --background\nimport time; time.sleep(1); raise ValueError('late')"
    write_notebook(tmp_path / "a.ipynb", "%load_ext nbddp\n%ddp_init -n 1 --device cpu", cell)
    done = command(tmp_path, "run", "a.ipynb")
    assert done.returncode == 1
    assert "ValueError: late" in done.stderr


def test_a_kernel_that_dies_fails_the_run(tmp_path):
    write_notebook(tmp_path / "a.ipynb", "import os; os._exit(0)")
    assert command(tmp_path, "run", "a.ipynb").returncode == 1
    assert cells_of(tmp_path / "a.ipynb")[0].outputs[-1].ename == "KernelDiedError"


@pytest.mark.parametrize(("file", "number"), [("train.py", signal.SIGTERM), ("train.ipynb", signal.SIGINT)])
def test_a_signal_saves_the_job_and_leaves_no_process(tmp_path, file, number):
    code = JOBS + "jobs.make('run')[0].resume(epochs=10_000)"
    (tmp_path / "train.py").write_text(code)
    write_notebook(tmp_path / "train.ipynb", "%load_ext nbddp\n%ddp_init", "%%ddp\n" + code)
    arguments = [*NBDDP, "run", file, "-n", "2", "--device", "cpu", "--max-restarts", "1"]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("epoch 1/10000: loss" in line for line in process.stdout)
            started = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(number)
            assert "and saved run/epoch-" in process.stdout.read()
            assert process.wait() == 128 + number
        finally:
            process.kill()
    assert len(list(tmp_path.glob("run/*-step-*.pt"))) == 1
    wait_until(lambda: all(map(has_ended, started)), what="the end of its processes")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run missing.py", "no file missing.py"),
        ("run a.ipynb -n 0", "from 1 up"),
        ("run a.ipynb -n 2", "a.ipynb has none"),
        ("run a.ipynb --max-restarts -1", "from 0 up"),
        ("run a.ipynb --max_restarts=-1", "from 0 up"),
        ("run a.ipynb --keep mine", "takes no --keep"),
        ("run a.ipynb -o nowhere/b.ipynb", "a folder that exists"),
        ("export a.ipynb -o a.ipynb", "Try -o a.py"),
    ],
)
def test_bad_arguments_say_why(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    write_notebook(tmp_path / "a.ipynb", "1")
    assert main(arguments.split()) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("name", ["run", "check"])
def test_a_commands_help_explains_the_clusters_options_and_lists_none_that_it_refuses(capsys, name):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "--threads T CPU threads for each rank" in shown and "--keep" not in shown and "--idle" not in shown


@pytest.mark.parametrize("name", ["mine.py", "notes.txt"])
def test_a_notebook_is_not_saved_over_another_kind_of_file(tmp_path, capsys, name):
    write_notebook(tmp_path / "a.ipynb", "1")
    (tmp_path / name).write_text("precious = 1")
    assert main(["run", str(tmp_path / "a.ipynb"), "-o", str(tmp_path / name)]) == 2
    assert (tmp_path / name).read_text() == "precious = 1" and ".ipynb" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["py:percent", "py:light", "py:nomarker", "py:hydrogen", "md", "md:myst"])
def test_a_jupytext_file_is_refused_by_name(tmp_path, capsys, form):
    write_notebook(tmp_path / "source.ipynb", "%load_ext nbddp\n%ddp_init -n 1 --device cpu", "%ddp open('ran', 'w')")
    jupytext.write(jupytext.read(tmp_path / "source.ipynb"), text := tmp_path / f"my run.{form[:2]}", fmt=form)
    assert main(["run", str(text)]) == 2
    advice = capsys.readouterr().err.splitlines()[-1]
    assert advice.startswith("jupytext --to")
    if form == "py:percent":
        subprocess.run(advice, shell=True, check=True, capture_output=True)
        assert (tmp_path / "ran").exists()


def test_a_script_is_alone_once_it_has_destroyed_its_group(tmp_path):
    source = "# %%\n# In a notebook:\n# %ddp %run a.py\nimport torch.distributed as d\nd.destroy_process_group()\nprint(d.is_initialized())"
    (tmp_path / "a.py").write_text(source)
    assert command(tmp_path, "run", "a.py", "-n", "2", "--device", "cpu").stdout == "[0-1] False\n"
