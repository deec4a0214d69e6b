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
    "NaNs are zeroed": "def step(x):\n    optimizer.zero_grad(); model(x).square().mean().backward()\n"
    "    [p.grad.nan_to_num_(0, 0, 0) for p in model.parameters()]; optimizer.step()\n",
    "bad steps are skipped": "def step(x):\n    optimizer.zero_grad(); model(x).square().mean().backward()\n"
    "    if nn.utils.clip_grad_norm_(model.parameters(), 9).isfinite(): optimizer.step()\n",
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


def test_a_rank_that_lags_still_makes_the_last_good_update(cluster):
    code = """
import time
model = nbddp.parallelize(net := nn.Linear(6, 1)); optimizer = torch.optim.SGD(net.parameters(), 0.01)
for n in range(4):
    last_good = state()
    optimizer.zero_grad(); model(torch.randn(5, 6) / ((rank, n) != (1, 3))).mean().backward()
    time.sleep((rank, n) == (0, 2)); optimizer.step()
"""
    stops(cluster, code, "step 3 ")
    cluster.run("assert n == 3 and is_as_last_good(); nbddp.check_replicas(model)")


def test_a_rank_that_is_slow_to_hear_of_it_still_puts_its_buffers_back(cluster):
    """Its peer's sockets would close at once, and so tell it first."""
    cluster.run(
        """
import time, nbddp.rank.worker as worker
def set_slowly(self, name, value):
    time.sleep(name == "_halt")
    object.__setattr__(self, name, value)
worker.Worker.__setattr__ = set_slowly
""",
        ranks=0,
    )
    try:
        nans.plant(cluster, "no_sync", "nan input")
    finally:
        cluster.run("del worker.Worker.__setattr__", ranks=0)


def test_ranks_that_train_alone_all_stop(cluster):
    endless = "model = net\nfor n in range(10**9): step(torch.randn(5, 6) / ((rank, n) != (1, 2)))"
    stops(cluster, SMALL + STEP + endless, "step 2 ")
    cluster.run("assert all(t.isfinite().all() for t in state())")


def test_a_generators_buffers_are_put_back_though_the_discriminator_has_stepped(cluster):
    code = """
maker, judge = nbddp.parallelize(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))), nbddp.parallelize(nn.Linear(6, 1))
net, optimizer, judging = maker, torch.optim.SGD(maker.parameters(), 0.01), torch.optim.SGD(judge.parameters(), 0.01)
for n in range(4):
    last_good = state(); fake = maker(torch.randn(5, 6))
    judging.zero_grad(); judge(fake.detach()).mean().backward(); judging.step()
    optimizer.zero_grad(); (judge(fake).mean() / ((rank, n) != (1, 2))).backward(); optimizer.step()
"""
    stops(cluster, code, "step 2 .*\n.*the loss was")
    cluster.run("assert is_as_last_good()")


def test_a_mask_in_the_output_is_not_blamed_for_the_loss(cluster):
    code = """
class Masked(nn.Linear):
    def forward(self, x): return super().forward(x).masked_fill(torch.arange(3) == 2, -math.inf)
weight = math.nan if rank else 1
(weight * F.cross_entropy(nbddp.parallelize(Masked(6, 3))(torch.randn(5, 6)), torch.zeros(5).long())).backward()
"""
    stops(cluster, code, r"the loss was NaN.*but for the -inf of a mask.*\n.*backward\(\)")


def test_weights_that_an_update_spoiled_are_not_called_good(cluster):
    code = "optimizer.param_groups[0]['lr'] = math.inf\nfor _ in range(2): step(torch.randn(5, 6))"
    stops(cluster, SMALL + STEP + code, "already held .*\n.*\nThe weights were not finite", ranks=(0, 1))


def test_unusual_modules_run_as_without_it(cluster, capsys):
    code = """
import dataclasses
from torch.nn.utils import prune
@dataclasses.dataclass
class Loss(nn.Module):
    def __post_init__(self): super().__init__()
    def forward(self, x): return x.sum()
script = getattr(torch.jit, "script", lambda module: module)  # torch 2.16 has no TorchScript
layer, scripted, x = nn.Linear(6, 6), script(nn.Linear(6, 6)), torch.randn(5, 6)
torch.func.functional_call(layer, {name: p * 2 for name, p in layer.named_parameters()}, x).sum().backward()
prune.l1_unstructured(layer, "weight", 0.3)
for change in (lambda: None, lambda: prune.remove(layer, "weight")):
    change(); Loss()(layer(scripted(x))).backward(); torch.optim.SGD(layer.parameters(), 0.1).step()
del scripted
"""
    cluster.run(code, stop_on_nan=True)
    assert "non-leaf" not in capsys.readouterr().err


def test_large_gradients_that_are_finite_do_not_stop_it(cluster):
    code = "w = nn.Parameter(torch.zeros(9)); (w * 3e38).sum().backward(); torch.optim.SGD([w], 1e-38).step()"
    cluster.run(code + "; assert w.isfinite().all()", stop_on_nan=True)


def test_it_says_what_it_cannot_guard(cluster, capsys):
    cluster.run("pass", stop_on_nan=True)
    assert "nothing was checked" in capsys.readouterr().err
    code = "from nbddp import decentralized as d\nd.DecentralizedDataParallel(nn.Linear(2, 2), d.optim_fn_adamw)(torch.ones(2))"
    stops(cluster, code, "cannot guard a decentralized model", ranks=(0, 1))
