"""What runs under torchrun gives the same numbers when pasted into a cell, again and again, and recovers."""

import re
import shutil

import pytest
import torch

from pasting import SCRIPTS, needs_fastai, paste, results
from support import patches_in_docs, torchrun, wait_until

FRAMEWORKS = ["with_fabric", "with_lightning", "with_accelerate", "with_transformers"]
PLANTING = """
def plant(step):
    if rank == 1 and step == 2:
        last = [layer for layer in net.modules() if type(layer) is torch.nn.Linear][-1]
        last.register_forward_hook(lambda layer, given, output: (output - 100).log())
common.at_step = plant
"""


@pytest.fixture(scope="module")
def kernel(notebook):
    shutil.copytree(SCRIPTS, notebook.folder, dirs_exist_ok=True)
    notebook.ok("%ddp import os, pathlib, sys, time, common; os.environ['RESULT'] = 'ours'")
    assert notebook.gather("{'lightning', 'accelerate', 'transformers'} & set(sys.modules)") == [set(), set()]
    return notebook


def metric(kernel, name):
    return kernel.value(f"(m := nbddp.current_cluster().metrics[{name!r}]).steps.tolist(), m.values.shape")


@pytest.mark.parametrize("script", ["plain", *FRAMEWORKS])
def test_the_same_numbers_as_under_torchrun_twice(kernel, script, monkeypatch):
    monkeypatch.setenv("RESULT", "theirs")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")  # without it, Accelerate ignores torchrun on the CPU
    torchrun(f"{script}.py", 2, kernel.folder)
    expected = results(kernel, "theirs")
    for _ in range(2):
        cell = kernel.finish(paste(kernel, script))
        assert cell.error is None, cell.traceback
        assert "trains alone" not in cell.text and "Warning (" not in cell.text and "checks have" not in cell.text
        torch.testing.assert_close(results(kernel, "ours"), expected, rtol=0, atol=0)
    if script == "with_fabric":
        assert "[0] gathered 2" in cell.lines
    if script == "with_lightning":
        assert metric(kernel, "train_loss") == (list(range(1, 9)), (8, 2))
        assert metric(kernel, "val_loss") == ([4, 8], (2, 2))
    if script == "with_transformers":
        assert metric(kernel, "loss") == (list(range(1, 9)), (8, 2))


@pytest.mark.parametrize("script", FRAMEWORKS)
@pytest.mark.parametrize("fault", ["1 / 0", "(pathlib.Path('stop me').touch(), time.sleep(1000))"])
def test_recovery_holds_inside_the_framework(kernel, script, fault):
    kernel.ok(f"%ddp common.at_step = lambda step: rank == 1 and step == 3 and {fault}")
    cell = paste(kernel, script)
    if "stop me" in fault:
        wait_until((kernel.folder / "stop me").exists)
        (kernel.folder / "stop me").unlink()
        kernel.stop()
    kernel.finish(cell)
    kernel.ok("%ddp common.at_step = lambda step: None")
    assert cell.error == ("RankError" if fault == "1 / 0" else "KeyboardInterrupt"), cell.traceback
    assert cell.traceback.count("Traceback") == (fault == "1 / 0")
    assert "had come apart" in cell.text
    kernel.ok("%ddp nbddp.check_replicas(net); before = next(net.parameters()).clone()")
    kernel.ok("%ddp train(); nbddp.check_replicas(net); assert not torch.equal(before, next(net.parameters()))")


@pytest.mark.parametrize("script", FRAMEWORKS)
def test_the_frameworks_steps_are_timed_and_a_live_cell_comes_between_two(kernel, script):
    source = (SCRIPTS / f"{script}.py").read_text().replace("logger=False", "logger=False, accumulate_grad_batches=2")
    kernel.ok("%ddp common.SAMPLES, seen = 160, []")
    kernel.ok(f"%%ddp\n{source}")
    expected, flag = results(kernel, "ours"), kernel.folder / script
    kernel.ok(
        f"%ddp common.at_step = lambda _: (open('{script}', 'a').close(), time.sleep(rank * (0.1 if seen else 0.5)))"
    )
    kernel.ok(f"%%ddp --background\n{source}")
    wait_until(flag.exists)
    peek = {
        "with_lightning": "net.net(next(iter(batches))[0]); assert net.forward.__name__ == 'forward'",
        "with_transformers": "net(**next(iter(trainer.get_train_dataloader())))",
    }.get(script, "model(next(iter(batches))[0])")
    assert "ordinary cell" not in kernel.ok(f"%%ddp --live\n{peek}\nseen.append(1)").text
    kernel.ok("%ddp_wait\n%ddp common.SAMPLES, common.at_step = 64, lambda step: None")
    torch.testing.assert_close(results(kernel, "ours"), expected, rtol=0, atol=0)
    ranks, shares = kernel.value("(timing := nbddp.current_cluster().timing).ranks, timing.shares")
    assert ranks == [1] and shares["waiting"][0] > shares["waiting"][1]
    assert all(shares[phase][0] > 0 for phase in ("data", "forward", "backward", "optimizer"))


@pytest.mark.parametrize("script", FRAMEWORKS)
def test_a_mistake_inside_the_framework_gets_its_warning(kernel, script):
    kernel.ok("%ddp common.at_step = lambda step: rank or torch.nn.utils.clip_grad_norm_(net.parameters(), 0.01)")
    cell = kernel.finish(paste(kernel, script))
    kernel.ok("%ddp common.at_step = lambda step: None")
    assert cell.error is None and cell.text.count("Warning (") == cell.text.count("Warning (replicas-differ)") == 1


@pytest.mark.parametrize("script", FRAMEWORKS)
def test_stop_on_nan_finds_the_place_inside_the_framework(kernel, script):
    kernel.ok(f"%%ddp\n{PLANTING}")
    cell = kernel.run("%%ddp --stop-on-nan\n" + (SCRIPTS / f"{script}.py").read_text())
    kernel.ok("%ddp common.at_step = lambda step: None")
    assert cell.error == "RankError" and "began on rank 1" in cell.traceback, cell.traceback
    assert re.search(r"`log` gave NaN, in .*\(Linear\)\n +at .*register_forward_hook", cell.traceback), cell.traceback
    kernel.ok("%ddp nbddp.check_replicas(net); assert all(t.isfinite().all() for t in net.state_dict().values())")


def test_run_passes_arguments_and_a_failing_script_fails_the_cell(kernel):
    kernel.ok("%ddp %run plain.py --epochs 3")
    assert [epochs for _, epochs in results(kernel, "ours")] == [3, 3]
    bad_argument = kernel.run("%ddp %run plain.py --epochs three")
    assert bad_argument.error == "RankError" and "invalid int value" in bad_argument.text
    (kernel.folder / "fails.py").write_text("import torch.distributed as d\nd.barrier() if d.get_rank() else 1 / 0")
    failed = kernel.run("%ddp %run fails.py")
    assert "rank 0 raised ZeroDivisionError" in failed.traceback and "fails.py" in failed.traceback
    kernel.ok("%ddp dist.barrier()")


@pytest.mark.parametrize("method", ["tcp://127.0.0.1:1", "file:///nowhere/store"])
def test_any_init_method_adopts_the_running_group(kernel, method):
    kernel.ok(f"%ddp dist.init_process_group('gloo', init_method={method!r}, rank=rank, world_size=2); dist.barrier()")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("dist.init_process_group('nccl')", "NCCL needs GPUs"),
        ("dist.init_process_group('gloo', rank=rank, world_size=4)", "%ddp_restart --nprocs 4"),
        ("__import__('lightning').Trainer(devices=2, strategy='ddp_notebook')", 'strategy="ddp"'),
    ],
)
def test_a_request_that_cannot_be_met_says_why(kernel, call, words):
    assert words in kernel.run(f"%ddp {call}").traceback


@pytest.mark.parametrize("maker", ["Fabric()", "Trainer(devices=1)"])
def test_arguments_that_leave_each_rank_alone_get_a_warning(kernel, maker):
    assert "each rank trains alone. Pass devices=2" in kernel.ok(f"%ddp import lightning; lightning.{maker};").text
    assert "trains alone" not in kernel.ok(f"%ddp --ranks 0 lightning.{maker};").text


def test_an_accelerator_does_not_inherit_an_earlier_cells_settings(kernel):
    kernel.ok("%ddp from accelerate import Accelerator")
    for argument, expected in [("'bf16'", "bf16"), ("None", "no"), ("'bf16'", "bf16")]:
        assert kernel.gather(f"Accelerator(mixed_precision={argument}).mixed_precision") == [expected] * 2


@needs_fastai
def test_the_docs_list_every_patch(kernel):
    kernel.ok(
        "%%ddp --watch x --stop-on-nan\nimport lightning, accelerate, fastai.distributed, transformers.trainer, nbddp.rank.patches.wrapping as w"
    )
    kernel.ok("%ddp --background while True: torch.ones(1, requires_grad=True).backward()")
    kernel.ok("%ddp --live pass\n%ddp_stop")
    assert kernel.gather("w.applied")[0] == patches_in_docs("What nbddp changes", "On the CPU")


def test_a_loader_is_not_shared_out_twice(kernel):
    cell = kernel.run("%ddp from accelerate import Accelerator; Accelerator().prepare(nbddp.loader(range(8), 2))")
    assert "Give prepare a plain DataLoader" in cell.traceback


def test_a_model_in_accelerates_mixed_precision_can_be_pulled(kernel):
    kernel.ok("%ddp from accelerate import Accelerator; m = Accelerator(mixed_precision='bf16').prepare(common.net())")
    kernel.ok("%ddp_pull m\nimport torch\nassert m(torch.ones(2, 8)).dtype == torch.float32")
