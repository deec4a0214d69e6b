"""A check of hosts that have no ranks yet: rounds of jobs, as the planner asks for them."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from concurrent import futures

from nbddp.client.run import FollowedRun
from nbddp.errors import GpusMissing, LaunchError, NbddpError, NeverScheduled, Stopped, UnreachableError, UsageError
from nbddp.health import blame
from nbddp.health.exam import Exam, Paces
from nbddp.health.findings import Device, Fault, Findings, Link, Seat
from nbddp.health.fleet import Fleet
from nbddp.health.job import CheckJob
from nbddp.health.planner import Group, Outcome, Planner
from nbddp.health.settings import MOST_PARALLEL_TESTS, Settings
from nbddp.launch.hostlist import compress
from nbddp.wording import count

_MEMORY_SHARE = 0.9
_POLL_S = 0.1


class Survey:
    """Checks a ``Fleet`` by running the jobs that the ``Planner`` asks for, and merges their ``Findings``."""

    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self._fleet, self._settings, self._paces = fleet, settings, Paces()
        self._planner = Planner(fleet.hosts, fleet.size, fleet.spares, all_pairs=settings.tests_links)
        self.findings = Findings(notes=[fleet.note] if fleet.note else [])
        self._unreached = {host: Fault("untested", why) for host, why in fleet.out_of_service.items()}
        """Why no rank ran on a host, the last time that none did."""
        self._crowds: dict[Group, str] = {}
        """Larger jobs that failed to start for no known reason."""
        self._examined: list[Group] = []
        self._rounds = 0

    def conduct(self, run: FollowedRun) -> None:
        self._follow_planner(run)
        self._perform(run, self._overtaken_groups())
        self._follow_planner(run)
        self._unreached |= blame.assign(self.findings, self._planner)
        self._report_crowds()
        self._report_unreached()

    def _follow_planner(self, run: FollowedRun) -> None:
        while groups := self._planner.next_round():
            self._perform(run, groups)

    def _overtaken_groups(self) -> list[Group]:
        """Jobs that must run again, since a later one has shown that something in them may be slow."""
        suspects = [{seat.host} for seat in self._paces.devices.overtaken()]
        suspects += [{end.host for end in ends} for ends in self._paces.links.overtaken()]
        groups: list[Group] = []
        for group in self._examined:
            if any(hosts <= set(group) for hosts in suspects) and all(set(group).isdisjoint(other) for other in groups):
                groups.append(group)
        return groups

    def _perform(self, run: FollowedRun, groups: list[Group]) -> None:
        if not groups:
            return
        self._rounds += 1
        jobs = {group: self._job_for(group) for group in groups}
        # Smaller jobs may take up as many hosts as the user's own would.
        width = max(1, self._settings.parallel_tests * self._fleet.size // max(map(len, groups)))
        with futures.ThreadPoolExecutor(min(width, MOST_PARALLEL_TESTS), "nbddp-check") as pool:
            running = {group: pool.submit(job.run) for group, job in jobs.items()}
            while futures.wait(running.values(), _POLL_S).not_done:
                left = [job for group, job in jobs.items() if not running[group].done()]
                run.note = "Ending every job..." if run.stop_times else self._status(jobs, left)
                for job in left if run.stop_times else ():
                    job.stop()
        if run.stop_times:
            for job in jobs.values():
                self.findings.absorb(job.exam.findings)
            reached = {seat.host for seat in self.findings.devices}
            for host in set(self._fleet.hosts) - reached:
                self._unreached.setdefault(host, Fault("untested", ""))
            self._report_unreached()
            raise Stopped
        for group, job in jobs.items():
            self._planner.record(group, self._take_in(group, job.exam.findings, running[group].exception()))

    def _job_for(self, group: Group) -> CheckJob:
        exam = Exam(self._settings, self._paces, _MEMORY_SHARE, self._fleet.gpus_asked(group))
        return CheckJob(self._fleet.options_for(group), exam, self._settings.job_timeout_s)

    def _status(self, jobs: dict[Group, CheckJob], left: list[CheckJob]) -> str:
        lead = "Checking" if self._rounds == 1 else f"Round {self._rounds}, checking"
        if len(jobs) == 1:
            return "".join(f"{lead} {compress(group)}: {job.status or 'starting'}" for group, job in jobs.items())
        faults = self.findings.faults() + sum(job.exam.findings.faults() for job in jobs.values())
        queued = sum(job.is_queued for job in left)
        progress = f"{len(jobs) - len(left)} of {len(jobs)} jobs done" + (f", {queued} waiting" if queued else "")
        return f"{lead} {count(sum(map(len, jobs)), 'host')}: {progress}, {count(faults, 'failure')} so far"

    def _take_in(self, group: Group, found: Findings, error: BaseException | None) -> Outcome:
        if isinstance(error, LaunchError):
            return self._failed_start(group, error)
        if error and (isinstance(error, UsageError) or not isinstance(error, NbddpError)):
            raise error
        if not error:
            self._examined.append(group)
        else:
            found.cut_short(why := _one_line(error))
            found.note(f"The job on {compress(group)} was cut short: {why}")
            self._unreached |= dict.fromkeys(() if found.devices else group, Fault("untested", why))
        self.findings.absorb(found)
        outcome = blame.outcome_of(found, self._settings.tests_links)
        return Outcome(outcome.worked, outcome.faulty, frozenset(group)) if error else outcome

    def _failed_start(self, group: Group, error: LaunchError) -> Outcome:
        why = _one_line(error)
        if isinstance(error, NeverScheduled):
            busy = {}
            with contextlib.suppress(LaunchError):
                busy = self._fleet.busy(group)
            # The others get a job without them.
            reasons = {host: f"{why}. {state}" for host, state in busy.items()} or dict.fromkeys(group, why)
            self._unreached |= {host: Fault("untested", reason) for host, reason in reasons.items()}
            return Outcome(unavailable=frozenset(reasons))
        if isinstance(error, GpusMissing):
            return self._missing_gpus(error.hosts or list(group), error.places, why)
        pairs: list[Group] = list(error.links) if isinstance(error, UnreachableError) else []
        if not pairs and (guilty := set(error.hosts) & set(group) or set(group if len(group) == 1 else ())):
            self._unreached |= dict.fromkeys(guilty, Fault("no_answer", why))
            return Outcome(faulty=frozenset(guilty))
        for host in group:
            self._unreached.setdefault(host, Fault("untested", why))
        if not pairs and len(group) > 2:
            self._crowds[group] = why
            return Outcome()
        for pair in pairs or [group]:
            own = [line for line in str(error).splitlines() if set(pair) <= set(line.split())] if pairs else [why]
            evidence = own[0].rstrip(".") if own else "they cannot connect to each other"
            self.findings.add(Link(tuple(map(Seat, pair)), verdict="no_answer", evidence=evidence))
        return Outcome(failed_pairs=frozenset(map(frozenset, pairs or [group])))

    def _missing_gpus(self, hosts: list[str], places: Collection[int], why: str) -> Outcome:
        """No rank has started. With no ``places``, these hosts have no GPU at all."""
        for host in hosts:
            every: Sequence[int | None] = range(self._fleet.devices_of(host) or 0) or [None]
            for place in {*every, *places} - ({None} if places else set()):
                is_missing = not places or place in places
                fault = Fault("device_error", why) if is_missing else Fault("untested", "another GPU is missing")
                self.findings.add(Device(Seat(host, place)).with_fault(fault))
        return Outcome(faulty=frozenset(hosts))

    def _report_crowds(self) -> None:
        accused = self.findings.accused_hosts() | {h for h, f in self._unreached.items() if f.verdict != "untested"}
        for group, why in self._crowds.items():
            if accused.isdisjoint(group):
                evidence = f"all together, but in no pair: {why}"
                self.findings.add(Link(tuple(map(Seat, group)), verdict="no_answer", evidence=evidence))

    def _report_unreached(self) -> None:
        findings = self.findings
        nothing_ran = not findings.devices  # then the fault is far likelier in the options than in every host
        if nothing_ran:
            findings.links.clear()
        reached = {seat.host for seat in findings.devices}
        for host in reached | self._unreached.keys():
            fault = self._unreached.get(host, Fault("untested", ""))
            if host in reached and fault.verdict == "untested":
                fault = Fault("untested", "its job had a node with fewer GPUs, and asked for no more than those")
            fault = Fault("untested", fault.evidence) if nothing_ran else fault
            devices = self._fleet.devices_of(host)
            places: Iterable[int | None] = range(devices or 0) if devices or host in reached else [None]
            for seat in {Seat(host, place) for place in places} | {s for s in findings.devices if s.host == host}:
                if fault.verdict != "untested" or seat not in findings.devices:
                    findings.add(findings.devices.get(seat, Device(seat)).with_fault(fault))


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
