"""A user's day on NCCL: each mistake costs one cell, and nothing goes on from a collective that was aborted."""

import pytest
import torch

import nbddp
from gpus import CLEAN, IS_SIMULATED, SET_UP, fails, needs_a_gpu, needs_real_hardware, on_gpus
from support import regroupings, stop_when

pytestmark = needs_a_gpu
TRAINS_ON = f"train(scheduler.last_epoch + 3); nbddp.check_replicas(model); assert weights().isfinite().all(); {CLEAN}"
ONE_CONTEXT = (
    "assert [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)] == [device.index]"
)
CAPTURE = """
graph = torch.cuda.CUDAGraph(); dist.all_reduce(summed := one.clone())
with torch.cuda.graph(graph): dist.all_reduce(summed)
graph.replay(); assert summed.item() == 4
"""


def test_start_and_train_gives_the_weights_of_one_process_on_the_cpu(cluster):
    cluster.run(
        """
def fit(net, x):
    sgd = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    for _ in range(20):
        sgd.zero_grad(); (loss := net(x).square().mean()).backward(); sgd.step(); nbddp.log({x.device.type: loss})
    return torch.nn.utils.parameters_to_vector(net.parameters()).detach().cpu()
def make():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 30), nn.Tanh(), nn.Linear(30, 1))
whole = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
found = fit(nbddp.parallelize(make()), whole.chunk(2)[rank].to(device)); dist.barrier()
torch.testing.assert_close(found, fit(make(), whole), atol=1e-5, rtol=0)
assert nbddp.all_gather(rank).tolist() == [0, 1]
"""
    )
    assert cluster.metrics["cuda"].values.mean(1) == pytest.approx(cluster.metrics["cpu"].values[:, 0], abs=1e-5)
    cluster.run(ONE_CONTEXT)


@pytest.mark.parametrize("failing_step", [0, 5])
def test_error_in_training(cluster, failing_step, capsys):
    fails(cluster, f"build(); train(10**6, {{(1, {failing_step}): 'before forward'}}, fail_later)")
    assert "replicas" not in capsys.readouterr().out  # nothing had to be copied
    cluster.run(f"assert scheduler.last_epoch == {failing_step}; {TRAINS_ON}; {ONE_CONTEXT}")


def test_stop_drains_and_aborts_nothing(cluster, tmp_path):
    before = regroupings(cluster)
    with stop_when((tmp_path / "flag").exists), pytest.raises(KeyboardInterrupt):
        cluster.run(f"build(); train(3)\nwhile True: step(); pathlib.Path('{tmp_path}/flag').touch()")
    assert regroupings(cluster) == before
    cluster.run(TRAINS_ON)


@pytest.mark.parametrize(
    "waits",
    [
        "build(); train(6, {(1, 5): 'before forward'}, fail_later); dist.barrier()",
        "rank and fail_later(); dist.barrier()",
        "rank and fail_later(); dist.barrier(async_op=True).wait()",
        "rank and fail_later(); dist.all_reduce(one * 1)",
    ],
)
def test_a_released_rank_does_not_save_and_keeps_the_old_file(cluster, tmp_path, waits):
    torch.save("the last good one", path := tmp_path / "weights.pt")
    fails(cluster, f"{waits}\ntorch.save(one, '{path}')")
    assert torch.load(path) == "the last good one"


@pytest.mark.parametrize(
    "uses",
    [
        "assert total.item() == 2",
        "assert total == 2",
        "if total != 2: went_on = True",
        "went_on = float(total)",
        "went_on = total.cpu()",
        "went_on = total.tolist()",
        "torch.cuda.synchronize(); went_on = True",
        "with torch.no_grad(): went_on = total.item()",
        "for _ in range(9):\n    try: went_on = total.item()\n    except Exception: went_on = True",
        "signal.signal(signal.SIGINT, signal.SIG_IGN); went_on = total.item()",
    ],
)
def test_a_released_rank_does_not_use_the_result_and_is_not_blamed(cluster, uses, capsys):
    fails(cluster, f"import signal; went_on = None; rank and fail_later(); dist.all_reduce(total := one * 1)\n{uses}")
    assert cluster.gather("went_on") == [None, None]
    assert "A collective was aborted on rank 0" in capsys.readouterr().out


def test_what_was_logged_from_an_aborted_collective_is_left_out(cluster):
    fails(cluster, "for n in range(9): rank and n == 5 and fail_later(); dist.all_reduce(t := one * n); nbddp.log(t=t)")
    assert cluster.metrics["t"].values.tolist() == [[2 * n] * 2 for n in range(5)]


def test_abort_while_an_algorithm_connects(cluster):
    fails(cluster, "rank and fail(); dist.barrier()")  # a new communicator has connected for small tensors only
    fails(cluster, "if rank: dist.all_reduce(torch.ones(2**24, device=device))", nbddp.DeadlockError)
    cluster.run(CLEAN)


@pytest.mark.parametrize(
    "code",
    [
        "dist.batch_isend_irecv([dist.P2POp(dist.isend, one, 1)])",
        "dist.all_gather([one * 0, torch.zeros(2, device=device)], one)",
        "dist.all_to_all([one * 0, one * 0], [one, one])",
    ],
)
def test_abort_while_a_pair_connects_or_a_batch_runs(cluster, code):
    fails(cluster, f"rank and fail_later(); {code}")
    cluster.run(f"{CLEAN}; dist.barrier(fresh := dist.new_group()); dist.destroy_process_group(fresh)")


def test_abort_with_the_queue_full(cluster):
    for launches in (1020, 1019, 1018):  # until it is NCCL's own launch that finds no room
        cluster.run(CLEAN)
        filling = f"for _ in range({launches}): one.mul_(1)\nfor _ in range(10**5): dist.all_reduce(zero)"
        fails(cluster, f"zero = one * 0; rank and fail_later(); dist.all_reduce(zero)\n{filling}")
    cluster.run(CLEAN)


def test_abort_while_the_event_that_times_a_collective_finds_no_room(cluster):
    for launches in range(1018, 1024):
        cluster.run(CLEAN)
        filling = f"for _ in range({launches}): one.mul_(1)\nwhile True: time.sleep(0.03); dist.all_reduce(zero)"
        fails(cluster, f"zero = one * 0; rank and fail_later(); dist.all_reduce(zero)\n{filling}")
    cluster.run(CLEAN)


def test_error_in_a_compiled_loop(cluster):
    if IS_SIMULATED:  # Triton's kernels cannot run, so this launches an empty one, in the way that Inductor chooses
        cluster.run(
            """
import ctypes, torch._inductor.config
if torch._inductor.config.use_static_cuda_launcher:
    def compiled(x): torch._C._StaticCudaLauncher._launch_kernel(1, 1, 1, 1, 1, 0, "", (), 0)
else:
    launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernel  # like Triton's launcher, it lets go of the GIL
    def compiled(x): launch(*map(ctypes.c_size_t, [1] * 7 + [0] * 4))
"""
        )
    else:
        cluster.run("compiled = torch.compile(lambda x: x.sin().mul_(2)); compiled(one);")
    fails(cluster, "rank and fail_later(); dist.all_reduce(one * 1)\nfor _ in range(10**5): compiled(one)")
    cluster.run(CLEAN)


def test_out_of_memory(cluster):
    cluster.run(
        """
def hog():
    held, size = [], torch.cuda.mem_get_info()[0] // 2
    while size > 2**21:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True: held.append(torch.empty(size, dtype=torch.uint8, device=device))
        size //= 2
    torch.empty(2**30, device=device)
"""
    )
    fails(cluster, "build(); train(10**6, {(1, 2): 'after forward'}, hog)", match="OutOfMemoryError")
    cluster.run(TRAINS_ON)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_in_mid_step_leaves_good_weights_and_buffers(cluster, victim, capsys):
    cluster.run("build(); train(8); expected = weights()")
    code = f"build(); train(8, {{({victim}, 5): 'before forward'}}, lambda: (time.sleep(0.5), os.kill(os.getpid(), 9)))"
    fails(cluster, code, nbddp.RankDiedError, [victim])
    cluster.run(SET_UP + "accumulate = False", ranks=victim)
    cluster.copy("model", "optimizer", "scheduler", "expected")
    cluster.run("assert all(buffer.isfinite().all() and buffer.abs().max() < 100 for buffer in model.buffers())")
    cluster.run("assert model.module.norm.num_batches_tracked >= 5; train(8); assert torch.equal(weights(), expected)")
    assert "suspect" not in capsys.readouterr().out


def test_device_assert(cluster):
    code = "build(); train(10**6, {(1, 5): 'before forward'}, lambda: one[torch.tensor([9], device=device)])"
    fails(cluster, code, nbddp.RankDiedError, match="CUDA context is ruined")
    cluster.run(SET_UP, ranks=1)
    cluster.run(CLEAN)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("dist.recv(one * 0, 1 - rank)", "recv from rank 1"),
        ("dist.irecv(one * 0, 1 - rank).wait()", "recv from rank 1"),
        ("dist.batch_isend_irecv([dist.P2POp(dist.irecv, one * 0, 1 - rank)])[0].wait()", "recv from rank 1"),
        ("dist.all_reduce(one * 1) if rank else dist.broadcast(one * 1, 1)", "different collectives"),
        (
            "for g in (None, other)[:: 1 if rank else -1]: dist.all_reduce(one * 1, group=g, async_op=True).wait()",
            "wait for each other",
        ),
    ],
)
def test_both_receive_or_mismatch_or_cross_their_waits(cluster, code, words):
    cluster.run("other = dist.new_group(); dist.barrier(other); dist.recv(one, 0) if rank else dist.send(one, 1)")
    fails(cluster, f"{code}\ntorch.cuda.synchronize()", nbddp.DeadlockError, [0, 1], words)
    cluster.run(f"{CLEAN}; dist.destroy_process_group(other)")


@pytest.mark.parametrize("waits", ["dist.barrier()", "graph.replay(); torch.cuda.synchronize()"])
def test_error_with_a_graph_alive_or_during_its_replay(cluster, waits, capsys):
    cluster.run(f"{CAPTURE}\nown = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(own): doubled = one * 2")
    fails(cluster, f"rank and fail_later(); {waits}")
    assert "Capture them again" in capsys.readouterr().out
    fails(cluster, "graph.replay()", ranks=[0, 1], match="Capture it again")
    cluster.run(f"own.replay(); assert doubled == 2\n{CAPTURE}")
    fails(cluster, "rank and graph.replay()", nbddp.DeadlockError)
    cluster.run(f"del graph, own; {CLEAN}")


def test_fsdp2(cluster, capsys):
    cluster.run("build('fsdp2'); train(5); expected = weights()")
    fails(cluster, "build('fsdp2'); train(5, {(1, 2): 'in backward'}, fail_later)")
    cluster.run("train(5); assert torch.equal(weights(), expected)")
    assert "suspect" not in capsys.readouterr().out


def test_transfers(cluster, tmp_path):
    cluster.run("build(); train(2)")
    assert {p.device.type for p in cluster.pull("model").parameters()} == {"cpu"}
    cluster.push({"pushed": torch.ones(2, device="cuda")})
    cluster.run(
        f"""
assert pushed.device == device == nbddp.all_gather(pushed).device and pushed.tolist() == [1, 1]
state, saved = dict(model=model, optimizer=optimizer), weights()
nbddp.save('{tmp_path}/a.pt', state); train(4); nbddp.load('{tmp_path}/a.pt', state)
assert torch.equal(weights(), saved)
"""
    )


@pytest.mark.parametrize("topology", ["ring", "one-peer-exp"])
def test_decentralized(cluster, topology, capsys):
    cluster.run(
        f"""
from nbddp.decentralized import DecentralizedDataParallel, optim_fn_adamw
torch.manual_seed(0); x = torch.randn(4, 8, device=device) + rank
model = DecentralizedDataParallel(Net().to(device), optim_fn=optim_fn_adamw, topology={topology!r})
"""
    )
    fails(cluster, "for n in range(10**6): rank and n == 5 and fail_later(); model(x).square().mean().backward()")
    assert "suspect" not in capsys.readouterr().out
    cluster.run(f"for n in range(3): model(x).square().mean().backward()\nassert weights().abs().max() < 2; {CLEAN}")
    fails(cluster, "rank or model(x).square().mean().backward()", nbddp.DeadlockError, [0])  # it does not train alone
    cluster.run("del model")


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=needs_real_hardware("Triton's kernels"))]
)
def test_compiled_autocast_ddp(cluster, backend):
    cluster.run(
        f"""
def start():
    global model, optimizer, done
    torch.manual_seed(0); torch.compiler.reset()
    net = nn.Sequential(*(nn.Linear(400, 400) for _ in range(4)), nn.BatchNorm1d(400))
    model = torch.compile(nbddp.parallelize(net, bucket_cap_mb=1), backend={backend!r})
    optimizer, done = torch.optim.AdamW(model.parameters(), fused=True), 0
def loop(until, failing=-1):
    global done
    while done < until:
        rank and done == failing and fail_later()
        x = torch.randn(16, 400, generator=torch.Generator().manual_seed(done * 2 + rank)).to(device)
        with torch.autocast("cuda", torch.bfloat16): loss = model(x).sin().mean()
        loss.backward(); optimizer.step(); optimizer.zero_grad(); nbddp.log(loss=loss); done += 1
start(); loop(8); expected = weights()
"""
    )
    fails(cluster, "start(); loop(8, failing=5)")
    cluster.run("loop(8); assert torch.equal(weights(), expected)")


def test_three_ranks():
    with on_gpus(3, "nccl") as cluster:
        cluster.run("build(); train(8); expected = weights()")
        for place in ("before forward", "in backward", "after backward", "after step"):
            fails(cluster, f"build(); train(8, {{(1, 5): {place!r}}}, fail_later)")
            cluster.run(TRAINS_ON if place == "after step" else "train(8); assert torch.equal(weights(), expected)")
