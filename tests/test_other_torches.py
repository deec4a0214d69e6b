"""A torch that is too old, or so new that it has moved what we use."""

import re

import pytest

import nbddp
from nbddp import features
from nbddp.features import Feature
from nbddp.launch import versions
from nbddp.launch.options import Options
from nbddp.supervisor import placement
from support import ROOT, Kernel
from training import DEFINITIONS

TRAIN = "for _ in range(3): step()\ntrained = weights()[::500].tolist()"


def renamed(folder, names, **env):
    return Kernel(folder, PYTHONPATH=str(ROOT / "tests/renamed_torch"), RENAMED_IN_TORCH=names, **env)


@pytest.fixture(scope="module")
def usual_weights(pair):
    pair.run(f"{DEFINITIONS}\nbuild()\n{TRAIN}")
    return pair.gather("trained")


def test_without_what_recovery_needs_the_ranks_start_say_so_and_train_alike(tmp_path, usual_weights):
    """The first two are read with a default, so nothing would have raised."""
    names = (
        "_has_rebuilt_buckets _per_optimizer_states _new_process_group_helper group_count _pre_forward _disable_dynamo"
    )
    with renamed(tmp_path, names) as kernel:
        said = kernel.ok("%ddp_init -n 2 --device cpu").text
        assert re.search(r"- recovery and .*\n +Changed: .*DistributedDataParallel._has_rebuilt_buckets", said), said
        assert re.search(r"- decentralized training.\n +Changed: torch.amp.GradScaler._per_optimizer_states\n", said)
        assert "sharded" not in said and "NCCL" not in said
        kernel.ok(f"%%ddp\n{DEFINITIONS}\nbuild()\n{TRAIN}\nnbddp.save('kept.pt', {{'model': model}})")
        assert kernel.gather("trained") == usual_weights
        assert "ZeroDivisionError" in kernel.run("%ddp 1 / 0").traceback
        kernel.ok("%ddp nbddp.load('kept.pt', {'model': model}); step()\n%ddp_pull model")
        assert "Without recovery" in kernel.run("%ddp_restart --ranks 1").traceback
        for refused in ("%ddp_copy", "%ddp_check", "%ddp nbddp.decentralized.DecentralizedDataParallel(model, None)"):
            assert "runs without:" in kernel.run(refused).traceback


def test_without_lesser_things_recovery_still_works(tmp_path):
    names = "_root_pre_forward skip_code _get_default_timeout _passing_sync_batchnorm_handle _del_library _iterator"
    with renamed(tmp_path, names, NBDDP_FORK="0") as kernel:
        said = kernel.ok("%ddp_init -n 2 --device cpu").text
        assert all(name in said for name in names.split()) and "- recovery" not in said, said
        kernel.ok(f"%%ddp\n{DEFINITIONS}\nbuild(); step()")
        assert "rank 1 raised ValueError" in kernel.run("%ddp step('in backward' if rank else None)").traceback
        kernel.ok("%ddp step(); nbddp.check_replicas(model)")


@pytest.mark.parametrize(("backend", "recovers"), [("nccl", False), ("gloo", True)])
def test_what_only_nccl_needs_costs_gloo_nothing(backend, recovers):
    moved, plan = {Feature.NCCL_RECOVERY: ("_group_end",)}, placement.Placement(("cuda:0",), backend, 1)
    assert placement.can_recover(moved, plan) == recovers
    assert ("_group_end" in placement.notice_of(moved, Options(), plan)) != recovers


@pytest.mark.parametrize("version", ["2.8.0", "2.8.0a0+5228986c39.nv25.06", "2.10.0+rocm7.1", "3.0.0.dev20270101"])
def test_pre_releases_and_vendors_builds_are_admitted(version):
    assert features.refuse_old_torch(version) is None


@pytest.mark.parametrize("version", ["2.7.1+cu126", "1.13.1"])
def test_an_older_torch_is_refused_before_anything_starts(monkeypatch, version):
    monkeypatch.setattr(versions, "installed", lambda _: version)
    with pytest.raises(nbddp.LaunchError, match=f"needs torch 2.8 or newer, and this is {re.escape(version)}"):
        nbddp.Cluster(1)
