"""fastai, and trl with peft: torchrun's numbers with accumulation, and going on after a Stop in the middle."""

import shutil

import pytest
import torch

from pasting import SCRIPTS, needs_fastai, paste, results, stop_in_the_middle
from support import torchrun


@pytest.fixture(scope="module")
def kernel(notebook):
    shutil.copytree(SCRIPTS, notebook.folder, dirs_exist_ok=True)
    notebook.ok("%ddp import os, pathlib, time, common; os.environ['RESULT'] = 'ours'")
    return notebook


def same_as_under_torchrun(kernel, script, monkeypatch):
    monkeypatch.setenv("RESULT", "theirs")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    torchrun(f"{script}.py", 2, kernel.folder)
    expected, cell = results(kernel, "theirs"), kernel.finish(paste(kernel, script))
    assert cell.error is None, cell.traceback
    assert "Warning (" not in cell.text and "trains alone" not in cell.text
    torch.testing.assert_close(results(kernel, "ours"), expected, rtol=0, atol=0)
    return expected


@needs_fastai
def test_fastai_predicts_and_trains_on_after_stop(kernel, monkeypatch):
    same_as_under_torchrun(kernel, "with_fastai", monkeypatch)
    stop_in_the_middle(kernel, "with_fastai")
    kernel.ok("%ddp assert learner.model is net; nbddp.check_replicas(net); before = next(net.parameters()).clone()")
    kernel.ok("%ddp predicted, _ = learner.get_preds()")
    kernel.ok(
        "%ddp torch.testing.assert_close(predicted[4 * rank :][:4], net.eval()(common.dataset().tensors[0][:4]).detach())"
    )
    assert "Warning (" not in kernel.ok("%ddp train()").text
    kernel.ok("%ddp nbddp.check_replicas(net); assert not torch.equal(before, next(net.parameters()))")


def test_trl_with_peft_goes_on_after_stop_as_the_docs_say(kernel, monkeypatch):
    expected = same_as_under_torchrun(kernel, "with_trl", monkeypatch)
    shutil.rmtree(kernel.folder / "ours-adapter")
    stop_in_the_middle(kernel, "with_trl")
    kernel.ok("%ddp nbddp.check_replicas(net)")
    kernel.ok("%%ddp\ntrainer.train(resume_from_checkpoint=True)\ncommon.keep(net.state_dict())")
    torch.testing.assert_close(results(kernel, "ours"), expected, rtol=0, atol=0)
