"""Getting an allocation, or using the one that the notebook is in, and following it to its end."""

import contextlib
import dataclasses
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

from nbddp.errors import LaunchError, NbddpError
from nbddp.launch import hostlist
from nbddp.launch.local.children import kill_tree, python_command, tail
from nbddp.launch.remote import network, preamble
from nbddp.launch.remote.curve import Switchboard
from nbddp.launch.remote.launcher import AGENT, AgentLine, RemoteLauncher
from nbddp.launch.slurm import allocation, commands, job, site
from nbddp.launch.slurm.request import Request, batch_script, output_option, srun, step_settings, with_mount
from nbddp.protocol import host as m
from nbddp.wording import clock

_FIRST_POLL_S, _SLOWEST_QUEUE_POLL_S, _RUNNING_POLL_S, _WORRIED_POLL_S = 0.5, 8.0, 60.0, 3.0
_LEAST_PAUSE_S, _STALE_S = 0.5, 5.0
_WARNING_S = 600
_ENDING_S = 10.0
_PREPARED = "prepared"
# The image may see the notebook's interpreter too, in a folder that is mounted.
_IN_AN_IMAGE = (
    '[ -x "$0" ] && {{ [ "$0" != {notebooks} ] || ! python3 -c "import nbddp.errors" 2>/dev/null; }} && '
    'exec "$0" "$@"; exec python3 "$@"'
)


def site_for(request: Request, step: allocation.Step | None) -> site.Site:
    return site.describe(step.job.cluster if step else request.first_cluster)


def script_for(request: Request, folder: str, step: allocation.Step | None, where: site.Site) -> str:
    """``folder`` holds the agents' invitation and the job's log."""
    flags, first = step.options if step else [], []
    if where.has_prolog:  # a node runs it before its first step
        first = ["(", *step_settings(), f"{srun(flags)} true", ")", f"touch {shlex.quote(f'{folder}/{_PREPARED}')}"]
    python = preamble.PYTHON
    if request.container and not request.python:
        python = f"sh -c {shlex.quote(_IN_AN_IMAGE.format(notebooks=shlex.quote(sys.executable)))} {python}"
    start = srun([*flags, *with_mount(request.container, os.path.dirname(folder))])
    body = [*step_settings(), f"exec {start} {python} -P -m {AGENT} {shlex.quote(f'{folder}/invitation')}"]
    return batch_script([] if step else _job_options(request, folder), request, body, first)


def new_folder() -> str:
    """Where sbatch itself would put a log, and so a place that the nodes can be expected to see."""
    parent = os.getcwd() if os.access(".", os.W_OK) else os.path.expanduser("~")
    return os.path.join(parent, f".nbddp-{secrets.token_hex(4)}")


def _job_options(request: Request, folder: str) -> tuple[str, ...]:
    if request.value("requeue") is not None:
        raise LaunchError(
            "--requeue would bring the ranks back without your variables. Use it with nbddp run --detach."
        )
    own = ("--ntasks-per-node=1", output_option(folder, "log"))
    return (*request.with_defaults("--job-name=nbddp"), *own, "--no-requeue")


class SlurmLauncher(RemoteLauncher):
    """One task on each node runs an agent, which calls us. A thread follows the job's state."""

    exports_env = True

    def __init__(self, request: Request, interface: str | None) -> None:
        self._step = allocation.step_for(request)
        self._is_ours = self._step is None
        self._site = site_for(request, self._step)
        addresses = self._addresses(interface)
        super().__init__()
        self._request, self._folder = request, new_folder()
        self._callers: dict[bytes, AgentLine] = {}
        self._switchboard = Switchboard(addresses, self._on_chunk, self._site.ports)
        self._state: job.State | None = None
        self._helper: subprocess.Popen[bytes] | None = None
        """The guard of a job of ours, or else srun."""
        self._ending, self._warned, self._has_verdict = "", False, False
        self._terminated: set[str] = set()
        """The hosts that have had SIGTERM."""
        self._asking_slurm = threading.Lock()
        self._polled_at, self._longest_limit_s = 0.0, 0
        self._worry = threading.Event()
        self.is_queued, self.waiting = self._is_ours or self._site.has_prolog, "asking Slurm"
        self.on_stop = "Stop cancels the job." if self._is_ours else "Stop ends the wait, and the job stays."
        self._follower = threading.Thread(target=self._follow, name="nbddp-slurm", daemon=True)
        self._follower.start()

    def _addresses(self, interface: str | None) -> list[str]:
        if self._step and self._step.nodes in ([socket.gethostname()], [os.environ.get("SLURMD_NODENAME")]):
            return [m.LOOPBACK]
        try:
            own = network.interfaces()
        except LaunchError:  # Slurm on a lone machine
            return [m.LOOPBACK]
        return [address for address, name in own.items() if name == interface] or list(own)

    # --- What the user is told

    def alert(self) -> str:
        if self._state and self._is_suspended():
            return f"Slurm has suspended job {self._state.id}. The ranks keep their variables, and go on when it does."
        return f"{self._ending}." if self._ending else super().alert()

    def _is_suspended(self) -> bool:
        return self._state is not None and self._state.name in ("SUSPENDED", "STOPPED")

    def summary(self) -> str:
        if self._ending or not (state := self._state):
            return self.alert()
        if time.monotonic() > self._polled_at + _STALE_S:  # a limit can be changed
            self._worry.set()
        left = "no time limit" if state.ends_at is None else f"{clock(state.ends_at - time.time())} left"
        where = f"Slurm job {state.id} on {hostlist.compress(self.hosts)}: {left}."
        return "\n".join(
            filter(None, [where, self._step.remark if self._step else "", self._time_warning(), self.alert()])
        )

    def is_accepted(self) -> bool:
        return not self._is_ours or self._has_verdict

    def ending(self, suspected: bool = False) -> str:
        if self._state and not self._ending and (suspected or self._terminated):
            self._poll()
        return self._ending

    def _time_warning(self) -> str:
        state = self._state
        if not (state and state.ends_at and self.hosts):
            return ""
        if (left_s := state.ends_at - time.time()) > min(_WARNING_S, self._longest_limit_s / 2):
            return ""
        return (
            f"Warning: Slurm ends job {state.id} in {clock(left_s)}, and the ranks' variables with it. "
            "Keep what you need, with nbddp.save or %ddp_pull."
        )

    def last_words(self) -> str:
        if text := tail(f"{self._folder}/log"):
            advice = "\nInstall nbddp in that environment, or name another interpreter with --python"
            return f"\nThe end of its log:\n{text}" + (advice if "No module named" in text else "")
        if os.path.exists(f"{self._folder}/log") or (self._state and self._state.name == "CANCELLED"):
            return ""
        return f"\nIt wrote no log. The nodes must be able to write in {os.path.dirname(self._folder)}: %cd elsewhere."

    # --- The agents

    def _on_chunk(self, caller: bytes, chunk: bytes | None) -> None:
        if caller not in self._callers:
            self._callers[caller] = AgentLine(lambda chunks: self._switchboard.send(caller, chunks))
            self.is_queued = False
            self._worry.set()
        self._take(self._callers[caller], chunk)

    def _tell(self, node: int, news: m.News) -> None:
        if isinstance(news, m.Exited) and news.status == -signal.SIGKILL:
            how = "%ddp_restart --mem SIZE" if self._is_ours else "--mem SIZE, when you next ask for an allocation"
            news = dataclasses.replace(news, advice=f"Slurm limits a node's memory. To ask for more: {how}")
        super()._tell(node, news)

    def _on_signal(self, line: AgentLine, number: int) -> None:
        if number == signal.SIGTERM:
            self._terminated.add(line.host)
            self._worry.set()
        elif line.node == 0:
            self._tell(0, m.Remark(f"Slurm sent {signal.Signals(number).name}, on which a Job saves. {self.summary()}"))

    def _on_closed(self, line: AgentLine) -> None:
        self._worry.set()

    # --- The job

    def _follow(self) -> None:
        try:
            self._start()
        except (NbddpError, OSError) as error:
            self.failure = LaunchError(str(error))
            return
        pause_s = _FIRST_POLL_S
        while not self._closing.wait(_LEAST_PAUSE_S):
            worried = self.silent_nodes() or self._ending or self._agents_are_late()
            wait_s = _SLOWEST_QUEUE_POLL_S if self._is_suspended() else _WORRIED_POLL_S if worried else pause_s
            if self._worry.is_set() or time.monotonic() > self._polled_at + wait_s:
                self._worry.clear()
                closed = [line for line in list(self._lines.values()) if line.closed.is_set()]
                self._poll()
                if self._conclude(closed):
                    return
                pause_s = _RUNNING_POLL_S if self.hosts else min(1.5 * pause_s, _SLOWEST_QUEUE_POLL_S)
            if self.hosts and len(self.lost_nodes) == len(self.hosts):
                self.close()  # the job may outlive its agents
            if not self._warned and (warning := self._time_warning()):
                self._warned = True
                self._tell(0, m.Remark(warning))

    def _agents_are_late(self) -> bool:
        return not self.hosts and not self.is_queued

    def _start(self) -> None:
        os.mkdir(self._folder, 0o700)
        self._switchboard.invitation.write(f"{self._folder}/invitation")
        script = script_for(self._request, self._folder, self._step, self._site)
        if self._step is None:
            own = job.submit(script, _job_options(self._request, self._folder))
            self._state = job.State(own, "PENDING")
            arguments = (own.number, own.cluster, self._folder, str(os.getpid()))
            guard = python_command("nbddp.launch.slurm.guard", "main", *arguments)
            self._helper = subprocess.Popen(
                guard,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self.waiting = self._state.in_queue()
        else:
            self._state = job.State(self._step.job, "RUNNING")
            with open(f"{self._folder}/log", "wb") as log:
                self._helper = subprocess.Popen(
                    ["bash", "-c", script], stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )

    def _poll(self) -> None:
        with self._asking_slurm:
            assert self._state is not None
            state = self._state = job.query(self._state.id) or self._state
            self._polled_at, self._longest_limit_s = time.monotonic(), max(self._longest_limit_s, state.limit_s or 0)
        if not self.hosts:
            if state.is_ended_by_slurm:
                self._ending = self._ending or state.ending()
            self._note_wait(state)
            return
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._folder}/invitation")  # everybody has read the key
        if state.is_over or state.name == "PENDING" or (self._terminated and state.preempted):
            self._ending = self._ending or state.ending()
        elif self._terminated - set(self._taken_nodes()):
            self._ending = self._ending or f"Slurm job {state.id} was sent SIGTERM"

    def _note_wait(self, state: job.State) -> None:
        """The queue and the site's prolog are Slurm's waits, which ``--timeout`` does not count."""
        # Only with PrologFlags=Alloc does Slurm say that a prolog runs.
        is_unprepared = self._site.has_prolog and not os.path.exists(f"{self._folder}/{_PREPARED}")
        if state.name in ("PENDING", "CONFIGURING"):
            self.waiting = state.in_queue()
        elif state.is_in_prolog or (is_unprepared and not self._callers):
            self.waiting = f"Slurm job {state.id} is {state.name}, reason: Prolog (the site prepares {state.nodes})"
        else:
            self.is_queued = False
            self.waiting = f"waiting for the nodes of Slurm job {state.id}, {state.nodes}, to call in"

    def _taken_nodes(self) -> list[str]:
        """With --no-kill, a job goes on without a node that is down."""
        assert self._state is not None
        left = set(hostlist.expand(self._state.nodes))
        return [host for host in self.hosts if host not in left] if left & set(self.hosts) else []

    def _conclude(self, closed: list[AgentLine]) -> bool:
        """Act on the latest state, and on the lines that had closed before it. Returns whether all is over."""
        state = self._state
        assert state is not None and self._helper is not None
        if not self.hosts:
            if state.is_hopeless:
                self.failure = LaunchError(state.refusal())
            elif state.is_over or closed or self._helper.poll() is not None:
                what = state.ending() if state.name not in ("RUNNING", "COMPLETING") else f"Slurm job {state.id} failed"
                self.failure = self.failure or LaunchError(f"{what}, before the ranks had started.{self.last_words()}")
            self._has_verdict = state.name != "PENDING" or state.reason != "None"
            return self.failure is not None
        if not self._ending:
            for host in self._taken_nodes():
                cause = f"{host} is lost: Slurm has taken it out of job {state.id}."
                if self.lost_nodes.get(node := self.hosts.index(host)) != cause:  # it is better than any other
                    self._lose(self._lines[node], cause)
            for line in closed:
                if line.node not in self.lost_nodes:
                    self._lose(line, f"{line.host} is lost: nbddp's process there has ended.{self.last_words()}")
            return False
        # Ranks that are saving need their peers, so one that is gone ends the wait.
        if closed or self.silent_nodes():
            self._running.clear()
            self._tell(0, m.Exited(m.KEEPER, 1, "", f"{self._ending}."))
            self.close()
        return self._closing.is_set()

    def _release(self) -> None:
        if threading.current_thread() is not self._follower:
            self._follower.join(2 * commands.DEADLINE_S)  # it may be submitting just now
        self._switchboard.close()
        if self._helper and self._state:
            if self._is_ours:
                with contextlib.suppress(LaunchError):  # a job whose agents cannot reach us ends by itself
                    job.cancel(self._state.id, _ENDING_S)
                self._helper.kill()
            try:
                self._helper.communicate(timeout=_ENDING_S if self.hosts else _LEAST_PAUSE_S)
            except subprocess.TimeoutExpired:
                self._helper.terminate()  # on which srun cancels its step
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._helper.wait(_ENDING_S)
                kill_tree(self._helper.pid)
                self._helper.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
