"""A kept cluster, from real kernels."""

import shutil
import signal
import stat
import subprocess

import losses
from commands import NBDDP, command
from keeping import TRAINING, UNTIL_TOLD
from support import ROOT, Kernel, connections, has_ended, wait_until

INIT = "%ddp_init --keep mine --nprocs 2 --device cpu"


def test_training_outlives_every_kind_of_loss_with_the_weights_and_points_of_an_undisturbed_run(kept, tmp_path):
    losses.play(tmp_path, "local", None, kept, ["restart", "SIGKILL", "cut link"])


def test_a_live_cell_ends_with_its_notebook_and_the_next_finds_its_mark_and_the_timing(kept, tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.ok(INIT)
        kernel.ok(f"%%ddp\n{TRAINING}")
        kernel.ok(f"%ddp --background {UNTIL_TOLD}")
        cell = kernel.start("%ddp --live print('inside'); time.sleep(600)")
        kernel.until(lambda: "inside" in cell.text)
        kernel.restart()
        kernel.ok("%ddp_attach")
        assert kernel.value("len(nbddp.current_cluster().metrics['loss']._curves().marks)") == 1
        wait_until(lambda: "A step takes" in kernel.ok("%ddp_profile").shown, pause_s=0.2)
        kernel.ok("%ddp --live open('end', 'w').close()\n%ddp_wait\n%ddp_shutdown")


def test_a_working_day(kept, tmp_path):
    with Kernel(tmp_path) as first, Kernel(tmp_path) as second:
        first.ok(f"{INIT} --idle 2h")
        first.ok(f"%%ddp\n{TRAINING}")
        cell = first.start(f"%ddp {UNTIL_TOLD}")
        first.until(lambda: "step 1" in cell.text)
        first.stop()  # no restart follows, so it is a Stop
        assert first.finish(cell).error == "KeyboardInterrupt"

        # Other options change nothing, and do not take the cluster from the first notebook.
        refusal = second.run("%ddp_init --keep mine --nprocs 3").traceback
        assert "--nprocs 2" in refusal and "not attached" in second.run("%ddp_restart --keep mine").traceback
        assert "%ddp_attach mine" in second.run("%ddp pass").traceback
        cell = first.start(f"%%ddp --name second\nprint('before')\nlimit = input('Limit? ')\nlocal = rank + 40\n{UNTIL_TOLD}\n1 / rank; dist.barrier()")  # fmt: skip
        assert first.prompt() == "Limit? "

        # The prompt waits through a restart, for whoever comes.
        first.restart()
        kept.await_run("mine", "at a prompt")
        assert "] before" in second.ok(refusal.splitlines()[-1]).text
        waiting = second.start("%ddp_wait")
        second.answer("7")
        kept.await_run("mine", "running")

        # The latest notebook drives, and the earlier one is told.
        cell = first.run(INIT)
        assert cell.error == "Attached" and "now it has --idle auto" in cell.text
        assert "Another notebook" in second.finish(waiting).traceback and "%ddp_attach mine" in waiting.traceback
        first.ok(INIT)
        assert "running in the background" in first.run("%ddp build()").traceback

        # It fails with nobody there. That stops Run All once, and the debugger still opens.
        first.restart()
        (tmp_path / "end").touch()
        kept.await_run("mine", "RankError")
        cell = first.run(INIT)
        assert cell.error == "Attached" and "ZeroDivisionError" in cell.shown and "] before" in cell.text
        debugging = first.start("%ddp_debug")
        first.answer("p local, limit")
        first.answer("q")
        assert "(40, '7')" in first.finish(debugging).text
        first.ok("%ddp train(lambda: step % 5 == 0); nbddp.check_replicas(model)")
        second.ok(INIT)
        assert second.value("list(nbddp.current_cluster().runs)") == ["second"]

        # A shutdown lets a Job save, and a restart in the middle of that is no Stop.
        started, slow = kept.processes("mine"), "lambda: (open(f'slow{rank}', 'w').close(), time.sleep(3))"
        second.ok(f"%ddp import sys; sys.path.append({str(ROOT / 'tests')!r}); import jobs")
        second.ok(f"%ddp --background jobs.make('run', step=jobs.step_that({slow}, 3))[0].start(epochs=9)")
        wait_until(lambda: len(list(tmp_path.glob("slow*"))) == 2)
        cell = second.start("%ddp_shutdown")
        second.until(lambda: "Waiting for the Job" in cell.shown)
        second.restart()
        wait_until(lambda: all(map(has_ended, started)))
        assert list(tmp_path.glob("run/*.pt"))
        assert not [path for path in kept.folder.rglob("*") if path.is_file()]


def test_a_terminal_lists_follows_and_ends_it_and_nobody_else_could(kept, kernel, tmp_path):
    kernel.ok(f"{INIT} --idle 90m --ignore slow-step")
    kernel.ok(f"%%ddp\n{TRAINING}")
    cell = kernel.ok(f"%ddp --background {UNTIL_TOLD}")
    kept.await_run("mine", "running")
    (row,) = command(tmp_path, "list").stdout.splitlines()[1:]
    assert all(part in row for part in ("mine", "2 ranks", "cpu", "running: Cell In[4] (train(", "1 client"))

    supervisor, record = kept.processes("mine")[0], kept.records()["mine"]
    assert supervisor not in kernel.descendants() and not connections(supervisor)
    for folder in (kept.folder / "nbddp", kept.folder / record["folder"]):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    shutil.rmtree(record["folder"])  # as a cleaner would
    with subprocess.Popen([*NBDDP, "attach"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as terminal:
        assert [terminal.stdout.readline() for _ in range(2)] == ["[0-1] step 1\n", "[0-1] step 101\n"]
        terminal.send_signal(signal.SIGINT)
        assert "goes on" in terminal.communicate()[1] and terminal.returncode == 0
    assert kernel.ok("%ddp_status").shown.count("idle") == 0

    assert "The kept clusters: mine" in command(tmp_path, "shutdown", "other").stderr
    assert "Nothing was changed" in command(tmp_path, "shutdown", "mine", "--forget").stderr
    assert "mine has ended" in command(tmp_path, "shutdown", "mine").stdout and has_ended(supervisor)
    kernel.until(lambda: "shut down during this run" in cell.shown)
    assert "no kept cluster" in command(tmp_path, "list").stdout
