"""One process with no group: the wrapper is then an optimizer that steps inside backward."""

import copy
import functools
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbddp
from gossip import OPTIMIZERS, assert_close, learning_rate, loss_of, network, simulate, train, weights, wrap
from nbddp.decentralized import AccumAdam, AccumAdamW, DecentralizedDataParallel, optim_fn_adamw
from nbddp.errors import UsageError

ALONE = [[[1.0]]]


def sgd(named):
    return torch.optim.SGD([parameter for _, parameter in named], lr=0.1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_one_rank_follows_the_rule(optimizer):
    model = wrap(0, optimizer, "one-peer-exp")
    assert_close([train(model, 0, 9)], simulate(ALONE, 9, optimizer))
    assert model.get_lr() == pytest.approx(learning_rate(9))
    assert model.consensus_distance() == 0
    train(model, 0, 30)
    assert model.get_lr() == pytest.approx(1e-6)


@pytest.mark.parametrize(("ours", "torchs"), [(AccumAdam, torch.optim.Adam), (AccumAdamW, torch.optim.AdamW)])
def test_with_a_window_of_one_accum_adam_is_adam(ours, torchs):
    results = []
    for make in (functools.partial(ours, accum_iter=1), torchs):
        optimizer = make((model := network()).parameters(), lr=0.01, weight_decay=0.1, eps=1e-4)
        for step in range(6):
            optimizer.zero_grad()
            loss_of(model, 0, step).backward()
            optimizer.step()
        results.append(weights(model))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("options", "early"), [({}, True), ({"grad_clip_norm": 1.0}, False)])
def test_the_last_layer_is_updated_while_backward_still_runs_unless_the_whole_norm_is_needed(options, early):
    model = DecentralizedDataParallel(
        nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), sgd, bucket_size_in_mb=1e-4, **options
    )
    last, seen = model.module[1].weight, []
    before = last.clone()
    model.module[0].weight.register_hook(lambda _: seen.append(not torch.equal(last, before)))
    model(torch.ones(4)).sum().backward()
    assert seen == [early]
    assert not torch.equal(last, before)


class Blocks(nn.Module):
    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.run = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), run
        self.wide = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x).tanh()
        return {"loss": x.pow(2).sum() * self.wide}


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_two_dtypes_and_two_forward_passes_make_one_step(reentrant):
    plain = Blocks(lambda block, x: block(x))
    model = DecentralizedDataParallel(
        Blocks(functools.partial(checkpoint, use_reentrant=reentrant)), sgd, bucket_size_in_mb=1e-4
    )
    optimizer, x = sgd(plain.named_parameters()), torch.ones(4, requires_grad=True)
    for _ in range(3):
        optimizer.zero_grad()
        for each in (plain, model):
            sum(each(x * n)["loss"] for n in ([1] if reentrant else [1, 2])).backward()
        optimizer.step()
    assert model.steps == 3
    torch.testing.assert_close(weights(model), weights(plain))


def test_a_compiled_model_steps_alike():
    model = wrap(0)
    compiled = torch.compile(model, backend="eager")
    for step in range(4):
        loss_of(compiled, 0, step).backward()
    assert_close([weights(model)], simulate(ALONE, 4))


def test_asking_autograd_for_gradients_is_no_step():
    model = wrap(0)
    torch.autograd.grad(loss_of(model, 0, 0), model.module.last.weight)
    assert_close([train(model, 0, 2)], simulate(ALONE, 2))


def test_only_the_newest_living_wrapper_steps_a_module():
    net = network()
    old, new = wrap(0, net=net), wrap(0, net=net)
    train(new, 0, 1)
    twin = copy.deepcopy(new)
    assert_close([train(new, 0, 3), train(twin, 0, 3)], simulate(ALONE, 3).expand(2, -1))
    with pytest.raises(UsageError, match="wrapped again"):
        loss_of(old, 0, 0)
    del new
    gc.collect()
    before = weights(net)
    loss_of(net, 0, 0).backward()
    assert torch.equal(weights(net), before)
    assert net.last.weight.grad is not None


def test_training_goes_on_after_an_error_in_backward_that_was_caught():
    model = wrap(0)
    train(model, 0, 2)
    with pytest.raises(ZeroDivisionError):
        loss_of(model, 0, 2, in_backward=lambda: 1 / 0).backward()
    loss_of(model, 0, 3).backward()
    assert {optimizer.param_groups[0]["lr"] for optimizer in model.optimizers} == {model.get_lr()}
    assert (model.steps, model.get_lr()) == (4, pytest.approx(learning_rate(4)))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda net: DecentralizedDataParallel(net, sgd(net.named_parameters())), "function that makes an optimizer"),
        (lambda net: DecentralizedDataParallel(net, lambda _: sgd(net.named_parameters())), "only the parameters"),
        (lambda net: DecentralizedDataParallel(net, lambda _: None), "must return an optimizer"),
        (lambda net: DecentralizedDataParallel(net, sgd, "ring"), "passed as topology="),
        (lambda net: DecentralizedDataParallel(net, sgd, torch.optim.lr_scheduler.ReduceLROnPlateau), "no metric"),
        (lambda net: DecentralizedDataParallel(net.requires_grad_(False), sgd), "nothing to train"),
        (lambda _: DecentralizedDataParallel(nn.LazyLinear(2), sgd), "lazy"),
        (lambda net: wrap(0, net=net, bucket_size_in_mb=0), "bucket_size_in_mb"),
        (lambda net: wrap(0, net=net, grad_clip_norm=-1), "grad_clip_norm"),
        (lambda net: wrap(0, net=net).revert_global_avg(), "no average to revert"),
        (lambda net: loss_of(wrap(0, net=net).requires_grad_(), 0, 0), "frozen.weight was frozen"),
        (lambda net: nbddp.parallelize(wrap(0, net=net)), "takes its own steps"),
        (lambda net: optim_fn_adamw(list(net.named_parameters()), weight_decay=-1), "weight_decay"),
        (lambda net: AccumAdam(net.parameters(), accum_iter=0), "accum_iter"),
    ],
)
def test_mistakes_are_refused_with_the_reason(mistake, words):
    with pytest.raises(UsageError, match=words):
        mistake(network())


def test_a_checkpoint_that_does_not_fit_changes_nothing_and_its_weights_load_anywhere(tmp_path):
    saved = train(model := wrap(0), 0, 3)
    nbddp.save(path := tmp_path / "last.pt", {"model": model})
    for other, words in [(wrap(0, bucket_size_in_mb=1), "bucket_size_in_mb"), (wrap(0, "accum_adam"), "another kind")]:
        with pytest.raises(nbddp.CheckpointError, match=words):
            nbddp.load(path, {"model": other})
        assert torch.equal(weights(other), weights(network()))
    (plain := network(1)).load_state_dict(torch.load(path, weights_only=True)["model"])
    assert torch.equal(weights(plain), saved)


def test_the_stored_format_still_loads(request):
    nbddp.load(
        request.config.rootpath / "tests/fixtures/decentralized-format-1.pt",
        {"model": (model := wrap(0, "accum_adamw", bucket_size_in_mb=1))},
    )
    assert model.steps == 5
    assert_close([train(model, 0, 9)], simulate(ALONE, 9, "accum_adamw"))


@pytest.mark.parametrize(("first_gradient", "growth_interval"), [(torch.inf, 100), (1, 1)], ids=["overflow", "growth"])
def test_models_that_share_a_scaler_unscale_by_the_same_scale(first_gradient, growth_interval):
    scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=growth_interval)
    sgd = lambda named: torch.optim.SGD([p for _, p in named], lr=1)  # noqa: E731
    one, other = (DecentralizedDataParallel(nn.Linear(1, 1, bias=False), sgd, scaler=scaler) for _ in range(2))
    before, x = weights(other), torch.ones(1, device=one.module.weight.device)
    scaler.scale(other(x) + one(x) * first_gradient).backward()
    torch.testing.assert_close(weights(other), before - 1)
    assert scaler.get_scale() == (4 if first_gradient == torch.inf else 16)
