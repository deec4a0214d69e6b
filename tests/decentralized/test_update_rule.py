"""Real ranks against the rule in one process. The matrices here are written out, not taken from nbddp."""

import pytest
import torch

import nbddp
from gossip import OPTIMIZERS, assert_close, simulate, teams

pytestmark = pytest.mark.parametrize("ranks", [2, 3, 4], indirect=True)
STEPS = 6
SHIFTS = [[[0.5, 0, 0.5], [0.5, 0.5, 0], [0, 0.5, 0.5]], [[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]]]
MATRICES = {
    "complete": {2: teams(2, "01"), 3: teams(3, "012"), 4: teams(4, "0123")},
    "ring": {2: teams(2, "01"), 3: teams(3, "01", "12"), 4: teams(4, "01 23", "12 30")},
    "one-peer-exp": {2: teams(2, "01"), 3: SHIFTS, 4: teams(4, "01 23", "02 13")},
    "alternating-exp-ring": {2: teams(2, "01"), 3: teams(3, "01", "012"), 4: teams(4, "01 23", "0123")},
}


def results(ranks, code):
    ranks.run(code)
    return ranks.gather("result")


def ring(ranks):
    return MATRICES["ring"][ranks.world_size]


@pytest.mark.parametrize("topology", MATRICES)
def test_each_topology_follows_the_rule_with_each_optimizer(ranks, topology):
    found = results(
        ranks,
        f"""
os.environ["LOCAL_WORLD_SIZE"] = "2" if rank < 2 else str(world_size - 2)
models = [wrap(rank, optimizer, {topology!r}) for optimizer in OPTIMIZERS]
assert len(models[0].optimizers) == 3
result = [train(model, rank, {STEPS}) for model in models]
assert all(p.grad is None for p in models[0].parameters())
assert models[0].module.conv.weight.is_contiguous(memory_format=torch.channels_last)""",
    )
    for optimizer, each in zip(OPTIMIZERS, zip(*found, strict=True), strict=True):
        assert_close(each, simulate(MATRICES[topology][ranks.world_size], STEPS, optimizer))
        assert (each[0] - each[1]).abs().max() > 1e-3


def test_a_users_matrices_may_be_uneven_and_one_way(ranks):
    size = ranks.world_size
    own = torch.eye(size, dtype=torch.float64)
    lopsided = 0.6 * own + 0.3 * own.roll(1, 0) + 0.1 * own.roll(-1, 0)
    matrices = [lopsided.tolist(), (0.7 * own + 0.3 * torch.tensor(teams(size, "012"[:size])[0])).tolist()]
    found = results(ranks, f"result = train(wrap(rank, topology={matrices}), rank, {STEPS})")
    assert_close(found, simulate(matrices, STEPS))
    code = "made = len(torch.distributed.distributed_c10d._world.pg_names)"
    ranks.run(f"{code}; before = made; wrap(rank, topology={matrices}); {code}; assert made == before")


def test_the_adaptive_factor_shortens_the_way_to_the_mean(ranks):
    found = results(ranks, "model = wrap(rank); model.set_adaptive_factor(0.25); result = train(model, rank, 5)")
    assert_close(found, simulate((0.75 * torch.eye(ranks.world_size) + 0.25 * torch.tensor(ring(ranks))).tolist(), 5))


def test_clipping_is_by_the_whole_models_norm_over_accumulated_gradients(ranks):
    found = results(
        ranks,
        """
model = wrap(rank, grad_clip_norm=0.05)
for step in range(5):
    for part in range(3):
        model.set_accumulate_grad(part < 2)
        loss_of(model, rank, step, part).backward()
result = weights(model)""",
    )
    assert_close(found, simulate(ring(ranks), 5, clip=0.05, parts=3))
    assert (found[0] - simulate(ring(ranks), 5, parts=3)[0]).abs().max() > 1e-3


def test_an_overflow_skips_that_ranks_whole_update_but_not_the_mixing(ranks):
    found = results(
        ranks,
        """
scaler = torch.amp.GradScaler("cpu", init_scale=1024)
model = wrap(rank, scaler=scaler, grad_clip_norm=0.5)
model.module.conv.bias.register_hook(lambda g: g * torch.inf if (rank, model.steps) == (1, 2) else g)
for step in range(5):
    scaler.scale(loss_of(model, rank, step)).backward()
assert scaler.get_scale() == (512 if rank == 1 else 1024)
result = weights(model)""",
    )
    assert_close(found, simulate(ring(ranks), 5, clip=0.5, skipped={(1, 2)}))


def test_evaluating_on_the_average_leaves_no_trace_on_training(ranks):
    found = results(
        ranks,
        """
model = wrap(rank)
train(model, rank, 4)
distances = model.consensus_distance(), model.global_avg(return_d2c=True)
model.global_avg()
first = weights(model)
model.revert_global_avg()
with model.averaged():
    second = weights(model)
    nbddp.check_replicas(model)
result = distances, first, second, train(model, rank, 7)""",
    )
    before = simulate(ring(ranks), 4)
    distances, first, second, after = zip(*found, strict=True)
    assert_close(map(torch.tensor, distances), (before - before.mean(0)).norm(dim=1, keepdim=True).expand(-1, 2))
    assert_close(first, before.mean(0).expand_as(before))
    assert_close(second, before.mean(0).expand_as(before))
    assert_close(after, simulate(ring(ranks), 7))


@pytest.mark.parametrize("topology", ["complete", "ring"])
def test_weights_that_are_changed_between_steps_stay_changed(ranks, topology):
    """`never` has no gradient, so only the mixing could move it."""
    ranks.run(f"""
model = wrap(rank, topology={topology!r})
never = model.module.never.bias
train(model, rank, 2)
never.data.fill_(rank)
train(model, rank, 3)
assert (never - rank).abs().max() < 1e-6
train(model, rank, 4)
assert rank != 0 or world_size == 3 or never.min() > 0.4
model.global_avg(will_revert=False)
train(model, rank, 5)
assert torch.allclose(never, torch.tensor((world_size - 1) / 2))
never.data.fill_(torch.nan)
train(model, rank, 6)
model.module.load_state_dict(network().state_dict())
assert train(model, rank, 8).isfinite().all()""")


def test_two_models_in_one_backward_pass_never_get_each_others_messages(ranks):
    """Their buckets are of one size, and become ready at different moments on ranks that take the detour."""
    found = results(
        ranks,
        """
models = [wrap(rank, optimizer) for optimizer in ("adam", "adamw")]
for step in range(5):
    sum(loss_of(model, rank, step) for model in models).backward()
result = list(map(weights, models))""",
    )
    for optimizer, each in zip(("adam", "adamw"), zip(*found, strict=True), strict=True):
        assert_close(each, simulate(ring(ranks), 5, optimizer))


def test_ranks_that_wrap_different_things_are_all_told(ranks):
    for code, words in [
        ("wrap(rank, net=nn.Linear(2, 2 + (rank == 1)))", r"weight: it is .*\[2, 2\].* on rank 0, and .*\[3, 2\]"),
        ("wrap(rank, bucket_size_in_mb=1 + (rank == 1))", "bucket_size_in_mb: it is 1 on rank 0, and 2 on rank 1"),
        ("wrap(rank, topology=Topology('ring', 9))", "for 9 ranks"),
    ]:
        with pytest.raises(nbddp.RankError, match=words) as caught:
            ranks.run(code)
        assert len(caught.value.ranks) == ranks.world_size
