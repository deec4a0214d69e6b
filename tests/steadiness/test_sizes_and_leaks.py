import csv
import glob
import html
import os
import resource
import tempfile
from array import array

import numpy as np
import psutil
import pytest
import torch

import nbddp
from nbddp.client.status import RankStatus, Status
from nbddp.protocol.rank import Points
from nbddp.results.run_metrics import RunMetrics
from support import wait_until

HOSTILE = ["<img src=x onerror=alert(1)>", "$\\frac{1}{$", "=cmd|' /C calc'!A0", 'a,"b"\nc']


def test_a_second_cluster_leaves_no_thread_descriptor_or_file(monkeypatch):
    def held():
        return psutil.Process().num_threads(), psutil.Process().num_fds()

    def cycle():
        with nbddp.Cluster(1, device="cpu") as cluster:
            cluster.run("dist.barrier(); nbddp.log(x=1.0)")

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        cycle()  # libraries keep what they make at first use
        threads, descriptors = held()
        cycle()
        wait_until(lambda: held()[0] <= threads and held()[1] <= descriptors, 10, "threads and descriptors to go")
        assert os.listdir(folder) == []


def test_ranks_forget_old_cells_but_not_the_source_of_a_function(pair):
    pair.run("import linecache\ndef old():\n    return 1 / 0")
    for number in range(150):
        pair.run(f"x = {number}")
    pair.run("cells = sum(name.startswith('<ipython-input') for name in linecache.cache)")
    assert max(pair.gather("cells")) < 110
    with pytest.raises(nbddp.RankError, match="return 1 / 0"):
        pair.run("old()")


@pytest.mark.parametrize("steps", [[0, 1, 2, 3], [0, 1, 10, 20], [0, 5, 2**31, 2**52], [-(2**40), 0, 1, 2]])
def test_steps_come_back_as_they_were_logged_however_they_are_stored(steps):
    board = RunMetrics(1)
    metrics = board.logged
    for step in steps:
        board.add(0, Points({"x": 1}, array("q", [step]), array("d", [1.0]), 0))
    assert metrics["x"].steps.tolist() == steps and metrics["x"].steps.dtype == np.int64


def test_hostile_names_stay_text_in_charts_and_csv(pair, tmp_path):
    pair.push({"names": HOSTILE})
    pair.run("nbddp.log(dict.fromkeys(names, 1.0))")
    figure = pair.metrics.plot(*HOSTILE)
    figure.savefig(tmp_path / "chart.png")  # as mathematics, the second name would raise
    assert [axes.texts[0].get_text() for axes in figure.axes] == [name.replace("\n", " ") for name in HOSTILE]
    pair.metrics.to_csv(tmp_path / "metrics.csv")
    with open(tmp_path / "metrics.csv", newline="") as file:
        names = {row["metric"] for row in csv.DictReader(file)}
    assert names == {HOSTILE[0], HOSTILE[1], "'" + HOSTILE[2], HOSTILE[3]}


@pytest.mark.parametrize("host", HOSTILE)
def test_a_hostile_host_name_stays_text(host):
    table = Status([RankStatus(0, host, 1, "cpu", "gloo", "idle")])._repr_html_()
    assert f"<td>{html.escape(host)}</td>" in table and table.startswith('<table class="tex2jax_ignore')


def test_a_signal_that_lands_inside_print_is_delivered_as_print_returns(pair):
    pair.run(
        """
import signal, sys
def signal_once_inside_write(frame, event, _):
    if event == "c_call" and frame.f_code.co_name == "write":
        sys.setprofile(None)
        signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
try:
    sys.setprofile(signal_once_inside_write)
    sys.stdout.write("")
    interrupted_in = "nothing"
except KeyboardInterrupt:
    interrupted_in = "write"
"""
    )
    assert pair.gather("interrupted_in") == ["write", "write"]


def test_10_000_names_all_arrive(pair):
    pair.run(
        "import time\nfor step in range(2): nbddp.log({f'm{k}': k + step + rank / 2 for k in range(10_000)}); time.sleep(0.15)"
    )
    for k in range(10_000):
        assert pair.metrics[f"m{k}"].values.tolist() == [[k, k + 0.5], [k + 1, k + 1.5]]


def parcels(cluster):
    cluster.run("folder = __import__('multiprocessing').current_process()._config['tempdir']")
    folders = cluster.pull("folder"), cluster._attachment.connection._link.parcels.folder
    return [path for folder in folders for path in glob.glob(f"{folder}/parcel-*")]


@pytest.mark.parametrize("make", [torch.arange, np.arange])
def test_a_large_value_is_each_ranks_own_and_leaves_no_file(pair, make):
    pair.push({"x": make(1_000_000), "raw": b"\1" * 5_000_000})
    pair.run("x += rank; assert raw == b'\\1' * 5_000_000")
    for rank, value in enumerate(pair.gather("x")):
        value += 1
        assert (value == make(1_000_000) + rank + 1).all()
    assert parcels(pair) == []


def test_with_no_room_on_the_disk_it_goes_through_the_sockets(pair):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    pair.run(f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, {limits[1]}))")
    pair.run("x = torch.arange(1_000_000)")
    assert torch.equal(pair.pull("x"), torch.arange(1_000_000))
    pair.run(f"resource.setrlimit(resource.RLIMIT_FSIZE, {limits})")
    assert parcels(pair) == []
