"""Lightning, Fabric, Accelerate and Transformers on NCCL: torchrun's numbers, and recovery from inside them."""

import shutil

import pytest
import torch

from gpus import needs_real_hardware, needs_two_gpus
from pasting import SCRIPTS, stop_in_the_middle
from support import Kernel, patches_in_docs, torchrun

pytestmark = needs_two_gpus  # the frameworks give each rank its own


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


@pytest.mark.parametrize("script", ["with_fastai", pytest.param("with_trl", marks=needs_real_hardware("Triton"))])
def test_a_fine_tuner_goes_on_after_stop(kernel, script):
    assert "suspect" not in stop_in_the_middle(kernel, script).text
    kernel.ok("%ddp nbddp.check_replicas(net); before = torch.nn.utils.parameters_to_vector(net.parameters())")
    kernel.ok(
        "%ddp learner.get_preds(); train()" if script == "with_fastai" else "%ddp train(resume_from_checkpoint=True)"
    )
    kernel.ok(
        "%ddp nbddp.check_replicas(net); assert not before.equal(torch.nn.utils.parameters_to_vector(net.parameters()))"
    )


def test_launchers_that_were_left_in_run_on_nccl(kernel):
    (kernel.folder / "spawning.py").write_text("""
import torch, torch.distributed as dist, torch.multiprocessing as mp
def work(index, size):
    dist.init_process_group("nccl", rank=index, world_size=size)
    dist.all_reduce(total := torch.ones(1, device=index))
    dist.destroy_process_group()
    seen.append((total.item(), dist.is_initialized()))
seen = []
mp.spawn(work, (2,), nprocs=2)
import accelerate
accelerate.notebook_launcher(lambda: seen.append(str(accelerate.Accelerator().device)), num_processes=2)
""")
    for _ in range(2):
        kernel.ok("%ddp %run spawning.py")
        assert kernel.gather("seen") == [[(2, False), f"cuda:{rank}"] for rank in range(2)]


def test_the_docs_list_every_patch(kernel):
    kernel.ok(
        "%%ddp --watch x --stop-on-nan\nimport lightning, accelerate, fastai.distributed, transformers.trainer, nbddp.rank.patches.wrapping as w"
    )
    kernel.ok("%ddp --background while True: torch.ones(1, requires_grad=True).backward()")
    kernel.ok("%ddp --live pass\n%ddp_stop")
    applied = {name.replace("_allgather_base", "all_gather_single") for name in kernel.gather("w.applied")[0]}
    assert applied == patches_in_docs("What nbddp changes", "On GPUs")
