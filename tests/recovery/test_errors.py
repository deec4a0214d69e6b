import pytest
import torch

import nbddp
from support import regroupings, wait_until
from training import DEFINITIONS

KINDS = ["ddp", "find_unused_parameters", "no_sync", "comm_hook", "static_graph", "gradient_as_bucket_view", "fsdp2"]
PLACES = ["before forward", "after forward", "in backward", "in collective", "after backward"]


@pytest.fixture(scope="module")
def cluster(pair):
    pair.run(DEFINITIONS)
    return pair


def weights(cluster):
    cluster.run("result = weights()")
    return cluster.gather("result")


@pytest.mark.parametrize("kind", KINDS)
def test_repeating_a_failed_step_gives_the_weights_of_a_run_with_no_fault(cluster, kind):
    cluster.run(f"build({kind!r}); train(6)")
    expected = weights(cluster)[0]
    pids = [row.pid for row in cluster.status()]
    for place in PLACES[:-1] if kind == "fsdp2" else PLACES:
        for failing_step in (0, 1, 4):  # DDP rebuilds its buckets during the first steps
            cluster.run(f"build({kind!r}); objects = model, optimizer")
            with pytest.raises(nbddp.RankError) as caught:
                cluster.run(f"train(6, {{(1, {failing_step}): {place!r}}})")
            assert caught.value.ranks == [1] and str(caught.value).count("Traceback") == 1
            cluster.run("train(6); assert objects == (model, optimizer)")
            assert all(torch.equal(own, expected) for own in weights(cluster)), (place, failing_step)
    assert [row.pid for row in cluster.status()] == pids


def test_a_comm_hook_still_runs_after_its_reducer_is_rebuilt(cluster):
    with pytest.raises(nbddp.RankError):
        cluster.run("build('comm_hook'); train(2, {(0, 0): 'in backward'})")
    cluster.run("hook_calls.clear(); train(1); assert hook_calls")


def test_groups_and_meshes_that_the_user_holds_work_on(trio):
    trio.run(DEFINITIONS + "ends = dist.new_group([0, 2]); mesh = init_device_mesh('cpu', (1, 3))")
    trio.run("build(group=ends); train(2)", ranks=[0, 2])
    with pytest.raises(nbddp.RankError):
        trio.run("dist.barrier(mesh.get_group(1)) if rank == 1 else train(4, {(2, 3): 'after backward'})")
    trio.run("train(5); nbddp.check_replicas(model)", ranks=[0, 2])
    trio.run("total = torch.ones(1); dist.all_reduce(total, group=mesh.get_group(1)); assert total == 3")
    assert trio.call(lambda: str(dist.get_backend())) == ["gloo"] * 3  # noqa: F821


def test_an_error_before_new_group_releases_the_ranks_that_wait_in_it(cluster):
    with pytest.raises(nbddp.RankError):
        cluster.run("rank and fail(); dist.new_group()")
    cluster.run("dist.barrier(dist.new_group())")


def test_a_retry_loop_cannot_spin_on_a_broken_group(cluster):
    with pytest.raises(nbddp.RankError) as caught:
        cluster.run("rank and fail()\nwhile True:\n    with contextlib.suppress(Exception): dist.barrier()")
    assert caught.value.ranks == [1]


def test_an_error_that_leaves_the_group_sound_costs_no_rebuild(cluster):
    before = regroupings(cluster)
    for code in ("build(); train(3); typo", "dist.barrier(); rank and fail()"):
        with pytest.raises(nbddp.RankError):
            cluster.run(code)
    assert regroupings(cluster) == before


def test_peers_are_left_to_finish_and_the_error_shows_meanwhile(notebook):
    cell = notebook.start(
        "%%ddp\nimport os, time\nif rank == 1: raise ValueError('bad batch')\n"
        "while not os.path.exists('go'): time.sleep(0.01)\nsaved = True\ndist.barrier()"
    )
    notebook.until(lambda: "ValueError: bad batch" in cell.shown)
    (notebook.folder / "go").touch()
    assert notebook.finish(cell).error == "RankError"
    assert cell.shown == "" and cell.traceback.count("Traceback") == 1
    assert notebook.gather("'saved' in globals()") == [True, False]


def test_replicas_that_came_apart_are_realigned_and_that_is_said(cluster, capsys):
    cluster.run(
        "build(); optimizer = torch.optim.Adam(model.parameters()); scaler = torch.amp.GradScaler('cpu', growth_interval=1)"
    )
    cluster.run("scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)")
    loop = """
for i in range(3):
    scaler.scale(model(torch.randn(4, 8) + rank).sum()).backward()
    if (rank, i) == (0, {}): fail()
    scaler.step(optimizer); scaler.update(); scheduler.step(); optimizer.zero_grad()
"""
    with pytest.raises(nbddp.RankError):
        cluster.run(loop.format(2))
    (notice,) = capsys.readouterr().out.splitlines()
    assert "`model` had come apart" in notice and "rank 1 took" in notice
    cluster.run(
        "state = [optimizer.state_dict(), scheduler.state_dict(), scaler.state_dict(), model.module.norm.running_mean]"
    )
    first, second = cluster.gather("state")
    torch.testing.assert_close(first[0]["state"], second[0]["state"], rtol=0, atol=0)
    assert (first[0]["param_groups"], *first[1:3]) == (second[0]["param_groups"], *second[1:3])
    assert first[1]["last_epoch"] == 2
    assert not torch.equal(first[3], second[3])  # buffers differ on purpose
    cluster.run(loop.format(None) + "nbddp.check_replicas(model); del scaler")


def test_a_scheduler_that_missed_its_step_catches_up(cluster):
    with pytest.raises(nbddp.RankError):
        cluster.run("build(); train(4, {(1, 2): 'after step'})")
    cluster.run("assert scheduler.last_epoch == 3; train(5); nbddp.check_replicas(model)")


def test_a_typo_in_another_cell_touches_nothing(cluster):
    cluster.run("build(); train(2)\nwith model.no_sync(): model(torch.randn(4, 8)).sum().backward()")
    cluster.run(
        "model.module.last.bias.data += rank; before = [(p.clone(), p.grad.clone()) for p in model.parameters()]"
    )
    for typo in ("tpyo", "with torch.no_grad(): model(torch.randn(4, 8)); tpyo"):
        with pytest.raises(nbddp.RankError):
            cluster.run(typo)
    cluster.run("torch.testing.assert_close(before, [(p, p.grad) for p in model.parameters()], rtol=0, atol=0)")


def test_a_backward_pass_in_the_next_cell_is_still_reduced(cluster):
    with pytest.raises(nbddp.RankError):
        cluster.run("build(); train(3); loss = model(torch.randn(4, 8) + rank).pow(2).sum(); tpyo")
    cluster.run("loss.backward(); optimizer.step(); nbddp.check_replicas(model)")


def test_a_backward_pass_that_fails_in_a_cell_of_its_own_is_mended(cluster):
    cluster.run("build(); train(3); loss = model(torch.randn(4, 8)).sum()")
    with pytest.raises(nbddp.RankError):
        cluster.run("rank and fail(); loss.backward()")
    cluster.run("train(5); nbddp.check_replicas(model)")


def test_ignored_parameters_and_local_sgd_stay_different(cluster):
    cluster.run(
        """
net = nn.Sequential(nn.Linear(2, 1))
nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["0.bias"])
ignoring, local = nbddp.parallelize(net), nbddp.parallelize(nn.Linear(2, 1))
optimizer = torch.optim.SGD([*ignoring.parameters(), *local.parameters()], lr=0.1)
"""
    )
    with pytest.raises(nbddp.RankError):
        cluster.run(
            """
for i in range(3):
    x = torch.randn(4, 2) + rank
    with local.no_sync():
        (ignoring(x) + local(x)).pow(2).sum().backward()
    if (rank, i) == (1, 1): fail()
    optimizer.step()
"""
        )
    ignoring, local = [net[0] for net in cluster.gather("ignoring")], cluster.gather("local")
    assert torch.equal(ignoring[0].weight, ignoring[1].weight)
    assert not torch.equal(ignoring[0].bias, ignoring[1].bias)
    assert not torch.equal(local[0].weight, local[1].weight)


def test_shards_that_are_a_step_apart_are_called_suspect(cluster, capsys):
    with pytest.raises(nbddp.RankError):
        cluster.run("build('fsdp2'); train(4, {(1, 2): 'after backward'})")
    assert "cannot be mended: the shards on rank 0 are a step ahead" in capsys.readouterr().out


def test_a_sharded_optimizer_keeps_its_shards(cluster):
    cluster.run(
        "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero; build()\n"
        "optimizer = Zero(model.parameters(), torch.optim.Adam); scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9)\n"
        "train(2); sizes = [s['exp_avg'].shape for s in optimizer.optim.state.values()]"
    )
    with pytest.raises(nbddp.RankError):
        cluster.run("train(4, {(1, 3): 'after backward'})")
    cluster.run("train(5); nbddp.check_replicas(model)")
    cluster.run("assert sizes == [s['exp_avg'].shape for s in optimizer.optim.state.values()]")


def test_a_failed_cell_does_not_pin_its_tensors(cluster):
    with pytest.raises(nbddp.RankError, match="OutOfMemoryError"):
        cluster.run(
            """
import gc, weakref
gc.disable()
def hog():
    global ref
    big = torch.zeros(1000)
    ref = weakref.ref(big)
    raise torch.OutOfMemoryError("CUDA out of memory")
hog()
"""
        )
    cluster.run("freed = ref() is None; gc.enable()")
    assert cluster.gather("freed") == [True, True]


def test_a_timeout_that_the_user_set_is_their_error(cluster, tmp_path):
    cluster.run("import datetime; hasty = dist.new_group(timeout=datetime.timedelta(seconds=3))")
    with pytest.raises(nbddp.RankError, match="Timed out"):
        cluster.run(
            f"""
flag = pathlib.Path({str(tmp_path / "flag")!r})
while rank and not flag.exists(): time.sleep(0.01)
try:
    rank or dist.barrier(hasty)
finally:
    flag.touch()
    rank or time.sleep(0.5)  # so rank 1 is seen to leave first
"""
        )
    wait_until((tmp_path / "flag").exists)
    cluster.run("dist.barrier(hasty)")


FAULT = """
for i in range(3):
    o.zero_grad(); m(torch.randn(4, 2) + rank).sum().backward()
    (rank, i) == (1, 2) and fail()
    o.step()
"""
CLEAN_STEP = "o.zero_grad(); m(torch.randn(4, 2) + rank).sum().backward(); o.step(); nbddp.check_replicas(m)"


@pytest.mark.parametrize(
    "twist",
    [
        "net, o = copy.deepcopy((m.module, o)); m = nbddp.parallelize(net)",
        "m, o = copy.deepcopy((m, o))",
        "twin = torch.optim.Adam(m.parameters())",
        "unused = torch.amp.GradScaler('cpu') if rank else None",
        "m(torch.ones(2)).backward()\nwith m.no_sync(): m(torch.ones(2))\no.step()",
    ],
)
def test_replicas_are_mended_however_the_objects_came_to_be(cluster, twist):
    cluster.run(f"import copy; m = nbddp.parallelize(nn.Linear(2, 1)); o = torch.optim.Adam(m.parameters())\n{twist}")
    with pytest.raises(nbddp.RankError):
        cluster.run(FAULT)
    cluster.run(CLEAN_STEP + "; twin = unused = None")


def test_a_hand_written_update_goes_back_to_the_rank_that_raised(cluster):
    cluster.run("m = nbddp.parallelize(nn.Linear(2, 1)); before = m.module.weight.clone()")
    with pytest.raises(nbddp.RankError):
        cluster.run("m(torch.ones(2)).backward(); rank and fail()\nfor p in m.parameters(): p.data -= p.grad")
    cluster.run("assert torch.equal(before, m.module.weight)")


def test_parameters_outside_ddp_are_named_as_unmended_and_their_gradients_cleared(cluster, capsys):
    cluster.run("m = nbddp.parallelize(nn.Linear(2, 1)); t = nn.Parameter(torch.ones(1))")
    with pytest.raises(nbddp.RankError):
        cluster.run("o = torch.optim.Adam([*m.parameters(), t])" + FAULT.replace(".sum()", ".mul(t).sum()"))
    assert "that DDP does not replicate" in capsys.readouterr().out
    cluster.run("assert t.grad is None")


@pytest.mark.parametrize("work", ["train(scheduler.last_epoch + 1)", "nn.utils.clip_grad_norm_(m.parameters(), 99)"])
def test_a_failed_cell_leaves_the_gradients_of_a_model_that_it_did_not_train(cluster, work):
    cluster.run("build(); m = nbddp.parallelize(nn.Linear(2, 1))\nwith m.no_sync(): m(torch.ones(2)).backward()")
    with pytest.raises(nbddp.RankError):
        cluster.run(f"{work}; tpyo")
    cluster.run("assert m.module.bias.grad == 1")


def test_an_unsynchronized_backward_pass_in_a_cell_of_its_own_does_not_leak(cluster):
    cluster.run("m = nbddp.parallelize(nn.Linear(2, 1))\nwith m.no_sync(): loss = m(torch.ones(2))")
    with pytest.raises(nbddp.RankError):
        cluster.run("loss.backward(); rank and fail()")
    cluster.run("assert m.module.bias.grad is None")


def test_an_idle_thread_that_once_used_the_group_does_not_hide_a_fault(cluster):
    cluster.run(
        "from concurrent.futures import ThreadPoolExecutor as Pool; (pool := Pool(1)).submit(dist.barrier).result()"
    )
    with pytest.raises(nbddp.RankError):
        cluster.run("rank or fail(); dist.barrier()")
    cluster.run("pool.shutdown()")


def test_an_error_inside_a_batch_of_collectives_does_not_swallow_later_ones(cluster):
    with pytest.raises(nbddp.RankError):
        cluster.run("with dist.distributed_c10d._coalescing_manager(): fail()")
    cluster.run("dist.all_reduce(total := torch.ones(1)); assert total == 2")


def test_ranks_are_released_when_a_large_message_is_cut_in_the_middle(trio):
    """One fault in ten or so lands there: earlier buckets are still on their way when the group is cut."""
    trio.run(
        """
from torch import nn
big = nbddp.parallelize(nn.Sequential(*[nn.Linear(1000, 1000) for _ in range(6)]), bucket_cap_mb=1)
def backward(failing_layer):
    with big.module[failing_layer or 0].register_full_backward_hook(lambda *_: None if failing_layer is None or rank < 2 else 1 / 0):
        big(torch.ones(1, 1000, requires_grad=True)).sum().backward()
"""
    )
    for number in range(30):
        trio.run("backward(None); backward(None)")
        with pytest.raises(nbddp.RankError) as caught:
            trio.run(f"backward({number % 4})")
        assert caught.value.ranks == [2]
    trio.run("del big; from nbddp.rank.collectives.patience import gloos_runnable_threads")
    for rank in range(3):  # an old group's event loop must not be left spinning
        wait_until(lambda rank=rank: not trio.pull("list(gloos_runnable_threads())", rank))
