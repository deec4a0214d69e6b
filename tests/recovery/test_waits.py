"""gloo forgets a send that meets a broken connection, and never wakes whoever waits for it."""

import pytest

import nbddp

# A real cut loses a send only if it lands in the few microseconds before it. Here the order is forced: rank 1 is
# frozen once it has asked for the data, so it cannot answer the broken connection by closing its own end.
DEFINITIONS = """
import datetime, os, psutil, socket, threading, time, warnings
import torch.distributed._functional_collectives as functional
from torch.multiprocessing.reductions import StorageWeakRef
from nbddp.rank.collectives import sockets
warnings.simplefilter("ignore", FutureWarning)
dist.all_gather_object(pids := [0, 0], os.getpid())

def lose_the_next_send():
    if rank == 1:
        return
    time.sleep(0.3)
    peer = psutil.Process(pids[1])
    peer.suspend()
    time.sleep(0.05)
    for connection in sockets.connections():
        with socket.socket(fileno=os.dup(connection.descriptor)) as own:
            own.shutdown(socket.SHUT_WR)
    threading.Timer(0.3, peer.resume).start()

def one(): return torch.ones(1)
"""


@pytest.fixture(scope="module")
def cluster(pair):
    pair.run(DEFINITIONS)
    return pair


@pytest.mark.parametrize(
    "code",
    [
        "lose_the_next_send(); dist.broadcast(one(), 0)",
        "lose_the_next_send(); dist.broadcast(one(), 0, async_op=True).wait(datetime.timedelta(hours=1))",
        "lose_the_next_send(); dist.recv(one(), 0) if rank else dist.send(one(), 1)",
        "model = nbddp.parallelize(torch.nn.BatchNorm1d(2)); lose_the_next_send(); model(torch.ones(2, 2))",
    ],
    ids=["broadcast", "own timeout", "send", "DDP's buffers"],
)
def test_a_rank_whose_send_was_lost_is_released(cluster, code):
    with pytest.raises((nbddp.RankError, nbddp.DeadlockError)):  # the second, if rank 1 was too slow to ask
        cluster.run(code)
    cluster.run("dist.all_reduce(total := one()); assert total == 2")
    assert [row.pid for row in cluster.status()] == cluster.pull("pids")


@pytest.mark.parametrize(
    ("mode", "output"), [("no_grad", "torch.zeros(9000, requires_grad=True)"), ("inference_mode", "torch.zeros(9000)")]
)
def test_a_wait_keeps_the_mode_of_its_caller(cluster, mode, output):
    cluster.run(f"with torch.{mode}(): dist.reduce_scatter_tensor(output := {output}, torch.ones(18000))")
    cluster.run("assert (output == 2).all()")


@pytest.mark.parametrize(
    "call",
    [
        "dist.reduce_scatter_tensor(output := one(), torch.ones(2))",
        "output = functional.reduce_scatter_tensor(torch.ones(2), 'sum', 0, dist.group.WORLD).wait()",
    ],
    ids=["plain", "functional"],
)
def test_a_finished_reduce_scatter_is_let_go_though_it_never_says_so(cluster, call):
    cluster.run(f"{call}\nstorage = StorageWeakRef(output.untyped_storage()); del output; dist.barrier()")
    cluster.run("assert storage.expired()")
