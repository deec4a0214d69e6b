import random
import re
import time

import pytest
import torch

import nbddp
from live_loops import DEFINITIONS, READING, TRAINING, check_against_an_undisturbed_run, training
from support import regroupings, stop_when, wait_until


def live_value(cluster, expression, rank=0):
    cluster.run(f"value = {expression}", live=True)
    return cluster.pull("value", rank)


@pytest.mark.parametrize("kind", ["ddp", "workers", "autocast", "fsdp2", "compiled"])
def test_cells_that_only_read_leave_the_run_bit_equal(pair, kind):
    with training(pair, kind):
        for _ in range(3):
            pair.run(READING, live=True)
            pair.pull("model")
    assert pair.warnings == []
    check_against_an_undisturbed_run(pair, kind)


def test_200_cells_at_random_instants_all_come_between_the_same_two_steps(trio):
    chance, seen = random.Random(0), "seen.append((step, scheduler.last_epoch, net[0].weight.sum().item()))"
    trio.run("seen = []")
    with training(trio):
        for _ in range(200):
            time.sleep(chance.random() / 200)
            trio.run(seen + chance.choice(["", "; torch.rand(3)", "; nbddp.all_gather(step)"]), live=True)
    first, *others = trio.gather("seen")
    assert len(first) == 200 and others == [first] * 2
    assert all(step == scheduled for step, scheduled, _ in first)
    trio.run("nbddp.check_replicas(model)")
    check_against_an_undisturbed_run(trio)


def test_no_mistake_in_a_live_cell_reaches_the_training(pair, tmp_path):
    mistakes = [
        ("1 / rank; dist.barrier()", nbddp.RankError, "rank 0 raised ZeroDivisionError"),
        ("if rank: dist.barrier()", nbddp.DeadlockError, "Rank 0 left the cell without calling barrier"),
        ("dist.all_reduce(torch.ones(rank + 1))", nbddp.DeadlockError, r"float32\[2\].* in place of .*float32\[1\]"),
        ("model(x).sum().backward()", nbddp.RankError, "Try torch.autograd.grad"),
        ("dist.new_group([0])", nbddp.RankError, "Make it before the run"),
        ("dist.isend(x, 1 - rank)", nbddp.RankError, "cannot use send"),
        ("raise SystemExit(3)", nbddp.RankError, "SystemExit"),
        ("def", nbddp.RankError, "SyntaxError"),
    ]
    before = regroupings(pair)
    with training(pair):
        for code, kind, words in mistakes:
            with pytest.raises(kind, match=words):
                pair.run(code, live=True)
        with pytest.raises(nbddp.DeadlockError, match=r"needs rank 1 too\. Leave out --ranks"):
            pair.run("dist.barrier()", live=True, ranks=0)
        pair.run("torch.autograd.grad(model(x).sum(), list(model.parameters()))", live=True, ranks=0)
        for number, waiting in enumerate(["time.sleep(600)", "while True: print(end='')"]):
            flag = tmp_path / str(number)
            with stop_when(flag.exists), pytest.raises(KeyboardInterrupt, match="The training goes on"):
                pair.run(f"if rank: dist.barrier()\npathlib.Path('{flag}').touch()\n{waiting}", live=True)
    assert regroupings(pair) == before
    check_against_an_undisturbed_run(pair)


def test_it_sees_and_assigns_the_loops_locals_and_leaves_the_loop_its_batch(pair, capsys):
    loop = """
scale, target = "global", "global"
def fit(scale):
    global step, result
    while step != last:
        target = torch.ones(4, 1)
        (scale * (model(torch.randn(4, 8)) - target).sum()).backward(); optimizer.step(); optimizer.zero_grad()
        step += 1
    result = scale, target
fit(1.0)
"""
    with training(pair, code=loop):
        assert pair.gather("scale") == [1.0, 1.0]
        pair.run("scale /= 2\ntarget = torch.zeros(9)\nfor step in range(3): pass", live=True)
        pair.run("total = step = 0\nfor _ in range(2): step += 0", live=True)
        said = capsys.readouterr().err
        assert (
            "own `target`, and keeps it" in said and "`scale` is now 0.5. It was 1.0" in said and "`step`" not in said
        )
        assert live_value(pair, "scale, len(target), step > 0") == (0.5, 4, True)
        pair.push({"scale": 0.25}, live=True)
    pair.run("assert result[0] == 0.25 and (scale, target) == ('global', 'global')")


def test_a_pulled_model_is_one_steps_and_pushed_weights_take_effect(pair):
    with training(pair):
        both = pair.fetch(["model", "step", "optimizer"])
        assert {int(own["optimizer"].state[own["model"][0].weight]["step"]) for own in both} == {both[0]["step"]}
        assert torch.equal(both[0]["model"][0].weight, both[1]["model"][0].weight)
        torch.nn.init.constant_(both[0]["model"][0].bias, 1000)
        with pytest.raises(nbddp.UsageError, match="%ddp_push --live"):
            pair.push({"model": both[0]["model"]}, weights=True)
        with pytest.raises(nbddp.UsageError, match="does not fit"):
            pair.push({"model": torch.nn.Linear(1, 1)}, weights=True, live=True)
        pair.push({"model": both[0]["model"]}, weights=True, live=True)
    pair.run("nbddp.check_replicas(model); assert net[0].bias.min() > 900")


@pytest.mark.parametrize(
    ("schedule", "is_overwritten"),
    [
        ("ExponentialLR(optimizer, 1.0)", False),
        ("LambdaLR(optimizer, lambda _: 1.0)", True),
        ("OneCycleLR(optimizer, 0.01, total_steps=10**9, div_factor=1)", True),
    ],
)
def test_a_rate_that_the_scheduler_will_overwrite_is_named_and_the_advice_works(pair, capsys, schedule, is_overwritten):
    with training(pair, code=f"del scheduler; scheduler = torch.optim.lr_scheduler.{schedule}\n{TRAINING}"):
        pair.run("optimizer.param_groups[0]['lr'] = 0.001", live=True)
        said = capsys.readouterr().err
        assert ("will overwrite this learning rate" in said) == is_overwritten
        if is_overwritten:
            pair.run(said.splitlines()[-1].removeprefix("[0-1] "), live=True)
            assert capsys.readouterr().err == ""
    pair.run("assert abs(optimizer.param_groups[0]['lr'] - 0.001) < 1e-6")


def test_a_scheduler_that_has_lost_its_optimizer_does_not_stand_in_the_way(pair):
    with training(pair, code=f"import copy; kept = copy.copy(scheduler); del kept.optimizer\n{TRAINING}"):
        assert live_value(pair, "hasattr(kept, 'optimizer')") is False
    pair.run("del kept")


def test_so_is_one_that_the_loop_overwrites(pair, capsys):
    loop = TRAINING.replace("scheduler.step()", "optimizer.param_groups[0]['lr'] = 0.02")
    with training(pair, code=f"del scheduler\n{loop}"):
        pair.run("optimizer.param_groups[0]['lr'] = 0.001", live=True)
    assert "The loop has overwritten the learning rate that a live cell set, with 0.02" in capsys.readouterr().err


STEP = "optimizer.zero_grad(); model(torch.randn(4, 8)).sum().backward()"
SHAPES = {
    "rank 0 evaluates while the other waits": f"""
while step != last:
    {STEP}; optimizer.step(); step += 1
    if step % 2:
        if rank == 0:
            with torch.no_grad(): net(torch.randn(4, 8)); time.sleep(0.01)
        dist.barrier()
""",
    "accumulation, with an update by hand": """
del optimizer, scheduler
while step != last:
    with model.no_sync(): model(torch.randn(4, 8)).sum().backward()
    model(torch.randn(4, 8)).sum().backward()
    with torch.no_grad():
        for p in model.parameters(): p -= 0.001 * p.grad; p.grad = None
    step += 1
""",
    "two optimizers by turns": f"""
critic = nbddp.parallelize(nn.Linear(8, 1)); other = torch.optim.SGD(critic.parameters(), lr=0.001)
while step != last:
    critic(torch.randn(4, 8)).sum().backward(); other.step(); other.zero_grad(); step += 0.5
    {STEP}; optimizer.step(); step += 0.5
    if step == 3: pathlib.Path("{{flag}}").touch()
""",
    "a metric between the update and the rest of the step": f"""
while step != last:
    {STEP}; step += 0.5; optimizer.step()
    with torch.no_grad(): net(torch.randn(4, 8))
    step += 0.5
""",
    "a closure": """
def closure():
    global step
    step += 0.5; optimizer.zero_grad(); model(torch.randn(4, 8)).sum().backward()
while step != last:
    optimizer.step(closure); step += 0.5
""",
    "a checkpoint first": """
from torch.utils.checkpoint import checkpoint
while step != last:
    checkpoint(net, torch.randn(4, 8), use_reentrant=False).sum().backward(); optimizer.step(); dist.barrier(); step += 1
""",
    "no module": """
w = torch.ones(8, requires_grad=True); optimizer = torch.optim.SGD([w], lr=0.001)
while step != last:
    step += 1
    optimizer.zero_grad(); (w * w).sum().backward(); dist.all_reduce(w.grad); optimizer.step()
""",
    "decentralized": """
del optimizer, scheduler
model = nbddp.decentralized.DecentralizedDataParallel(nn.Linear(8, 1), lambda p: torch.optim.SGD([v for _, v in p], lr=0.001))
while step != last:
    model(torch.randn(4, 8)).sum().backward(); step += 1
""",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_any_loop_has_a_place_for_it(pair, shape, tmp_path):
    with training(pair, code=SHAPES[shape].replace("{flag}", str(flag := tmp_path / "flag"))):
        wait_until(lambda: flag.exists() or "{flag}" not in SHAPES[shape])
        for _ in range(4):
            pair.run("net(torch.randn(3, 8))", live=True)
            first, second = pair.gather("step")
            assert first == second == int(first)


def test_a_rank_that_is_not_in_the_run_takes_part(pair):
    pair.run(DEFINITIONS + "net, last = nn.Linear(8, 1), False; optimizer = torch.optim.SGD(net.parameters(), lr=0)")
    pair.run("while not last: net(torch.ones(8)).backward(); optimizer.step()", ranks=1, background=True)
    pair.run("last = nbddp.all_gather(rank).tolist()", live=True)
    pair.wait()
    assert pair.gather("last") == [[0, 1]] * 2


def test_a_run_that_takes_no_steps_is_said_to_and_one_that_has_ended_leaves_an_ordinary_cell(pair, capsys):
    pair.run("import time\nwhile True: time.sleep(0.01)", background=True)
    with pytest.raises(nbddp.UsageError, match=r"(?s)has taken no step in 5 s.*line 2: while True"):
        pair.run("ran = True", live=True)
    with pytest.raises(nbddp.UsageError, match="--watch is for a run of its own"):
        pair.run("pass", live=True, watch="loss")
    pair.stop()
    pair.run("assert 'ran' not in globals(); time.sleep(0.3)", background=True)
    pair.run("ran = True", live=True)
    assert "so this is an ordinary cell" in capsys.readouterr().err
    assert pair.gather("ran") == [True, True]


def test_a_job_goes_on_after_a_live_cells_stop_and_saves_on_its_own(pair, tmp_path):
    pair.run(
        f"{DEFINITIONS}\nbuild(); job = nbddp.Job('{tmp_path}/job', model=model, optimizer=optimizer, train=batches, "
        "step=lambda model, batch: (model(batch[0]) - batch[1]).pow(2).mean())"
    )
    pair.run("job.start(epochs=10**6)", background=True)
    flag = tmp_path / "flag"
    with stop_when(flag.exists), pytest.raises(KeyboardInterrupt):
        pair.run(f"pathlib.Path('{flag}').touch(); time.sleep(600)", live=True)
    first = live_value(pair, "int(optimizer.state[net[0].weight]['step'])")
    assert live_value(pair, "int(optimizer.state[net[0].weight]['step'])") > first
    assert "Stopped" in pair.stop()


def test_a_death_during_a_live_cell_ends_both_runs_and_the_cluster_recovers(pair):
    pair.run(f"{DEFINITIONS}\nbuild()")
    pair.run(TRAINING, background=True)
    with pytest.raises(nbddp.NbddpError, match=r"cut short.*%ddp_wait says how"):
        pair.run("os._exit(1) if rank else dist.barrier()", live=True)
    with pytest.raises(nbddp.RankDiedError):
        pair.wait()
    pair.run("dist.barrier()")


def test_in_a_notebook_each_cell_has_its_own_output_and_the_chart_gets_a_mark(notebook):
    notebook.ok(f"%%ddp\n{DEFINITIONS}\nbuild()")
    loop = TRAINING.replace("step += 1", "step += 1; print('training') if step == 1 else time.sleep(0.005)")
    background = notebook.ok(f"%%ddp --background\n{loop}")
    assert "%%ddp --live" in notebook.run("%ddp print(step)").traceback
    cell = notebook.ok("%%ddp --live\nnbddp.log(loss=-1)\nprint('at', step)")
    (step,) = map(int, re.findall(r"\[0-1\] at (\d+)", cell.text))
    assert "line 2" in notebook.run("%%ddp --live\nmissing").traceback
    assert "optimizer state" in notebook.ok("%ddp_memory").shown
    assert notebook.value("__import__('IPython').get_ipython().run_line_magic('ddp_pull', 'step') or step") > step
    notebook.until(lambda: "A step takes" in notebook.ok("%ddp_profile").shown)
    debugged = notebook.start("%ddp --live -r 0 breakpoint()")
    notebook.answer("c")
    assert notebook.finish(debugged).error is None
    notebook.ok("%ddp --live last = step + 2\n%ddp_wait")
    assert "training" in background.shown and " at " not in background.shown and "training" not in cell.text
    curves = "nbddp.current_cluster().metrics['loss']"
    assert notebook.value(f"{curves}._curves().marks")[0] == step - 1
    assert notebook.value(f"bool({curves}.values.min() >= 0)")
    assert notebook.value("len(nbddp.current_cluster().metrics.plot().axes[0].collections[0].get_segments())") == 4
