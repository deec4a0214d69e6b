"""Bringing a cluster up, from its hosts to the first process group."""

import asyncio
import dataclasses
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar
from urllib.parse import urlsplit

from nbddp.errors import LaunchError, NbddpError, NeverScheduled, Stopped
from nbddp.features import Moved
from nbddp.launch import hostlist
from nbddp.launch.options import CPU_RANKS, Options
from nbddp.launch.remote import network
from nbddp.protocol import host as m
from nbddp.protocol import rank as p
from nbddp.supervisor import placement, reports
from nbddp.supervisor.clock import now
from nbddp.supervisor.membership import Assignment, Phase, Ranks
from nbddp.supervisor.runs.run import Run
from nbddp.wording import clock, name_ranks, sentence

T = TypeVar("T")
_POLL_S = 0.02
_GREETING_EVERY_S = 0.1
_QUEUE_POLL_S = 0.25
_ADVISE_AFTER_S = 20.0
_VERDICT_S = 10.0


class Startup:
    """``prepare`` takes no device, so a cluster that this one is to replace can last until ``launch``."""

    def __init__(self, ranks: Ranks, options: Options, run: Run) -> None:
        self._ranks, self._launcher, self._options, self._run = ranks, ranks.launcher, options, run
        self._began = self._greeted_at = self._prepared_at = now()
        self._networks: list[tuple[str, str]] = []
        self._store_url = ""
        self._joining: Assignment | None = None
        self.sites: list[placement.SurveyedHost] = []
        self.plans: tuple[placement.Placement, ...] = ()

    async def await_verdict(self) -> None:
        """Until a scheduler has refused the request or taken it, or has had the time to."""
        deadline = now() + _VERDICT_S
        await self._await("asking Slurm", lambda: self._launcher.is_accepted() or now() > deadline)
        await self._raise_if_failed()

    async def prepare(self, may_open_store: bool = True) -> None:
        ranks, options = self._ranks, self._options
        hosts = await self._await_hosts()
        for node in range(len(hosts)):
            nprocs = options.ranks_asked(node) or CPU_RANKS
            self._launcher.ask(node, m.Begin(nprocs, options.threads, options.recovery))
        machines = await self._from_each("starting", m.Machine)
        ranks.note_folders([machine.folder for machine in machines])
        await self.find_networks()
        await self._from_each("starting the controller", m.Connected)
        facts = await self._from_each("importing torch", m.HostFacts)
        self.sites = list(map(placement.SurveyedHost, hosts, facts, machines))
        self.plans = placement.lay_out(options, self.sites)
        if may_open_store:
            await self._open_store()
        self._prepared_at = now()

    async def launch(self) -> None:
        self._began += now() - self._prepared_at
        if not self._store_url:
            await self._open_store()
        moved = placement.moved_on(self.sites)
        self._start_ranks(moved)
        await self._join_ranks()
        notices = [*(plan.notice for plan in self.plans), placement.notice_of(moved, self._options, self.plans[0])]
        for notice in dict.fromkeys(filter(None, notices)):
            self._run.notify(notice)

    async def _join_ranks(self) -> None:
        ranks = self._ranks
        await self._await("starting the ranks", self._greet)
        joining = self._joining = ranks.assign(self._run, dict.fromkeys(range(len(ranks.all)), p.Join()))
        advice = reports.NCCL_HANG if "nccl" in ranks.all[0].spec.backend else ""
        await self._await("forming the process group", lambda: len(joining.results) == len(ranks.all), advice=advice)
        for joined in ranks.all:
            joined.advance_to(Phase.MEMBER)

    async def _await_hosts(self) -> tuple[str, ...]:
        launcher, queued_at = self._launcher, self._began
        while launcher.is_queued and not launcher.hosts:
            await self._raise_if_failed()
            self._began = now()  # the deadline is for our own work
            self._run.is_queued = True
            self._run.status = (
                f"{sentence(launcher.waiting)}\nWaited {clock(self._began - queued_at)}. {launcher.on_stop}"
            )
            await self._ranks.news(_QUEUE_POLL_S)
        self._run.is_queued = False
        return await self._await(lambda: launcher.waiting, lambda: launcher.hosts)

    async def find_networks(self) -> None:
        """Each host's address and interface."""
        hosts = self._launcher.hosts
        if len(hosts) == 1:
            return
        for node in range(len(hosts)):
            self._launcher.ask(node, m.Listen(self._options.interface))
        beacons = await self._from_each("looking for a network", m.Listening)
        for node in range(len(hosts)):
            self._launcher.ask(node, m.Reach({peer: beacon for peer, beacon in enumerate(beacons) if peer != node}))
        addresses = network.choose(hosts, beacons, await self._from_each("connecting the hosts", m.Reached))
        self._networks = [
            (address, beacon.interfaces[address]) for address, beacon in zip(addresses, beacons, strict=True)
        ]

    @property
    def _address(self) -> str:
        return self._networks[0][0] if self._networks else m.LOOPBACK

    def _start_ranks(self, moved: Moved) -> None:
        machines, plans, networks = [site.machine for site in self.sites], self.plans, self._networks
        address, url = self._address, self._store_url
        recovery = self._options.recovery and placement.can_recover(moved, plans[0])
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
        if now() > self._greeted_at + _GREETING_EVERY_S:
            self._greeted_at = now()
            self._ranks.greet()
        return all(rank.info for rank in self._ranks.all)

    async def _open_store(self) -> None:
        default = f"tcp://{self._address}:0" if self._networks else f"file://{self.sites[0].machine.folder}/store"
        url = (self._options.store_url() or default).replace(f"tcp://{m.LOOPBACK}:", f"tcp://{self._address}:")
        answers = self._ranks.answers
        self._launcher.ask(0, m.OpenStore(url))
        answer = await self._await(
            "opening the store", lambda: answers.get((0, m.StoreOpened)) or answers.get((0, m.Refused))
        )
        if isinstance(answer, m.Refused):
            raise LaunchError(f"--init-method {url}: {answer.reason}. Leave --init-method out, and nbddp chooses.")
        self._store_url = answer.url

    async def _from_each(self, doing: str, kind: type[T]) -> list[T]:
        answers, hosts = self._ranks.answers, self._launcher.hosts

        def late() -> list[str]:
            for node, host in enumerate(hosts):
                if refusal := answers.get((node, m.Refused)):
                    raise LaunchError(refusal.reason, [host])
            return [host for node, host in enumerate(hosts) if (node, kind) not in answers]

        await self._await(doing, lambda: not late(), late)
        return [answers[node, kind] for node in range(len(hosts))]

    async def _await(
        self,
        doing: str | Callable[[], str],
        result: Callable[[], T | None],
        late: Callable[[], list[str]] = list,
        advice: str = "",
    ) -> T:
        """``advice`` is for when this takes long."""
        advice, advise_at = advice and f"\n{advice}", now() + _ADVISE_AFTER_S
        while True:
            await self._raise_if_failed()
            if value := result():
                return value
            elapsed_s, hosts = now() - self._began, late() if self._launcher.is_remote else []
            what = (doing if isinstance(doing, str) else doing()) + (f" on {hostlist.compress(hosts)}" if hosts else "")
            if elapsed_s > self._options.timeout:
                text = (
                    f"The cluster was still {what} after {self._options.timeout:g} s. "
                    f"If that is just slow, try --timeout {max(300, 3 * self._options.timeout):g}"
                )
                raise reports.ours(LaunchError(text + advice + self._launcher.last_words(), hosts))
            ready = sum(rank.info is not None for rank in self._ranks.all)
            counted = f", {ready} of {len(self._ranks.all)} ready" if self._ranks.all else ""
            self._run.status = f"Starting the cluster: {what}{counted} ({elapsed_s:.0f} s)"
            if now() > advise_at:
                self._run.status += advice
            await self._ranks.news(_POLL_S)

    async def _raise_if_failed(self) -> None:
        if self._run.stop_times:
            raise Stopped("Start-up was stopped, and nothing of the cluster is left.")
        if self._launcher.failure:
            raise self._launcher.failure
        for node, cause in self._launcher.lost_nodes.copy().items():
            raise LaunchError(cause, self._blame(node))
        if lost := self._ranks.lost:
            who = "The ranks" if lost.name == m.KEEPER else f"The {lost.name}"
            text = lost.cause or f"{who}{self._on(self._ranks.lost_on)} failed to start.\n{lost.last_output}"
            raise reports.ours(LaunchError(text, [] if lost.cause else self._blame(self._ranks.lost_on)))
        for rank in self._ranks.all:
            if rank.exit:
                who = sentence(name_ranks([rank.spec.rank])) + self._on(rank.spec.node)
                text = f"{who} failed to start: it {rank.exit.ending}.\n{rank.exit.last_output}"
                raise reports.ours(LaunchError(text, self._blame(rank.spec.node)))
        results = self._joining.results if self._joining else {}
        if failures := {number: result.failure for number, result in results.items() if result.failure}:
            # A rank that crashed is the likelier cause of its peers' errors, and its end is reported a moment later.
            if await self._ranks.until(lambda: len(self._ranks.alive()) < len(self._ranks.all), 0.2):
                await self._raise_if_failed()
            raise reports.ours(LaunchError("The process group could not be formed.\n" + reports.tracebacks(failures)))

    def _blame(self, node: int) -> tuple[str, ...]:
        return self._launcher.hosts[node : node + 1]

    def _on(self, node: int) -> str:
        return f" on {self._launcher.hosts[node]}" if self._launcher.is_remote else ""


class StartupForInspection(Startup):
    """A rank that fails to start is a finding. No default group is formed, since one bad device would spoil it."""

    def __init__(self, ranks: Ranks, options: Options, run: Run, queue_timeout_s: float) -> None:
        super().__init__(ranks, options, run)
        self._queue_timeout_s, self._submitted_at = queue_timeout_s, now()

    async def prepare(self, may_open_store: bool = True) -> None:
        await self._unless_slurm_ends_it(super().prepare(may_open_store))

    async def launch(self) -> None:
        await self._unless_slurm_ends_it(super().launch())

    async def _unless_slurm_ends_it(self, step: Awaitable[None]) -> None:
        """The end of the job can show as any failure to start. It is no ``LaunchError``, for which hosts are blamed."""
        try:
            await step
        except LaunchError:
            if ending := await asyncio.to_thread(self._launcher.ending, True):
                raise NbddpError(f"{ending}.") from None
            raise

    async def _raise_if_failed(self) -> None:
        launcher = self._launcher
        if launcher.is_queued and launcher.failure:
            raise NeverScheduled(str(launcher.failure))
        if launcher.is_queued and now() > self._submitted_at + self._queue_timeout_s:
            raise NeverScheduled(f"not scheduled in {self._queue_timeout_s:g} s: {launcher.waiting}")
        await super()._raise_if_failed()

    async def _join_ranks(self) -> None:
        ranks, deadline = self._ranks, now() + self._options.timeout
        while not all(rank.info or rank.exit for rank in ranks.all) and now() < deadline:
            if self._run.stop_times or ranks.lost:
                await self._raise_if_failed()
            self._run.status = f"starting the ranks, {sum(bool(r.info) for r in ranks.all)} of {len(ranks.all)} ready"
            self._greet()
            await ranks.news(_POLL_S)
