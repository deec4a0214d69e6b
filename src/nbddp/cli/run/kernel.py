"""A Jupyter kernel of this interpreter, with no front end."""

import contextlib
import os
import queue
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from nbddp.errors import LaunchError, NbddpError
from nbddp.launch.machine import folder_for_sockets

_START_S = 120
_POLL_S = 0.2
_REPLY_S = 30.0


class KernelDiedError(NbddpError):
    """The kernel died or stopped answering while ``Kernel`` was waiting for a message from it."""


class Kernel:
    """A context manager for the Jupyter kernel in which ``NotebookRun`` executes cells."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as held:
            sockets = held.enter_context(tempfile.TemporaryDirectory(prefix="nbddp-", dir=folder_for_sockets()))
            self._manager = KernelManager(
                kernel_name="python3",
                kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # an installed one may be another environment's
                transport="ipc",
                ip=f"{sockets}/kernel",
                connection_file=f"{sockets}/kernel.json",
            )
            # ipykernel copies what C code prints to its first stdout as well, where it would show twice.
            env = os.environ | {"NBDDP_WIDGETS": "0", "NBDDP_RUN": "1"}
            self._manager.start_kernel(cwd=self._folder, env=env, stdout=subprocess.DEVNULL)
            held.callback(self._manager.shutdown_kernel)
            self._client = self._manager.blocking_client()
            self._client.start_channels(hb=False)
            held.callback(self._client.stop_channels)
            try:
                self._client.wait_for_ready(_START_S)
            except RuntimeError as error:
                raise LaunchError(f"The notebook's kernel did not start: {error}") from None
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def prepare(self, code: str) -> None:
        """Run code that counts as no cell."""
        reply = self._client.execute(code, silent=True, reply=True, timeout=_START_S)["content"]  # type: ignore[index,unused-ignore]
        if reply["status"] != "ok":
            raise LaunchError(f"The notebook's kernel cannot use nbddp: {reply.get('ename')}: {reply.get('evalue')}")

    def execute(self, code: str, on_output: Callable[[str, dict[str, Any]], None]) -> str | None:
        """Returns the name of the cell's error, if it failed."""
        request = self._client.execute(code, allow_stdin=False, stop_on_error=False)
        while True:
            message = self._next(self._client.get_iopub_msg)
            kind, content = message["msg_type"], message["content"]
            if kind != "status":
                on_output(kind, content)  # a background run's output has an earlier cell for its parent
            elif content["execution_state"] == "idle" and message["parent_header"].get("msg_id") == request:
                break
        while (reply := self._next(self._client.get_shell_msg, _REPLY_S))["parent_header"].get("msg_id") != request:
            pass
        return None if reply["content"]["status"] == "ok" else str(reply["content"].get("ename", "an error"))

    def interrupt(self) -> None:
        """Safe in a signal handler, which the manager's own method is not."""
        with contextlib.suppress(ProcessLookupError, AttributeError):
            os.killpg(self._manager.provisioner.pid, signal.SIGINT)  # type: ignore[union-attr]

    def _next(self, receive: Callable[..., dict[str, Any]], within_s: float = float("inf")) -> dict[str, Any]:
        deadline = time.monotonic() + within_s
        while time.monotonic() < deadline:
            try:
                return receive(timeout=_POLL_S)
            except queue.Empty:
                if not self._manager.is_alive():
                    break
        raise KernelDiedError("The notebook's kernel died or stopped answering. It may have run out of memory.")
