"""Ranks on hosts that the user can log in to. One ssh connection to each carries all our traffic."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence

from nbddp.errors import LaunchError
from nbddp.launch import hostlist
from nbddp.launch.children import kill_tree, tail
from nbddp.launch.pipes import PipeLink
from nbddp.launch.remote import AGENT, Line, RemoteLauncher, setup_lines

_ENDING_S = 2.0
_SSH_FAILED = 255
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
                f"`ssh {line.host} true` work without one: accept its host key, and use a key or ssh-agent."
            )
        else:
            cause = (
                f"nbddp could not start on {line.host}:\n{words}\n"
                "Install nbddp there, and name its interpreter with --python, or prepare it with --setup."
            )
        self._lose(line, cause.strip())

    def _release(self) -> None:
        for session in self._sessions:
            session.link.close()
        deadline = time.monotonic() + _ENDING_S
        for session in self._sessions:
            session.end(deadline - time.monotonic())


class _Session:
    def __init__(self, host: str, script: str, login: bool) -> None:
        # The script goes on stdin, where no login shell's rules of quoting apply. `module` needs a login shell.
        command = ["bash", "-ls"] if login else ["sh", "-s"]
        if not _is_here(host):
            command = ["ssh", "-T", *(f"-o{setting}" for setting in _SETTINGS), "--", host, *command]
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  (closed with the session)
        (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
        self._process = subprocess.Popen(
            command,
            stdin=their_in,
            stdout=their_out,
            stderr=self._stderr,
            env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
            start_new_session=True,  # with no terminal to ask on, and out of reach of Stop
        )
        os.close(their_in)
        os.close(their_out)
        with contextlib.suppress(BrokenPipeError):  # ssh has failed already, and its ending will say why
            os.write(our_out, os.fsencode(script))
        self.link = PipeLink(our_in, our_out)

    def last_words(self) -> tuple[int | None, str]:
        try:
            self._process.wait(_ENDING_S)
        except subprocess.TimeoutExpired:
            kill_tree(self._process.pid)
        return self._process.poll(), "" if self._stderr.closed else tail(self._stderr.fileno())

    def end(self, within_s: float) -> None:
        try:
            self._process.wait(max(0, within_s))
        except subprocess.TimeoutExpired:
            kill_tree(self._process.pid)
            self._process.wait(_ENDING_S)
        self._stderr.close()


def _script(setup: Sequence[str], python: str | None) -> str:
    """One compound command, so that the shell has read all of it before the agent takes stdin over."""
    lines = [f"cd {shlex.quote(os.getcwd())} 2>/dev/null"]
    if path := os.environ.get("PYTHONPATH"):
        lines += [f'[ -n "$PYTHONPATH" ] || export PYTHONPATH={shlex.quote(path)}']
    lines += setup_lines(setup)
    if python:
        lines += [f"python={'~/' + shlex.quote(python[2:]) if python.startswith('~/') else shlex.quote(python)}"]
    else:
        lines += [f"python={shlex.quote(sys.executable)}", '[ -x "$python" ] || python=python3']
    return "\n".join(["{", *lines, f'exec "$python" -m {AGENT}', "}\n"])


def _is_here(host: str) -> bool:
    return host in ("localhost", socket.gethostname())
