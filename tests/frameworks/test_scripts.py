"""A script's second run is like its first, and a launcher that was left in calls its function on each rank."""

import re
import textwrap

import pytest

SPAWNED = """
import os, torch.multiprocessing as mp
def work(index, size, calls):
    os.environ["MASTER_PORT"] = "12355"
    dist.init_process_group("gloo", rank=index, world_size=size)
    dist.all_reduce(total := torch.tensor(index + 1))
    dist.destroy_process_group()
    if index == 1:
        __import__("time").sleep(0.3)
        open("late", "w").close()
    calls.append((index, total.item(), dist.is_initialized()))
calls = []
"""


def write(notebook, name, text):
    (notebook.folder / name).parent.mkdir(parents=True, exist_ok=True)
    (notebook.folder / name).write_text(textwrap.dedent(text))


@pytest.mark.parametrize(
    "launch",
    [
        "mp.spawn(work, (2, calls), 2)",
        "assert mp.spawn(work, args=(2, calls), nprocs=2, join=False).join()",
        "mp.start_processes(work, (2, calls), nprocs=2, start_method='fork')",
    ],
)
def test_spawn_calls_its_function_once_on_each_rank_and_returns_when_all_have(notebook, launch):
    (notebook.folder / "late").unlink(missing_ok=True)
    assert notebook.ok(f"%%ddp{SPAWNED}{launch}\nassert os.path.exists('late')").text == ""
    assert notebook.gather("calls, dist.is_initialized()") == [([(0, 3, False)], True), ([(1, 3, False)], True)]


def test_a_launch_of_another_size_says_what_to_change(notebook):
    refusal = notebook.run(f"%%ddp{SPAWNED}mp.spawn(work, (2, calls), nprocs=4)").traceback
    assert "%ddp_restart --nprocs 4" in refusal and notebook.gather("calls") == [[], []]
    notebook.ok(f"%ddp mp.spawn(work, (2, calls), {re.search('Pass (nprocs=.)', refusal)[1]})")
    assert "%%ddp --ranks 0" in refusal
    write(notebook, "toucher.py", "def touch(index): open(f'child{index}', 'w').close()")
    notebook.ok("%%ddp --ranks 0\nimport toucher\nmp.spawn(toucher.touch, nprocs=3)")
    assert len(list(notebook.folder.glob("child?"))) == 3


def test_what_the_ranks_cannot_share_is_named(notebook):
    notebook.ok("%ddp import torch.multiprocessing as mp; idle = lambda *_: None")
    assert "given a SimpleQueue" in notebook.run("%ddp mp.spawn(idle, ({'q': mp.SimpleQueue()},), 2)").traceback
    assert "shared memory" in notebook.ok("%ddp mp.spawn(idle, (torch.nn.Linear(1, 1).share_memory(),), 2)").text
    assert "every rank must come" in notebook.run("%ddp rank or mp.spawn(idle, nprocs=2)").traceback


def test_a_launched_function_leaves_no_setting_and_in_a_script_no_group(notebook):
    script = (
        "import torch, torch.distributed as dist"
        + SPAWNED
        + "mp.spawn(work, (2, calls), 2); after = dist.is_initialized()"
    )
    write(notebook, "spawning.py", script)
    notebook.ok("%%ddp\n%run spawning.py\nmp.spawn(lambda _: torch.set_grad_enabled(False), nprocs=2)")
    found = "after, dist.is_initialized(), torch.is_grad_enabled(), os.environ['MASTER_PORT'] == '12355'"
    assert notebook.gather(found) == [(False, True, True, False)] * 2


def test_what_a_cell_has_imported_stays_until_something_is_edited(notebook):
    write(notebook, "inner_part.py", "RATE = 1")
    write(notebook, "config.py", "from inner_part import RATE\nclass Thing: pass")
    write(notebook, "reads.py", "import config; rate = config.RATE")
    notebook.ok("%ddp import config, pickle; thing = config.Thing(); config.RATE = 5")
    for run in ("%run", "%run -i"):
        notebook.ok(f"%%ddp\n{run} reads.py\npickle.dumps(thing); assert rate == 5")
    write(notebook, "inner_part.py", "RATE = 22")
    notebook.ok("%%ddp\n%run reads.py\nassert rate == 22")


def test_an_error_in_a_launched_function_costs_one_cell(notebook):
    failed = notebook.run("%ddp torch.multiprocessing.spawn(lambda index: 1 / (1 - index), nprocs=2)")
    assert "rank 1 raised ZeroDivisionError" in failed.traceback
    notebook.ok("%ddp torch.multiprocessing.spawn(lambda index: __import__('sys').exit(), nprocs=2); went_on = True")
    assert notebook.gather("went_on") == [True, True]


def test_a_notebook_with_a_launcher_moves_by_adding_one_cell(notebook):
    notebook.ok("%ddp_auto on")
    try:
        notebook.ok(
            "from accelerate import Accelerator, notebook_launcher\nseen = []\n"
            "def main(size):\n    own = Accelerator()\n    model = own.prepare(torch.nn.Linear(size, 1))\n"
            "    seen.append((own.process_index, own.mixed_precision, type(model).__name__))\n    own.end_training()"
        )
        notebook.ok(
            "notebook_launcher(main, (3,), num_processes=2, mixed_precision='bf16')\nnotebook_launcher(main, [3], 2)"
        )
        assert "Pass num_processes=2" in notebook.run("notebook_launcher(main, (3,), num_processes=8)").traceback
        assert "Leave out --ranks" in notebook.run("%ddp --ranks 0 notebook_launcher(main, (3,), 2)").traceback
    finally:
        notebook.ok("%ddp_auto off")
    wrapper = "DistributedDataParallel"
    assert notebook.gather("seen") == [[(rank, "bf16", wrapper), (rank, "no", wrapper)] for rank in range(2)]


def test_a_script_gets_its_own_helpers_afresh(notebook):
    script = "import sys, os; sys.path.append(os.path.dirname(__file__) + '/lib')\nimport model, shared, parts.inner\n"
    script += "model.runs.append(1); found = model.NAME, len(model.runs), shared.NAME, parts.inner.NAME"
    write(notebook, "model.py", "NAME, runs = 'the cell', []")
    write(notebook, "untouched.py", "")
    notebook.ok("%ddp import model, untouched")
    for folder, name in [("one", "a"), ("one", "a"), ("one", "edited"), ("two", "b")]:
        for helper in ("model", "lib/shared", "parts/inner"):
            write(notebook, f"{folder}/{helper}.py", f"NAME, runs = {name!r}, []")
        write(notebook, f"{folder}/go.py", script)
        assert "Warning" not in notebook.ok(f"%ddp %run {folder}/go.py").text
        assert notebook.gather("found") == [(name, 1, name, name)] * 2
    assert notebook.gather("__import__('untouched') is untouched") == [True, True]


def test_an_installed_package_is_imported_again_only_once_it_is_edited(kernel):
    write(kernel, "site/library.py", "runs = []")
    write(kernel, "work/go.py", "import library; library.runs.append(1); runs = len(library.runs)")
    kernel.ok("import os, sys; sys.path.append(os.path.abspath('site'))\n%ddp_init -n 1 --device cpu")
    assert [kernel.ok("%ddp %run work/go.py") and kernel.gather("runs") for _ in range(2)] == [[1], [2]]
    write(kernel, "site/library.py", "runs = [1] * 10")
    kernel.ok("%ddp %run work/go.py")
    assert kernel.gather("runs") == [11]


def test_what_a_script_sets_in_its_process_is_not_there_for_the_next(notebook):
    script = """
        import logging, multiprocessing, os, sys, torch
        found = os.environ.get("SET_BY_SCRIPT"), str(torch.get_default_dtype()), multiprocessing.get_start_method(True) == "spawn"
        torch.multiprocessing.set_start_method("spawn")
        torch.set_num_interop_threads(1)
        torch.set_default_dtype(torch.float64)
        os.environ["SET_BY_SCRIPT"], name = "1", sys.argv[1] + os.environ["RANK"]
        logging.basicConfig(filename=f"{name}.log", level=logging.INFO, format="%(message)s")
        logging.getLogger("mine").addHandler(logging.FileHandler(f"{name}.own"))
        logging.getLogger("mine").info(name)
        sys.stdout = open(f"{name}.out", "w")
        os.makedirs("sub", exist_ok=True)
        os.chdir("sub")
    """
    write(notebook, "settings.py", script)
    write(notebook, "empty.py", "")
    notebook.ok("%ddp import logging; logging.basicConfig()")
    for name in ("first", "second"):
        assert notebook.ok(f"%%ddp\n%run settings.py {name}\nprint('shown')").lines == ["[0-1] shown"]
        assert notebook.gather("found") == [(None, "torch.float32", False)] * 2
    for file in ("first0.log", "first0.own", "second1.log", "second1.own"):
        assert (notebook.folder / file).read_text() == file[:-4] + "\n"
    assert notebook.gather("str(torch.get_default_dtype())") == ["torch.float64"] * 2
    notebook.ok("%ddp os.environ['SET_BY_SCRIPT'] = 'by a cell since'\n%ddp %run empty.py")
    assert notebook.gather("os.environ['SET_BY_SCRIPT'], len(logging.root.handlers)") == [("by a cell since", 1)] * 2


def test_a_pasted_script_may_repeat_what_a_process_does_once(notebook):
    for method in ("spawn", "fork"):
        notebook.ok(f"%ddp import multiprocessing; multiprocessing.set_start_method({method!r})")
        assert notebook.gather("multiprocessing.get_start_method()") == [method] * 2
    notebook.run("%ddp torch.set_num_interop_threads(1)")
    assert "cannot change its 1 inter-op" in notebook.ok("%ddp torch.set_num_interop_threads(3)").text


@pytest.mark.parametrize("run", ["%run alone.py", "%run -m alone", "%run -i alone.py"])
def test_a_script_that_has_destroyed_its_group_evaluates_alone(notebook, run):
    script = """
        import torch, torch.distributed as dist
        from torch.distributed import is_initialized
        def mean(value):
            if is_initialized():
                dist.all_reduce(value)
            return value.item()
        dist.init_process_group("gloo")
        own, sums = dist.get_rank(), [mean(torch.ones(()))]
        dist.destroy_process_group()
        if own == 0:
            sums.append(mean(torch.ones(())))
        dist.init_process_group("gloo")
        sums.append(mean(torch.ones(())))
        dist.destroy_process_group()
    """
    write(notebook, "alone.py", script)
    notebook.ok(f"%%ddp\n{run}\ndist.destroy_process_group()\nsums.append(mean(torch.ones(())))")
    assert notebook.gather("sums") == [[2, 1, 2, 2], [2, 2, 2]]


def test_the_group_is_back_after_a_script_that_fails_without_it(notebook):
    write(notebook, "late.py", "import torch.distributed as d\nown = d.get_rank()\nd.destroy_process_group()\n1 / own")
    for run in ("%run late.py", "%run -m late"):
        assert "rank 0 raised ZeroDivisionError" in notebook.run(f"%ddp {run}").traceback
        notebook.ok("%ddp dist.barrier()")
