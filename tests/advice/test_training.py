"""Runs that succeed, and yet train wrongly."""

import pytest

import mistakes
import nbddp


@pytest.fixture(scope="module")
def cluster(pair, tmp_path_factory):
    return mistakes.prepare(pair, tmp_path_factory.mktemp("files"))


@pytest.mark.parametrize("name", mistakes.MISTAKES)
def test_a_mistake_gets_its_warning_and_no_other(cluster, name):
    mistakes.assert_warns(cluster, name)


@pytest.mark.parametrize("name", mistakes.HEALTHY)
def test_a_healthy_pattern_gets_none(cluster, name, capsys):
    mistakes.assert_silent(cluster, name, capsys)


def test_ranks_that_train_alone_are_told_after_a_thousand_steps_and_not_when_the_cell_fails_sooner(cluster):
    for steps, expected in [(990, []), (1010, ["not-wrapped"])]:
        with pytest.raises(nbddp.RankError):
            cluster.run(mistakes.PLAIN + f"fit(model, optimizer, own_batches({steps})); 1 / 0")
        assert [warning.code for warning in cluster.warnings] == expected


def test_one_rank_may_train_and_write_alone(cluster):
    cluster.run(mistakes.PLAIN + "fit(model, optimizer); torch.save(X, 'alone.pt')", ranks=1)
    assert cluster.warnings == []


def test_a_called_function_is_watched_too(cluster):
    cluster.call(lambda: fit(model := net(), sgd(model)).item())  # noqa: F821
    assert [(warning.code, warning.ranks) for warning in cluster.warnings] == [("not-wrapped", [0, 1])]


@pytest.mark.parametrize(
    ("mistake", "spelling"),
    [
        ("unfrozen after wrapping", "model = nbddp.parallelize(model)"),
        ("never wrapped", "model = nbddp.parallelize(model)"),
        ("weights loaded on rank 0", "for p in model.parameters(): dist.broadcast(p.data, 0)"),
    ],
)
def test_the_advice_works(cluster, mistake, spelling):
    cluster.run(mistakes.MISTAKES[mistake][0])
    assert cluster.warnings[0].text.endswith(f": {spelling}")
    cluster.run(f"{spelling}\nfit(model, sgd(model)); nbddp.check_replicas(model)")
    assert cluster.warnings == []


def test_the_checks_change_no_number_and_add_no_collective(cluster):
    code = """
model = DDP(nn.Sequential(nn.Dropout(), net())); torch.manual_seed(rank); np.random.seed(rank)
before = dist.group.WORLD._get_sequence_number_for_group()
fit(model, torch.optim.Adam(model.parameters()), DataLoader(DATA, 4, sampler=DistributedSampler(DATA)))
issued = dist.group.WORLD._get_sequence_number_for_group() - before
result = issued, [p.tolist() for p in model.parameters()], torch.rand(1).item(), np.random.rand()
"""
    results = []
    for ignore, stop_on_nan in [("all", False), ((), False), ((), True)]:
        cluster.configure(nprocs=2, device="cpu", ignore=ignore)
        cluster.run(code, stop_on_nan=stop_on_nan)
        results.append(cluster.gather("result"))
    assert results[0] == results[1] == results[2] and results[0][0][0] >= 12


def test_a_model_that_the_cell_drops_is_freed_while_it_runs(cluster):
    cluster.run("""
import gc
from torch.multiprocessing.reductions import StorageWeakRef
def trial(wrap):
    fit(own := wrap(net()), sgd(own), own_batches(3))
    return StorageWeakRef(next(own.parameters()).untyped_storage())
weights = [trial(DDP), trial(lambda own: own)]; gc.collect()
assert [own.expired() for own in weights] == [True, True]
""")


def test_what_is_patched_still_pickles(cluster):
    cluster.run("""
assert all(pickle.loads(pickle.dumps(function)) is function for function in (torch.save, open))
next(indices := iter(DistributedSampler(DATA)))
assert list(pickle.loads(pickle.dumps(indices))) == list(indices) == list(DistributedSampler(DATA))[1:]
""")


def test_a_check_that_fails_costs_only_the_warnings(cluster, capsys):
    cluster.run("class Odd(dict):\n    def values(self): raise KeyError('odd')")
    wrapper = "class Takes(nn.Linear):\n    def forward(self, x, extra): return super().forward(x)\n"
    cluster.run(wrapper + "model = DDP(Takes(8, 1)); fit(lambda x: model(x, Odd()), sgd(model)); done = True")
    assert capsys.readouterr().err.count("checks have failed, so the rest of this cell gets no warnings. KeyError") == 1
    mistakes.assert_warns(cluster, "no sampler")


def test_among_three_ranks_it_names_those_that_it_is_about(trio, tmp_path):
    mistakes.prepare(trio, tmp_path)
    trio.run(mistakes.WRAPPED + "fit(model, optimizer, own_batches(seed=rank % 2)); rank and torch.save(1, 'f.pt')")
    assert {warning.code: warning.ranks for warning in trio.warnings} == {"same-data": [0, 2], "same-file": [1, 2]}
    trio.run(
        "group = [dist.new_group(own) for own in ([0, 1], [2])][rank // 2]; model = DDP(net(), process_group=group)"
    )
    trio.run("fit(model, sgd(model), own_batches(seed=rank % 2))")
    assert trio.warnings == []
