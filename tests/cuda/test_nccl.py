"""NCCL's collectives return at once, and the rank then blocks somewhere else. Wherever that is, it is released."""

import pytest

import nbddp
from gpus import CLEAN, SET_UP, fails, needs_a_gpu, needs_the_simulation, on_gpus

pytestmark = needs_a_gpu


@pytest.mark.parametrize(
    "blocks",
    [
        "pass",
        "one.item()",
        "print(one)",
        "torch.cuda.synchronize()",
        "torch.empty(2**28, device=device); torch.cuda.empty_cache()",
        "torch.empty(2**26, pin_memory=True)",
        "torch.special.bessel_j0(one).erfinv().cummax(0)",  # loading a kernel waits for the device
        "for _ in range(100_000): one.mul_(1)",  # until the queue is full
        "nbddp.log(one=one)",
        "dist.all_gather_object([None, None], rank)",
    ],
)
def test_a_rank_is_released_wherever_it_has_blocked(cluster, blocks):
    with pytest.raises(nbddp.RankError, match="bad batch") as caught:
        cluster.run(f"if rank: fail_later()\ndist.all_reduce(one * 1)\n{blocks}")
    assert caught.value.ranks == [1]
    cluster.run(CLEAN)


def test_a_loop_that_logs_and_never_waits_is_released_with_its_queue_full(cluster):
    with pytest.raises(nbddp.RankError, match="bad batch"):
        cluster.run(
            "for n in range(10**6):\n    rank and n == 50 and fail(); dist.all_reduce(one * 1); nbddp.log(one=one)"
        )
    assert cluster.metrics["one"].values[:50].min() == 1
    cluster.run(CLEAN)


@pytest.mark.parametrize(
    "operation",
    [
        "dist.all_reduce(one * 100)",
        "dist.all_reduce(one * 100, async_op=True)",
        "dist.all_reduce(torch.ones(2**24, device=device))",
        "dist.barrier()",
        "dist.broadcast(one, 0)",
        "dist.gather(one, [one * 0, one * 0], 1)",
        "dist.all_to_all_single(torch.zeros(2, device=device), torch.zeros(2, device=device))",
        "dist.recv(one * 0, 0)",
        "dist.isend(one, 0)",
        "dist.batch_isend_irecv([dist.P2POp(dist.isend, one, 0), dist.P2POp(dist.irecv, one * 0, 0)])",
        "dist.all_reduce(one * 1, group=dist.new_group())",
    ],
)
def test_an_operation_with_no_partner_is_caught_in_its_own_cell(cluster, operation):
    """NCCL makes its connections at first use, so the group has so far done nothing but a small all_reduce."""
    cluster.run(CLEAN)
    with pytest.raises(nbddp.DeadlockError):
        cluster.run(f"if rank: {operation}")
    cluster.run(CLEAN)


@pytest.mark.parametrize(
    "code",
    [
        "dist.all_reduce(torch.ones(1 + 10**6 * rank, device=device))",
        "dist.all_reduce(one * 1, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM); dist.recv(one * 0, 1 - rank)",
        "for group in (None, other)[:: 1 if rank else -1]: dist.all_reduce(one * 1, group=group)",
        "build(); train(3 + rank)",
    ],
)
def test_ranks_that_disagree_are_released(cluster, code):
    cluster.run("other = dist.new_group(); dist.barrier(other); dist.recv(one, 0) if rank else dist.send(one, 1)")
    with pytest.raises(nbddp.DeadlockError):
        cluster.run(f"{code}\ntorch.cuda.synchronize()")
    cluster.run(CLEAN + "; dist.barrier(other); dist.destroy_process_group(other)")


@pytest.mark.parametrize(
    "code",
    [
        "ops = [dist.P2POp(dist.isend, one, 1 - rank), dist.P2POp(dist.irecv, got := one * 0, 1 - rank)]\n"
        "[work.wait() for work in dist.batch_isend_irecv(ops)]; assert got == 1",
        "dist.gather_object(rank, [None, None] if rank == 0 else None, group=dist.new_group())",
        "dist.all_to_all_single(got := torch.zeros(2, device=device), one.repeat(2) * rank); assert got.tolist() == [0, 1]",
        "from torch.distributed import _functional_collectives as f; assert f.all_reduce(one, 'sum', dist.group.WORLD) == 2",
        "with dist._coalescing_manager(device=device): dist.all_reduce(got := one * 1); dist.all_reduce(one * 2)\nassert got == 2",
        "build()\nwith model.join(): train(2 + rank)\nnbddp.check_replicas(model)",
        "time.sleep(2 * rank); dist.barrier()",
        "dist.all_reduce(got := one * 1, async_op=True).wait() if rank else dist.all_reduce(got := one * 1); assert got == 2",
        "from torch.distributed.distributed_c10d import all_gather_into_tensor as f; got = one.repeat(2) * 0\n"
        "f(got, one, async_op=True).wait() if rank else f(got, one); assert got.sum() == 2",
        "groups = [None, dist.new_group()]; dist.barrier(groups[1]); time.sleep(rank / 2)\n"
        "for work in [dist.all_reduce(one * 1, group=g, async_op=True) for g in groups][:: 1 if rank else -1]: work.wait()",
        "sent = dist.batch_isend_irecv([dist.P2POp(dist.isend, one, 1 - rank), dist.P2POp(dist.irecv, one * 0, 1 - rank)])\n"
        "time.sleep(0.5); dist.barrier(); sent[0].wait()",
    ],
)
def test_sound_patterns_work_before_and_after_an_abort(cluster, code):
    cluster.run(code)
    with pytest.raises(nbddp.DeadlockError):
        cluster.run("rank or dist.all_reduce(one * 1)")
    cluster.run(code)


def test_an_error_inside_a_batch_does_not_swallow_later_collectives(cluster):
    cluster.run(
        """
def bad_batch(*_):
    with contextlib.suppress(ValueError), dist._coalescing_manager(device=device): fail()
def in_backward(call):
    (x := torch.ones(1, device=device, requires_grad=True) * 1).register_hook(call); x.backward()
bad_batch(); in_backward(bad_batch)
dist.all_reduce(got := one * 1); in_backward(lambda _: dist.all_reduce(got)); assert got == 4
"""
    )


@needs_the_simulation
def test_a_peer_with_no_room_for_a_new_communicator_leaves_nobody_waiting(cluster):
    fill = "held = torch.empty(torch.cuda.mem_get_info()[0] - 2**23, dtype=torch.uint8, device=device)"
    cluster.run(f"torch.cuda.empty_cache(); other = dist.new_group()\nif rank: {fill}")
    fails(cluster, "dist.all_reduce(one * 1, group=other)", match="out of memory")
    cluster.run("held = None; dist.all_reduce(got := one * 1, group=other); assert got == 2")  # the cache had it all


@needs_the_simulation
def test_a_rank_that_waits_for_its_gpu_with_the_gil_held_is_named_and_can_be_replaced(cluster, capsys):
    launch = "torch._C._StaticCudaLauncher._launch_kernel(1, 1, 1, 1, 1, 0, '', (), 0)"
    with pytest.raises(nbddp.RankError, match="bad batch"):
        cluster.run(f"kept = 7; rank and fail_later(); dist.all_reduce(one * 1); time.sleep(0.3)\nwhile True: {launch}")
    assert "%ddp_restart --ranks 0" in capsys.readouterr().out
    cluster.replace(0)
    assert cluster.pull("kept", rank=1) == 7
    cluster.run(SET_UP + CLEAN)


def test_aborts_leak_no_threads_or_descriptors(cluster):
    def usage():
        cluster.run("import psutil; own = psutil.Process(); dist.barrier(); used = own.num_threads(), own.num_fds()")
        return cluster.pull("used")

    usages = []
    for _ in range(6):
        with pytest.raises(nbddp.DeadlockError):
            cluster.run("rank or dist.all_reduce(one * 1)")
        usages.append(usage())
    assert all(last <= first + 2 for first, last in zip(usages[1], usages[-1], strict=True)), usages


@pytest.mark.parametrize("options", [{"backend": "cpu:gloo,cuda:nccl"}, {"backend": "nccl", "check_collectives": True}])
def test_three_ranks_recover_with_other_settings(options):
    with on_gpus(3, **options) as cluster:
        with pytest.raises(nbddp.RankError):
            cluster.run("build(); train(6, {(2, 3): 'in backward'})")
        with pytest.raises(nbddp.DeadlockError):
            cluster.run("dist.all_reduce(one * 1) if rank else dist.broadcast(one * 1, 1)")
        cluster.run("train(6); nbddp.check_replicas(model)")
