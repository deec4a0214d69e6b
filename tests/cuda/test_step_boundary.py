"""No update is queued behind a collective that may yet be aborted, whatever the loop. Or else the user is told."""

import pytest

import nbddp
from gpus import BUSY, fails, needs_a_gpu, on_gpus

pytestmark = needs_a_gpu
LOOP = """
import copy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, AdamW

def start(make_optimizer, wrap=nbddp.parallelize):
    global model, optimizer, scaler, done
    torch.manual_seed(0)
    model, done = wrap(nn.Sequential(nn.Linear(8, 30), nn.Tanh(), nn.Linear(30, 1)).to(device)), 0
    optimizer, scaler = make_optimizer(model.parameters()), torch.amp.GradScaler(init_scale=16)

def loss():
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(done * 2 + rank))
    return model(x.pin_memory().to(device, non_blocking=True)).square().mean()

def backward():
    model.zero_grad(); (value := loss()).backward()
    return value

def plain():
    backward(); optimizer.step()

def scaled():
    model.zero_grad(); scaler.scale(loss()).backward(); scaler.step(optimizer); scaler.update()

def by_hand():
    backward()
    with torch.no_grad():
        for parameter in model.parameters(): parameter -= 0.1 * parameter.grad

def reduced_by_hand():
    backward()
    for work in [dist.all_reduce(p.grad, async_op=True) for p in model.parameters()]: work.wait()
    optimizer.step()

def another_optimizer_first():
    backward()
    works = [dist.all_reduce(p.grad, async_op=True) for p in model.parameters()]
    SGD([nn.Parameter(torch.ones(1))], 0.1).step()
    for work in works: work.get_future().wait()
    optimizer.step()

def loop(step, until, failing=-1):
    global done
    while done < until:
        rank and done == failing and fail_later()
        step(); done += 1
"""


@pytest.mark.parametrize(
    ("start", "step"),
    [
        ("lambda p: AdamW(p, foreach=True)", "plain"),
        ("lambda p: AdamW(p, fused=True)", "scaled"),
        ("lambda p: SGD(p, 0.1)", "scaled"),
        ("lambda p: SGD(p, 0.1)", "lambda: optimizer.step(backward)"),
        ("lambda p: AdamW(p)", "lambda: optimizer.step(closure=backward)"),
        ("lambda p: ZeroRedundancyOptimizer(list(p), SGD, lr=0.1)", "plain"),
        ("lambda p: None", "by_hand"),
        ("lambda p: SGD(p, 0.1)", "by_hand"),
        ("lambda p: None, fully_shard", "by_hand"),
        ("lambda p: SGD(p, 0.1), lambda net: net", "reduced_by_hand"),
        ("lambda p: SGD(p, 0.1), lambda net: net", "another_optimizer_first"),
    ],
)
def test_repeating_the_failed_step_gives_the_weights_of_a_run_with_no_fault(cluster, start, step, capsys):
    cluster.run(f"{LOOP}start({start}); loop({step}, 6); expected = weights()")
    fails(cluster, f"start({start}); loop({step}, 6, failing=3)")
    assert cluster.gather("done") == [3, 3]
    cluster.run(f"loop({step}, 6); assert torch.equal(weights(), expected)")
    assert not {"suspect", "replicas"} & set(capsys.readouterr().out.split())


def test_the_wait_is_the_only_sync_in_a_step(cluster):
    cluster.run(
        f"""{LOOP}
import warnings
start(AdamW); loop(plain, 3); torch.cuda.set_sync_debug_mode("warn")
with warnings.catch_warnings(record=True, action="always") as syncs:
    {BUSY}; nbddp.log(loss=backward())
    assert not torch.cuda.current_stream().query()
    optimizer.step()
torch.cuda.set_sync_debug_mode("default")
assert len(syncs) == 1, syncs
"""
    )


def test_a_compiled_step_does_not_wait_and_has_no_graph_break(cluster, capsys):
    cluster.run(
        f"""{LOOP}
def breaks():
    torch._dynamo.utils.counters.clear(); torch.compiler.reset()
    start(lambda p: SGD(p, 0.1)); update = torch.compile(lambda: optimizer.step(), backend="eager")
    backward(); update()
    return update, len(torch._dynamo.utils.counters["graph_break"])
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
ours = hooks.copy(); hooks.clear(); _, plain_breaks = breaks(); hooks.update(ours)
update, our_breaks = breaks()
assert our_breaks == plain_breaks
def step(): backward(); update()
loop(step, 3); {BUSY}; step()
assert not torch.cuda.current_stream().query()
"""
    )
    fails(cluster, "loop(step, 9, failing=5)")
    assert "rank 0 took the parameters and optimizer state of rank 1" in capsys.readouterr().out
    cluster.run("assert weights().isfinite().all(); nbddp.check_replicas(model)")


def test_a_whole_step_can_be_captured_and_its_replays_are_repaired(cluster, capsys):
    cluster.run(
        f"""{LOOP}
x = torch.randn(4, 8, generator=torch.Generator().manual_seed(rank)).to(device)
def step(): model(x).square().mean().backward(); optimizer.step()
def warm_up():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        start(lambda p: SGD(p, 0.01))
        for _ in range(11): optimizer.zero_grad(); step()
    torch.cuda.synchronize(); optimizer.zero_grad()
warm_up()
for _ in range(4): optimizer.zero_grad(); step()
expected = weights(); warm_up(); graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph): step()
"""
    )
    fails(cluster, "loop(graph.replay, 9, failing=4)")
    assert "rank 0 took the parameters and optimizer state of rank 1, after 4 steps" in capsys.readouterr().out
    cluster.run("assert torch.equal(weights(), expected); del graph; plain()")


def test_a_decentralized_step_does_not_wait(cluster):
    cluster.run(
        f"""{LOOP}
from nbddp.decentralized import DecentralizedDataParallel, optim_fn_adamw
start(lambda p: None, lambda net: DecentralizedDataParallel(net, optim_fn=optim_fn_adamw, topology="ring"))
loop(backward, 3); {BUSY}; backward()
assert not torch.cuda.current_stream().query()
del model
"""
    )


def test_with_run_ahead_a_step_makes_no_sync_and_a_fault_is_repaired_or_named(capsys):
    with on_gpus(2, "nccl", run_ahead=True) as cluster:
        cluster.run(
            f"""{LOOP}
start(AdamW); loop(plain, 6); expected = weights(); torch.cuda.set_sync_debug_mode("error")
{BUSY}; nbddp.log(loss=backward()); optimizer.step()
assert not torch.cuda.current_stream().query()
torch.cuda.set_sync_debug_mode("default")
"""
        )
        fails(cluster, "start(AdamW); loop(plain, 6, failing=3)")
        assert "rank 0 took the parameters and optimizer state of rank 1" in capsys.readouterr().out
        cluster.run("done = 3; loop(plain, 6); assert torch.equal(weights(), expected)")
        fails(cluster, "start(AdamW, fully_shard); loop(plain, 6, failing=3)")
        assert "suspect" in capsys.readouterr().out
        fails(
            cluster,
            "start(AdamW); loop(plain, 3); rank and (time.sleep(0.5), os._exit(1)); plain(); one.item()",
            nbddp.RankDiedError,
        )
        assert "suspect" in capsys.readouterr().out


def test_run_ahead_can_be_turned_on_and_off_with_the_variables_kept(kernel):
    kernel.ok("%ddp_init --nprocs 2 --backend nccl")
    kernel.ok(f"%%ddp\nfrom torch import nn\n{LOOP}start(AdamW); loop(plain, 3)")
    for flag, expected in (("--run-ahead", True), ("", False)):
        assert "keeps its variables" in kernel.ok(f"%ddp_init --nprocs 2 --backend nccl {flag}").text
        kernel.ok(f"%%ddp\n{BUSY}; began = torch.cuda.Event(); began.record(); plain(); ran_ahead = not began.query()")
        assert kernel.gather("ran_ahead") == [expected] * 2
