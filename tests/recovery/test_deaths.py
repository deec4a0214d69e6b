import os
import signal

import pytest
import torch

import nbddp
from support import wait_until
from training import DEFINITIONS

CLEAN = "total = torch.ones(1); dist.all_reduce(total); assert total == world_size"
CUDA_ERROR_IN_CPP = r"b'what(): CUDA error\n' + 64 * (b'frame #7: ' + 200 * b'f' + b'\n')"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("ctypes.string_at(0)", ["SIGSEGV", "crash in compiled code", "in string_at"]),
        ("os.kill(os.getpid(), 9)", ["SIGKILL", "lack of memory"]),
        ("os._exit(3)", ["exited with code 3"]),
        (f"os.write(2, {CUDA_ERROR_IN_CPP}); os.abort()", ["CUDA context is ruined", "what(): CUDA error"]),
    ],
)
def test_a_death_is_explained_and_the_rank_replaced(trio, code, words):
    trio.run("import ctypes, os, sys; kept = rank; print('older'); print('older', file=sys.stderr)")
    with pytest.raises(nbddp.RankDiedError) as caught:
        trio.run(f"if rank == 0: print('last words'); {code}\ndist.barrier()")
    assert caught.value.ranks == [0]
    assert all(word in str(caught.value) for word in ["Rank 0", "last words", "empty", "%ddp_copy", *words])
    assert "Traceback" not in str(caught.value) and "older" not in str(caught.value)
    trio.run(CLEAN + "; dist.barrier(dist.new_group())")
    assert trio.call(lambda: globals().get("kept")) == [None, 1, 2]


@pytest.mark.parametrize("kind", ["ddp", "comm_hook", "static_graph", "find_unused_parameters"])
def test_training_goes_on_from_the_same_step_after_a_copy(pair, kind):
    pair.run(DEFINITIONS + f"build({kind!r}); train(7); expected = weights(); build({kind!r})")
    expected = pair.pull("expected")
    with pytest.raises(nbddp.RankDiedError):
        pair.run("train(7, {(1, 4): 'in backward'}, lambda: os._exit(1))")
    pair.run(DEFINITIONS + "accumulate = False", ranks=1)
    pair.copy("model", "optimizer", "scheduler")
    pair.run("assert scheduler.last_epoch == 4; train(7); result = weights()")
    assert all(torch.equal(own, expected) for own in pair.gather("result"))
    with pytest.raises(nbddp.RankError):  # the copy is mended like any other model
        pair.run("train(9, {(0, 8): 'after backward'})")
    pair.run("train(10); nbddp.check_replicas(model)")


def test_a_model_on_a_sub_group_is_copied_into_that_group(trio):
    trio.run(DEFINITIONS + "ends = dist.new_group([0, 2])\nif rank != 1: build(group=ends); train(3)")
    with pytest.raises(nbddp.RankDiedError):
        trio.run("os._exit(1)", ranks=2)
    trio.run(DEFINITIONS + "accumulate = False", ranks=2)
    trio.copy("model", "optimizer", "scheduler", "ends", source=0)
    trio.run("train(6); nbddp.check_replicas(model); assert model.process_group is ends", ranks=[0, 2])


def test_shards_are_not_copied(pair):
    pair.run(DEFINITIONS + "build('fsdp2')")
    with pytest.raises(nbddp.NbddpError, match="sharded model cannot be copied"):
        pair.copy("model", ranks=1)


def test_a_death_between_cells_is_reported_before_the_next_one_runs(trio):
    os.kill(trio.status()[1].pid, signal.SIGKILL)
    wait_until(lambda: trio.status()[1].state == "dead")
    with pytest.raises(nbddp.RankDiedError, match="this one was not run"):
        trio.run("ran = True")
    assert trio.call(lambda: "ran" in globals()) == [False] * 3
    trio.run(CLEAN)


def test_a_death_does_not_wait_for_busy_survivors_nor_cut_them_off(trio, tmp_path):
    with pytest.raises(nbddp.RankDiedError):
        trio.run(
            f"import os, time\nrank or os._exit(1)\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.01)\nsaved = 1"
        )
    (tmp_path / "go").touch()
    assert trio.call(lambda: globals().get("saved")) == [None, 1, 1]
    trio.run(CLEAN)


def test_all_ranks_may_die(trio):
    with pytest.raises(nbddp.RankDiedError, match="no rank survived"):
        trio.run("import os; os._exit(1)")
    trio.run(CLEAN)


def test_a_rank_with_a_ruined_cuda_context_is_treated_as_dead(pair):
    """With no GPU to ruin, the rank's torch.cuda is made to answer as it does after a device-side assert."""
    pids = [row.pid for row in pair.status()]
    with pytest.raises(nbddp.RankDiedError, match=r"(?s)Rank 1's CUDA context is ruined.*device-side assert"):
        pair.run(
            """
def sticky(): raise RuntimeError("CUDA error: device-side assert triggered")
if rank == 1:
    torch.cuda.is_initialized, torch.cuda.current_stream = lambda: True, sticky
    sticky()
dist.barrier()
"""
        )
    pair.run(CLEAN)
    assert [row.pid == pid for row, pid in zip(pair.status(), pids, strict=True)] == [True, False]


def test_a_group_that_cannot_be_mended_leaves_the_variables_readable(capsys):
    with nbddp.Cluster(2, device="cpu") as cluster:
        cluster.run("kept = rank; import nbddp._torch\nif rank: nbddp._torch.create_unlisted_group = None")
        cluster.run(
            "import nbddp.rank.collectives.groups as g, datetime; g._FORMING_TIMEOUT = datetime.timedelta(seconds=1)"
        )
        with pytest.raises(nbddp.DeadlockError):
            cluster.run("rank or dist.barrier()")
        assert "could not be mended" in capsys.readouterr().out
        assert cluster.gather("kept") == [0, 1]
        with pytest.raises(nbddp.RankError, match="%ddp_restart"):
            cluster.run("dist.barrier()")


def test_an_optimizer_is_not_copied_apart_from_its_model(pair):
    pair.run(DEFINITIONS + "build()")
    with pytest.raises(nbddp.NbddpError, match="in one command"):
        pair.copy("scheduler", ranks=1)
