"""One login to a host."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing.connection import wait

from nbddp.errors import LaunchError
from nbddp.launch.local.children import kill_tree, tail
from nbddp.launch.remote import preamble
from nbddp.launch.remote.pipes import PipeLink

ENDING_S = 2.0
_SSH_FAILED = 255
_LOGIN_S = 30.0
_SETTINGS = (
    "BatchMode=yes",  # nobody would see a prompt
    "ConnectTimeout=20",
    "ServerAliveInterval=0",  # ssh's own verdict on a silent host could come before ours
    "ControlMaster=no",  # a running master is used, but none is left behind
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
)


class Login:
    """Runs one of our modules on ``host``, with a link to its stdin and stdout. This machine needs no ssh."""

    def __init__(self, host: str, module: str, setup: Sequence[str], python: str | None, is_own: bool = False) -> None:
        # The script goes on stdin, where no login shell's rules of quoting apply. `module` needs a login shell.
        command = ["bash", "-ls"] if setup else ["sh", "-s"]
        if not (is_own or is_here(host)):
            if not shutil.which("ssh"):
                raise LaunchError("--hosts needs the ssh command, and it is not on the PATH. Install OpenSSH's client.")
            command = ["ssh", "-T", *(f"-o{setting}" for setting in _SETTINGS), "--", host, *command]
        self._host, self._command, self._script = host, command, _script(module, setup, python)
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  (closed with the session)
        (self._their_in, self._our_out), (self._our_in, self._their_out) = os.pipe(), os.pipe()
        self.link = PipeLink(self._our_in, self._our_out)
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()
        self._has_hung_up = False

    def log_in(self) -> None:
        """Returns once the host's shell has printed its first line, or ssh has ended."""
        with self._starting:
            try:
                if self._has_hung_up:  # while it waited for its turn
                    return
                self._process = subprocess.Popen(
                    self._command,
                    stdin=self._their_in,
                    stdout=self._their_out,
                    stderr=self._stderr,
                    env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
                    start_new_session=True,  # with no terminal to ask on, and out of reach of Stop
                )
            except OSError as error:
                os.write(self._stderr.fileno(), str(error).encode())
                return
            finally:
                os.close(self._their_in)
                os.close(self._their_out)
            with contextlib.suppress(BrokenPipeError):  # ssh has failed already, and its ending will say why
                os.write(self._our_out, os.fsencode(self._script))
        wait([self._our_in], _LOGIN_S)

    def why_closed(self, had_answered: bool) -> str:
        host, status = self._host, self._await_end(ENDING_S)
        words = "" if self._stderr.closed else tail(self._stderr.fileno())
        if had_answered:
            cause = f"{host} is lost: the connection to it has closed.\n{words}"
        elif status == _SSH_FAILED:
            cause = (
                f"ssh could not log in to {host}:\n{words}\nnbddp answers no prompt. In a terminal, make "
                f"`ssh {host} true` work without one: accept its host key, and use a key or ssh-agent.\n"
                "If the host asks for a password or a second factor, put this into ~/.ssh/config, and then run that "
                f"command once:\nHost {host.rpartition('@')[2]}\n"
                "  ControlMaster auto\n  ControlPath ~/.ssh/%C\n  ControlPersist 12h"
            )
        else:
            cause = (
                f"nbddp could not start on {host}:\n{words}\n"
                "Install nbddp there, and name its interpreter with --python, or prepare it with --setup."
            )
        return cause.strip()

    def hang_up(self) -> None:
        with self._starting:
            self._has_hung_up = True
            self.link.close()

    def end(self, within_s: float) -> None:
        self._await_end(max(0, within_s))
        self._stderr.close()

    def _await_end(self, within_s: float) -> int | None:
        if self._process is None:
            return None
        try:
            return self._process.wait(within_s)
        except subprocess.TimeoutExpired:
            kill_tree(self._process.pid)
            return self._process.wait(ENDING_S)


def _script(module: str, setup: Sequence[str], python: str | None) -> str:
    """One compound command, so that the shell has read all of it before the module takes stdin over."""
    lines = ["echo", f"cd {shlex.quote(os.getcwd())} 2>/dev/null"]
    if path := os.environ.get("PYTHONPATH"):
        lines += [f'[ -n "$PYTHONPATH" ] || export PYTHONPATH={shlex.quote(path)}']
    lines += preamble.lines(setup, python)
    if not python:
        lines += [f"[ -x {preamble.PYTHON} ] || nbddp_python=python3"]
    return "\n".join(["{", *lines, f"exec {preamble.PYTHON} -P -m {module}", "}\n"])


def is_here(host: str) -> bool:
    return host in ("localhost", socket.gethostname())
