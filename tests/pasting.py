"""Pasting the scripts of ``frameworks/scripts`` into cells."""

import pytest
import torch

from support import ROOT

SCRIPTS = ROOT / "tests/frameworks/scripts"
needs_fastai = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="fastai needs TorchScript, which torch 2.16 lacks"
)


def results(kernel, name):
    paths = [kernel.folder / f"{name}{rank}.pt" for rank in range(2)]
    loaded = [torch.load(path, map_location="cpu") for path in paths]
    for path in paths:
        path.unlink()
    return loaded


def paste(kernel, script):
    return kernel.start("%%ddp\n" + (SCRIPTS / f"{script}.py").read_text())


def stop_in_the_middle(kernel, script):
    wait = "(open('stop me', 'w').close(), time.sleep(1000))"
    kernel.ok(f"%ddp import time; common.at_step = lambda step: rank == 1 and step == 3 and {wait}")
    cell = paste(kernel, script)
    kernel.until(lambda: cell.done or (kernel.folder / "stop me").exists())
    assert not cell.done, cell.traceback
    (kernel.folder / "stop me").unlink()
    kernel.stop()
    assert kernel.finish(cell).error == "KeyboardInterrupt", cell.traceback
    kernel.ok("%ddp common.at_step = lambda step: None")
    return cell
