import os
import signal

import pytest

import nbddp
from support import SEES_REDUCE_OPS
from training import DEFINITIONS

CLEAN = "total = torch.tensor([1.0]); dist.all_reduce(total); assert total == world_size"


@pytest.fixture(scope="module")
def cluster(trio):
    trio.run(DEFINITIONS + "one = torch.ones(1); other = dist.new_group()")
    return trio


def deadlock(cluster, code, ranks=None):
    with pytest.raises(nbddp.DeadlockError) as caught:
        cluster.run(code, ranks=ranks)
    cluster.run(CLEAN)
    return str(caught.value)


def test_uneven_batch_counts(cluster):
    message = deadlock(cluster, "build()\ntrain(4 if rank == 2 else 3)")
    assert "ranks 0-1: left the cell" in message
    assert "rank 2: waiting in broadcast" in message and "loss = model(x" in message
    assert "DistributedSampler" in message
    cluster.run("train(6); nbddp.check_replicas(model)")


def test_ddps_own_join_is_no_deadlock(cluster):
    cluster.run("build()\nwith model.join(): train(2 + rank)\nnbddp.check_replicas(model)")


def test_a_rank_that_was_not_chosen(cluster):
    message = deadlock(cluster, "dist.barrier()", ranks="0-1")
    assert "rank 2: did not run this cell" in message and "without --ranks" in message


def test_different_collectives(cluster):
    message = deadlock(cluster, "dist.all_reduce(one) if rank else dist.broadcast(one, 1)")
    assert "different collectives" in message and "broadcast(float32[1], root=1)" in message


@pytest.mark.parametrize(
    "code",
    [
        "for group in (None, other)[:: 1 if rank else -1]: dist.barrier(group)",
        "dist.recv(one, (rank + 1) % 3)",
        "dist.recv(one)",
        "dist.send(one, 1) if rank == 0 else dist.barrier()",
        "m = nbddp.parallelize(nn.Linear(1, 1)); m(one).backward() if rank else dist.barrier(other)",
        "build(); train(1) if rank else dist.recv(one, 1)",
    ],
)
def test_ranks_that_wait_for_each_other(cluster, code):
    assert "wait for each other" in deadlock(cluster, code)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("if rank == 0: dist.recv(one, 2)", "waiting in recv from rank 2"),
        ("if rank == 0: dist.recv(one)", "waiting in recv from any rank"),
        ("if rank == 0: work = dist.isend(one, 2)", "issued send to rank 2, and then left"),
        ("if rank == 1: work = dist.all_reduce(one * 100, async_op=True)", "line 1: if rank == 1: work"),
        ("if rank: dist.new_group()", "waiting in new_group"),
        ("if rank: dist.monitored_barrier()", "monitored_barrier"),
    ],
)
def test_an_operation_with_no_partner_is_caught_in_its_own_cell(cluster, code, words):
    assert words in deadlock(cluster, code)
    cluster.run(
        "(dist.send(one * 7, 2), dist.recv(one, 2)) if rank == 0 else rank == 1 or dist.recv(got := one * 0, 0) + (dist.send(one, 0) or 0)"
    )
    cluster.run("assert got == 7", ranks=2)


@pytest.mark.skipif(not SEES_REDUCE_OPS, reason="torch 2.8 does not show a reduction's kind")
def test_a_mismatch_that_does_not_hang_is_still_reported(cluster):
    assert "MAX" in deadlock(cluster, "dist.all_reduce(one * 1, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)")


@pytest.mark.parametrize(
    "code",
    [
        "[dist.recv(one) for _ in range(2)] if rank == 0 else (time.sleep(0.2 * rank), dist.send(one, 0))",
        "works = [dist.barrier(g, async_op=True) for g in (None, other)[:: 1 if rank else -1]]; [w.wait() for w in works]",
        "ops = [dist.P2POp(dist.isend, one, (rank + 1) % 3), dist.P2POp(dist.irecv, one * 0, (rank - 1) % 3)]\n"
        "time.sleep(0.2 * rank); [work.wait() for work in dist.batch_isend_irecv(ops)]",
        "dist.all_to_all_single(torch.zeros(6), torch.zeros(3 * (rank + 1)), [1, 2, 3], [rank + 1] * 3)",
        "dist.gather_object('x' * rank, [None] * 3 if rank == 0 else None); dist.scatter(one, [one] * 3 if rank == 0 else None)",
    ],
)
def test_sound_patterns_are_not_accused(cluster, code):
    cluster.run(code)
    cluster.run(CLEAN)


def test_a_thread_may_go_on_with_collectives_after_the_cell(cluster, tmp_path):
    cluster.run(
        f"""
import threading
flag = pathlib.Path({str(tmp_path / "flag")!r})
def save():
    while rank and not flag.exists(): time.sleep(0.01)
    dist.barrier(other)
(thread := threading.Thread(target=save)).start()
time.sleep(0.2)
"""
    )
    cluster.run("flag.touch(); thread.join()")


@pytest.mark.parametrize(
    "tensor",
    ["torch.ones(2 + rank * 1000)", "torch.ones((2, 3) if rank else (3, 2))", "one.int() if rank else one * 1"],
)
def test_check_collectives_stops_a_mismatch_before_it_runs(tensor, notebook):
    notebook.ok("%ddp_init --nprocs 2 --device cpu --check-collectives\n%ddp one = torch.ones(1)")
    cell = notebook.run(f"%%ddp\nt = {tensor}\ndist.all_reduce(t)")
    assert cell.error == "DeadlockError" and "different collectives" in cell.traceback
    assert notebook.gather("bool((t == 1).all())") == [True, True]
    notebook.ok("%%ddp\n" + DEFINITIONS + "build(); train(3)")
    notebook.ok("%ddp_init --nprocs 2 --device cpu")


def test_a_slow_rank_is_waited_for_and_a_note_says_so(notebook):
    pid = notebook.value("nbddp.current_cluster().status()[1].pid")
    cell = notebook.start(
        "%%ddp\nimport os, time\nwhile rank and not os.path.exists('go'): time.sleep(0.01)\ndist.barrier()"
    )
    notebook.until(lambda: "rank 0: waiting for rank 1, in barrier()" in cell.shown and "time.sleep" in cell.shown)
    os.kill(pid, signal.SIGSTOP)
    notebook.until(lambda: "rank 1: not answering" in cell.shown)
    (notebook.folder / "go").touch()
    os.kill(pid, signal.SIGCONT)
    assert (notebook.finish(cell).error, cell.shown) == (None, "")


def test_a_receive_from_any_source_is_released_on_a_fresh_group(pair):
    with pytest.raises(nbddp.DeadlockError):
        pair.run("rank or dist.recv(torch.zeros(1))")
    pair.run("assert dist.recv(torch.zeros(1)) == 1 if rank == 0 else dist.send(torch.zeros(1), 0) is None")


def test_a_deadlock_is_still_found_after_ranks_ran_out_of_descriptors_for_a_while(pair):
    pair.run(
        """
import contextlib, os, resource, time
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
with contextlib.ExitStack() as files:
    with contextlib.suppress(OSError):
        while True: files.enter_context(open(os.devnull))
    time.sleep(1.5)  # past the next reading of the rank's memory
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
"""
    )
    pair.run("import threading; assert 'nbddp-reporter' in [thread.name for thread in threading.enumerate()]")
    with pytest.raises(nbddp.DeadlockError):  # after the receive from any source above, tag 0 could not be judged
        pair.run("dist.recv(torch.zeros(1), 1 - rank, tag=1)")


def test_the_deadline_for_forming_a_group_again_is_none_for_its_operations(pair):
    pair.run(
        """
import datetime, time
from nbddp.rank.collectives import groups
usual, groups._FORMING_TIMEOUT = groups._FORMING_TIMEOUT, datetime.timedelta(seconds=4)
"""
    )
    with pytest.raises(nbddp.DeadlockError):
        pair.run("rank or dist.barrier()")
    pair.run(
        """
groups._FORMING_TIMEOUT = usual
time.sleep(4.5 * rank)
total, theirs = torch.ones(1), torch.zeros(1)
reducing = dist.all_reduce(total, async_op=True)
dist.send(torch.ones(1), 0) if rank else dist.recv(theirs, 1)
reducing.wait()
assert total == 2 and theirs == 1 - rank
"""
    )
