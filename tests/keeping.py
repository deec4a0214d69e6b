"""Kept clusters in tests. They are nobody's children, so they are found by their records, and ended by them."""

import contextlib
import json
import os
from pathlib import Path

import psutil
import pytest

from support import has_ended, wait_until

TRAINING = """
import os, time
from torch import nn
def build():
    global model, optimizer, step
    torch.manual_seed(0)
    model = nbddp.parallelize(nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1)))
    optimizer, step = torch.optim.Adam(model.parameters(), lr=0.01), 0
    torch.manual_seed(rank)
def train(until, pause_s=0.01):
    global step
    while not nbddp.all_gather(until()).any():
        optimizer.zero_grad()
        x = torch.randn(16, 8, device=device)
        loss = (model(x) - x.sum(1, keepdim=True)).pow(2).mean()
        loss.backward()
        optimizer.step()
        nbddp.log(loss=loss)
        step += 1
        if step % 100 == 1: print("step", step)
        time.sleep(pause_s)
def weights(): return torch.cat([p.detach().flatten() for p in model.parameters()]).tolist()
build()
"""
UNTIL_TOLD = "train(lambda: os.path.exists('end'))"


class Kept:
    def __init__(self, folder):
        self.folder = folder

    def records(self):
        return {path.stem: json.loads(path.read_text()) for path in self.folder.glob("nbddp/kept/*.json")}

    def processes(self, name):
        """Its supervisor, and all under that."""
        record = self.records()[name]
        with contextlib.suppress(psutil.NoSuchProcess):
            if record["token"] in (supervisor := psutil.Process(record["pid"])).cmdline():
                return [supervisor, *supervisor.children(recursive=True)]
        return []

    def await_run(self, name, text):
        wait_until(lambda: text in self.records()[name]["run"], what=f"{name} to be {text}", pause_s=0.05)

    def end_all(self):
        for processes in filter(None, map(self.processes, self.records())):
            processes[0].terminate()
            wait_until(lambda: all(map(has_ended, processes)), 30, "a kept cluster's end")  # noqa: B023


@contextlib.contextmanager
def keeping(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", os.fspath(folder))
        try:
            yield Kept(Path(folder))
        finally:
            Kept(Path(folder)).end_all()


@pytest.fixture
def kept(tmp_path_factory):
    with keeping(tmp_path_factory.mktemp("state")) as records:
        yield records
