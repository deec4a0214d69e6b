"""Four ways to run code on several ranks, behind one interface. All but torchrun go through a real kernel."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

import psutil
from jupyter_client.manager import KernelManager

PATIENCE_S = 120
FIRST_COLLECTIVE = "one = torch.ones(1, device=device); dist.all_reduce(one); one.item();"


class Contender(ABC):
    """Inside ``with``, the ranks are up and have done one collective, which took ``start_s`` in all."""

    name: str

    def __init__(self, ranks: int, gpus: int = 0) -> None:
        self.ranks, self._gpus = ranks, gpus
        self._env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if not gpus:
            self._env["CUDA_VISIBLE_DEVICES"] = ""

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._ending:
            self.folder = Path(self._ending.enter_context(tempfile.TemporaryDirectory()))
            self._env = os.environ | self._env | {"IPYTHONDIR": str(self.folder / ".ipython")}
            self.start_s = self._start()
            self._ending = self._ending.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._ending.close()

    @abstractmethod
    def _start(self) -> float: ...

    @abstractmethod
    def run(self, code: str, timeout_s: float = PATIENCE_S) -> float:
        """Run code on every rank. Returns the seconds until the caller had control again."""

    def value(self, code: str) -> float:
        """What ``code`` leaves in ``result`` on rank 0."""
        self.run(f"{code}\nif rank == 0:\n    with open('result', 'w') as file: file.write(repr(result))")
        return float((self.folder / "result").read_text())

    def processes(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]

    def _join(self, rank: str = "int(os.environ['RANK'])", arguments: str = "") -> str:
        """Code with which a peer's ranks take the device and backend that nbddp would give them."""
        device = f"torch.device('cuda', rank % {self._gpus}); torch.cuda.set_device(device)" if self._gpus else "'cpu'"
        backend = "nccl" if self.ranks <= self._gpus else "gloo"
        return (
            f"import os, torch, torch.distributed as dist\nrank = {rank}\ndevice = {device}\n"
            f"dist.init_process_group({backend!r}, {arguments})\n{FIRST_COLLECTIVE}"
        )

    def _own(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._ending.callback(self._kill)

    def _kill(self) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


_SERVING = """
def serve(scope):
    while True:
        with open(f"done{rank}", "w"): pass
        with open(f"code{rank}") as pipe: exec(pipe.read(), scope)
serve(globals())
"""


class Torchrun(Contender):
    """A script that takes its code from a pipe, so that its rounds can alternate with the others'."""

    name = "torchrun"

    def _start(self) -> float:
        (self.folder / "script.py").write_text(self._join() + _SERVING)
        for rank in range(self.ranks):
            os.mkfifo(self.folder / f"code{rank}")
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(self.ranks)]
        command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        env, began = self._env | {"TMPDIR": str(self.folder)}, time.perf_counter()
        self._agent = subprocess.Popen([*command, "script.py"], cwd=self.folder, env=env, stdout=subprocess.DEVNULL)
        self._ending.callback(self._agent.wait)
        self._own(self._agent.pid)
        return self._await_ranks(began, PATIENCE_S)

    def run(self, code: str, timeout_s: float = PATIENCE_S) -> float:
        began = time.perf_counter()
        for rank in range(self.ranks):
            (self.folder / f"code{rank}").write_text(code)
        return self._await_ranks(began, timeout_s)

    def _await_ranks(self, began: float, timeout_s: float) -> float:
        flags = [self.folder / f"done{rank}" for rank in range(self.ranks)]
        while not all(flag.exists() for flag in flags):
            if self._agent.poll() is not None or time.perf_counter() > began + timeout_s:
                raise RuntimeError("torchrun failed, or did not finish in time.")
            time.sleep(0.02)
        for flag in flags:
            flag.unlink()
        return time.perf_counter() - began


class TorchrunGivingWay(Torchrun):
    """With gloo's event loops scheduled as on nbddp's ranks, so that their gain hides none of nbddp's costs."""

    name = "torchrun, loops as ours"

    def _start(self) -> float:
        return super()._start() + self.run("from nbddp.rank.collectives.event_loops import give_way; give_way(True)")


class Notebook(Contender):
    _magic = ""

    def cell(self, source: str, timeout_s: float = PATIENCE_S, raises: str | None = None) -> float:
        """Run a cell as a front end does. Returns the seconds until its output is complete."""
        began = time.perf_counter()
        reply = self._client.execute_interactive(
            source, timeout=timeout_s, output_hook=lambda _: None, allow_stdin=False, stop_on_error=False
        )
        if reply["content"].get("ename") != raises:
            raise RuntimeError(f"{self.name}: {source}\n{reply['content']}")
        return time.perf_counter() - began

    def run(self, code: str, timeout_s: float = PATIENCE_S) -> float:
        return self.cell(self._magic + code, timeout_s)

    def _open_kernel(self, module: str = "ipykernel_launcher") -> None:
        self.manager = KernelManager(kernel_name="python3")
        self.manager.kernel_spec.argv = [sys.executable, "-m", module, "-f", "{connection_file}"]
        self.manager.start_kernel(cwd=self.folder, env=self._env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._ending.callback(self.manager.shutdown_kernel, now=True)
        self._own(self.manager.provisioner.pid)
        self._client = self.manager.client()
        self._client.start_channels()
        self._ending.callback(self._client.stop_channels)
        self._client.wait_for_ready(PATIENCE_S)


class Nbddp(Notebook):
    name = "nbddp"
    _magic = "%%ddp\n"
    _flags = ""

    def _start(self) -> float:
        self._open_kernel()
        gpus = f" --gpus 0-{self._gpus - 1}" if self._gpus else ""
        seconds = self.cell(f"%load_ext nbddp\n%ddp_init --nprocs {self.ranks}{gpus}{self._flags}")
        self._ending.callback(self.cell, "%ddp_shutdown")
        return seconds + self.run(FIRST_COLLECTIVE)


class NbddpRunningAhead(Nbddp):
    name = "nbddp --run-ahead"
    _flags = " --run-ahead"


class NbddpWithoutRecovery(Nbddp):
    name = "nbddp --no-recovery"
    _flags = " --no-recovery"


class EarlierNbddp(Nbddp):
    """Another checkout's, for figures from before and after a change."""

    name = "earlier nbddp"
    source = ""

    def _start(self) -> float:
        self._env["PYTHONPATH"] = self.source
        return super()._start()


class Ipyparallel(Notebook):
    name = "ipyparallel"
    _magic = "%%px\n"

    def _start(self) -> float:
        self._open_kernel()
        seconds = self.cell(
            f"import ipyparallel\nclient = ipyparallel.Cluster(n={self.ranks}).start_and_connect_sync(activate=True)\n"
            "view = client[:]\nview.scatter('rank', client.ids, flatten=True)"
        )
        arguments = f"init_method='file://{self.folder}/store', rank=rank, world_size={self.ranks}"
        return seconds + self.run(self._join("rank", arguments))


class JupyterDistributed(Notebook):
    """Its ranks start with its kernel, so that start counts. The kernel is launched as its server extension does."""

    name = "jupyter-distributed"

    def _start(self) -> float:
        self._env["JUPYTER_DISTRIBUTED_WORLD_SIZE"], began = str(self.ranks), time.perf_counter()
        self._open_kernel("jupyter_distributed.kernel")
        self.run(self._join())
        return time.perf_counter() - began
