import pytest
from support import Kernel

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
    assert WIDGET in cell.displays[0]
    flag.touch()
    if error == "KeyboardInterrupt":
        notebook.stop()
    assert notebook.finish(cell).error == error
    assert [data.keys() for data in cell.displays] == [{"image/png", "text/plain"}]
    opened = [m["content"] for m in cell.messages if m["msg_type"] == "comm_open"]
    assert {content["data"]["state"]["_model_module"] for content in opened} <= {
        "@jupyter-widgets/base",
        "@jupyter-widgets/controls",
    }
    assert {c["comm_id"] for c in opened} == {
        m["content"]["comm_id"] for m in cell.messages if m["msg_type"] == "comm_close"
    }


def test_a_panel_that_has_not_changed_is_not_drawn_again(notebook):
    cell = notebook.start("%%ddp --ranks 0\nnbddp.log(once=1.0)\n" + LOOP.format(flag="again", then="")[6:])
    notebook.until(lambda: len(frames(cell)) >= 5)
    (notebook.folder / "again").touch()
    notebook.finish(cell)
    assert len({m["content"]["comm_id"] for m in cell.messages if m["msg_type"] == "comm_msg" and m["buffers"]}) == 1


def test_nan_is_flagged_with_its_rank_and_step(notebook):
    cell = notebook.ok("%%ddp\nfor step in range(9): nbddp.log(loss=float('nan') if rank and step > 6 else 1)")
    assert "NaN on rank 1 at step 7" in cell.shown


def test_any_name_and_any_gathered_value_can_be_drawn(notebook):
    cell = notebook.ok(
        """%%ddp
nbddp.log({"$\\\\frac{ <b>損失</b>$": 1e308, "inf": float("inf")})
nbddp.all_gather(torch.arange(1000.0) * rank, name="vector")
nbddp.all_gather({"a": torch.zeros(2, 2), "b": "$x^"}, name="table")
for i in range(20): nbddp.log({f"metric {i}": i})
"""
    )
    assert "image/png" in cell.displays[0]
    assert cell.lines == ["The first 12 of 24 charts. Draw others with cluster.metrics.plot(name)."]


def test_without_widgets_a_plain_image_updates(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.ok("%config DDPMagics.widgets = False\n%ddp_init -n 1")
        cell = kernel.start(LOOP.format(flag="end", then=""))
        kernel.until(lambda: sum(m["msg_type"] == "update_display_data" for m in cell.messages) >= 2)
        assert "image/png" in cell.displays[0]
        (tmp_path / "end").touch()
        assert not any(m["msg_type"].startswith("comm") for m in kernel.finish(cell).messages)
