import re
from pathlib import Path

import pytest

import floods


@pytest.mark.parametrize("kind", floods.PRINTING)
def test_a_flood_can_be_stopped_and_stays_within_jupyters_limits(notebook, kind):
    flag = notebook.folder / f"{kind} has run"
    cell = notebook.start(floods.endless(f"{floods.PRINTING[kind]}; i == 150 and open({str(flag)!r}, 'w').close()"))
    notebook.until(flag.exists)
    notebook.stop()
    assert notebook.finish(cell).error == "KeyboardInterrupt" and "still" not in cell.traceback
    messages, sent = floods.busiest_window(cell)
    assert messages <= floods.MOST_MESSAGES and sent <= floods.MOST_BYTES
    assert floods.saved_bytes(cell) < 2_000_000
    assert notebook.ok("%ddp print('end')").lines[-1].endswith("] end")


def test_a_line_of_100_mb_shows_its_ends_and_is_whole_in_the_log(notebook):
    notebook.ok("%ddp_restart --ranks 1")  # a fresh log
    cell = notebook.ok("%%ddp --ranks 1\nprint('head' + 'x' * 100_000_000 + 'tail')")
    assert cell.lines[0].startswith("[1] headx") and cell.lines[-1].endswith("xtail")
    assert floods.saved_bytes(cell) < 250_000  # it is read in pieces as it comes, and the last 20 are shown
    pattern = Path(re.search(r"The whole of it is in (\S+)", cell.text)[1])
    assert any(
        0 <= log.stat().st_size - 100_000_009 < 100 for log in pattern.parent.glob(pattern.name)
    )  # gloo may greet


def test_invalid_utf8_is_replaced_and_the_rest_is_kept(notebook):
    cell = notebook.ok(
        "%%ddp\nimport os\nos.write(1, b'a\\xff\\xc3b \\xc3'); os.write(1, b'\\xa9\\n'); print('\\udc80')"
    )
    assert cell.lines == ["[0-1] a\ufffd\ufffdb é", "[0-1] \\udc80"]


def test_a_flood_costs_no_error_and_no_metric(notebook):
    cell = notebook.run(
        "%%ddp\nfor i in range(30_000): print(rank, i, 'x' * 100); nbddp.log(kept=i + rank)\nassert rank == 0, 'the error'"
    )
    assert "too much output" in cell.text and "AssertionError: the error" in cell.traceback
    assert notebook.value(
        "nbddp.current_cluster().metrics['kept'].values.tolist() == [[i, i + 1] for i in range(30_000)]"
    )
