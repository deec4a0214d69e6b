"""With the real libraries: offline, in a folder, or against a port of the test's own."""

import contextlib
import json
import math
import socket
import sqlite3
import struct
from array import array

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbddp
from nbddp.protocol.rank import Points
from nbddp.results.trackers.rows import RowMerger
from support import has_ended, stop_when, wait_until

LOGGING = "for i in range(300): nbddp.log(loss=i + rank)\nif rank: nbddp.log({'val@1': float('nan')}, step=7)"


@pytest.fixture(autouse=True)
def nothing_leaves_this_machine(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (settings | {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}).items():
        monkeypatch.setenv(name, value)


def trackers():
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if "nbddp.results.trackers.main" in process.cmdline() else []
    return found


def wandb_records(path):
    """The file is a header and then blocks of 32 kB, across which a record may be split."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_each_gets_one_run_for_all_ranks_while_no_notebook_is_attached(kept, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def query(text):
        with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
            return store.execute(text).fetchall()

    waiting = f"import os, time\nwhile not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)\n"
    with nbddp.Cluster(2, device="cpu", keep="tracked") as cluster:
        cluster.run(waiting + LOGGING, background=True, name="a", wandb="digits", mlflow="my digits", tensorboard="tb")
        wait_until(lambda: sum("nbddp.results.trackers.main" in p.cmdline() for p in kept.processes("tracked")) == 3)
        senders = [p for p in kept.processes("tracked") if "nbddp.results.trackers.main" in p.cmdline()]
    (tmp_path / "go").touch()
    wait_until(lambda: all(map(has_ended, senders)), 180)

    assert query("select runs.name, status, experiments.name from runs join experiments using (experiment_id)") == [
        ("a", "FINISHED", "my digits")
    ]
    for key, offset in [("loss", 0.5), ("loss/rank0", 0), ("loss/rank1", 1)]:
        found = query(f"select step, value from metrics where key = '{key}' order by step")
        assert found == [(step, step + offset) for step in range(300)]
    assert query("select step, is_nan from metrics where key = 'val_1'") == [(7, 1)]

    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    assert {(r.run.project, r.run.display_name) for r in records if r.HasField("run")} == {("digits", "a")}
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records]
    losses = [(row["nbddp/step"], row["loss"], row["loss/rank1"]) for row in rows if "loss" in row]
    assert losses == [(step, step + 0.5, step + 1) for step in range(300)]
    assert [row["nbddp/step"] for row in rows if "val@1" in row] == [7]

    events = EventAccumulator(str(tmp_path / "tb/rank1")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(step, step + 1) for step in range(300)]


def test_a_tracker_that_hangs_dies_or_is_down_costs_only_its_own_points(monkeypatch, capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, nbddp.Cluster(1, device="cpu") as cluster:
        server.settimeout(120)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        done, callers = tmp_path / "done", []
        with (
            stop_when(lambda: done.exists() and not callers.append(server.accept()[0])),
            pytest.raises(KeyboardInterrupt),
        ):
            cluster.run(f"import time\n{LOGGING}\nopen({str(done)!r}, 'w').close(); time.sleep(1000)", mlflow="x")
        assert "--mlflow: The last points are still being sent" in capsys.readouterr().out
        assert len(cluster.metrics["loss"].steps) == 300

        (hanging,) = trackers()
        hanging.kill()
        wait_until(lambda: cluster.run("pass") or "--mlflow: Its process has ended early" in capsys.readouterr().out)

        callers[0].close()
        server.close()
        cluster.run("nbddp.log(loss=1)", mlflow="x")
        wait_until(
            lambda: "Not all points could be sent" in capsys.readouterr().out or cluster.run("pass"), pause_s=0.2
        )


@pytest.mark.parametrize(
    ("option", "words"),
    [({"wandb": "a#b"}, "TEAM/PROJECT"), ({"mlflow": " "}, "Try --mlflow"), ({"tensorboard": "/dev/null/x"}, "Name a folder")],
)  # fmt: skip
def test_a_bad_place_is_refused_at_once(option, words):
    from nbddp.results.trackers.choosing import trackings

    with pytest.raises(nbddp.UsageError, match=words):
        trackings(**dict.fromkeys(["tensorboard", "wandb", "mlflow"]) | option)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=8), st.randoms(use_true_random=False))
def test_the_ranks_values_meet_in_one_row_however_they_arrive(steps, random):
    merger, rows, sent = RowMerger(3), [], [0, 0, 0]
    for rank in random.sample([0, 1, 2] * len(steps), 3 * len(steps)):
        merger.add(rank, Points({"x": 1}, array("q", [steps[sent[rank]]]), array("d", [sent[rank] + rank]), 0), 0)
        sent[rank] += 1
        rows += merger.take(0)
    assert [(row.step, row.values()["x"]) for row in rows] == [(step, at + 1) for at, step in enumerate(steps)]
    assert not list(merger.take(math.inf))
