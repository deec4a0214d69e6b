"""Real Slurm and sshd on the hosts login and node1 to node3, which are network namespaces of this machine."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from support import Kernel, has_ended, require, wait_until

SCRIPT = Path(__file__).with_suffix(".sh")
NODES = ("node1", "node2", "node3")


class Testbed:
    __test__ = False

    def __init__(self, folder):
        self._state = folder / "testbed-state"

    def command(self, host, *words):
        return [str(self._state / "on"), host, *map(str, words)]

    def run(self, host, *words, **options):
        done = subprocess.run(self.command(host, *words), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def kernel(self, folder, *prefix, host="login", **env):
        """``prefix`` stands before the kernel's command, as salloc would."""
        return Kernel(folder, self.command(host, *prefix), **env)

    def holder(self, host):
        """The id of a process that is in its namespaces."""
        return (self._state / f"{host}.pid").read_text().strip()

    def queue(self, fields="%i"):
        return self.run("login", "squeue", "--noheader", "-o", fields).splitlines()

    def processes(self, module="nbddp.launch"):
        """Ours, on any of its hosts."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                mark = Path(f"/proc/{process.pid}/root/run/testbed.id").read_text()
                is_member = mark.rstrip("\0") == str(self._state.parent) and not has_ended(process)
                if is_member and any(re.search(module, word) for word in process.cmdline()):
                    found.append(process)
        return found

    def await_clean(self):
        wait_until(lambda: not self.queue(), what="an empty queue", pause_s=0.2)
        wait_until(lambda: not self.processes(), what="the end of the hosts' processes", pause_s=0.2)

    @contextlib.contextmanager
    def unplugged(self, host):
        """Its packets vanish, and nobody is told."""
        self.run("switch", "ip", "link", "set", host, "nomaster")
        try:
            yield
        finally:
            self.run("switch", "ip", "link", "set", host, "master", "br0")

    @contextlib.contextmanager
    def down(self, node):
        """On Slurm's word."""
        self.run("login", "scontrol", "update", f"nodename={node}", "state=down", "reason=test")
        try:
            yield
        finally:
            self.run("login", "scontrol", "update", f"nodename={node}", "state=idle")

    @contextlib.contextmanager
    def link_cut(self, one, other):
        """Between two nodes. Each still reaches all the others."""
        routes = [(host, "unreachable", f"10.77.0.1{peer[-1]}") for host, peer in ((one, other), (other, one))]
        for host, *route in routes:
            self.run(host, "ip", "route", "add", *route)
        try:
            yield
        finally:
            for host, *route in routes:
                self.run(host, "ip", "route", "del", *route)


@contextlib.contextmanager
def running(folder, slurm_conf=""):
    has_tools = all(
        shutil.which(tool, path=f"/usr/sbin:{os.defpath}") for tool in ("slurmctld", "munged", "sshd", "ip")
    )
    require(os.geteuid() == 0 and has_tools, "needs root, and what `tests/testbed.sh install` installs")
    folder = folder.resolve()
    env = os.environ | {"TESTBED_SLURM_CONF": slurm_conf}
    subprocess.run(["bash", SCRIPT, "up", folder], env=env, check=True, stdout=subprocess.DEVNULL)
    try:
        yield Testbed(folder)
    finally:
        subprocess.run(["bash", SCRIPT, "down", folder], check=True)


@pytest.fixture(scope="module")
def testbed(tmp_path_factory):
    with running(tmp_path_factory.mktemp("testbed")) as started, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # each host takes all the machine's cores for its own
        yield started
        started.await_clean()
