import pytest


def test_the_namespace_lasts_and_starts_with_the_promised_names(notebook):
    notebook.ok(
        "%%ddp\nx = (rank, local_rank, world_size, str(device), dist.get_rank(), torch.__name__, nbddp.__name__)"
    )
    assert notebook.gather("x") == [(r, r, 2, "cpu", r, "torch", "nbddp") for r in range(2)]


def test_ranks_are_ipyparallel_engines_with_the_notebooks_surroundings(notebook):
    notebook.ok("import os, sys\n%ddp import os, sys, ipyparallel.engine.kernel as engine")
    assert notebook.gather("isinstance(get_ipython().kernel, engine.IPythonParallelKernel)") == [True, True]
    path = "[p for p in dict.fromkeys(sys.path) if not os.path.exists(p + '/_remote_module_non_scriptable.py')]"  # torch 2.8's
    surroundings = f"(os.getcwd(), sys.executable, {path}, os.environ['IPYTHONDIR'])"
    assert notebook.gather(surroundings) == [notebook.value(surroundings)] * 2
    names = "('RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'LOCAL_WORLD_SIZE', 'MASTER_ADDR')"
    assert notebook.gather(f"[os.environ[name] for name in {names}]")[1] == ["1", "1", "2", "2", "127.0.0.1"]


def test_what_all_print_alike_is_shown_once(notebook):
    cell = notebook.ok("%%ddp\nprint('same')\nif rank == 0: print('extra')\nprint('again')\nrank * 10")
    assert cell.lines == ["[0-1] same", "[0] extra", "[0-1] again", "[0] 0", "[1] 10"]


def test_output_of_every_kind_arrives_in_order(notebook):
    cell = notebook.ok(
        """%%ddp --ranks 1
import ctypes, logging, os, subprocess, sys, warnings
warnings.filterwarnings("ignore", ".*fork")
print("python")
ctypes.CDLL(None).printf(b"c\\n")
logging.getLogger("test").warning("logging")
subprocess.run(["echo", "subprocess"])
print("python again")
os.write(2, b"descriptor \\xff\\n")
!echo shell
display("display")
if (child := os.fork()) == 0:
    print("forked")
    os._exit(0)
os.waitpid(child, 0)
print("no newline", end="")
"""
    )
    words = [
        "python",
        "c",
        "logging",
        "subprocess",
        "python again",
        "descriptor \ufffd",
        "shell",
        "'display'",
        "forked",
    ]
    assert cell.lines == [f"[1] {word}" for word in [*words, "no newline"]]
    assert "[1] logging\n" in [output["text"] for output in cell.outputs if output.get("name") == "stderr"]


def test_output_streams_while_the_cell_runs(notebook):
    cell = notebook.start(
        "%%ddp\nimport os, time\nif rank: print('early')\nwhile not os.path.exists('go'): time.sleep(.01)"
    )
    notebook.until(lambda: "[1] early" in cell.text)
    (notebook.folder / "go").touch()
    assert notebook.finish(cell).error is None


def test_rich_output_and_figures_arrive(notebook):
    cell = notebook.ok(
        "%%ddp\nfrom IPython.display import HTML\nimport matplotlib.pyplot as plt\n"
        "dist.barrier()\ndisplay(HTML('<b>same</b>'))\nplt.plot([0, rank]);"
    )
    assert [data["text/html"] for data in cell.displays if "text/html" in data] == ["<b>same</b>"]
    assert sum("image/png" in data for data in cell.displays) == 2
    assert cell.lines == ["[0-1]", "[0]", "[1]"]


def test_a_progress_bar_stays_one_line_a_rank(notebook):
    cell = notebook.start(
        "%%ddp\nimport os, time\nfor i in range(50): print(f'\\rrank {rank} at {i}', end='', flush=True)\n"
        "while not os.path.exists('bar'): time.sleep(.01)\nprint(f'\\rrank {rank} done ')"
    )
    notebook.until(lambda: cell.shown == "[0] rank 0 at 49\n[1] rank 1 at 49")
    (notebook.folder / "bar").touch()
    notebook.finish(cell)
    assert sorted(cell.lines) == ["[0] rank 0 done ", "[1] rank 1 done "]
    assert cell.shown == ""


def test_an_error_has_one_traceback_with_only_the_users_lines(notebook):
    cell = notebook.run("%%ddp\ndef divide():\n    return 1 / 0\ndivide()")
    assert cell.error == "RankError"
    assert cell.traceback.count("Traceback") == 1
    assert "On ranks 0-1:" in cell.traceback
    assert "line 3, in divide\n    return 1 / 0" in cell.traceback
    assert not any(word in cell.traceback for word in ("nbddp", "ipyparallel", "IPython", "ipykernel"))


def test_distinct_errors_each_get_their_traceback(notebook):
    cell = notebook.run("%%ddp\n[][0] if rank else {}['key']")
    assert "rank 0 raised KeyError; rank 1 raised IndexError" in cell.traceback
    assert cell.traceback.count("Traceback") == 2


def test_a_syntax_error_shows_its_line(notebook):
    cell = notebook.run("%%ddp\nx = 1\ny = = 2")
    assert cell.error == "RankError"
    assert "line 3" in cell.traceback and "SyntaxError" in cell.traceback


@pytest.mark.parametrize(("call", "error"), [("sys.exit()", None), ("exit()", None), ("sys.exit(3)", "RankError")])
def test_exit_ends_the_cell_and_not_the_rank(notebook, call, error):
    cell = notebook.run(f"%%ddp\nimport sys\nreached = 1\n{call}\nreached = 2")
    assert (cell.error, cell.text) == (error, "")
    assert notebook.gather("reached") == [1, 1]


def test_await_and_asyncio_run_both_work(notebook):
    notebook.ok("%%ddp\nimport asyncio\na = asyncio.run(asyncio.sleep(0, rank))")
    notebook.ok("%%ddp\nb = await asyncio.sleep(0, 5)")
    assert notebook.gather("(a, b)") == [(0, 5), (1, 5)]


def test_a_statement_keeps_its_braces_and_dollars(notebook):
    notebook.ok("rank = 'the notebook'")
    assert notebook.ok("%ddp --ranks 1 print(f'{rank} $rank')").lines == ["[1] 1 $rank"]


@pytest.mark.parametrize(
    "line", ["--ranks 1", "--ranks=1", "--ranks $which", "--ranks 1  # the second", "--ranks '[1]'"]
)
def test_options_in_any_spelling(notebook, line):
    notebook.ok("which = [1]")
    assert notebook.ok(f"%%ddp {line}\nprint(rank)").lines == ["[1] 1"]


def test_push_and_pull(notebook):
    notebook.ok("lr, name = 0.5, 'run'\n%ddp_push lr, name\n%ddp scaled = lr * rank")
    notebook.ok("%ddp_pull scaled --rank 1")
    assert notebook.value("scaled") == 0.5
    notebook.ok("%ddp_pull scaled name --all")
    assert notebook.value("(scaled, name)") == ([0, 0.5], ["run", "run"])


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("%%ddp --ranks 5\npass", "this cluster has ranks 0-1"),
        ("%%ddp --ranks one\npass", "Try --ranks 0,2-3"),
        ("%%ddp --rnaks 0\npass", "did you mean --ranks?"),
        ("%%ddp --ranks $nothing\npass", "no variable nothing"),
        ("%ddp", "needs a statement"),
        ("%ddp_pull wrold_size", "Did you mean world_size?"),
        ("%ddp_pull rank --rank 2", "this cluster has ranks 0-1"),
        ("%ddp_pull model.weight model.bias", "expected names, or an expression"),
        ("%ddp_push nothing", "%ddp_pull nothing"),
        ("%ddp_push", "%ddp_push?"),
        ("%ddp_copy rank", "No rank has been replaced"),
        ("%ddp_init --nprocs 0", "Try --nprocs 2"),
        ("%ddp_init --nprocs two", "expected a whole number"),
        ("%ddp_init --nprocs 10000", "holds at most"),
        ("%ddp_init --device tpu", "auto, cpu or cuda"),
        ("%ddp_restart --init-method http://x", "env://"),
        ("%ddp_restart --backend nccl", "Try --backend gloo"),
    ],
)
def test_bad_input_gets_one_short_message_and_loses_nothing(notebook, code, advice):
    notebook.ok("%ddp kept = 1")
    cell = notebook.run(code)
    assert cell.error in ("UsageError", "LaunchError")
    assert advice in cell.traceback
    assert len(cell.traceback.splitlines()) == 1
    assert notebook.gather("kept") == [1, 1]


def test_every_magic_has_help_with_an_example(notebook):
    magics = notebook.value(
        "{n: m.__doc__ for n, m in get_ipython().magics_manager.magics['line'].items() if 'ddp' in n}"
    )
    assert {"ddp", "ddp_init", "ddp_push", "ddp_pull", "ddp_status", "ddp_restart", "ddp_shutdown"} <= magics.keys()
    assert all(f"%{name}" in text for name, text in magics.items())


def test_a_flood_shows_its_head_and_tail_and_where_the_rest_is(notebook):
    cell = notebook.ok("%%ddp --ranks 0\nfor i in range(300_000): print('line', i)")
    assert (cell.lines[0], cell.lines[-1]) == ("[0] line 0", "[0] line 299999")
    assert len(cell.lines) < 10_100
    assert "rank*.std*" in cell.text


@pytest.mark.parametrize("options", ["-r0", "-r=0", "--ranks 0, 0"])
def test_a_statements_options_in_any_spelling(notebook, options):
    assert notebook.ok(f"%ddp {options} print(rank)").lines == ["[0] 0"]


def test_capture_does_not_hide_an_error_and_reset_keeps_the_ranks_names(notebook):
    assert "ZeroDivisionError" in notebook.run("%%ddp\n%%capture\n1 / rank\ndist.barrier()").traceback
    notebook.ok("%ddp %reset -f")
    assert notebook.gather("rank") == [0, 1]
