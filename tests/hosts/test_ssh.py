import os
import re
import subprocess
import sys

import psutil
import pytest

import stories
from support import connections, has_ended, patching_supervisors, wait_until


@pytest.fixture(scope="module")
def kernel(testbed, tmp_path_factory):
    with testbed.kernel(tmp_path_factory.mktemp("ssh"), NOTE="from the notebook") as started:
        yield started


@pytest.fixture(scope="module")
def cluster(testbed, kernel):
    """Each node's own name resolves to 127.0.1.1, and both have a network that leads nowhere."""
    for node in ("node1", "node2"):
        testbed.run(
            node, "sh", "-c", f"sed 's/.* {node}$/127.0.1.1 {node}/' /etc/hosts >/run/new && cat /run/new >/etc/hosts"
        )
        testbed.run(node, "sh", "-c", "ip link add a0 up type bridge && ip addr add 10.1.0.1/24 dev a0")
    kernel.ok("%ddp_init --hosts node1,node2 --nprocs 2 --threads 1 --setup 'export PREPARED=$(hostname); echo noise'")
    return kernel


def test_two_hosts_reach_the_weights_of_a_local_run(cluster):
    stories.reaches_the_local_weights(cluster)


def test_a_slow_rank_is_found_and_a_live_cell_runs_across_hosts(cluster):
    cluster.ok(
        """%%ddp --background
import time
net, total = nbddp.parallelize(torch.nn.Linear(1, 1)), None
while total is None:
    time.sleep(0.2 * (rank == 3))
    net(torch.rand(1) + rank).backward()
"""
    )
    wait_until(lambda: "Rank 3 spends" in cluster.ok("%ddp_profile").shown, pause_s=0.3)
    cluster.ok("%ddp --live total = nbddp.all_gather(rank).sum().item()\n%ddp_wait")
    assert cluster.gather("total") == [6] * 4


def test_ranks_have_torchruns_variables_and_the_notebooks_surroundings(cluster):
    names = (
        "RANK",
        "LOCAL_RANK",
        "GROUP_RANK",
        "LOCAL_WORLD_SIZE",
        "MASTER_ADDR",
        "GLOO_SOCKET_IFNAME",
        "PREPARED",
        "NOTE",
    )
    assert cluster.gather(f"[__import__('os').environ[name] for name in {names}]") == [
        [
            str(rank),
            str(rank % 2),
            str(rank // 2),
            "2",
            "10.77.0.11",
            "eth0",
            f"node{1 + rank // 2}",
            "from the notebook",
        ]
        for rank in range(4)
    ]
    assert cluster.gather("__import__('os').getcwd()") == [str(cluster.folder)] * 4


def test_one_connection_to_each_host_carries_everything(cluster):
    cluster.ok("import numpy as np; data = np.arange(2_000_000)\n%ddp_push data")
    cluster.ok("%%ddp\ndata += rank; nbddp.log(last=data[-1])")
    cluster.ok("%ddp_pull data --rank 3")
    assert cluster.value("bool((data == np.arange(2_000_000) + 3).all())")
    assert cluster.value("nbddp.current_cluster().metrics['last'].values.tolist()") == [
        [1_999_999 + r for r in range(4)]
    ]
    (supervisor,) = cluster.process.children()
    assert [process.name() for process in supervisor.children(recursive=True)] == ["ssh", "ssh"]
    assert not connections(cluster.process, "tcp") and not connections(supervisor, "tcp")


def test_mistakes_cost_one_cell_across_hosts(cluster):
    stories.recovers_from_a_raise_stop_and_a_death(cluster)


def test_a_restart_keeps_the_connections_and_takes_new_variables(cluster):
    logins = set(cluster.descendants())
    cluster.ok("%env NOTE=changed\n%ddp_restart --hosts node1:2,node2:1 --interface eth0")
    assert set(cluster.descendants()) == logins
    assert cluster.gather("local_rank, __import__('os').environ['NOTE']") == [(n, "changed") for n in (0, 1, 0)]


def test_survivors_of_a_lost_host_keep_their_variables(testbed, cluster):
    cluster.ok("%ddp mine = rank")
    agent = psutil.Process(cluster.value("nbddp.current_cluster().status()[-1].pid")).parent().parent()
    cell = cluster.start("%%ddp\nprint('going')\nwhile True: dist.barrier()")
    cluster.until(lambda: "going" in cell.text)
    agent.kill()
    assert cluster.finish(cell).error == "RankDiedError" and "node2 is lost" in cell.traceback
    cluster.ok("%ddp_pull mine --rank 1")
    assert cluster.value("mine") == 1
    assert "lost" in cluster.ok("%ddp_status").shown

    cluster.ok("%ddp_restart\n%ddp mine = rank + 10")
    rank = psutil.Process(cluster.value("nbddp.current_cluster().status()[-1].pid"))
    (controller,) = (child for child in rank.parent().children() if "controller" in str(child.cmdline()[-3:]))
    controller.kill()
    stories.await_status(cluster, "node2 is lost: nbddp's controller there was killed by SIGKILL")
    cluster.ok("%ddp_pull mine")
    assert cluster.value("mine") == 10
    cluster.ok("%ddp_shutdown")
    testbed.await_clean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--hosts node1,nowhere", "ssh could not log in to nowhere:\nssh: Could not resolve hostname"),
        ("--hosts node1 --python /no/python", "nbddp could not start on node1:"),
        ("--hosts node1 --setup 'module load cuda'", "this set-up line failed: module load cuda"),
        ("--hosts node1,node3 --interface ib0", "has no interface ib0. It has eth0 (10.77.0.1"),
    ],
)
def test_a_start_that_fails_names_the_host_and_the_cause(testbed, kernel, options, message):
    cell = kernel.run(f"%ddp_shutdown\n%ddp_init {options}")
    assert cell.error == "LaunchError" and message in cell.traceback
    testbed.await_clean()


def test_an_ssh_that_fails_before_it_is_sent_anything_is_reported_alike(testbed, kernel, tmp_path):
    slow_to_write = """
import os, subprocess
class Popen(subprocess.Popen):
    def __init__(self, command, **options):
        super().__init__(command, **options)
        if "nowhere" in command: os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
subprocess.Popen = Popen
"""
    kernel.ok("%ddp_shutdown\nimport os, unittest.mock")
    patch = f"unittest.mock.patch.dict(os.environ, {patching_supervisors(tmp_path, slow_to_write)})"
    cell = kernel.run(f"with {patch}:\n    %ddp_init --hosts node1,nowhere")
    assert cell.error == "LaunchError" and "ssh could not log in to nowhere" in cell.traceback
    testbed.await_clean()


def test_an_unknown_host_key_is_refused_without_a_prompt(testbed, kernel):
    testbed.run("login", "sh", "-c", "printf 'Host stranger\\n HostName node1\\n BatchMode no\\n UserKnownHostsFile /run/none\\nHost *\\n' | cat - /etc/ssh/ssh_config >/run/new && cat /run/new >/etc/ssh/ssh_config")  # fmt: skip
    assert "Host key verification failed" in kernel.run("%ddp_shutdown\n%ddp_init --hosts stranger").traceback


def test_another_torch_is_named_before_anything_starts(kernel, tmp_path):
    (tmp_path / "torch-1.9.0.dist-info").mkdir()
    (tmp_path / "torch-1.9.0.dist-info/METADATA").write_text("Name: torch\nVersion: 1.9.0+cu111\n")
    setup = f"test $(hostname) = node1 || export PYTHONPATH={tmp_path}:$PYTHONPATH"
    text = kernel.run(f"%ddp_shutdown\n%ddp_init --hosts node1,node3 --setup '{setup}'").traceback
    assert f"node3: torch 1.9.0, in {sys.executable}, and the notebook has torch 2." in text and "node1" not in text


def test_the_notebooks_python_under_another_name_keeps_its_import_path(kernel, tmp_path):
    (tmp_path / "own_helper.py").write_text("ANSWER = 42")
    kernel.ok(f"import sys\nsys.path.append({str(tmp_path)!r})")
    kernel.ok(
        f"%ddp_shutdown\n%ddp_init --hosts node1 --nprocs 1 --python {sys.prefix}/bin/python3.{sys.version_info[1]}"
    )
    assert kernel.gather("__import__('own_helper').ANSWER") == [42]


def test_a_cut_link_is_named_with_address_and_port(testbed, kernel):
    with testbed.link_cut("node2", "node3"):
        text = kernel.run("%ddp_shutdown\n%ddp_init --hosts node[1-3]").traceback
    assert "node2 cannot connect to node3 at 10.77.0.13 port " in text and "node1" not in text


def test_without_a_shared_disk_a_killed_kernel_leaves_nothing(testbed, tmp_path):
    folder = tmp_path / "only here"
    folder.mkdir()
    testbed.run("node3", "mount", "-t", "tmpfs", "tmpfs", tmp_path)
    with testbed.kernel(folder) as kernel:
        started = kernel.ok("%ddp_init --hosts localhost,node3 --nprocs 1")
        assert f"node3 has no {folder}, so its ranks work in " in started.text
        assert stories.total(kernel) == [2, 2]
        folders = kernel.gather("__import__('multiprocessing').current_process()._config['tempdir']")
        processes = testbed.processes()
        assert len(processes) >= 8 and all(map(os.path.isdir, folders))
        kernel.process.kill()
        wait_until(lambda: all(map(has_ended, processes)))
        assert not any(map(os.path.exists, folders)) and not list(folder.glob(".nbddp*"))


def test_a_host_that_wants_more_than_a_key_is_reached_through_an_open_master(testbed, tmp_path):
    """Only the terminal's ssh has the key, which stands for the second factor."""
    (tmp_path / "config").write_text("Host guarded\n HostName node1\n UserKnownHostsFile /etc/ssh/known_hosts\n")
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F {tmp_path}/config "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    with testbed.kernel(tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}", SSH_AUTH_SOCK="") as kernel:
        start = "%ddp_init --hosts guarded --setup 'echo on $(hostname); false'"
        advice = re.search(r"(?s)Host guarded.*", kernel.run(start).traceback)[0]
        with open(tmp_path / "config", "a") as config:
            config.write(advice.replace("~/.ssh", "/run") + "\n")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "check": True}
        subprocess.run(testbed.command("login", tmp_path / "ssh", "-i", "/etc/ssh/id", "guarded", "true"), **quiet)
        try:
            assert "on node1" in kernel.run(start).traceback
        finally:
            subprocess.run(testbed.command("login", tmp_path / "ssh", "-O", "exit", "guarded"), **quiet)


def test_what_belongs_to_the_notebooks_machine_stays_there_and_the_sites_networks_are_used(testbed, tmp_path):
    for node in ("node1", "node2"):
        for name, net in (("ib0", "10.78.0"), ("fast0", "10.79.0")):
            pid = testbed.holder(node)
            testbed.run(
                "switch", "ip", "link", "add", f"{node}{name}", "type", "veth", "peer", "name", name, "netns", pid
            )
            testbed.run("switch", "ip", "link", "set", f"{node}{name}", "master", "br0", "up")
            testbed.run(node, "sh", "-c", f"ip addr add {net}.1{node[-1]}/24 dev {name} && ip link set {name} up")
    (tmp_path / "nccl.conf").write_text("# the site's\nNCCL_SOCKET_IFNAME=^eth\n")
    own = dict.fromkeys(("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "SSL_CERT_FILE", "CC", "CXX"), "laptop")
    seen = "[__import__('os').environ[name + '_SOCKET_IFNAME'] for name in ('GLOO', 'NCCL')]"
    with testbed.kernel(tmp_path, **own, GLOO_SOCKET_IFNAME="en0") as kernel:
        kernel.ok("%ddp_init --hosts node1,node2 --nprocs 1")
        assert kernel.gather(f"[name for name in {[*own]} if __import__('os').environ.get(name) == 'laptop']") == [
            [],
            [],
        ]
        assert kernel.gather(seen) == [["ib0", "=ib0"]] * 2
        kernel.ok(f"%env GLOO_SOCKET_IFNAME=fast0\n%env NCCL_CONF_FILE={tmp_path}/nccl.conf\n%ddp_restart")
        assert kernel.gather(seen) == [["fast0", "^eth"]] * 2 and stories.total(kernel) == [2, 2]
