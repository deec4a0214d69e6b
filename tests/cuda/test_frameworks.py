"""Lightning, Fabric, Accelerate and Transformers on NCCL: torchrun's numbers, and recovery from inside them."""

import shutil

import pytest
import torch

from gpus import needs_two_gpus
from support import ROOT, Kernel, patches_in_docs, torchrun

pytestmark = needs_two_gpus  # the frameworks give each rank its own
SCRIPTS = ROOT / "tests/frameworks/scripts"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    shutil.copytree(SCRIPTS, folder := tmp_path_factory.mktemp("scripts"), dirs_exist_ok=True)
    with Kernel(folder, ACCELERATOR="cuda", RESULT="ours") as started:
        started.ok("%ddp_init --nprocs 2")
        started.ok("%ddp import common, time")
        yield started


@pytest.mark.parametrize("script", ["with_fabric", "with_lightning", "with_accelerate", "with_transformers"])
def test_it_gives_torchruns_numbers_and_trains_on_after_an_error(kernel, script, monkeypatch):
    monkeypatch.setenv("ACCELERATOR", "cuda")
    monkeypatch.setenv("RESULT", "theirs")
    torchrun(f"{script}.py", 2, kernel.folder, on_gpus=True)
    cell = "%%ddp\n" + (SCRIPTS / f"{script}.py").read_text()
    assert "Warning (" not in kernel.ok(cell).text
    ours, theirs = (torch.load(kernel.folder / f"{name}1.pt", map_location="cpu") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    kernel.ok("%ddp common.at_step = lambda step: rank == 1 and step == 3 and (time.sleep(0.5), 1 / 0)")
    failed = kernel.run(cell)
    kernel.ok("%ddp common.at_step = lambda step: None")
    assert failed.error == "RankError" and failed.traceback.count("Traceback") == 1, failed.traceback
    assert "suspect" not in failed.text
    kernel.ok("%ddp nbddp.check_replicas(net); before = next(net.parameters()).detach().cpu()")
    kernel.ok("%ddp train(); nbddp.check_replicas(net); assert not torch.equal(before, next(net.parameters()).cpu())")


def test_the_docs_list_every_patch(kernel):
    kernel.ok(
        "%%ddp --watch x --stop-on-nan\nimport lightning, accelerate, transformers.trainer, nbddp.rank.patches.wrapping as w"
    )
    kernel.ok("%ddp --background while True: torch.ones(1, requires_grad=True).backward()")
    kernel.ok("%ddp --live pass\n%ddp_stop")
    applied = {name.replace("_allgather_base", "all_gather_single") for name in kernel.gather("w.applied")[0]}
    assert applied == patches_in_docs("What nbddp changes", "On GPUs")
