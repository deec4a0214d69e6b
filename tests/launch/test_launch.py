import ipaddress
import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import nbddp
from nbddp.launch import machine
from support import connections, has_ended, patching_supervisors, wait_until

SUM = "total = torch.ones(1); dist.all_reduce(total); total = total.item()"


def listeners():
    processes = psutil.Process().children(recursive=True)
    return [c.laddr for p in processes for c in connections(p, "inet") if c.status == psutil.CONN_LISTEN]


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


@pytest.mark.parametrize("method", ["env://", "tcp://localhost:{port}", "file://{folder}/meet here"])
def test_init_methods_work_and_listen_on_loopback_only(method, tmp_path):
    port = machine.free_port()
    with nbddp.Cluster(2, device="cpu", init_method=method.format(port=port, folder=tmp_path)) as cluster:
        cluster.run(SUM)
        assert cluster.gather("total") == [2, 2]
        assert listeners() and all(map(is_loopback, listeners()))
        if method.startswith("tcp"):  # with any other, the system may give that free port to gloo
            assert port in [address.port for address in listeners()]
        assert bool(os.listdir(tmp_path)) == method.startswith("file")
        with pytest.raises(nbddp.RankDiedError):  # the store is no rank's, so it outlives rank 0
            cluster.run("import os; os._exit(1)", ranks=0)
        cluster.run(SUM)
    assert os.listdir(tmp_path) == []


def test_two_clusters_do_not_collide_and_keep_their_channels_private():
    with nbddp.Cluster(2, device="cpu") as first, nbddp.Cluster(3, device="cpu") as second:
        first.run(SUM)
        second.run(SUM)
        assert (first.pull("total"), second.pull("total")) == (2, 3)
        assert len(listeners()) == 5  # gloo's own, one a rank: neither ipyparallel nor the store has a port
        processes = psutil.Process().children(recursive=True)
        folders = {Path(c.laddr).parent for p in processes for c in connections(p, "unix") if c.laddr}
        assert [stat.S_IMODE(folder.stat().st_mode) for folder in folders] == [
            0o700
        ] * 4  # the ranks', and the supervisor's
    assert not any(folder.exists() for folder in folders)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(nbddp.LaunchError, match="already in use"):
        nbddp.Cluster(1, init_method=f"tcp://127.0.0.1:{taken.getsockname()[1]}")


def test_somebody_elses_store_file_is_left_alone(tmp_path):
    (tmp_path / "store").write_text("theirs")
    with pytest.raises(nbddp.LaunchError, match="The file exists"):
        nbddp.Cluster(1, init_method=f"file://{tmp_path}/store")
    assert (tmp_path / "store").read_text() == "theirs"


def test_a_broken_torch_is_reported_with_its_stderr(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(nbddp.LaunchError, match=r"libcudnn\.so\.9"):
        nbddp.Cluster(2, timeout=1000)


def test_one_rank_that_fails_to_start_is_named_with_its_stderr(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif os.environ.get('RANK') == '1': os.write(2, b'no such device'); os._exit(7)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("NBDDP_FORK", "0")
    with pytest.raises(nbddp.LaunchError, match=r"Rank 1 failed to start: it exited with code 7\.\nno such device"):
        nbddp.Cluster(2, device="cpu", timeout=1000)


def test_start_up_has_a_deadline(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import time; time.sleep(1000)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(nbddp.LaunchError, match="try --timeout"):
        nbddp.Cluster(2, timeout=1)


def test_numpy_gets_a_ranks_threads_though_it_was_loaded_before_the_ranks_were_counted(monkeypatch, tmp_path):
    wrong_guess = (
        "from nbddp.launch.local import host; guess = host._keeper_env\n"
        "host._keeper_env = lambda begin: guess(begin) | host.machine.thread_env(2)"
    )
    monkeypatch.setenv("PYTHONPATH", patching_supervisors(tmp_path, wrong_guess)["PYTHONPATH"])
    with nbddp.Cluster(1, device="cpu", threads=1) as cluster:
        cluster.run(
            "from threadpoolctl import threadpool_info; threads = {p['num_threads'] for p in threadpool_info()}"
        )
        assert cluster.pull("threads") == {1}


def test_ranks_started_afresh_work_and_are_replaced(monkeypatch):
    monkeypatch.setenv("NBDDP_FORK", "0")
    with nbddp.Cluster(2, device="cpu", init_method="env://", threads=3) as cluster:
        with pytest.raises(nbddp.RankDiedError):
            cluster.run("import os; os._exit(1)", ranks=1)
        cluster.run(SUM + "; threads = torch.get_num_threads()")
        assert (cluster.gather("total"), cluster.gather("threads")) == ([2, 2], [3, 3])


@pytest.mark.parametrize("victim", ["supervisor", "keeper", "controller"])
def test_the_death_of_one_of_our_own_processes_is_reported_and_restart_works(victim):
    with nbddp.Cluster(2, device="cpu") as cluster:
        ranks = [psutil.Process(row.pid) for row in cluster.status()]
        keeper = ranks[0].parent()
        (controller,) = set(keeper.children()) - set(ranks)
        with pytest.raises(nbddp.NbddpError, match=f"{victim} was killed by SIGKILL.*%ddp_restart"):
            pid = {"supervisor": keeper.parent(), "keeper": keeper, "controller": controller}[victim].pid
            cluster.run(f"import os, time; os.kill({pid}, 9); time.sleep(1000)", ranks=0)
        cluster.restart()
        wait_until(lambda: all(map(has_ended, [keeper, controller, *ranks])), timeout_s=5)
        cluster.run(SUM)


def test_windows_is_pointed_to_wsl():
    """With the libraries loaded first, and then without the names that Windows lacks."""
    code = """
import os, signal, sys, numpy, ipyparallel.controller.app, ipyparallel.engine.app, nbddp
for name in ("SIGKILL", "SIGBUS", "SIGURG", "SIGHUP", "SIGCHLD"): delattr(signal, name)
del os.fork, os.killpg
Cluster, sys.platform = nbddp.Cluster, "win32"
Cluster()
"""
    last_line = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "LaunchError" in last_line and "WSL" in last_line


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_containers_quota_caps_the_cores(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.usable_cores(tmp_path) == cores


def test_cores_are_counted_without_linuxs_calls(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    assert machine.usable_cores(tmp_path) == 10
