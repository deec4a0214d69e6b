"""Bringing a cluster up, from the keeper to the first process group."""

import os
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

from nbddp import protocol as p
from nbddp._ipyparallel import controller_is_up
from nbddp.cluster import placement, reports
from nbddp.cluster.options import Options
from nbddp.cluster.ranks import Ranks
from nbddp.cluster.run import Run
from nbddp.errors import LaunchError, Stopped, UsageError
from nbddp.launch import machine
from nbddp.launch import messages as m
from nbddp.wording import name_ranks, sentence

T = TypeVar("T")
_POLL_S = 0.02
_INLINE_BACKEND = "module://matplotlib_inline.backend_inline"


def refuse_too_many(options: Options) -> None:
    most, reason = machine.most_ranks()
    if (options.nprocs or 0) > most:
        raise UsageError(f"--nprocs {options.nprocs}: this machine holds at most {most} ranks ({reason}). Try fewer.")


def keeper_env(options: Options) -> dict[str, str]:
    """The notebook's environment, with what must be in place before torch is imported."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("IPP_")}
    threads = placement.threads_per_rank(options, options.nprocs or placement.CPU_RANKS, machine.usable_cores(), env)
    env |= placement.thread_env(threads)
    env["MPLBACKEND"] = _INLINE_BACKEND  # a rank has no window, and no front end for ipympl
    env["GLOO_SOCKET_IFNAME"] = machine.loopback_interface()
    if options.recovery:
        env["NCCL_SOCKET_IFNAME"] = machine.loopback_interface()
    else:
        env.setdefault("NCCL_SOCKET_IFNAME", machine.loopback_interface())
    return env


class Startup:
    def __init__(self, ranks: Ranks, options: Options, run: Run) -> None:
        self._ranks, self._options, self._run = ranks, options, run
        self._began = time.monotonic()

    def complete(self) -> tuple[m.HostFacts, placement.Placement]:
        ranks, folder = self._ranks, self._ranks.launcher.folder
        self._await("starting the controller", lambda: controller_is_up(folder))
        ranks.connect()
        host = self._await("importing torch", lambda: ranks.take_notice(m.HostFacts))
        plan = placement.place(self._options, host, machine.usable_cores(), os.environ)
        url = self._open_store(self._options.store_url() or f"file://{folder}/store")
        port, recovery = urlsplit(url).port or machine.free_port(), self._options.recovery
        for rank, device in enumerate(plan.devices):
            env = placement.rank_env(plan, rank, port, os.path.basename(folder), recovery)
            if url.startswith("tcp://"):
                env["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # env:// in the user's code then connects, not listens
            size = len(plan.devices)
            ranks.start(p.RankSpec(rank, size, device, plan.backend, url, plan.threads, folder, recovery, env))
        self._await("starting the ranks", lambda: greet(ranks))
        task = ranks.assign(dict.fromkeys(range(len(plan.devices)), p.Join()), check_collectives=False)
        self._await("forming the process group", lambda: all(r.has_finished(task) for r in ranks.all))
        for joined in ranks.all:
            joined.in_group = True
        if plan.notice:
            self._run.notify(plan.notice)
        return host, plan

    def _open_store(self, url: str) -> str:
        ranks = self._ranks
        ranks.launcher.ask(m.OpenStore(url))
        answer = self._await(
            "opening the store", lambda: ranks.take_notice(m.StoreOpened) or ranks.take_notice(m.Refused)
        )
        if isinstance(answer, m.Refused):
            raise LaunchError(f"--init-method {url}: {answer.reason}. Leave --init-method out, and nbddp chooses.")
        return answer.url

    def _await(self, doing: str, result: Callable[[], T | None]) -> T:
        while True:
            self._raise_if_failed()
            if value := result():
                return value
            elapsed_s = time.monotonic() - self._began
            if elapsed_s > self._options.timeout:
                raise LaunchError(
                    f"The cluster was still {doing} after {self._options.timeout:g} s. "
                    f"If this machine is just slow, try --timeout {max(300, 3 * self._options.timeout):g}"
                )
            ready = sum(rank.info is not None for rank in self._ranks.all)
            counted = f", {ready} of {len(self._ranks.all)} ready" if self._ranks.all else ""
            self._run.status = f"Starting the cluster: {doing}{counted} ({elapsed_s:.0f} s)"
            self._ranks.pump(self._run, _POLL_S)

    def _raise_if_failed(self) -> None:
        if self._run.stop_times:
            raise Stopped("Start-up was stopped, and nothing of the cluster is left.")
        if lost := self._ranks.lost:
            who = "The ranks" if lost.name == "keeper" else f"The {lost.name}"
            raise LaunchError(f"{who} failed to start.\n{lost.last_output}")
        for rank in self._ranks.all:
            who = sentence(name_ranks([rank.spec.rank]))
            if rank.exit:
                raise LaunchError(f"{who} failed to start: it {reports.ending(rank.exit)}.\n{rank.exit.last_output}")
        failures = {r.spec.rank: r.finished.failure for r in self._ranks.all if r.finished and r.finished.failure}
        if failures:
            # A rank that crashed is the likelier cause of its peers' errors, and its end is reported a moment later.
            if self._ranks.pump_until(self._run, lambda: len(self._ranks.alive()) < len(self._ranks.all), 0.2):
                self._raise_if_failed()
            raise LaunchError("The process group could not be formed.\n" + reports.tracebacks(failures))


def greet(ranks: Ranks) -> bool:
    """Whether all ranks have answered. A message to an engine that has not connected yet is lost, so ask again."""
    silent = [rank for rank in ranks.all if rank.info is None]
    ranks.send(silent, p.Hello())
    return not silent
