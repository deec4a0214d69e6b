"""A Jupyter front end for tests, and a few waits."""

import ast
import contextlib
import os
import queue
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import venv
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from jupyter_client.manager import KernelManager

ROOT = Path(__file__).parent.parent
IS_OLDEST_TORCH = metadata.version("torch").startswith("2.8.")
SEES_REDUCE_OPS = not IS_OLDEST_TORCH
READS_SHELL_ASSIGNMENTS = "getoutput" in TransformerManager().transform_cell("a = !b")
"""IPython 7 does not, from Python 3.12 on."""


def wait_until(condition, timeout_s=60, what="the condition", pause_s=0.01):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(pause_s)
    return result


def require(available, reason):
    """Skip on a machine that lacks something, but never in CI."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def connections(process, kind="inet"):
    return (process.net_connections if psutil.version_info >= (6,) else process.connections)(kind)


def make_environment(folder):
    """A virtual environment that sees this one's packages."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "parent.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    return folder


def patching_supervisors(folder, code):
    """The environment in which a new supervisor runs ``code`` first."""
    (own := Path(folder, "patch")).mkdir()
    (own / "sitecustomize.py").write_text(
        f"import sys\nif 'supervisor.main' in str(sys.orig_argv): exec({code!r}, {{}})\n"
    )
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(own), os.environ.get("PYTHONPATH")]))}


def supervisors_log(cluster):
    return Path(cluster._attachment.connection._link.log).read_text()


def regroupings(cluster):
    """How often the groups have been formed again."""
    return supervisors_log(cluster).count(", Reform on ")


@contextlib.contextmanager
def stop_when(condition):
    """Press Stop on this process, from another thread, once the condition holds."""

    def press():
        wait_until(condition)
        os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=press)
    thread.start()
    try:
        yield
    finally:
        thread.join()


def torchrun(script, nprocs, cwd, *arguments, on_gpus=False):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(nprocs)]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}
    env |= {} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*command, str(script), *arguments], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def patches_in_docs(*headings):
    """The functions that the tables under these headings say are patched."""
    sections = re.split(r"^#+ ", (ROOT / "docs/frameworks.md").read_text(), flags=re.MULTILINE)
    rows = [row for section in sections if section.startswith(headings) for row in section.splitlines()]
    return {name for row in rows if row.startswith("| `") for name in re.findall(r"`(\w+\.\w+)`", row.split("|")[1])}


def plain(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


@dataclass
class Cell:
    """What a front end has received for one cell."""

    id: str
    messages: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    """As they would be saved in the .ipynb."""
    done: bool = False

    def take(self, message):
        self.messages.append(message)
        kind, content = message["msg_type"], message["content"]
        if kind in ("stream", "display_data", "execute_result", "error"):
            self.outputs.append({"type": kind, **content})
        elif kind == "clear_output":
            self.outputs.clear()
        elif kind == "status":
            self.done = content["execution_state"] == "idle"

    def update_display(self, content):
        for output in self.outputs:
            if output.get("transient") == content["transient"]:
                output.update(content)

    @property
    def text(self):
        return "".join(output["text"] for output in self.outputs if output["type"] == "stream")

    @property
    def lines(self):
        return self.text.splitlines()

    @property
    def displays(self):
        return [output["data"] for output in self.outputs if output.get("data")]

    @property
    def shown(self):
        """The text of its displays, as they are now."""
        return plain("\n".join(data.get("text/plain", "") for data in self.displays))

    @property
    def error(self):
        return next((output["ename"] for output in self.outputs if output["type"] == "error"), None)

    @property
    def traceback(self):
        return plain("\n".join(line for output in self.outputs for line in output.get("traceback", ())))


class Kernel:
    def __init__(self, folder, prefix=(), python=sys.executable, **env):
        self.folder = folder
        self._cells, self._widgets = {}, {}
        self.manager = KernelManager(kernel_name="python3")
        self.manager.kernel_spec.argv[:1] = [*prefix, str(python)]
        self._sockets = tempfile.TemporaryDirectory(dir="/tmp")
        # Unix sockets reach a kernel in another network namespace, and no other test can take their ports.
        self.manager.transport, self.manager.ip = "ipc", f"{self._sockets.name}/kernel"
        self.manager.start_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": str(folder / ".ipython")} | env)
        self._greet()

    def _greet(self):
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.ok("%load_ext nbddp\nimport nbddp")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        started = self.descendants()
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._sockets.cleanup()
        wait_until(lambda: all(map(has_ended, started)), timeout_s=5, what="the end of the kernel's processes")

    def restart(self):
        """As Jupyter does it: an interrupt, a request to shut down, and a new kernel."""
        self.client.stop_channels()  # an ipykernel that exits while it sends a large output garbles its last messages
        self.manager.restart_kernel()
        self._greet()

    def descendants(self):
        return [] if has_ended(self.process) else self.process.children(recursive=True)

    def start(self, code):
        cell = Cell(self.client.execute(code, stop_on_error=False))
        self._cells[cell.id] = cell
        return cell

    def until(self, condition, timeout_s=90):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, (
                f"still waiting; the last cell: {list(self._cells.values())[-1].outputs}"
            )
            with contextlib.suppress(queue.Empty):
                message = self.client.get_iopub_msg(timeout=0.02)
                if cell := self._cells.get(message["parent_header"].get("msg_id")):
                    cell.take(message)
                self._follow_widget(message["msg_type"], message["content"])
                if message["msg_type"] == "update_display_data":  # from any cell, to any cell
                    for cell in self._cells.values():
                        cell.update_display(message["content"])

    def _follow_widget(self, kind, content):
        if kind == "comm_close":
            self._widgets.pop(content["comm_id"], None)
        elif kind in ("comm_open", "comm_msg"):
            state = self._widgets.setdefault(content["comm_id"], {"comm_id": content["comm_id"]})
            state.update(content["data"].get("state", {}))

    @property
    def widgets(self):
        """The state of each that is open, by its description."""
        return {state.get("description"): state for state in self.every_widget}

    @property
    def every_widget(self):
        return list(self._widgets.values())

    def finish(self, cell):
        self.until(lambda: cell.done)
        return cell

    def run(self, code):
        return self.finish(self.start(code))

    def ok(self, code):
        cell = self.run(code)
        assert cell.error is None, cell.traceback
        return cell

    def value(self, expression):
        return ast.literal_eval(self.ok(f"%%local\nprint(repr(({expression})))").lines[-1])

    def gather(self, expression):
        self.ok(f"%ddp _value = {expression}")
        return self.value("nbddp.current_cluster().gather('_value')")

    def reply(self, request):
        """The content of the reply to a request on the shell channel."""
        while (message := self.client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != request:
            pass
        return message["content"]

    def complete(self, code):
        """Each way in which Tab would complete the last line."""
        reply = self.reply(self.client.complete(code))
        return [(code[: reply["cursor_start"]] + match).rpartition("\n")[2] for match in reply["matches"]]

    def prompt(self):
        return self.client.get_stdin_msg(timeout=60)["content"]["prompt"]

    def answer(self, text):
        """Returns the prompt that it answered."""
        prompt = self.prompt()
        self.client.input(text)
        return prompt

    def stop(self):
        self.manager.interrupt_kernel()
