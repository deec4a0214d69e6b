import collections
import itertools
import pathlib
import random
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedules

import jobs
import nbddp
from support import ROOT

OWN_LOOP = """
import jobs, random, numpy
def train(path, seed, save_at=None, resume=False, workers=0, wrap=jobs.in_buckets):
    model = wrap(jobs.network(seed))
    torch.manual_seed(seed + rank); random.seed(seed + rank); numpy.random.seed(seed + rank)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: numpy.cos(step / 30))
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    batches = nbddp.loader(jobs.Noisy(59), 4, num_workers=workers)
    state = dict(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, batches=batches)
    at = nbddp.load(path, state) if resume else {"epoch": 0, "step": 0}
    step = at["step"]
    for epoch in range(at["epoch"], 3):
        for batch in batches:
            optimizer.zero_grad()
            scaler.scale(jobs.step(model, batch) * (1 + random.random() + numpy.random.rand())).backward()
            scaler.step(optimizer); scaler.update(); scheduler.step()
            step += 1
            if step == save_at:
                nbddp.save(path, {**state, "epoch": epoch, "step": step})
    return jobs.weights(model), scaler.get_scale(), step
"""


@pytest.mark.parametrize(
    ("save_at", "workers", "wrap"),
    [
        (1, 0, "jobs.in_buckets"),
        (5, 0, "jobs.in_buckets"),
        (7, 2, "jobs.in_buckets"),
        (7, 0, "nbddp.parallelize"),
        (7, 0, "lambda m: jobs.in_buckets(m, find_unused_parameters=True)"),
        (7, 0, "lambda m: jobs.in_buckets(m, gradient_as_bucket_view=True, broadcast_buffers=False)"),
        (7, 0, "lambda m: jobs.in_buckets(m, static_graph=True)"),
        (7, 0, "jobs.sharded"),
    ],
)
def test_a_resumed_loop_on_three_ranks_is_bit_identical(trio, tmp_path, save_at, workers, wrap):
    trio.run(OWN_LOOP)
    trio.push({"path": tmp_path / "last.pt"})
    trio.run(f"unbroken = train(path, 0, wrap={wrap})")
    trio.run(f"saving = train(path, 0, save_at={save_at}, workers={workers}, wrap={wrap})")
    trio.run(f"resumed = train(path, 99, resume=True, workers={workers // 2}, wrap={wrap})")
    assert trio.gather("unbroken") == trio.gather("saving") == trio.gather("resumed")


def test_at_another_world_size_the_epoch_goes_on_and_the_user_is_told(trio, pair, tmp_path, capsys):
    set_up = f"""
import jobs
path, model, batches = {str(tmp_path / "a.pt")!r}, nbddp.parallelize(jobs.network(world_size)), nbddp.loader(range(30), 2)
"""
    trio.run(
        set_up + "seen = next(iter(batches)).tolist(); nbddp.save(path, dict(model=model, batches=batches, r=rank))"
    )
    pair.run(
        set_up
        + "plain = nbddp.load(path, dict(model=model, batches=batches)); seen = torch.cat(list(batches)).tolist()"
    )
    assert sorted(n for ranks in (trio, pair) for seen in ranks.gather("seen") for n in seen) == list(range(30))
    assert jobs.weights(pair.pull("model", 1)) == jobs.weights(trio.pull("model"))
    assert pair.gather("plain") == [{"r": 0}] * 2
    assert "was saved by 3 ranks, and is loaded by 2" in capsys.readouterr().err
    trio.run("plain = nbddp.load(path, {})")
    assert trio.gather("plain") == [{"r": 0}, {"r": 1}, {"r": 2}]


def test_shards_load_at_another_world_size_whole_and_back(trio, pair, tmp_path):
    set_up = f"""
import jobs
folder, model = {str(tmp_path)!r}, jobs.sharded(jobs.network(world_size, batchnorm=False))
state = dict(model=model, optimizer=torch.optim.Adam(model.parameters()))
def contents(): return jobs.weights(model), [s["exp_avg"].full_tensor().tolist() for s in state["optimizer"].state.values()]
"""
    trio.run(set_up + "model(torch.randn(4, 6)).sum().backward(); state['optimizer'].step(); held = contents()")
    trio.run("for _ in range(2): nbddp.save(folder + '/a.pt', state)")
    (shards,) = tmp_path.glob("a.pt.shards-*")
    pair.run(set_up + "nbddp.load(folder + '/a.pt', state); held = contents()")
    assert pair.pull("held") == trio.pull("held")

    model = jobs.network(7, batchnorm=False)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    nbddp.load(tmp_path / "a.pt", state)
    nbddp.save(tmp_path / "whole.pt", state)
    pair.run(set_up + "nbddp.load(folder + '/whole.pt', state); held = contents()")
    assert pair.pull("held") == trio.pull("held")

    (shards / "__1_0.distcp").write_bytes(b"")
    with pytest.raises(nbddp.CheckpointError, match=r"a\.pt is damaged: .*__1_0\.distcp fails"):
        nbddp.load(tmp_path / "a.pt", state)


def test_zero_redundancy_state_comes_back(pair, tmp_path):
    pair.run(
        f"""
import jobs
from torch.distributed.optim import ZeroRedundancyOptimizer
def train(call):
    model = nbddp.parallelize(jobs.network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    for step in range(0 if call is nbddp.save else 2, 4):
        if step == 2: call({str(tmp_path / "a.pt")!r}, dict(model=model, optimizer=optimizer))
        optimizer.zero_grad(); model(torch.randn(4, 6)).sum().backward(); optimizer.step()
    return jobs.weights(model)
same = train(nbddp.save) == train(nbddp.load)
"""
    )
    assert pair.gather("same") == [True, True]


def test_the_weights_open_with_torch_alone(pair, tmp_path):
    pair.run(
        f"""
inner = torch.nn.ModuleDict(dict(module=torch.compile(torch.nn.Linear(2, 1))))
nbddp.save({str(tmp_path / "a.pt")!r}, dict(model=torch.compile(nbddp.parallelize(inner))))
"""
    )
    code = "import sys, torch; print(*torch.load('a.pt', weights_only=True)['model'], 'nbddp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"module.weight module.bias False\n"


def test_plain_values_and_generators_come_back_as_they_were(tmp_path):
    plain = {
        "numbers": [1, 2.5, 2**3000, np.float32(0.1), None, 1j],
        "mixed": {(1, "a"): {b"", b"x"}, "__nbddp__": pathlib.Path("a/b"), "count": collections.Counter("aab")},
    }
    own = {"torch": torch.Generator().manual_seed(1), "numpy": np.random.default_rng(1)}
    nbddp.save(tmp_path / "new" / "a.pt", plain | own | {"array": np.arange(6).reshape(2, 3).T})
    draws = torch.rand(1, generator=own["torch"]), own["numpy"].random()
    loaded = nbddp.load(tmp_path / "new" / "a.pt", own)
    assert loaded.pop("array").tolist() == [[0, 3], [1, 4], [2, 5]]
    assert loaded == plain
    assert type(loaded["numbers"][3]) is np.float32
    assert draws == (torch.rand(1, generator=own["torch"]), own["numpy"].random())


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: schedules.OneCycleLR(o, 0.1, 10),
        lambda o: schedules.CyclicLR(o, 0.1, 1, 3),
        lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.CosineAnnealingLR(o, 5)], [4]),
        lambda o: torch.optim.swa_utils.SWALR(o, 0.5),
    ],
)
def test_schedulers_go_on_where_they_were(tmp_path, schedule):
    def rates(call, steps_before):
        optimizer = torch.optim.Adam(torch.nn.Linear(1, 1).parameters())
        scheduler, found = schedule(optimizer), []
        for step in range(-steps_before, 5):
            if step == 0:
                call(tmp_path / "a.pt", {"scheduler": scheduler, "optimizer": optimizer})
            optimizer.step()
            scheduler.step()
            found.append(optimizer.param_groups[0]["lr"])
        return found[-5:]

    assert rates(nbddp.save, 3) == rates(nbddp.load, 0)


def test_replicas_that_differ_on_purpose_each_get_their_own_back(pair, tmp_path):
    def round_trip(path):
        rank, model = torch.distributed.get_rank(), torch.nn.Linear(1, 1)
        torch.nn.init.constant_(model.bias, rank)
        nbddp.save(path, {"model": model, "odd": [torch.zeros(0), torch.eye(2).to_sparse(), b"", torch.ones(2)[::2]]})
        nbddp.load(path, {"model": (fresh := torch.nn.Linear(1, 1))})
        return fresh.bias.item()

    assert pair.call(round_trip, tmp_path / "a.pt") == [0, 1]


def test_the_stored_format_still_loads(tmp_path):
    model, batches = torch.nn.Linear(2, 1), nbddp.loader(range(6), 2, shuffle=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    state = {"model": model, "optimizer": optimizer, "train": batches}
    assert nbddp.load(ROOT / "tests/fixtures/checkpoint-format-1.pt", state) == {"step": 1, "best": np.float32(0.5)}
    assert (model.weight.tolist(), optimizer.param_groups[0]["lr"]) == ([[1, 2]], 0.25)
    assert [batch.tolist() for batch in batches] == [[2, 3], [4, 5]]
    assert random.random() == random.Random(0).random()


def test_a_checkpoint_from_a_gpu_loads_here_and_says_what_differs(tmp_path, capsys):
    contents = torch.load(ROOT / "tests/fixtures/checkpoint-format-1.pt", weights_only=True)
    contents["nbddp"]["device"] = "xpu"
    torch.save(contents, tmp_path / "a.pt")
    assert nbddp.load(tmp_path / "a.pt", {})["step"] == 1
    assert "was saved on xpu" in capsys.readouterr().err


def test_no_damage_goes_unnoticed(tmp_path):
    path, model = tmp_path / "a.pt", torch.nn.Linear(3, 3)
    nbddp.save(path, {"model": model, "step": 7})
    whole, expected, chance = path.read_bytes(), jobs.weights(model), random.Random(0)
    # The archive's own headers, which no checksum covers, are mostly at the end.
    for at in [*chance.sample(range(len(whole)), 150), *chance.sample(range(len(whole) - 900, len(whole)), 300)]:
        flipped = whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]
        for contents in (flipped, whole[:at]):
            path.write_bytes(contents)
            try:
                assert nbddp.load(path, {"model": model}) == {"step": 7}
            except nbddp.CheckpointError as error:
                assert f"{path} is damaged" in str(error)
            assert jobs.weights(model) == expected


def test_a_full_disk_leaves_the_last_checkpoint_and_fails_on_every_rank(pair, tmp_path):
    def save_too_much(path):
        nbddp.save(path, {"step": 1})
        limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
        try:
            nbddp.save(path, {"step": 2, "large": torch.zeros(1_000_000)})
        except nbddp.CheckpointError as error:
            return str(error), nbddp.load(path, {})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)

    for message, plain in pair.call(save_too_much, tmp_path / "a.pt"):
        assert "a.pt could not be written: File too large" in message
        assert plain == {"step": 1}
    assert [file.name for file in tmp_path.iterdir()] == ["a.pt"]


@pytest.mark.parametrize("kind", [[], ["--sharded"]])
def test_kills_during_saving_lose_nothing(kind):
    report = subprocess.check_output(
        [sys.executable, ROOT / "scripts/kill_while_saving.py", "--kills", "5", *kind], text=True
    )
    assert "5 kills" in report
    assert "0 checkpoints lost" in report


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_loading_runs_no_pickled_code(tmp_path):
    torch.save({"nbddp": {"format": 1}, "value": _Touches(tmp_path / "ran")}, tmp_path / "a.pt")
    with pytest.raises(nbddp.CheckpointError, match=r"not written by nbddp\.save"):
        nbddp.load(tmp_path / "a.pt", {})
    assert not (tmp_path / "ran").exists()


def test_mistakes_say_why_and_change_nothing(tmp_path):
    path, model = shutil.copy(ROOT / "tests/fixtures/checkpoint-format-1.pt", tmp_path / "a.pt"), torch.nn.Linear(2, 1)
    before = jobs.weights(model)
    torch.save({"nbddp": {"format": 2}}, tmp_path / "newer.pt")
    for call, words in [
        (lambda: nbddp.load(tmp_path / "b.pt", {}), "no checkpoint at .*b.pt. Its folder has: a.pt"),
        (lambda: nbddp.load(tmp_path / "newer.pt", {}), "format 2"),
        (lambda: nbddp.load(path, {"model": model, "ema": model}), "has no ema. It has model, optimizer"),
        (lambda: nbddp.load(path, {"model": torch.nn.Linear(3, 1)}), r"weight was saved as \[1, 2\] and is now \[1, 3"),
        (lambda: nbddp.load(path, {"model": model, "optimizer": torch.optim.Adam(model.parameters())}), "another kind"),
        (lambda: nbddp.load(path, {"model": model, "train": nbddp.loader(range(9), 2)}), "length was 6 and is 9"),
        (lambda: nbddp.save(path, {"config": {"f": len}}), "config.f is a builtin_function"),
        (lambda: nbddp.save(path, {"train": torch.utils.data.DataLoader([1])}), "nbddp.loader"),
        (lambda: nbddp.save({"model": model}, path), "path first"),
        (lambda: nbddp.save(tmp_path, {}), "is a folder"),
    ]:
        with pytest.raises(nbddp.NbddpError, match=words):
            call()
    assert jobs.weights(model) == before
    assert nbddp.load(path, {})["step"] == 1


def test_augmentation_depends_on_the_sample_alone():
    def epochs(batch_size, **options):
        batches = nbddp.loader(torch.utils.data.Subset(jobs.Noisy(9), range(8)), batch_size, **options)
        return [torch.cat([x for x, _ in batches]).tolist() for _ in range(2)]

    before = torch.get_rng_state(), random.getstate()
    first, second = epochs(3, shuffle=False)
    assert first != second
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}  # a server would stay
    assert [first, second] == epochs(2, shuffle=False, **workers)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


@pytest.fixture
def hosts(pair, tmp_path):
    """Each rank has a working folder of its own, so a relative path is another file on each, as on two hosts."""
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    pair.run(f"import jobs, os; home = os.getcwd(); os.chdir({list(map(str, folders))}[rank])")
    yield folders
    pair.run("os.chdir(home)")


def test_with_no_shared_folder_all_ranks_load_the_first_ranks_file(pair, hosts):
    first, second = hosts
    pair.run("assert nbddp.load('last.pt', {}, missing_ok=True) == {}")
    for value in (1, 2):  # the second time, rank 1 has a file of that name, and an old one
        pair.run(f"nbddp.save('last.pt', dict(own=(rank, {value})))")
        pair.run(f"assert nbddp.load('last.pt', {{}}, missing_ok=True) == dict(own=(rank, {value}))")
        shutil.copy(first / "last.pt", second)
    with pytest.raises(nbddp.RankError, match="give all the same path"):
        pair.run("nbddp.load(os.path.abspath('last.pt'), {})")
    (first / "last.pt").unlink()
    with pytest.raises(nbddp.RankError, match="is on rank 1, but not on rank 0"):
        pair.run("nbddp.load('last.pt', {}, missing_ok=True)")


def test_with_no_shared_folder_a_job_resumes_exactly_and_never_starts_afresh(pair, hosts, capsys):
    first, second = hosts
    pair.run("""
job, unbroken = jobs.make("run"); job.start(epochs=2)
job, model = jobs.make("run", seed=1); job.resume(ckpt=1, epochs=2)
assert jobs.weights(model) == jobs.weights(unbroken)""")
    assert not list(second.iterdir())
    shutil.copytree(first / "run", second / "run")
    (first / "run/epoch-0002.pt").unlink()
    pair.run("job.evaluate('latest')")
    assert "On rank 1, run is another folder, with the later epoch-0002.pt" in capsys.readouterr().err
    shutil.rmtree(first / "run")
    with pytest.raises(nbddp.RankError, match="The run in run is on rank 1, but not on rank 0"):
        pair.run("job.resume(epochs=2)")


def test_with_no_shared_folder_shards_are_refused_until_every_host_has_them(pair, hosts):
    first, second = hosts
    pair.run(f"job, model = jobs.make('run', wrap=jobs.sharded); nbddp.save('{first}/last.pt', dict(model=model))")
    saved = sorted(first.iterdir())
    for code in ("nbddp.save('last.pt', dict(model=model))", "job.start(epochs=1)"):
        with pytest.raises(nbddp.RankError, match="not the same folder on rank 1 as on rank 0"):
            pair.run(code)
    assert sorted(first.iterdir()) == [*saved, first / "run"]
    pair.run("other = jobs.sharded(jobs.network(1))")
    with pytest.raises(nbddp.RankError, match="rank 1 does not see those that rank 0 sees"):
        pair.run("nbddp.load('last.pt', dict(model=other))")
    shutil.copytree(first, second, dirs_exist_ok=True)
    pair.run("nbddp.load('last.pt', dict(model=other)); assert jobs.weights(other) == jobs.weights(model)")


class Fussy:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, saved):
        before, self.value = self.value, saved["value"]
        if before == "text":
            raise TypeError("not for text")


def parts(optimizer=torch.optim.Adam, scheduler=lambda own: schedules.StepLR(own, 1), order=1, extra=1):
    model = torch.nn.Linear(2, 3)
    own = optimizer(list(model.parameters())[::order], lr=torch.rand(()).item())
    state = {"model": model, "optimizer": own, "scheduler": scheduler(own), "extra": Fussy(extra)}
    model(torch.ones(2)).sum().backward()
    own.step()
    return state


@pytest.mark.parametrize(
    ("other", "is_old_format"),
    [
        *itertools.product(
            [
                {"scheduler": lambda own: schedules.ExponentialLR(own, 0.5)},
                {"scheduler": lambda own: schedules.SequentialLR(own, [schedules.StepLR(own, 1)] * 2, [2])},
                {"scheduler": schedules.ReduceLROnPlateau},
                {"optimizer": torch.optim.Adamax},
                {"optimizer": torch.optim.NAdam},
                {"order": -1},
                {"extra": "text"},
            ],
            [False, True],
        ),
        ({"optimizer": torch.optim.AdamW}, False),
    ],
)
def test_what_is_of_another_kind_or_shape_is_refused_and_nothing_changes(tmp_path, other, is_old_format):
    nbddp.save(path := tmp_path / "a.pt", parts())
    if is_old_format:
        del (contents := torch.load(path))["nbddp"]["kinds"]
        torch.save(contents, path)
    state = parts(**other)
    before = repr([part.state_dict() for part in state.values()])
    with pytest.raises(nbddp.CheckpointError, match=r"does not fit .* Nothing was loaded"):
        nbddp.load(path, state)
    assert repr([part.state_dict() for part in state.values()]) == before


def test_a_model_whose_extra_state_fails_is_put_back_and_an_empty_object_loads(tmp_path):
    class Extra(torch.nn.Linear):
        get_extra_state = lambda self: self.version  # noqa: E731

        def set_extra_state(self, version):
            if version != self.version:
                raise ValueError("another version")

    saved, other, empty = Extra(1, 1), Extra(1, 1), Fussy(1)
    saved.version, other.version, before = 1, 2, other.weight.item()
    nbddp.save(tmp_path / "a.pt", {"model": saved, "extra": Fussy(5)})
    with pytest.raises(nbddp.CheckpointError, match="another version"):
        nbddp.load(tmp_path / "a.pt", {"model": other})
    empty.state_dict = lambda: 1 / 0
    nbddp.load(tmp_path / "a.pt", {"extra": empty})
    assert (other.weight.item(), empty.value) == (before, 5)


def test_a_link_is_written_through_and_a_place_that_cannot_be_read_is_not_missing(tmp_path):
    (link := tmp_path / "last.pt").symlink_to("scratch/real.pt")
    assert nbddp.load(link, {}, missing_ok=True) == {}
    nbddp.save(link, {"epoch": 1})
    assert link.is_symlink() and nbddp.load(tmp_path / "scratch/real.pt", {}) == nbddp.load(link, {}) == {"epoch": 1}
    (tmp_path / "loop").symlink_to("loop")
    for path in (tmp_path / "loop/last.pt", link / "last.pt"):
        with pytest.raises(nbddp.CheckpointError, match="cannot be looked for"):
            nbddp.load(path, {}, missing_ok=True)


def test_ranks_may_spell_a_path_differently_but_not_name_others(pair, tmp_path):
    pair.push({"folder": tmp_path})
    pair.run("import os; nbddp.save(os.path.relpath(folder / 'a.pt') if rank else folder / 'a.pt', {'n': 1})")
    with pytest.raises(nbddp.RankError, match="Nothing was written"):
        pair.run("nbddp.save(folder / f'rank{rank}.pt', {'n': 1})")
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]
