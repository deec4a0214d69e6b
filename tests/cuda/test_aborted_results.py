"""What an aborted collective leaves does not reach a file, a buffer or a weight, or else the user is told."""

import pytest
import torch

import loop_faults
from gpus import CLEAN, SET_UP, fails, needs_a_gpu

pytestmark = needs_a_gpu
STUCK = "total = torch.ones(4, device=device); rank and fail_later(); dist.all_reduce(total)\n"


def told(cluster):
    return " ".join(warning.text for warning in cluster.warnings if warning.code == "suspect-state")


@pytest.mark.parametrize("seed", range(12))
def test_a_random_fault_in_a_random_loop_ends_exact_or_named(cluster, seed, tmp_path, capsys):
    loop_faults.play(cluster, *loop_faults.draw(seed, 2), tmp_path / "flag")
    assert "could not be mended" not in capsys.readouterr().out


@pytest.fixture
def ready(cluster):
    """The random loops may have replaced a rank."""
    cluster.run(SET_UP)
    return cluster


@pytest.mark.parametrize(
    "save",
    [
        "torch.serialization.save(total, path)",
        "try: total.sum().item()\nfinally: torch.save(total, path)",
        "(thread := threading.Thread(target=torch.save, args=(total, path))).start(); thread.join()",
        "saved = pickle.dumps(total); path.write_bytes(saved)",
    ],
)
def test_no_way_of_saving_writes_an_aborted_result(ready, save, tmp_path):
    torch.save("good", path := tmp_path / "last.pt")
    fails(
        ready, f"import pickle, threading; path = pathlib.Path({str(path)!r})\n{STUCK}if not rank:\n    exec({save!r})"
    )
    ready.run(f"[each.join() for each in [globals().get('thread')] if each]\n{CLEAN}")
    assert torch.load(path) == "good"


def test_a_collective_of_the_users_own_beside_a_model_is_named(ready):
    fails(ready, f"build(); train(2)\n{STUCK}running_sum = total + 1; step()")
    assert "aborted on rank 0" in told(ready) and "dist.all_reduce(total)" in told(ready)
    fails(ready, "build(); train(4, {(1, 2): 'before forward'}, fail_later)")
    assert not told(ready)


@pytest.mark.parametrize("build", ["build('fsdp2')", "build(); model = nbddp.parallelize(model, sync_batchnorm=True)"])
def test_batchnorms_statistics_are_not_spoilt(ready, build):
    statistics = "torch.cat([b.flatten() for name, b in model.named_buffers() if 'running' in name])"
    ready.run(f"{build}; train(2); expected = {statistics}")
    fails(ready, "train(4, {(1, 2): 'before forward'}, fail_later)")
    ready.run(f"assert torch.equal({statistics}, expected)")


def test_weights_that_are_moved_along_an_aborted_gradient_in_mid_step_are_named(ready):
    ready.run(
        """
def sharpness_aware(failing):
    rank and failing and fail_later()
    model(torch.ones(4, 8, device=device)).sum().backward()
    with torch.no_grad():
        for p in model.parameters(): p += 0.01 * p.grad
    optimizer.step(); optimizer.zero_grad()
"""
    )
    fails(ready, "build(); [sharpness_aware(i == 2) for i in range(4)]")
    assert "`model` are suspect" in told(ready)


def test_parameters_that_an_aborted_unshard_gathered_are_dropped(ready):
    ready.run("build('fsdp2'); train(4); expected = weights(); build('fsdp2'); train(2)")
    fails(ready, "rank and fail_later(); model.unshard(); one.item()")
    ready.run("train(4); assert torch.equal(weights(), expected)")
