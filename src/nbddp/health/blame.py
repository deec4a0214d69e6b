"""Between findings, which are about devices and links, and the planner, which thinks in hosts. Pure functions."""

from collections.abc import Collection
from dataclasses import replace

from nbddp.health.findings import FAULTS, Fault, Findings, Link, gravity
from nbddp.health.planner import Outcome, Planner


def outcome_of(findings: Findings, tests_links: bool) -> Outcome:
    """Of one job."""
    devices, links = findings.devices.values(), findings.links.values()
    sound = {device.seat.host for device in devices if device.verdict == "ok"}
    faulty = {device.seat.host for device in devices if device.verdict in FAULTS}
    faulty |= {link.ends[0].host for link in links if link.verdict in FAULTS and len(link.hosts) == 1}
    between = [link for link in links if len(link.ends) == len(link.hosts) == 2]
    failed = {link.hosts for link in between if link.verdict in FAULTS}
    worked = {host for link in between if link.hosts not in failed for host in link.hosts} if tests_links else sound
    untested = {device.seat.host for device in devices} - sound - faulty
    return Outcome(frozenset(worked), frozenset(faulty), frozenset(untested), frozenset(failed))


def assign(findings: Findings, planner: Planner) -> dict[str, Fault]:
    """Move the blame for failed links to bad hosts. Returns the faults of those whose devices were never reached."""
    unreached, bad_hosts = {}, planner.bad_hosts()
    for host, witnesses in bad_hosts.items():
        links = [link for link in findings.links.values() if host in link.hosts and _failed_between_hosts(link)]
        worst = max(links, key=lambda link: gravity(link.verdict))
        fault = Fault(worst.verdict, f"it failed with {_some(witnesses)}, which work with others: {worst.evidence}")
        ends = {end for link in links for end in link.ends if end.host == host}
        for seat, device in list(findings.devices.items()):
            if seat in ends or (seat.host == host and any(end.local_rank is None for end in ends)):
                findings.add(device.with_fault(fault))
        if all(seat.host != host for seat in findings.devices):
            unreached[host] = fault
    named = planner.bad_links()
    for key, link in list(findings.links.items()):
        if not _failed_between_hosts(link) or named.get(link.hosts):
            continue
        if link.hosts in named:
            doubt = "; no third host cleared both ends, so one of them may be at fault"
            findings.links[key] = replace(link, evidence=link.evidence + doubt)
        elif link.hosts & bad_hosts.keys() or link.ranks is None:
            del findings.links[key]
    return unreached


def _failed_between_hosts(link: Link) -> bool:
    return link.verdict in FAULTS and len(link.ends) == len(link.hosts) == 2


def _some(hosts: Collection[str]) -> str:
    named = ", ".join(list(hosts)[:3])
    return f"{named} and {len(hosts) - 3} more" if len(hosts) > 3 else named
