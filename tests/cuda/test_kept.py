import re

import pytest
import torch

import nbddp
from gpus import GPUS, SET_UP, needs_a_gpu
from support import wait_until

pytestmark = needs_a_gpu


def test_a_fault_with_nobody_there_is_recovered_from_and_an_idle_cluster_saves_its_shards(kept, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"gpus": range(min(GPUS, 2)), "backend": "nccl", "keep": "gpus"}
    with nbddp.Cluster(2, **options) as cluster:
        cluster.run(SET_UP + "build(); train(6); undisturbed = weights(); build()")
        cluster.run("train(6, {(1, 3): 'in backward'}, fail_later)", background=True)
    kept.await_run("gpus", "RankError")
    assert "cuda:0" in kept.records()["gpus"]["devices"]
    with nbddp.Cluster(2, **options, idle=1) as cluster:
        with pytest.raises(nbddp.RankError, match="bad batch"):
            cluster.wait()
        cluster.run("train(6); torch.testing.assert_close(weights(), undisturbed); build('fsdp2'); train(2); final = weights()")  # fmt: skip
        final = cluster.pull("final")
    (path,) = re.findall(r"\S+\.pt", wait_until(lambda: kept.records()["gpus"]["ending"]))
    with nbddp.Cluster(2, **options | {"keep": None}) as cluster:
        cluster.run(SET_UP + f"build('fsdp2'); nbddp.load({path!r}, dict(model=model, optimizer=optimizer)); final = weights()")  # fmt: skip
        assert torch.equal(cluster.pull("final"), final)
