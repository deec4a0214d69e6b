"""Many hosts behind one jump host."""

import os

from nbddp.launch.remote.ssh import SshLauncher
from support import wait_until

# A login lasts until there is a file "go". What is sent after it never starts, so no host frees its turn by being ready.
SSH = """#!/bin/sh
cd {folder}; touch logging-in.$$
echo $(ls | grep -c logging-in) >>at-once
until [ -e go ]; do sleep 0.05; done
rm logging-in.$$
head -n 2 | tail -n 1 | sh
exec cat 3>&1 >/dev/null
"""


def test_fewer_than_ten_logins_are_under_way_at_once_and_all_get_their_turn(tmp_path, monkeypatch):
    (tmp_path / "ssh").write_text(SSH.format(folder=tmp_path))
    (tmp_path / "ssh").chmod(0o755)
    (counts := tmp_path / "at-once").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    launcher = SshLauncher([f"n{number}" for number in range(24)], (), None)
    try:
        wait_until(lambda: len(counts.read_text().split()) >= 8)
        (tmp_path / "go").touch()
        wait_until(lambda: len(counts.read_text().split()) == 24, timeout_s=25)
    finally:
        launcher.close()
    assert max(map(int, counts.read_text().split())) == 8
