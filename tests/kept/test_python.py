"""A kept cluster, from Python: what it saves when it is left alone, and the records by which it is found."""

import csv
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import nbddp
from commands import command
from keeping import TRAINING
from nbddp.launch import kept as records
from support import ROOT, has_ended, wait_until


def left_alone(kept, cluster):
    """Returns what the next to attach is told."""
    started = kept.processes(cluster.options.keep)
    cluster.detach()
    wait_until(lambda: all(map(has_ended, started)))
    with pytest.raises(nbddp.UsageError, match="no longer running") as caught:
        nbddp.attach()
    return str(caught.value)


def loaded(path):
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1))
    plain = nbddp.load(path, {"model": model, "optimizer": (optimizer := torch.optim.Adam(model.parameters()))})
    (steps,) = {int(state["step"]) for state in optimizer.state.values()}
    return torch.cat([p.detach().flatten() for p in model.parameters()]).tolist(), steps, plain


def test_left_alone_it_saves_and_ends_but_stays_for_as_long_as_it_cannot(kept, tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    with nbddp.Cluster(2, device="cpu", keep="idle", idle="1s") as cluster:
        cluster.run(TRAINING + "nets = {'critic': nn.Linear(2, 2)}; scale = torch.ones(2, requires_grad=True)")
        cluster.run(
            "import copy; best = copy.deepcopy(nets['critic'].state_dict()); plan = nn.Linear(2, 2, device='meta')\n"
            "half = nn.Sequential(nn.Linear(1, 1), nn.LazyLinear(3))\n"
            "trainer = [[[[torch.optim.lr_scheduler.StepLR(optimizer, 9)]]]]"
        )
        cluster.run("train(lambda: step == 5); final = weights()", name="../a b")
        final = cluster.pull("final")
        monkeypatch.chdir(tmp_path)
        folder.rmdir()
    wait_until(lambda: "could not save" in kept.records()["idle"]["remark"])
    cluster = nbddp.Cluster(2, device="cpu", keep="idle", idle=1)
    assert "could not save, so it stayed" in capsys.readouterr().out and cluster.pull("final") == final

    folder.mkdir()
    cluster.run("time.sleep(0.5); print('last words'); 1 / 0", background=True)
    told = left_alone(kept, cluster)
    saved = Path(re.search(r"are in (\S+)", told)[1])
    assert saved.parent == folder and saved.stat().st_mode & 0o777 == 0o700
    assert "has best, half, model, nets['critic'], optimizer, scale, scheduler, for" in told
    weights, steps, plain = loaded(saved / "checkpoint.pt")
    assert (weights, steps, plain["scale"].tolist()) == (final, 5, [1, 1])
    assert (list(plain["best"]), list(plain["half"])) == (["weight", "bias"], ["0.weight", "0.bias"])
    assert re.search(
        r"(?s)\[0-1\] step 1\n.*\[0-1\] last words\n.*ZeroDivisionError", (saved / "output.txt").read_text()
    )
    cluster.metrics.to_csv("own.csv")
    assert len(list(csv.reader(Path("own.csv").read_text().splitlines()))) == 11
    assert (saved / "metrics.csv").read_text() == (saved / "metrics-1-.._a_b.csv").read_text() == Path("own.csv").read_text()  # fmt: skip
    assert str(saved) in command(tmp_path, "list").stdout


def test_a_death_with_nobody_there_costs_only_that_rank_and_the_survivor_is_saved(kept, tmp_path, monkeypatch, kernel):
    monkeypatch.chdir(tmp_path)
    cluster = nbddp.Cluster(2, device="cpu", keep="idle", idle=1)
    cluster.run(TRAINING + "train(lambda: step == 5); final = weights()")
    final = cluster.pull("final")
    cluster.run("time.sleep(0.5); rank or os._exit(1); train(lambda: False)", background=True)
    (path,) = re.findall(r"\S+\.pt", left_alone(kept, cluster))
    assert path.endswith("checkpoint-rank1.pt") and loaded(path)[:2] == (final, 5)

    cell = kernel.run("%ddp_init --keep idle --nprocs 1 --device cpu")
    assert cell.error == "Attached" and path in cell.text
    kernel.ok("%ddp_init --keep idle --nprocs 1 --device cpu\n%ddp_shutdown")


def test_a_restart_may_start_and_stop_keeping_and_ranks_or_a_supervisor_that_have_gone_are_reported(kept, capsys):
    cluster = nbddp.Cluster(1, device="cpu")
    with pytest.raises(nbddp.UsageError, match="Only a kept cluster"):
        cluster.detach()
    cluster.run("nbddp.log(x=1.0)")
    cluster.restart(keep="now")
    assert list(kept.records()) == ["now"] and list(cluster.metrics) == ["x"]
    cluster.detach()
    psutil.Process(kept.records()["now"]["pid"]).children()[0].kill()  # the keeper
    kept.await_run("now", "its ranks are gone")
    cluster = nbddp.Cluster(2, device="cpu", keep="now")
    assert "keeper was killed" in capsys.readouterr().out and cluster.gather("rank") == [0, 1]
    started = kept.processes("now")
    started[0].kill()
    wait_until(lambda: cluster.ending and all(map(has_ended, started)))
    for attempt in (lambda: cluster.run("pass"), nbddp.attach):
        with pytest.raises(nbddp.NbddpError, match="log") as caught:
            attempt()
        assert "keeper" in Path(str(caught.value).split()[-1]).read_text()
    assert "no longer running" in command(".", "shutdown", "now").stdout and not kept.records()
    cluster.restart(keep=None)
    cluster.run("pass")
    cluster.shutdown()


def test_an_abandoned_start_is_taken_up_and_a_dead_clients_child_does_not_hold_the_cluster(kept, tmp_path):
    script = """
import os, resource, sys, nbddp
from nbddp.launch.supervisors.here import Here
resource.setrlimit(resource.RLIMIT_NOFILE, (2000, 2000))
many_files = [open(os.devnull) for _ in range(1100)]
Here("early").start()
nbddp.Cluster(1, device="cpu", keep="early", idle=1).run("pass")
print("started", flush=True)
os.kill(os.getpid(), 9) if os.fork() else sys.stdin.read()
os._exit(0)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as client:
        assert client.stdout.readline() == b"started\n"
        wait_until(lambda: "held no model" in kept.records()["early"]["ending"])


@pytest.fixture
def stored(kept):
    """Puts the record of format 1 in place, with some changes."""

    def store(**changes):
        fields = json.loads((ROOT / "tests/fixtures/kept-format-1.json").read_text()) | changes
        (records.private_folder("kept") / "resnet.json").write_text(json.dumps(fields))

    yield store
    shutil.rmtree(kept.folder / "nbddp")


def test_a_record_of_format_1_says_where_the_results_are(stored):
    stored()
    with pytest.raises(nbddp.UsageError, match=r"nbddp-resnet-20261230-101500/checkpoint\.pt on gpu1 has model"):
        nbddp.attach("resnet")
    stored(format=2)
    with pytest.raises(nbddp.NbddpError, match="a newer nbddp's"):
        nbddp.attach("resnet")


def test_another_login_node_is_named_and_nothing_is_started(stored, tmp_path):
    stored(ending="", written_at=time.time())
    for attempt in (nbddp.attach, lambda: nbddp.Cluster(keep="resnet")):
        with pytest.raises(nbddp.UsageError, match="`ssh gpu1`"):
            attempt()
    assert "gpu1" in command(tmp_path, "shutdown", "resnet").stderr
    command(tmp_path, "shutdown", "resnet", "--forget")
    assert records.names() == []


def test_another_version_is_named_and_nothing_is_changed(stored):
    this_process = {"pid": os.getpid(), "token": psutil.Process().cmdline()[0]}
    stored(ending="", host=socket.gethostname(), **this_process)
    with pytest.raises(nbddp.UsageError, match=r"protocol 0000000.*Nothing was changed.*/opt/env/bin/python"):
        nbddp.Cluster(keep="resnet")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "../up"}, "cannot name a kept cluster"),
        ({"keep": "a b"}, "cannot name a kept cluster"),
        ({"keep": True}, "cannot name a kept cluster"),
        ({"idle": "2h"}, "Add --keep NAME"),
        ({"keep": "a", "idle": "soon"}, "--idle soon: expected"),
        ({"keep": "a", "idle": 0}, "Try --idle 2h"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(nbddp.UsageError, match=message):
        nbddp.Cluster(**options)
