import ipykernel
import pytest

from support import ROOT, Kernel

WIDGET = "application/vnd.jupyter.widget-view+json"
LOOP = """%%ddp
import os, random, time
while not os.path.exists({flag!r}):
    nbddp.log(loss=random.random())
    time.sleep(0.01)
{then}
"""


def frames(cell):
    return {bytes(m["buffers"][0]) for m in cell.messages if m["msg_type"].startswith("comm") and m["buffers"]}


@pytest.mark.parametrize(
    ("then", "error"), [("", None), ("1 / 0", "RankError"), ("time.sleep(99)", "KeyboardInterrupt")]
)
def test_live_widgets_become_a_static_picture_however_the_cell_ends(notebook, then, error):
    flag = notebook.folder / f"end-{error}"
    cell = notebook.start(LOOP.format(flag=str(flag), then=then))
    notebook.until(lambda: len(frames(cell)) >= 3)
    assert WIDGET in cell.displays[0] and "image/png" in cell.displays[1]
    flag.touch()
    if error == "KeyboardInterrupt":
        notebook.stop()
    assert notebook.finish(cell).error == error
    picture, hint = cell.displays
    assert picture.keys() == {"image/png", "text/plain"} and "%ddp_plot" in hint["text/plain"]
    opened = [m["content"] for m in cell.messages if m["msg_type"] == "comm_open"]
    assert {content["data"]["state"]["_model_module"] for content in opened} <= {
        "@jupyter-widgets/base",
        "@jupyter-widgets/controls",
    }


def test_a_panel_that_has_not_changed_is_not_drawn_again(notebook):
    cell = notebook.start("%%ddp --ranks 0\nnbddp.log(once=1.0)\n" + LOOP.format(flag="again", then="")[6:])
    notebook.until(lambda: len(frames(cell)) >= 5)
    redrawn = {m["content"]["comm_id"] for m in cell.messages if m["msg_type"] == "comm_msg" and m["buffers"]}
    (notebook.folder / "again").touch()
    notebook.finish(cell)
    assert len(redrawn) == 1


def test_widgets_do_not_pile_up(notebook):
    counts = []
    for _ in range(5):
        notebook.ok("%%ddp\nimport time\nnbddp.log(loss=1); time.sleep(0.6)")
        counts.append(notebook.value("len(get_ipython().kernel.comm_manager.comms)"))
    assert 0 < counts[-1] <= counts[-2]


def widget_ids(cell):
    opened = [m["content"] for m in cell.messages if m["msg_type"] == "comm_open"]
    return {content["data"]["state"].get("description"): content["comm_id"] for content in opened}


def send(kernel, comm_id, data):
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data}))


@pytest.mark.skipif(ipykernel.version_info < (7,), reason="an older ipykernel hears no widget during a cell")
def test_controls_and_the_strip_work_while_the_cell_runs(notebook):
    cell = notebook.start(
        "%%ddp\nimport time\nfor i in range(99): nbddp.log(x=(i % 2 + 1) ** rank); time.sleep(0.005)\ntime.sleep(1000) if rank else dist.barrier()"
    )

    def strip_says(text):
        return any(text in str(m["content"]) for m in cell.messages if m["msg_type"] == "comm_msg")

    notebook.until(lambda: strip_says("waiting in barrier") and strip_says("steps/s") and strip_says(" MB"))
    for control, value in [("Smoothing", 0.9), ("Log scale", True), ("Ranks", "1")]:
        before = len(frames(cell))
        send(notebook, widget_ids(cell)[control], {"method": "update", "state": {"value": value}})
        notebook.until(lambda before=before: len(frames(cell)) > before)
    send(notebook, widget_ids(cell)["Stop"], {"method": "custom", "content": {"event": "click"}})
    assert notebook.finish(cell).error == "KeyboardInterrupt"


def test_a_control_is_offered_only_while_it_is_heard(notebook):
    is_heard = ipykernel.version_info >= (7,)
    cell = notebook.start(LOOP.format(flag="offered", then=""))
    notebook.until(lambda: len(frames(cell)) >= 2)
    (notebook.folder / "offered").touch()
    assert ("Stop" in widget_ids(notebook.finish(cell))) == is_heard

    cell = notebook.ok(LOOP.format(flag="never", then="").replace("%%ddp", "%%ddp --background"))
    notebook.until(lambda: "Stop" in notebook.widgets)
    stop = notebook.widgets["Stop"]
    busy = notebook.start("import os, time\nwhile not os.path.exists('free'): time.sleep(0.01)")
    notebook.until(lambda: len(frames(busy) | frames(cell)) >= 3 and stop["disabled"] != is_heard)
    (notebook.folder / "free").touch()
    notebook.until(lambda: busy.done and not stop["disabled"])
    send(notebook, stop["comm_id"], {"method": "custom", "content": {"event": "click"}})
    notebook.until(lambda: "KeyboardInterrupt" in cell.shown)
    notebook.ok("%ddp_stop")


def test_tensorboard_has_every_point_when_the_cell_ends(notebook):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    notebook.ok("%%ddp --tensorboard 'my logs'\nfor i in range(3): nbddp.log({'val/acc': i + rank / 2}, step=10 * i)")
    events = EventAccumulator(str(notebook.folder / "my logs/rank1")).Reload().Scalars("val/acc")
    assert [(event.step, event.value) for event in events] == [(0, 0.5), (10, 1.5), (20, 2.5)]
    notebook.ok(
        f"%ddp import sys; sys.path.append({str(ROOT / 'tests')!r}); import jobs; job = jobs.make('tracked')[0]"
    )
    for epochs in (1, 2):
        notebook.ok(f"%ddp --tensorboard job job.resume(epochs={epochs})")
    events = EventAccumulator(str(notebook.folder / "job/rank0")).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(1, 17))


def test_named_runs_are_kept_and_overlaid(notebook):
    for name, slope in [("lr=0.1", 1), ("'_$big one$'", 2)]:
        notebook.ok(f"%%ddp --name {name}\nfor i in range(3): nbddp.log(loss=i * {slope} + rank)")
    notebook.ok("(axes,) = nbddp.current_cluster().runs.plot('loss').axes")
    assert notebook.value("[line.get_ydata().tolist() for line in axes.lines]") == [[0.5, 1.5, 2.5], [0.5, 2.5, 4.5]]
    assert notebook.value("[text.get_text() for text in axes.get_legend().get_texts()]") == ["lr=0.1", "_$big one$"]
    for line, caption in [
        ("", "mean over ranks"),
        ("loss lr=0.1", "2.5  ·  step 2"),
        ("loss --steps -2:-2 lr=0.1 --ranks 1 --smooth .5", "2  ·  step 1  ·  smoothed over 2"),
        ("--log loss lr=0.1 --ranks 0", "leaves out values of 0"),
    ]:
        picture = notebook.ok(f"%ddp_plot {line}").displays[0]
        assert "image/png" in picture and caption in picture["text/plain"]
    assert "They logged " in notebook.run("%ddp_plot lsos").traceback
    assert "The kept runs: lr=0.1" in notebook.run("%ddp_plot loss lr=1").traceback


def test_the_explorers_controls_change_the_saved_picture_and_the_values(notebook):
    notebook.ok("%%ddp --name '<b>'\nfor i in range(9): nbddp.log(fine=i / 3 + rank, coarse=i, step=100 + i)")
    notebook.ok("%%ddp\nfor i in range(5): nbddp.log(fine=-i)")
    cell = notebook.ok("%ddp_plot fine")

    def change(control, saying, **state):
        send(notebook, widget_ids(cell)[control], {"method": "update", "state": state})
        notebook.until(lambda: saying in cell.shown + str([own.get("value") for own in notebook.every_widget]))

    assert notebook.widgets["Runs"]["_options_labels"] == ["all", "<b>", "history"]
    change("At step", "At step 101: <div><b>&lt;b&gt;</b> 0.8333333333333333", value=101)
    change("Runs", "<b>rank 1</b> 1.3333333333333333", index=1)
    change("Steps", "fine: 1.5  ·  step 103", value=[100, 103])
    change("Ranks", "nothing from rank 4, so all are shown", value="4")
    change("Runs", "fine: -4  ·  step 4", index=2)
    change("Metric", "coarse: 8  ·  step 108", index=notebook.widgets["Metric"]["_options_labels"].index("coarse"))


def test_the_status_has_the_last_runs_ending_and_chart(notebook):
    notebook.run("%%ddp\nnbddp.log(loss=0.25); 1 / rank")
    status = notebook.ok("%ddp_pull rank\n%ddp_status")
    assert "has failed" in status.text and "ZeroDivisionError" in status.text and "loss: 0.25" in status.shown
    later = notebook.ok("%ddp pass\n%ddp_status")
    assert "(pass), has finished" in later.text and "ZeroDivisionError" in later.text and "loss: 0.25" in later.shown


def test_an_ordinary_notice_is_not_red(notebook):
    job = f"import sys; sys.path.append({str(ROOT / 'tests')!r}); import jobs; job = jobs.make('red')[0]"
    cell = notebook.ok(f"%%ddp --live\n{job}\njob.start(1); job.resume(epochs=1)")
    assert "ordinary cell" in cell.text and "Resumed from" in cell.text
    assert {output["name"] for output in cell.outputs if output["type"] == "stream"} == {"stdout"}


def test_nan_is_flagged_with_its_rank_and_step(notebook):
    cell = notebook.ok("%%ddp\nfor step in range(9): nbddp.log(loss=float('nan') if rank and step > 6 else 1)")
    assert "NaN on rank 1 at step 7" in cell.shown


def test_any_name_and_any_gathered_value_can_be_drawn(notebook):
    cell = notebook.ok(
        """%%ddp
nbddp.log({"$\\\\frac{ <b>損失</b>$": 1e308, "inf": float("inf")})
nbddp.all_gather(torch.arange(1000.0) * rank, name="vector")
nbddp.all_gather({"a": torch.zeros(2, 2), "b": "$x^"}, name="table")
for i in range(20): nbddp.log({f"metric {i}": float("nan") if (i, rank) == (19, 1) else i})
"""
    )
    assert "image/png" in cell.displays[0]
    assert cell.lines[0].startswith("Warning (not-finite): the logged value 'inf'")
    assert cell.lines[2:] == [
        "metric 19: NaN on rank 1 at step 0",
        "The first 12 of 24 charts. Draw others with nbddp.current_cluster().metrics.plot(name).",
    ]
    assert "<b>" not in cell.displays[0]["text/html"]


def test_without_widgets_a_plain_image_updates_and_what_is_kept_outlasts_the_cluster(tmp_path):
    with Kernel(tmp_path) as kernel:
        assert "nbddp.log" in kernel.run("%ddp_plot").traceback
        kernel.ok("%config DDPMagics.widgets = False\n%ddp_init -n 1")
        cell = kernel.start(LOOP.format(flag="end", then="").replace("%%ddp", "%%ddp --name a"))
        kernel.until(lambda: sum(m["msg_type"] == "update_display_data" for m in cell.messages) >= 2)
        assert "image/png" in cell.displays[0]
        (tmp_path / "end").touch()
        assert not any(m["msg_type"].startswith("comm") for m in kernel.finish(cell).messages)
        assert "has finished" in kernel.ok("%ddp_shutdown\n%ddp_status").text
        assert "image/png" in kernel.ok("%ddp_plot loss a").displays[0]
        kernel.ok("%ddp_init -n 1\nc = nbddp.current_cluster()")
        assert kernel.value("list(c.runs['a']), list(c.history), list(c.metrics)") == (["loss"], ["loss"], [])


def test_a_rank_that_keeps_the_others_waiting_is_named(notebook):
    cell = notebook.start(
        """%%ddp
import os, time
model = nbddp.parallelize(torch.nn.Linear(1, 1))
while not nbddp.all_gather(os.path.exists("seen")).any():
    time.sleep(0.3 * rank)  # rank 0 waits for this in backward
    nbddp.log(loss=(loss := model(torch.ones(1))))
    loss.backward()
"""
    )
    line = "line 5: time.sleep(0.3 * rank)"

    def strips():
        return [text for m in cell.messages if m["msg_type"] == "comm_msg" and line in (text := str(m["content"]))]

    notebook.until(strips)
    assert strips()[-1].count('title="waiting: ') == 2 and "Rank 1 spends" in strips()[-1]
    (notebook.folder / "seen").touch()
    assert notebook.finish(cell).text.count("Rank 1 spends") == 1
    (picture,) = notebook.ok("%ddp x = 1\n%ddp_profile").displays
    assert line in picture["text/plain"] and picture["text/html"].count('title="waiting: ') == 2
