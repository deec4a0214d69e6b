import json
import subprocess
import sys

import nbformat
import pytest
import torch

from commands import command, write_notebook
from nbddp.cli.main import main
from support import READS_SHELL_ASSIGNMENTS, ROOT, torchrun


def test_the_exported_quick_start_gives_the_notebooks_weights(tmp_path):
    quick_start = nbformat.read(ROOT / "notebooks/01-quick-start.ipynb", 4)
    quick_start.cells[1].source += " --device cpu --threads 1"
    for cell in quick_start.cells:  # two epochs show any difference
        cell.source = cell.source.replace("range(25)", "range(2)").replace("25 * 23", "2 * 23").replace("0.95", "0.5")
    quick_start.cells.append(nbformat.v4.new_code_cell("torch.save(model.state_dict(), 'weights.pt')"))
    nbformat.write(quick_start, tmp_path / "a.ipynb")
    in_notebook = command(tmp_path, "run", "a.ipynb")
    assert in_notebook.returncode == 0, in_notebook.stderr
    expected = torch.load((tmp_path / "weights.pt").rename(tmp_path / "expected.pt"))

    exported = command(tmp_path, "export", "a.ipynb", "-o", "train.py")
    assert 'left out `loss = nbddp.current_cluster().metrics["loss"]`' in exported.stderr
    (accuracy,) = [line for line in torchrun("train.py", 4, tmp_path).splitlines() if "accuracy" in line]
    assert accuracy in in_notebook.stdout
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), expected, rtol=0, atol=0)


def test_an_awkward_notebook_gives_the_same_as_a_script(tmp_path):
    write_notebook(
        tmp_path / "a.ipynb",
        "%env GREETING=hello\n%load_ext nbddp\n%matplotlib inline\nimport json, os, torch",
        "%ddp_init -n 2 --device cpu  # two",
        "lr = 0.25\nlast = 1\nx = 'the notebook'\nrows = [1, 2, 3]\ndef scaled(n): return n * lr + rank\n%ddp_push lr scaled",
        "%ddp_push rows --scatter\nlr = 100\nrows.append(4)",
        "\n%%ddp --also-local --name $x\nfrom __future__ import annotations\ndef twice(n: Unknown): return 2 * n",
        "%%ddp\nimport os\ndist.init_process_group('gloo')\ntorch.manual_seed(rank); x = text = None",
        "torch.manual_seed(7); torch.rand(3);",
        '%%ddp --ranks $last\ntext = """é\n  two \u2028\n"""\nx = f"""{rank}\n"""\n# the end',
        "%ddp_auto on",
        "own = rank\nrank, dist, notebook = 8, 0.5, None",
        "%%time\nfor _ in range(2):\n    %who\n    draw = torch.rand(1).item()\ndisplay(draw)",
        "%%local\nx += '!'",
        "%ddp --ranks 0 rows = rows * 2\nresult = [own, lr, scaled(4), twice(2), rows, x, text, draw, os.environ['GREETING']]",
        "%ddp_pull result --all\n%ddp_auto off\nwith open('result.json', 'w') as file: json.dump([result, x, twice(lr)], file)",
    )
    done = command(tmp_path, "run", "a.ipynb")
    assert done.returncode == 0, done.stderr
    expected = json.loads((tmp_path / "result.json").rename(tmp_path / "expected.json").read_text())
    assert [own[:6] for own in expected[0]] == [[0, 0.25, 9, 4, [1, 2, 1, 2], None], [1, 0.25, 9, 4, [3], "1\n"]]
    assert command(tmp_path, "export", "a.ipynb", "-o", "train.py").stderr == ""
    torchrun("train.py", 2, tmp_path)
    assert json.loads((tmp_path / "result.json").read_text()) == expected


def test_pushed_weights_go_into_the_scripts_wrapped_model(tmp_path):
    write_notebook(
        tmp_path / "a.ipynb",
        "%ddp_init -n 2 --device cpu",
        "%ddp model = wrapper = nbddp.parallelize(torch.nn.Linear(1, 1))",
        "%ddp_pull model\nmodel.bias.data.fill_(5)\n%ddp_push model --weights",
        "%ddp print(f'{model is wrapper} {model.module.bias.item()};')",
    )
    assert command(tmp_path, "export", "a.ipynb", "-o", "train.py").stderr == ""
    assert torchrun("train.py", 2, tmp_path).count("True 5.0;") == 2


def exported(tmp_path, *cells):
    write_notebook(tmp_path / "a.ipynb", *cells)
    assert main(["export", str(tmp_path / "a.ipynb"), "-o", str(tmp_path / "a.py")]) == 0
    return (tmp_path / "a.py").read_text()


def test_a_dry_run_starts_no_cluster_and_a_mention_of_one_changes_nothing(tmp_path):
    cells = "%ddp_init -n 3  # once --dry-run looks right", "%ddp_init --slurm -n 5 --dry_run", "%ddp pass"
    assert "--nproc-per-node 3" in exported(tmp_path, *cells)


def test_auto_mode_sees_cell_magics_under_comments_and_ends_with_the_cluster(tmp_path):
    cells = ["%ddp_init --gpus 2-3", "%ddp_auto on", "# save\n%%ddp --ranks 0\nx = 1", "# mine\n%%local\ny = 2"]
    script = exported(tmp_path, *cells, "%ddp_shutdown", "z = 3")
    assert "CUDA_VISIBLE_DEVICES=2,3 torchrun --nproc-per-node 2 " in script and "if rank == 0:\n    x = 1" in script
    assert "cell():\n        y = 2" in script and "cell():\n        z = 3" in script


def test_simple_pushes_become_assignments_and_the_script_runs_alone(tmp_path):
    script = exported(
        tmp_path, "%ddp_init -n 4 --device cpu", "lr = 1e-3  # tuned\n%ddp_push lr", "%ddp -r 0,2 print(lr)"
    )
    assert "--nproc-per-node 4" in script
    assert "# %% Cell 2\nlr = 1e-3  # tuned\n" in script
    assert "# %% Cell 3\nif rank in (0, 2):\n    print(lr)\n" in script
    assert "Notebook" not in script
    assert subprocess.check_output([sys.executable, tmp_path / "a.py"], text=True).endswith("0.001\n")


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("!pip install x", "`!pip install x`: a script has no shell"),
        ("files = !ls\nprint(files)", "`print(files)`: it needs files"),
        ("files = !ls\n%ddp_push files", "`%ddp_push files`: it needs files"),
        ("for lr in (1, 2):\n    %ddp_push lr", "it has %ddp_push inside it"),
        ("%%ddp --ranks $some\nx = 1", "some is known only when the notebook runs"),
        ("%%ddp\nawait ready()", "'await' outside function"),
        ("%%ddp\nx = = 1", "not valid Python"),
        ("%%bash\necho '\x0c'\rraise SystemExit", "`%%bash`"),
        ("%%ddp --tensorboard runs --background --watch loss --show 0\nx = 1", "`--tensorboard`"),
        ("%%ddp --live\nx = 1", "the background cell has run to its end"),
        ("x = 1\n%ddp_push --live x", "the background cell has run to its end"),
        *[(magic, f"`{magic}`") for magic in ("%ddp_plot loss", "%ddp_debug", "%ddp_stop", "%ddp_restart")],
    ],
)
def test_what_is_left_out_is_named_by_cell(tmp_path, capsys, cell, words):
    if "= !" in cell and not READS_SHELL_ASSIGNMENTS:
        pytest.skip("this IPython cannot read `a = !b`")
    script = exported(tmp_path, "%ddp y = 1", cell)
    assert any(line.startswith("cell 2: left out") and words in line for line in capsys.readouterr().err.splitlines())
    assert "# TODO: left out" in script
    assert "\nraise" not in script
    compile(script, "a.py", "exec")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").replace("\\n", "\\r\\n").encode(),
        lambda text: json.dumps({"cells": [{"cell_type": "code", "source": "%%ddp\nx = 'é'"}]}).encode(),
    ],
)
def test_notebooks_are_read_as_people_save_them(tmp_path, resave):
    expected, path = exported(tmp_path, "%%ddp\nx = 'é'"), tmp_path / "a.ipynb"
    path.write_bytes(resave(path.read_text()))
    assert main(["export", str(path), "-o", str(tmp_path / "b.py")]) == 0
    assert (tmp_path / "b.py").read_text() == expected


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "it is empty"),
        (b'{"cells": [', "line 1, column 12"),
        (b'{\n<<<<<<< HEAD\n"cells": []}', "line 2 starts a merge conflict"),
        (b'{"cells": ["\xe9"]}', "not UTF-8"),
        (b'{"worksheets": []}', "format 3"),
        (b'{"cells": [{"cell_type": "code"}]}', "cell 1 has no text"),
        (b'{"cells": [], "metadata": {"kernelspec": {"language": "R"}}}', "language is R"),
        (b'{"cells": []}', "runs nothing on the ranks"),
    ],
)
def test_an_unreadable_notebook_says_why(tmp_path, capsys, contents, words):
    (tmp_path / "a.ipynb").write_bytes(contents)
    assert main(["export", str(tmp_path / "a.ipynb")]) == 2
    assert words in capsys.readouterr().err


def test_a_script_gets_what_a_rank_gets(tmp_path):
    cells = [
        "%load_ext nbddp\n%ddp_init -n 2\n%ddp_auto on",
        "%%writefile helper.py\nNAME = '''é\\n'''",
        "%%writefile -a helper.py\nNAME += '!'",
        "from accelerate import Accelerator, notebook_launcher\nimport helper",
        "def main():\n    own = Accelerator()\n    model = own.prepare(torch.nn.SyncBatchNorm(1))\n"
        "    for step in range(50): nbddp.log(spanned=own.num_processes + step)\n    own.end_training()",
        "notebook_launcher(main, num_processes=2)\ndist.init_process_group('gloo')\ndist.destroy_process_group()",
        "%%time\n%ddp_pull helper.NAME * (rank + 1) as names --all",
        "%%local\nprint(ascii(names))\n%cd ..\n%env MINE=1",
        "import os; assert os.path.exists('helper.py') and 'MINE' not in os.environ",
        "%%local\nassert os.path.exists('a.ipynb') and os.environ['MINE'] == '1'",
    ]
    assert "TODO" not in exported(tmp_path, *cells)
    (clean := tmp_path / "clean").mkdir()
    lines = torchrun(tmp_path / "a.py", 2, clean).splitlines()
    assert ascii(["é\n!", "é\n!é\n!"]) in lines
    assert {"[0] spanned=2 at step 0", "[1] spanned=51 at step 49"} <= set(lines) and len(lines) < 10
    assert main(["export", str(tmp_path / "a.ipynb"), "-o", str(tmp_path / "helper.py")]) == 2
