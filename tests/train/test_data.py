import math
from fractions import Fraction

import pytest
import torch
from torch.utils.data import DistributedSampler

import nbddp


def test_training_shares_are_distributed_samplers_with_no_set_epoch(trio):
    trio.run("batches = nbddp.loader(range(10), 3, seed=5); epochs = [[b.tolist() for b in batches] for _ in range(2)]")
    for rank, epochs in enumerate(trio.gather("epochs")):
        sampler = DistributedSampler(range(10), 3, rank, seed=5)
        for epoch, batches in enumerate(epochs):
            sampler.set_epoch(epoch)
            assert batches == [list(sampler)[:3], list(sampler)[3:]]
        assert epochs[0] != epochs[1]


def test_a_look_on_one_rank_does_not_make_the_shares_overlap(trio):
    trio.run("batches = nbddp.loader(range(30), 10)")
    trio.run("next(iter(batches));", ranks=1)
    trio.run("(share,) = batches")
    assert sorted(torch.cat(trio.gather("share")).tolist()) == list(range(30))


def test_workers_draw_differently_on_each_rank_and_in_each_epoch(trio):
    trio.run(
        """
import random, numpy
class Noise:
    def __len__(self): return 3
    def __getitem__(self, _): return random.random(), numpy.random.rand(), torch.rand(1).item()
torch.manual_seed(0)
batches = nbddp.loader(Noise(), 1, num_workers=1)
draws = [value.item() for _ in range(2) for batch in batches for value in batch]
"""
    )
    assert len({draw for draws in trio.gather("draws") for draw in draws}) == 18


@pytest.mark.parametrize("size", [1, 7, 9])
@pytest.mark.parametrize("mode", ["torch.no_grad()", "torch.enable_grad()"])
def test_evaluation_sees_each_sample_once_and_cannot_deadlock_ddp(trio, size, mode):
    trio.run(
        f"""
model, seen = nbddp.parallelize(torch.nn.BatchNorm1d(1)), []
for epoch in range(2):
    for _ in range(2):
        model.train()(torch.randn(4, 1)).sum().backward()
    with {mode}:
        for x in nbddp.loader(torch.arange({size}.0).view(-1, 1), 2, train=False):
            model.eval()(x)
            seen += x.flatten().tolist()
"""
    )
    assert sorted(value for seen in trio.gather("seen") for value in seen) == sorted(list(range(size)) * 2)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6])
def test_the_mean_is_exact_at_any_world_size(ranks):
    awkward = [1e16, 1.0, -1e16, 0.1, 3.0]
    with nbddp.Cluster(ranks, device="cpu") as cluster:
        cluster.run("means = [nbddp.mean(nbddp.loader([10, 0, 0, 0, 0], 2, train=False))]")
        cluster.run(f"means.append(nbddp.mean({awkward}[rank::world_size]))")
        assert cluster.gather("means") == [[2.0, float(sum(map(Fraction, awkward))) / 5]] * ranks


def test_mean_takes_numbers_tensors_and_lists_of_them():
    assert nbddp.mean([torch.tensor([True, False]), 2, torch.ones(()).bfloat16()]) == 1
    assert math.isnan(nbddp.mean([math.inf, -math.inf]))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: nbddp.mean([]), "no values"),
        (lambda: nbddp.mean({"loss": 1}), "not a dict"),
        (lambda: nbddp.loader(iter([]), 1), "__len__"),
        (lambda: nbddp.loader([1], 1, sampler=[0]), "plain DataLoader"),
        (lambda: nbddp.loader([1], 1, train=False, drop_last=True), "every sample once"),
    ],
)
def test_bad_arguments_say_why(call, words):
    with pytest.raises(nbddp.NbddpError, match=words):
        call()


def test_an_evaluation_that_counts_its_batches_as_lightning_does_cannot_deadlock(trio):
    trio.run(
        """
model, val = nbddp.parallelize(torch.nn.BatchNorm1d(1)), nbddp.loader(torch.ones(7, 1), 2, train=False)
for epoch in range(3):
    model.train()(torch.randn(4, 1)).sum().backward()
    batches = iter(val)
    with torch.no_grad():
        outputs = [model.eval()(next(batches)) for _ in range(len(val))]
del batches
"""
    )
    assert list(map(len, trio.gather("outputs"))) == [2, 1, 1]


def test_a_loader_that_is_made_anew_for_each_epoch_warns():
    data = range(4)
    with pytest.warns(UserWarning, match="repeats the last one's order"):
        for _ in range(2):
            list(nbddp.loader(data, 2))
