"""Ranks on hosts that the user can log in to. One ssh connection to each carries all our traffic."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import wait

from nbddp.errors import LaunchError
from nbddp.launch import hostlist
from nbddp.launch.local.children import kill_tree, tail
from nbddp.launch.remote import preamble
from nbddp.launch.remote.launcher import AGENT, Line, RemoteLauncher
from nbddp.launch.remote.pipes import PipeLink

_ENDING_S = 2.0
_SSH_FAILED = 255
_LOGIN_S = 30.0
_logging_in = threading.Semaphore(8)
"""A jump host's sshd drops logins once ten are under way."""
_SETTINGS = (
    "BatchMode=yes",  # nobody would see a prompt
    "ConnectTimeout=20",
    "ServerAliveInterval=0",  # ssh's own verdict on a silent host could come before ours
    "ControlMaster=no",  # a running master is used, but none is left behind
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
)


class SshLauncher(RemoteLauncher):
    def __init__(self, hosts: Sequence[str], setup: Sequence[str], python: str | None) -> None:
        if not (all(map(_is_here, hosts)) or shutil.which("ssh")):
            raise LaunchError("--hosts needs the ssh command, and it is not on the PATH. Install OpenSSH's client.")
        super().__init__()
        self._names = hosts
        self.waiting = f"connecting to {hostlist.compress(hosts)}"
        self._sessions = [_Session(host, _script(setup, python), login=bool(setup)) for host in hosts]
        for node, (host, session) in enumerate(zip(hosts, self._sessions, strict=True)):
            line = Line(session.link.send, node, host)
            threading.Thread(target=self._listen, args=(line,), name="nbddp-ssh", daemon=True).start()

    def _listen(self, line: Line) -> None:
        with _logging_in:
            self._sessions[line.node].log_in()
        for chunk in self._sessions[line.node].link.receive(after_mark=True):
            self._take(line, chunk, len(self._names))
            if not self.hosts:
                late = (host for node, host in enumerate(self._names) if node not in self._lines)
                self.waiting = f"connecting to {hostlist.compress(late)}"
        self._take(line, None)

    def _on_closed(self, line: Line) -> None:
        status, words = self._sessions[line.node].last_words()
        if line.hello:
            cause = f"{line.host} is lost: the connection to it has closed.\n{words}"
        elif status == _SSH_FAILED:
            cause = (
                f"ssh could not log in to {line.host}:\n{words}\nnbddp answers no prompt. In a terminal, make "
                f"`ssh {line.host} true` work without one: accept its host key, and use a key or ssh-agent.\n"
                "If the host asks for a password or a second factor, put this into ~/.ssh/config, and then run that "
                f"command once:\nHost {line.host.rpartition('@')[2]}\n"
                "  ControlMaster auto\n  ControlPath ~/.ssh/%C\n  ControlPersist 12h"
            )
        else:
            cause = (
                f"nbddp could not start on {line.host}:\n{words}\n"
                "Install nbddp there, and name its interpreter with --python, or prepare it with --setup."
            )
        self._lose(line, cause.strip())

    def _release(self) -> None:
        for session in self._sessions:
            session.hang_up()
        deadline = time.monotonic() + _ENDING_S
        for session in self._sessions:
            session.end(deadline - time.monotonic())


class _Session:
    def __init__(self, host: str, script: str, login: bool) -> None:
        # The script goes on stdin, where no login shell's rules of quoting apply. `module` needs a login shell.
        command = ["bash", "-ls"] if login else ["sh", "-s"]
        if not _is_here(host):
            command = ["ssh", "-T", *(f"-o{setting}" for setting in _SETTINGS), "--", host, *command]
        self._command, self._script = command, script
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

    def last_words(self) -> tuple[int | None, str]:
        return self._await_end(_ENDING_S), "" if self._stderr.closed else tail(self._stderr.fileno())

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
            return self._process.wait(_ENDING_S)


def _script(setup: Sequence[str], python: str | None) -> str:
    """One compound command, so that the shell has read all of it before the agent takes stdin over."""
    lines = ["echo", f"cd {shlex.quote(os.getcwd())} 2>/dev/null"]
    if path := os.environ.get("PYTHONPATH"):
        lines += [f'[ -n "$PYTHONPATH" ] || export PYTHONPATH={shlex.quote(path)}']
    lines += preamble.lines(setup, python)
    if not python:
        lines += [f"[ -x {preamble.PYTHON} ] || nbddp_python=python3"]
    return "\n".join(["{", *lines, f"exec {preamble.PYTHON} -m {AGENT}", "}\n"])


def _is_here(host: str) -> bool:
    return host in ("localhost", socket.gethostname())
