"""A second thing happens while the first is unfinished, or the machine lets the cluster down."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import nbddp
from nbddp.client.frontend import Frontend
from nbddp.client.textview import TextView
from support import ROOT, Kernel, has_ended, stop_when, wait_until
from training import DEFINITIONS


@pytest.mark.parametrize(
    "code",
    [
        "JSON(collections.defaultdict(lambda: 0, a=1))",
        "display(JSON(Table(a=Text('b')))); time.sleep(0.3)",
        "display({'application/json': {'lock': threading.Lock()}, 'text/plain': Text('x')}, raw=True)",
        "display(1, metadata={'own': Table()}, display_id=Text('id'))",
        "nbddp.log({Text('x'): 1.0}); nbddp.all_gather(1, name=Text('y'))",
    ],
)
def test_a_value_of_the_users_own_kind_is_shown_and_costs_no_rank(pair, code, capsys):
    pair.run(
        "import collections, threading, time; from IPython.display import JSON\n"
        "class Table(dict): pass\nclass Text(str):\n    def __str__(self): return self"
    )
    pair.run(code)
    pair.run("print('still here'); dist.barrier()")
    assert len(capsys.readouterr().out.splitlines()) > 1


def test_a_background_runs_error_is_shown_though_nobody_waits_for_it(pair, capsys):
    pair.run("raise ValueError(40 + 2)", background=True)
    wait_until(lambda: all(row.state == "idle" for row in pair.status()))
    pair.run("pass", background=True)
    pair.wait()
    assert "ValueError: 42" in capsys.readouterr().err


def test_a_full_disk_does_not_make_print_raise(pair, capsys):
    pair.run("import resource; limits = resource.getrlimit(resource.RLIMIT_FSIZE)")
    pair.run("resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1])); print('no room', rank)\nresource.setrlimit(resource.RLIMIT_FSIZE, limits)")  # fmt: skip
    assert capsys.readouterr().out == "[0] no room 0\n[1] no room 1\n"


def test_stop_in_a_push_to_a_frozen_rank_leaves_no_file_once_that_is_replaced(pair):
    pair.run("folder = __import__('multiprocessing').current_process()._config['tempdir']")
    folder, frozen = pair.pull("folder"), pair.status()[1].pid

    def parcels():
        return [name for name in os.listdir(folder) if name.startswith("parcel-rank1")]

    def has_been_told():
        return "suspended" in pair._attachment.latest.status

    os.kill(frozen, signal.SIGSTOP)
    with stop_when(parcels), stop_when(has_been_told), pytest.raises(KeyboardInterrupt, match="%ddp_restart --ranks 1"):
        pair.push({"large": bytes(5_000_000)})
    assert pair.pull("folder") == folder
    pair.replace(1)
    pair.run("assert 'large' not in globals(); dist.barrier()")
    assert parcels() == []


def test_a_pull_before_the_recovery_leaves_it_what_it_needs(pair, tmp_path):
    """Rank 0 has stepped and rank 1 has not, and is deaf until it is let go."""
    pair.run(DEFINITIONS + "import signal; build(); train(2)")
    pair.push({"flag": (flag := str(tmp_path / "deaf"))})
    deaf = "open(flag, 'w').close(); signal.signal(signal.SIGINT, signal.SIG_IGN)\n    while os.path.exists(flag): time.sleep(0.01)"
    step = "optimizer.zero_grad(); model(torch.randn(4, 8)).pow(2).sum().backward()"

    def has_been_told():
        return "runs on" in pair._attachment.latest.status

    with stop_when(lambda: os.path.exists(flag)), stop_when(has_been_told), pytest.raises(KeyboardInterrupt):
        pair.run(f"{step}\nif rank:\n    {deaf}\n    raise KeyboardInterrupt\noptimizer.step()")
    pair.pull("model")
    assert [warning.code for warning in pair.warnings] == ["suspect-state"]
    os.unlink(flag)
    wait_until(lambda: pair.status()[1].state != "busy")
    pair.run("nbddp.check_replicas(model)")


def test_a_cleaned_folder_costs_no_recovery_and_no_survivor_and_a_view_that_fails_no_run(capsys):
    class Failing(TextView):
        def update(self, run):
            if run.header.name:
                raise RuntimeError("no ink")

    class Own(Frontend):
        def view(self, background=False):
            return Failing()

    with nbddp.Cluster(2, device="cpu", frontend=Own()) as cluster:
        cluster.run("import os, time; time.sleep(0.5); kept = torch.arange(2_000_000)", name="drawn")
        assert "no ink" in capsys.readouterr().err
        cluster.run("folder = __import__('multiprocessing').current_process()._config['tempdir']")
        for folder in (cluster.pull("folder"), cluster._attachment.connection._link.parcels.folder):
            shutil.rmtree(folder)
        with pytest.raises(nbddp.RankError):
            cluster.run("1 / rank; dist.barrier()")
        cluster.run("dist.barrier(); print('well')")
        assert "[0-1] well" in capsys.readouterr().out
        with pytest.raises(nbddp.RankDiedError):
            cluster.run("os._exit(1)", ranks=1)
        with pytest.raises(nbddp.RankDiedError, match=r"(?s)has been removed.*%ddp_pull"):
            cluster.run("pass")
        assert cluster.pull("kept")[-1] == 1_999_999


def test_a_notebook_keeps_its_ranks_through_bad_restarts_and_bad_charts_and_its_end_lets_a_job_save(tmp_path):
    with Kernel(tmp_path) as kernel:
        for name in ("json", "random", "asyncio"):
            (tmp_path / f"{name}.py").write_text("raise ImportError('the notebook folder was put first')")
        kernel.ok(
            f"import sys; sys.path[:0] = [{str(tmp_path)!r}, {str(ROOT / 'tests')!r}]\n%ddp_init --nprocs 2 --device cpu"
        )
        (tmp_path / "wave.py").write_text("own = True")  # the user's code gets what it would in the notebook
        kernel.ok("%ddp import jobs, os, time; from wave import own")
        for options in ("--device cuda", "--hosts localhost --python /no/python", "--init-method file:///no/such/file"):
            cell = kernel.run(f"%ddp_restart {options}")
            assert "The running cluster is unchanged" in cell.traceback
        (broken := tmp_path / "torch.py").write_text("raise ImportError('half installed')")
        cell = kernel.run("%ddp_restart")
        assert "unchanged" in cell.traceback and "half installed" in Path(cell.traceback.split()[-1]).read_text()
        broken.unlink()

        kernel.ok("import nbddp.charts.figure as figure; figure.LivePicture.draw = None")
        cell = kernel.ok("%%ddp\nfor _ in range(10): nbddp.log(x=1.0); time.sleep(0.1)\nprint('trained')")
        assert "could not be drawn" in cell.shown and "[0-1] trained" in cell.text

        # Its step takes longer than Jupyter waits for a kernel.
        slow = "lambda: (open(f'slow{rank}', 'w').close(), time.sleep(6))"
        kernel.ok(f"%ddp --background jobs.make('run', step=jobs.step_that({slow}, 3))[0].start(epochs=9)")
        wait_until(lambda: len(list(tmp_path.glob("slow*"))) == 2)
        started = kernel.descendants()
        kernel.manager.shutdown_kernel()
        wait_until(lambda: all(map(has_ended, started)))
        assert list(tmp_path.glob("run/*.pt"))
