import re

LOOP = """%%ddp --background
import os, time
print("started")
while not os.path.exists({flag!r}):
    nbddp.log(loss=1.0)
    time.sleep(0.01)
{then}
"""


def test_the_notebook_stays_free_and_the_run_shows_in_its_own_cell(notebook):
    cell = notebook.ok(LOOP.format(flag="go", then="display(__import__('IPython').display.HTML('<i>end</i>'))"))
    notebook.until(lambda: "[0-1] started" in cell.shown and "nbddp dashboard" in cell.shown)
    points = "len(nbddp.current_cluster().metrics['loss'].steps)"
    first = notebook.value(points)
    notebook.until(lambda: notebook.value(points) > first)
    assert notebook.ok("%ddp_status").shown.count("running") == 2
    for other in ("%%ddp\npass", "%ddp_push nbddp"):
        assert "(import os, time) is running in the background" in notebook.run(other).traceback

    (notebook.folder / "go").touch()
    waited = notebook.ok("%ddp_wait")
    assert waited.outputs == []
    assert [sorted(data)[0] for data in cell.displays] == ["text/plain", "image/png", "text/html", "text/html"]
    assert "background" not in cell.shown
    notebook.ok("%ddp_wait\n%ddp pass")


def test_its_cell_run_again_is_refused_and_gets_the_dashboard_back_with_every_figure(notebook):
    figures = "for n in range(12): display({'image/png': f'picture{n}', 'text/plain': 'a figure'}, raw=True)"
    code = LOOP.format(flag="again", then=figures)
    notebook.ok(code)
    again = notebook.run(code)
    assert again.error == "UsageError"
    notebook.until(lambda: "nbddp dashboard" in again.shown)
    (notebook.folder / "again").touch()
    notebook.ok("%ddp_wait")
    assert "loss: 1" in again.shown
    assert re.findall(r"picture(\d+)", str(again.displays)) == list(map(str, range(12)))


def test_wait_raises_the_runs_error_and_its_cell_shows_it(notebook):
    cell = notebook.ok(LOOP.format(flag=".", then="1 / rank; dist.barrier()"))
    notebook.until(lambda: "ZeroDivisionError" in cell.shown and "background" not in cell.shown)
    assert notebook.run("%ddp_wait").error == "RankError"


def test_only_ddp_stop_or_stopping_the_wait_ends_it(notebook):
    cell = notebook.ok(LOOP.format(flag="never", then=""))
    other = notebook.start("import time; print('here', flush=True); time.sleep(1000)")
    notebook.until(lambda: other.text)
    notebook.stop()
    notebook.finish(other)
    assert "running" in notebook.ok("%ddp_status").shown
    assert "Stopped" in notebook.ok("%ddp_stop").text
    assert "KeyboardInterrupt" in cell.shown
    assert "Nothing is running" in notebook.ok("%ddp_stop").text


def test_a_question_from_the_background_is_asked_by_wait(notebook):
    cell = notebook.ok("%ddp --background answer = input()")
    notebook.until(lambda: "waits for input" in cell.shown)
    waiting = notebook.start("%ddp_wait")
    notebook.answer("yes")
    notebook.finish(waiting)
    assert notebook.gather("answer") == ["yes", "yes"]


def test_restart_ends_a_run_in_the_background(notebook):
    cell = notebook.ok(LOOP.format(flag="never", then=""))
    notebook.ok("%ddp_restart\n%ddp dist.barrier()")
    notebook.until(lambda: "shut down during this run" in cell.shown)
