"""The warnings and ``--stop-on-nan`` on NCCL, where a rank reads nothing from its GPU until that has got there."""

import pytest

import mistakes
import nans
import nbddp
from gpus import needs_a_gpu

pytestmark = needs_a_gpu
FILES = ("torch.save", "open", "two names for one file", "NumPy, under a cache's name", "on a thread", "files")


@pytest.fixture(autouse=True)
def definitions(cluster, tmp_path):
    mistakes.prepare(cluster, tmp_path)


@pytest.mark.parametrize("name", [name for name in mistakes.MISTAKES if name not in FILES])
def test_a_mistake_gets_its_warning_and_no_other(cluster, name):
    mistakes.assert_warns(cluster, name)


@pytest.mark.parametrize("name", [name for name in mistakes.HEALTHY if name not in FILES])
def test_a_healthy_pattern_gets_none(cluster, name, capsys):
    mistakes.assert_silent(cluster, name, capsys)


def test_the_checks_do_not_wait_for_the_gpu(cluster):
    """Rank 0's GPU is stuck until rank 1 joins its all_reduce, which that does only once rank 0 has trained."""
    cluster.run(mistakes.PLAIN + "batches = [(x.to(device), y.to(device)) for x, y in own_batches(3)]")
    cluster.run("fit(model, optimizer, batches); dist.barrier()")
    cluster.configure(**vars(cluster.options) | {"run_ahead": True})
    cluster.run(
        """
if rank == 0:
    dist.all_reduce(one * 1); fit(model, optimizer, batches); pathlib.Path("trained").touch()
else:
    while not os.path.exists("trained"): time.sleep(0.01)
    dist.all_reduce(one * 1)
"""
    )
    cluster.configure(**vars(cluster.options) | {"run_ahead": False})


@pytest.mark.parametrize("stop_on_nan", [False, True])
def test_the_nans_of_an_aborted_collective_are_not_the_users(cluster, stop_on_nan):
    code = "def forward(x):\n    rank and fail_later()\n    return Summed.apply(model(x))\nfit(forward, optimizer)"
    with pytest.raises(nbddp.RankError, match="bad batch") as caught:
        cluster.run(mistakes.PLAIN + code, stop_on_nan=stop_on_nan)
    assert "NaN" not in str(caught.value) and "not-finite" not in [warning.code for warning in cluster.warnings]


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        *(("ddp", kind) for kind in nans.PLACES),
        *((model, "nan input") for model in ("no_sync", "SyncBatchNorm", "by hand", "scaler", "fsdp2")),
        ("by hand", "sqrt"),
    ],
)
def test_stop_on_nan_names_the_rank_and_the_place(cluster, model, kind):
    cluster.run(nans.DEFINITIONS)
    assert nans.plant(cluster, model, kind)
