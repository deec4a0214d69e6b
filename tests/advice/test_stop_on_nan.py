"""``--stop-on-nan``."""

import pytest

import nans
import nbddp


@pytest.fixture(scope="module")
def cluster(pair):
    pair.run(nans.DEFINITIONS)
    return pair


@pytest.mark.parametrize("kind", nans.PLACES)
def test_it_names_the_rank_and_the_place_and_keeps_the_last_good_step(cluster, kind):
    assert nans.plant(cluster, "ddp", kind)
    cluster.run("train(2); nbddp.check_replicas(model); assert all(t.isfinite().all() for t in state())")


def test_two_hundred_planted_at_random(cluster):
    assert nans.play(cluster, rounds=200, seed=0) >= 0.95


@pytest.mark.parametrize("kind", ["nan input", "log", "constant", "sqrt"])
@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("model", ["by hand", "scaler", "fsdp2"])
def test_other_kinds_of_training(cluster, model, step, kind):
    if model == "scaler" and kind in nans.IN_BACKWARD:  # it is an overflow like any other, and the step is skipped
        cluster.run(
            f"build('scaler'); train(4, ('sqrt', 1), (0, {step})); assert scaler.get_scale() == 2", stop_on_nan=True
        )
        return
    is_located = nans.plant(cluster, model, kind, rank=0, step=step)
    assert bool(is_located) == (model != "fsdp2" or kind in ("nan input", "constant"))
    cluster.run("train(2); assert all(t.isfinite().all() for t in state())")


def stops(cluster, code, match, ranks=(1,)):
    with pytest.raises(nbddp.RankError, match=match) as caught:
        cluster.run(code, stop_on_nan=True)
    assert caught.value.ranks == list(ranks), caught.value


SMALL = """
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
model, optimizer = nbddp.parallelize(net), torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
torch.manual_seed(rank)
def steps(step):
    global last_good
    for n in range(4):
        last_good = state()
        step(torch.randn(5, 6) / ((rank, n) != (1, 2)))
"""
STEP = "def step(x):\n    optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()\n"
OTHER_STEPS = {
    "by hand": "def step(x):\n    model.zero_grad(); model(x).square().mean().backward()\n"
    "    for p in model.parameters(): p.data -= 0.01 * p.grad\n",
    "a closure": "def step(x):\n    optimizer.step(lambda: (optimizer.zero_grad(), model(x).square().mean().backward()))\n",
    "a compiled model": "model = torch.compile(model, backend='eager')\n" + STEP,
    "a compiled step": "@torch.compile(backend='eager')\n" + STEP,
    "errors are skipped": "def step(x):\n    with contextlib.suppress(Exception):\n"
    "        optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()\n",
}


@pytest.mark.parametrize("name", OTHER_STEPS)
def test_other_ways_to_take_a_step(cluster, name):
    stops(cluster, SMALL + OTHER_STEPS[name] + "steps(step)", "step 2 .*\n.*input `input` already held inf")
    cluster.run("assert is_as_last_good()")


def test_a_job_stops_before_the_update(cluster, tmp_path):
    code = f"""{SMALL}
data = torch.utils.data.TensorDataset(torch.randn(40, 6))
def step(model, batch):
    global last_good
    last_good = state()
    return model(batch[0] / ((rank, next(numbers)) != (1, 2))).square().mean()
numbers = iter(range(99))
nbddp.Job("{tmp_path}", model=model, optimizer=optimizer, step=step, train=nbddp.loader(data, 4)).start(1)
"""
    stops(cluster, code, r"already held inf\n.*return model\(batch")
    cluster.run("assert is_as_last_good()")


def test_a_fault_that_the_replay_cannot_repeat_still_has_its_rank(cluster):
    once = "faults = [math.nan] * rank; net[0].weight.register_hook(lambda g: g * (faults.pop() if faults else 1))\n"
    stops(cluster, SMALL + STEP + once + "step(torch.randn(5, 6))", "this rank's own gradients were not")


def test_ranks_that_train_alone_all_stop(cluster):
    endless = "model = net\nfor n in range(10**9): step(torch.randn(5, 6) / ((rank, n) != (1, 2)))"
    stops(cluster, SMALL + STEP + endless, "step 2 ")
    cluster.run("assert all(t.isfinite().all() for t in state())")


def test_large_gradients_that_are_finite_do_not_stop_it(cluster):
    code = "w = nn.Parameter(torch.zeros(9)); (w * 3e38).sum().backward(); torch.optim.SGD([w], 1e-38).step()"
    cluster.run(code + "; assert w.isfinite().all()", stop_on_nan=True)


def test_it_says_what_it_cannot_guard(cluster, capsys):
    cluster.run("pass", stop_on_nan=True)
    assert "nothing was checked" in capsys.readouterr().err
    code = "from nbddp import decentralized as d\nd.DecentralizedDataParallel(nn.Linear(2, 2), d.optim_fn_adamw)(torch.ones(2))"
    stops(cluster, code, "cannot guard a decentralized model", ranks=(0, 1))
