import json
import subprocess
import sys

import pytest

import faults
from commands import NBDDP, command
from nbddp.health.report import Report


@pytest.mark.skipif(sys.platform != "linux", reason="the faults are installed as ranks are forked")
def test_several_faults_at_once_hide_nothing(tmp_path):
    env = faults.environment(tmp_path, {0: "crashes", 2: "slightly_off", 4: "raises"})
    arguments = ["check", "--gpu_per_node", "5", "--json", "--output_folder", "out"]
    done = subprocess.run([*NBDDP, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    assert [row["verdict"] for row in report["devices"]] == ["device_error", "ok", "wrong_result", "ok", "device_error"]
    assert [(row["ranks"], row["verdict"]) for row in report["links"]] == [([1, 3], "ok")]
    (saved,) = (tmp_path / "out").iterdir()
    assert Report.load(saved).devices == report["devices"]
    assert "Checking" in done.stderr and f"--exclude {report['devices'][0]['host']}" in done.stderr


def test_bad_options_start_nothing_and_exit_with_2(tmp_path):
    done = command(tmp_path, "check", "--cluster", "kubernetes")
    assert (done.returncode, done.stdout) == (2, "") and "expected slurm, ssh or local" in done.stderr
    assert not list(tmp_path.iterdir())
