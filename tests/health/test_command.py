import json
import signal
import subprocess
import sys

import pytest

import faults
from commands import NBDDP, command
from nbddp.health.report import Report


@pytest.mark.skipif(sys.platform != "linux", reason="the faults are installed as ranks are forked")
def test_several_faults_at_once_hide_nothing(tmp_path):
    env = faults.environment(tmp_path, {0: "crashes", 2: "slightly_off", 4: "raises"})
    arguments = ["check", "--gpu_per_node", "5", "--device", "cpu", "--json", "--output_folder", "out"]
    done = subprocess.run([*NBDDP, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    assert [row["verdict"] for row in report["devices"]] == ["device_error", "ok", "wrong_result", "ok", "device_error"]
    assert [(row["ranks"], row["verdict"]) for row in report["links"]] == [([1, 3], "ok")]
    (saved,) = (tmp_path / "out").iterdir()
    assert Report.load(saved).devices == report["devices"]
    assert "Checking" in done.stderr and "--exclude" not in done.stderr and not report["exclude"]


@pytest.mark.parametrize(("option", "rows"), [("--gpu_per_node=2", 2), ("--gpus=0,1", 2), ("--device=cuda", 1)])
def test_gpus_that_are_not_there_are_a_fault(tmp_path, monkeypatch, option, rows):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = command(tmp_path, "check", "--json", option)
    assert done.returncode == 1 and "Leave out the option" in done.stderr
    assert [row["verdict"] for row in json.loads(done.stdout)["devices"]] == ["device_error"] * rows


def test_ctrl_c_saves_and_prints_what_was_found(tmp_path):
    line = [*NBDDP, "check", "-n", "1", "--device", "cpu", "--duration", "1h"]
    with subprocess.Popen(line, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(said for said in process.stderr if "burn-in" in said)
        process.send_signal(signal.SIGINT)
        printed = process.communicate()[0]
    (saved,) = (tmp_path / "results").iterdir()
    assert process.returncode == 130 and "1 ok" in printed and "stopped before its end" in printed
    assert [row.verdict for row in Report.load(saved).devices] == ["ok"]


def test_bad_options_start_nothing_and_exit_with_2(tmp_path):
    done = command(tmp_path, "check", "--cluster", "kubernetes")
    assert (done.returncode, done.stdout) == (2, "") and "expected slurm, ssh or local" in done.stderr
    assert not list(tmp_path.iterdir())
