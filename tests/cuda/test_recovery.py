"""Errors, Stop and deaths on a GPU, where the host runs ahead of the device."""

import pytest

import nbddp
from gpus import CLEAN, SET_UP, needs_a_gpu, on_gpus
from support import stop_when

pytestmark = needs_a_gpu
PLACES = ["before forward", "after forward", "in backward", "after backward"]


@pytest.fixture(scope="module", params=["2 gloo", "2 nccl"])
def cluster(request):
    size, backend = request.param.split()
    with on_gpus(int(size), backend) as started:
        yield started


def is_nccl(cluster):
    return cluster.status()[0].backend == "nccl"


@pytest.mark.parametrize("kind", ["ddp", "find_unused_parameters", "comm_hook", "fsdp2"])
def test_repeating_a_failed_step_gives_the_weights_of_a_run_with_no_fault(cluster, kind, capsys):
    if kind == "fsdp2" and not is_nccl(cluster):
        pytest.skip("torch's FSDP2 needs NCCL on a GPU")
    cluster.run(f"build({kind!r}); train(5); expected = weights()")
    for place in PLACES:
        with pytest.raises(nbddp.RankError) as caught:
            cluster.run(f"build({kind!r}); train(5, {{(1, 3): {place!r}}})")
        assert caught.value.ranks == [1] and str(caught.value).count("Traceback") == 1
        # As on gloo, the other shard has then stepped, and no rank has a copy of what it was.
        is_lost = (kind, place) == ("fsdp2", "after backward")
        assert ("suspect" in capsys.readouterr().out) == is_lost
        cluster.run(CLEAN if is_lost else "train(5); assert torch.equal(weights(), expected)")


def test_training_on_after_stop_gives_the_weights_of_a_run_with_none(cluster, tmp_path):
    with stop_when((tmp_path / "flag").exists), pytest.raises(KeyboardInterrupt):
        cluster.run(f"build(); train(3)\nwhile True: step(); pathlib.Path('{tmp_path}/flag').touch()")
    cluster.run("train(end := scheduler.last_epoch + 2); resumed = weights(); build(); train(end)")
    cluster.run("assert torch.equal(resumed, weights())")


def test_stop_frees_a_rank_that_waits_for_a_slow_one(cluster, tmp_path):
    with stop_when((tmp_path / "flag").exists), pytest.raises(KeyboardInterrupt):
        cluster.run(
            f"build(); train(3)\nif rank: time.sleep(0.5); pathlib.Path('{tmp_path}/flag').touch(); time.sleep(1000)\ntrain(9)"
        )
    cluster.run("assert scheduler.last_epoch == 3; train(5); nbddp.check_replicas(model)")


def test_memory_comes_back_after_running_out(cluster):
    cluster.run("def hog():\n    held = []\n    while True: held.append(torch.empty(2**26, device=device))")
    cluster.run("before = torch.cuda.memory_allocated(); torch.cuda.set_per_process_memory_fraction(0.1)")
    with pytest.raises(nbddp.RankError, match="OutOfMemoryError"):
        cluster.run("rank or hog(); dist.barrier()")
    cluster.run("torch.cuda.set_per_process_memory_fraction(1.0); torch.cuda.empty_cache()")
    cluster.run("assert torch.cuda.memory_allocated() < before + 2**20;" + CLEAN)  # the barrier's number may be kept


def test_a_loaders_worker_does_not_free_the_gpu_memory_that_an_earlier_cell_left_as_garbage(cluster):
    cluster.run(
        """
import gc
gc.disable()
cycle = [torch.ones(9, device=device)]; cycle[0].record_stream(torch.cuda.Stream()); cycle.append(cycle); del cycle
try: batches = list(torch.utils.data.DataLoader(range(2), num_workers=1, worker_init_fn=lambda _: gc.collect()))
finally: gc.enable()
assert batches == [0, 1]
"""
    )


def test_a_loaders_worker_does_not_free_what_a_collective_in_backward_last_held(cluster):
    cluster.run(
        """
def reduce(gradient):
    gradient = gradient.clone(); gradient.record_stream(torch.cuda.Stream()); dist.all_reduce(gradient, async_op=True)
leaf = torch.ones(9, device=device, requires_grad=True); leaf.register_hook(reduce); leaf.sum().backward()
dist.barrier(); torch.cuda.synchronize(); time.sleep(0.3); dist.barrier()  # by then torch has let go of it
assert list(torch.utils.data.DataLoader(range(2), num_workers=1)) == [0, 1]
"""
    )


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("os._exit(1)", "exited with code 1"),
        ("one[torch.tensor([9], device=device)].cpu()", "CUDA context is ruined"),
        ("one[torch.tensor([9], device=device)]", "CUDA context is ruined"),
    ],
)
def test_a_dead_or_ruined_rank_is_replaced_and_trains_on_after_a_copy(cluster, fault, words):
    with pytest.raises(nbddp.RankDiedError, match=words) as caught:
        cluster.run(f"build(); train(6, {{(1, 3): 'before forward'}}, lambda: {fault}); weights()")
    assert caught.value.ranks == [1]
    cluster.run(SET_UP + "accumulate = False", ranks=1)
    cluster.copy("model", "optimizer", "scheduler")
    cluster.run("train(9); nbddp.check_replicas(model); assert next(model.parameters()).device == device")


def test_an_assert_that_the_cell_never_waits_for_is_still_that_cells_error(cluster):
    with pytest.raises(nbddp.RankDiedError, match="CUDA context is ruined"):
        cluster.run("bad = one[torch.tensor([9 * rank], device=device)]")
        cluster.run("one.item()")
    cluster.run(SET_UP + CLEAN)
