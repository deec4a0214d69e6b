import contextlib
import json
import signal
import subprocess

import pytest

from commands import NBDDP
from support import wait_until


@pytest.fixture
def start(testbed, tmp_path):
    """A check that outlasts its test is ended, so that the next test has Slurm to itself."""
    with contextlib.ExitStack() as stack:

        def start(line, *words):
            command = testbed.command("login", *NBDDP, "check", "--json", *line.split(), *words)
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
            stack.callback(process.terminate)
            return process

        yield start
    testbed.await_clean()


def finish(testbed, process, code):
    printed, said = process.communicate()
    assert process.returncode == code, said
    testbed.await_clean()
    return printed and json.loads(printed)


def test_a_cut_link_is_named_and_neither_of_its_nodes(testbed, start, tmp_path):
    line = "--partition debug --gpu_per_node 1 --device cpu --nodes 2 --parallel-tests 50 --test_kind ddp --job_comment mine"
    with testbed.link_cut("node1", "node2"):
        report = finish(testbed, start(line), 1)
    assert [(row["host"], row["verdict"]) for row in report["devices"]] == [(f"node{n}", "ok") for n in (1, 2, 3)]
    assert {tuple(row["hosts"]): row["verdict"] for row in report["links"]} == {
        ("node1", "node2"): "no_answer",
        ("node1", "node3"): "ok",
        ("node2", "node3"): "ok",
    }
    assert report["exclude"] == "node2"
    assert [path.name for path in tmp_path.iterdir()] == ["results"]


def test_what_is_never_scheduled_is_untested(testbed, start):
    report = finish(testbed, start("--partition debug --nodelist node[2-3] --job_timeout 1 --hold"), 2)
    assert [(row["host"], row["verdict"]) for row in report["devices"]] == [
        (f"node{n}", "untested") for n in (2, 2, 3, 3)
    ]
    assert "not scheduled in 1 s" in report["devices"][0]["evidence"] and not report["exclude"]


@pytest.mark.parametrize("where", ["--partition debug --nodelist node1", "--hosts node1 --gpu_per_node 2"])
def test_gpus_that_are_not_there_are_a_fault(testbed, start, where):
    report = finish(testbed, start(where), 1)
    assert [(row["host"], row["verdict"]) for row in report["devices"]] == [("node1", "device_error")] * 2
    assert report["exclude"] == ("" if "--hosts" in where else "node1")


@pytest.fixture
def neighbour(testbed):
    """Another job, which keeps node1 from being idle."""
    job = testbed.run("login", "sbatch", "--parsable", "-wnode1", "-o/dev/null", "--wrap=sleep 600").strip()
    wait_until(lambda: testbed.queue("%T") == ["RUNNING"], pause_s=0.2)
    yield job
    testbed.run("login", "scancel", job)


def setup_that_halts_at(moment, reached):
    if moment == "setup":  # the job is then COMPLETING for long enough to be seen so
        return f"trap 'sleep 5; exit' TERM; touch {reached}; sleep 600 & wait"
    events = {"host's import": ("import", "torch"), "rank's start": ("os.putenv", b"LOCAL_RANK")}
    (reached.parent / "sitecustomize.py").write_text(
        "import sys, time\n"
        "def halt(event, args):\n"
        f"    if (event, *args[:1]) == {events.get(moment)!r}:\n"
        f"        open({str(reached)!r}, 'w').close()\n"
        "        time.sleep(600)\n"
        "sys.addaudithook(halt)\n"
    )
    return f"export PYTHONPATH={reached.parent}"


@pytest.mark.parametrize(
    ("moment", "command", "cause"),
    [
        *[
            (moment, "scancel {}", "was cancelled from outside, as by scancel")
            for moment in ("queue", "setup", "host's import", "rank's start", "burn-in")
        ],
        ("burn-in", "scontrol update job={} endtime=now", "reached its time limit"),
    ],
)
def test_a_job_that_slurm_ends_accuses_nobody_and_no_other_follows(
    testbed, start, neighbour, tmp_path, moment, command, cause
):
    reached = tmp_path / "reached"
    line = "--partition debug --nodelist node[1-2] -n 1 --device cpu --duration 10m --setup"
    process = start(line, setup_that_halts_at(moment, reached), *["--hold"] * (moment == "queue"))
    (job,) = wait_until(lambda: set(testbed.queue()) - {neighbour}, pause_s=0.2)
    if moment == "burn-in":
        next(said for said in process.stderr if moment in said)
    elif moment != "queue":
        wait_until(reached.exists)
    testbed.run("login", *command.format(job).split())
    wait_until(lambda: process.poll() is not None or set(testbed.queue()) - {neighbour, job}, 120, pause_s=0.2)
    assert not set(testbed.queue()) - {neighbour, job}
    report = json.loads(process.communicate()[0])
    assert process.returncode == 2 and not report["exclude"]
    found = [(row["host"], row["verdict"], row["evidence"]) for row in report["devices"]]
    assert found == [(host, "untested", f"Slurm job {job} {cause}.") for host in ("node1", "node2")]
    assert all(row["verdict"] == "ok" for row in report["links"]) and "%ddp" not in str(report["notes"])


def test_ctrl_c_cancels_every_job(testbed, start):
    process = start("--partition debug --parallel_tests 3 --job_name mine --hold")
    wait_until(lambda: testbed.queue("%j") == ["mine"] * 3, pause_s=0.2)
    process.send_signal(signal.SIGINT)
    finish(testbed, process, 130)
