"""Bringing a cluster up, from its hosts to the first process group."""

import dataclasses
import os
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

from nbddp.errors import LaunchError, Stopped
from nbddp.features import Moved
from nbddp.launch import hostlist
from nbddp.launch.options import CPU_RANKS, Options
from nbddp.launch.remote import network
from nbddp.protocol import host as m
from nbddp.protocol import rank as p
from nbddp.supervisor import placement, reports
from nbddp.supervisor.membership import Ranks
from nbddp.supervisor.runs.run import Run
from nbddp.wording import clock, name_ranks, sentence

T = TypeVar("T")
_POLL_S = 0.02
_GREETING_EVERY_S = 0.1
_QUEUE_POLL_S = 0.25
_ADVISE_AFTER_S = 20.0


class Startup:
    def __init__(self, ranks: Ranks, options: Options, run: Run) -> None:
        self._ranks, self._launcher, self._options, self._run = ranks, ranks.launcher, options, run
        self._began = self._greeted_at = time.monotonic()

    def complete(self) -> tuple[list[placement.Site], tuple[placement.Placement, ...]]:
        ranks, options = self._ranks, self._options
        hosts = self._await_hosts()
        for node in range(len(hosts)):
            nprocs = options.ranks_asked(node) or CPU_RANKS
            self._launcher.ask(node, m.Begin(nprocs, options.threads, options.recovery))
        machines = self._from_each("starting", m.Machine)
        ranks.note_folders([machine.folder for machine in machines])
        networks = self._find_networks() if len(hosts) > 1 else []
        self._from_each("starting the controller", m.Connected)
        facts = self._from_each("importing torch", m.HostFacts)
        sites = list(map(placement.Site, hosts, facts, machines))
        plans = placement.lay_out(options, sites)
        moved = placement.moved_on(sites)
        self._start_ranks(machines, plans, networks, moved)
        self._join_ranks()
        notices = [*(plan.notice for plan in plans), placement.notice_of(moved, options, plans[0])]
        for notice in dict.fromkeys(filter(None, notices)):
            self._run.notify(notice)
        return sites, plans

    def _join_ranks(self) -> None:
        ranks = self._ranks
        self._await("starting the ranks", self._greet)
        task = ranks.assign(dict.fromkeys(range(len(ranks.all)), p.Join()))
        advice = reports.NCCL_HANG if "nccl" in ranks.all[0].spec.backend else ""
        self._await("forming the process group", lambda: all(r.has_finished(task) for r in ranks.all), advice=advice)
        for joined in ranks.all:
            joined.in_group = True

    def _await_hosts(self) -> tuple[str, ...]:
        launcher, queued_at = self._launcher, self._began
        while launcher.is_queued and not launcher.hosts:
            self._raise_if_failed()
            self._began = time.monotonic()  # the deadline is for our own work
            self._run.status = (
                f"{sentence(launcher.waiting)}\nWaited {clock(self._began - queued_at)}. {launcher.on_stop}"
            )
            self._ranks.pump(self._run, _QUEUE_POLL_S)
        return self._await(lambda: launcher.waiting, lambda: launcher.hosts)

    def _find_networks(self) -> list[tuple[str, str]]:
        """Each host's address and interface."""
        hosts = self._launcher.hosts
        for node in range(len(hosts)):
            self._launcher.ask(node, m.Listen(self._options.interface))
        beacons = self._from_each("looking for a network", m.Listening)
        for node in range(len(hosts)):
            self._launcher.ask(node, m.Reach({peer: beacon for peer, beacon in enumerate(beacons) if peer != node}))
        addresses = network.choose(hosts, beacons, self._from_each("connecting the hosts", m.Reached))
        return [(address, beacon.interfaces[address]) for address, beacon in zip(addresses, beacons, strict=True)]

    def _start_ranks(
        self,
        machines: list[m.Machine],
        plans: tuple[placement.Placement, ...],
        networks: list[tuple[str, str]],
        moved: Moved,
    ) -> None:
        address = networks[0][0] if networks else m.LOOPBACK
        recovery = self._options.recovery and placement.can_recover(moved, plans[0])
        default = f"tcp://{address}:0" if networks else f"file://{machines[0].folder}/store"
        url = self._open_store(
            (self._options.store_url() or default).replace(f"tcp://{m.LOOPBACK}:", f"tcp://{address}:")
        )
        master, run_id = (address, urlsplit(url).port or machines[0].free_port), os.path.basename(machines[0].folder)
        size = sum(len(plan.devices) for plan in plans)
        for node, (own, plan) in enumerate(zip(machines, plans, strict=True)):
            for local_rank, device in enumerate(plan.devices):
                env = placement.rank_env(plans, node, local_rank, master, run_id, recovery)
                if networks:
                    env |= placement.interface_env(networks[node][1], own, self._options.interface is not None)
                if url.startswith("tcp://"):
                    env["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # env:// in the user's code then connects, not listens
                spec = p.RankSpec(
                    int(env["RANK"]), size, device, plan.backend, url, plan.threads, own.folder, recovery, env
                )
                self._ranks.start(
                    dataclasses.replace(spec, without=moved, node=node, is_remote=self._launcher.is_remote)
                )

    def _greet(self) -> bool:
        # Each answer wakes us. Greeting the others anew each time would snowball.
        if time.monotonic() > self._greeted_at + _GREETING_EVERY_S:
            self._greeted_at = time.monotonic()
            greet(self._ranks)
        return all(rank.info for rank in self._ranks.all)

    def _open_store(self, url: str) -> str:
        answers = self._ranks.answers
        self._launcher.ask(0, m.OpenStore(url))
        answer = self._await(
            "opening the store", lambda: answers.get((0, m.StoreOpened)) or answers.get((0, m.Refused))
        )
        if isinstance(answer, m.Refused):
            raise LaunchError(f"--init-method {url}: {answer.reason}. Leave --init-method out, and nbddp chooses.")
        return str(answer.url)

    def _from_each(self, doing: str, kind: type[T]) -> list[T]:
        answers, hosts = self._ranks.answers, self._launcher.hosts

        def late() -> list[str]:
            for node, host in enumerate(hosts):
                if refusal := answers.get((node, m.Refused)):
                    raise LaunchError(refusal.reason, [host])
            return [host for node, host in enumerate(hosts) if (node, kind) not in answers]

        self._await(doing, lambda: not late(), late)
        return [answers[node, kind] for node in range(len(hosts))]

    def _await(
        self,
        doing: str | Callable[[], str],
        result: Callable[[], T | None],
        late: Callable[[], list[str]] = list,
        advice: str = "",
    ) -> T:
        """``advice`` is for when this takes long."""
        advice, advise_at = advice and f"\n{advice}", time.monotonic() + _ADVISE_AFTER_S
        while True:
            self._raise_if_failed()
            if value := result():
                return value
            elapsed_s, hosts = time.monotonic() - self._began, late() if self._launcher.is_remote else []
            what = (doing if isinstance(doing, str) else doing()) + (f" on {hostlist.compress(hosts)}" if hosts else "")
            if elapsed_s > self._options.timeout:
                raise LaunchError(
                    f"The cluster was still {what} after {self._options.timeout:g} s. "
                    f"If that is just slow, try --timeout {max(300, 3 * self._options.timeout):g}"
                    + advice
                    + self._launcher.last_words(),
                    hosts,
                )
            ready = sum(rank.info is not None for rank in self._ranks.all)
            counted = f", {ready} of {len(self._ranks.all)} ready" if self._ranks.all else ""
            self._run.status = f"Starting the cluster: {what}{counted} ({elapsed_s:.0f} s)"
            if time.monotonic() > advise_at:
                self._run.status += advice
            self._ranks.pump(self._run, _POLL_S)

    def _raise_if_failed(self) -> None:
        if self._run.stop_times:
            raise Stopped("Start-up was stopped, and nothing of the cluster is left.")
        if self._launcher.failure:
            raise self._launcher.failure
        for node, cause in self._launcher.lost_nodes.copy().items():
            raise LaunchError(cause, self._blame(node))
        if lost := self._ranks.lost:
            who = "The ranks" if lost.name == m.KEEPER else f"The {lost.name}"
            text = lost.cause or f"{who}{self._on(self._ranks.lost_on)} failed to start.\n{lost.last_output}"
            raise LaunchError(text, [] if lost.cause else self._blame(self._ranks.lost_on))
        for rank in self._ranks.all:
            if rank.exit:
                who = sentence(name_ranks([rank.spec.rank])) + self._on(rank.spec.node)
                text = f"{who} failed to start: it {reports.ending(rank.exit)}.\n{rank.exit.last_output}"
                raise LaunchError(text, self._blame(rank.spec.node))
        failures = {r.spec.rank: r.finished.failure for r in self._ranks.all if r.finished and r.finished.failure}
        if failures:
            # A rank that crashed is the likelier cause of its peers' errors, and its end is reported a moment later.
            if self._ranks.pump_until(self._run, lambda: len(self._ranks.alive()) < len(self._ranks.all), 0.2):
                self._raise_if_failed()
            raise LaunchError("The process group could not be formed.\n" + reports.tracebacks(failures))

    def _blame(self, node: int) -> tuple[str, ...]:
        return self._launcher.hosts[node : node + 1]

    def _on(self, node: int) -> str:
        return f" on {self._launcher.hosts[node]}" if self._launcher.is_remote else ""


def greet(ranks: Ranks) -> bool:
    """Whether all ranks have answered. A message to an engine that has not connected yet is lost, so ask again."""
    silent = [rank for rank in ranks.all if rank.info is None]
    ranks.send(silent, p.Hello())
    return not silent
