import json
import signal
import subprocess

import pytest

from commands import NBDDP
from support import wait_until


def start(testbed, folder, line):
    command = testbed.command("login", *NBDDP, "check", "--json", *line.split())
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(testbed, process, code):
    printed, said = process.communicate()
    assert process.returncode == code, said
    testbed.await_clean()
    return printed and json.loads(printed)


def test_a_cut_link_is_named_and_neither_of_its_nodes(testbed, tmp_path):
    line = "--partition debug --gpu_per_node 1 --device cpu --nodes 2 --parallel-tests 50 --test_kind ddp --job_comment mine"
    with testbed.link_cut("node1", "node2"):
        report = finish(testbed, start(testbed, tmp_path, line), 1)
    assert [(row["host"], row["verdict"]) for row in report["devices"]] == [(f"node{n}", "ok") for n in (1, 2, 3)]
    assert {tuple(row["hosts"]): row["verdict"] for row in report["links"]} == {
        ("node1", "node2"): "no_answer",
        ("node1", "node3"): "ok",
        ("node2", "node3"): "ok",
    }
    assert report["exclude"] == "node2"
    assert [path.name for path in tmp_path.iterdir()] == ["results"]


def test_what_is_never_scheduled_is_untested(testbed, tmp_path):
    report = finish(
        testbed, start(testbed, tmp_path, "--partition debug --nodelist node[2-3] --job_timeout 1 --hold"), 2
    )
    assert [(row["host"], row["verdict"]) for row in report["devices"]] == [
        (f"node{n}", "untested") for n in (2, 2, 3, 3)
    ]
    assert "not scheduled in 1 s" in report["devices"][0]["evidence"] and not report["exclude"]


@pytest.mark.parametrize("where", ["--partition debug --nodelist node1", "--hosts node1 --gpu_per_node 2"])
def test_gpus_that_are_not_there_are_a_fault(testbed, tmp_path, where):
    report = finish(testbed, start(testbed, tmp_path, where), 1)
    assert [(row["host"], row["verdict"]) for row in report["devices"]] == [("node1", "device_error")] * 2
    assert report["exclude"] == ("" if "--hosts" in where else "node1")


@pytest.mark.parametrize(
    ("moment", "command", "cause"),
    [
        ("importing torch", "scancel {}", "cancelled"),
        ("burn-in", "scancel {}", "cancelled"),
        ("burn-in", "scontrol update job={} endtime=now", "time limit"),
    ],
)
def test_a_job_that_slurm_ends_accuses_nobody(testbed, tmp_path, moment, command, cause):
    process = start(testbed, tmp_path, "--partition debug --nodelist node[1-2] -n 1 --device cpu --duration 10m")
    next(said for said in process.stderr if moment in said or "burn-in" in said)
    (job,) = testbed.queue()
    testbed.run("login", *command.format(job).split())
    report = finish(testbed, process, 2)
    assert [row["verdict"] for row in report["devices"]] == ["untested"] * 2 and not report["exclude"]
    assert cause in report["devices"][0]["evidence"] and all(row["verdict"] == "ok" for row in report["links"])


def test_ctrl_c_cancels_every_job(testbed, tmp_path):
    process = start(testbed, tmp_path, "--partition debug --parallel_tests 3 --job_name mine --hold")
    wait_until(lambda: testbed.queue("%j") == ["mine"] * 3, pause_s=0.2)
    process.send_signal(signal.SIGINT)
    finish(testbed, process, 130)
