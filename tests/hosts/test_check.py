import json
import signal
import subprocess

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
    line = "--partition debug --gpu_per_node 1 --nodes 2 --parallel-tests 50 --test_kind ddp --job_comment mine"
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


def test_ctrl_c_cancels_every_job(testbed, tmp_path):
    process = start(testbed, tmp_path, "--partition debug --parallel_tests 3 --job_name mine --hold")
    wait_until(lambda: testbed.queue("%j") == ["mine"] * 3, pause_s=0.2)
    process.send_signal(signal.SIGINT)
    finish(testbed, process, 130)
