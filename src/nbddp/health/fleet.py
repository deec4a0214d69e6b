"""Which hosts a check covers, and the options of a job on some of them."""

import math
import os
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbddp.errors import UsageError
from nbddp.health import nodes
from nbddp.health.planner import Group
from nbddp.health.settings import Settings
from nbddp.launch import hostlist
from nbddp.launch.choosing import request_as_given
from nbddp.launch.options import SLURM_ONLY, Options
from nbddp.launch.slurm import allocation
from nbddp.wording import count

_ALSO_WITHOUT_SLURM = ("nodes", "gpus_per_node")


@dataclass(frozen=True)
class Fleet:
    """The hosts that a ``Survey`` covers, and the launch options for a job on any group of them."""

    options: Options
    hosts: tuple[str, ...]
    size: int
    """The hosts in one job."""
    spares: tuple[str, ...] = ()
    gpus: Mapping[str, int] = field(default_factory=dict)
    """As Slurm counts them, where the user gave no number."""
    out_of_service: Mapping[str, str] = field(default_factory=dict)
    note: str = ""
    gpus_per_host: int = 0
    """Without Slurm: as many as the user has asked for."""

    def gpus_asked(self, group: Group) -> int:
        """On each of these hosts."""
        return gpus_asked(self.options_for(group), self.gpus_per_host)

    def options_for(self, group: Group) -> Options:
        if self.options.slurm:
            gpus = self.options.gpus_per_node or min(self.gpus.get(host, 0) for host in group) or None
            return self.options.changed(nodes=len(group), nodelist=",".join(group), gpus_per_node=gpus)
        if self.options.hosts:
            slots = dict(self.options.hosts)
            return self.options.changed(hosts=[(host, slots[host]) for host in group])
        return self.options

    def devices_of(self, host: str) -> int | None:
        """How many it should have, where that is known before a job has run there."""
        own = dict(self.options.hosts or ()).get(host)
        asked = len(self.options.gpus or ()) or self.options.gpus_asked()
        return own or self.options.nprocs or asked or self.gpus.get(host) or None

    def busy(self, group: Group) -> dict[str, str]:
        """Those that are likely to have kept a job waiting, and their state."""
        everyone = nodes.listed(request_as_given(self.options).clusters)
        return {node.name: node.describe() for node in everyone if node.name in group and not node.is_idle}


def gpus_asked(options: Options, without_slurm: int = 0) -> int:
    if options.device == "cpu":
        return 0
    return len(options.gpus) if options.gpus else options.gpus_asked() or without_slurm


def fleet_of(given: dict[str, Any], settings: Settings) -> Fleet:
    """``given`` has the arguments of ``Cluster``."""
    given = {name: value for name, value in given.items() if value is not None}
    has_hosts = "hosts" in given or "hostfile" in given
    for_slurm = given.keys() & set(SLURM_ONLY) - set(_ALSO_WITHOUT_SLURM) or given.get("nodes", 1) != 1
    if given.setdefault("slurm", bool(for_slurm) and not has_hosts):
        return _on_slurm(Options(**given), settings)
    choosing = list(_ALSO_WITHOUT_SLURM)
    if has_hosts:
        choosing += ["nodelist", "exclude"]
    choices: dict[str, Any] = {name: given.pop(name, None) for name in choosing}
    chosen = Options(slurm=True, **choices)  # which checks them
    given.setdefault("nprocs", chosen.gpus_asked() or None)
    options = Options(**given)
    hosts = _filtered([name for name, _ in options.hosts or [(socket.gethostname(), None)]], chosen, "--hosts")
    _refuse_too_few(hosts, chosen.nodes)
    return Fleet(options, tuple(hosts), chosen.nodes or len(hosts), gpus_per_host=chosen.gpus_asked())


def _on_slurm(options: Options, settings: Settings) -> Fleet:
    defaults = {
        "job_name": options.job_name or "nbddp-check",
        "time": options.time or math.ceil((settings.duration_s + options.timeout + 3 * settings.job_timeout_s) / 60),
    }
    for_jobs = options.changed(exclude=None, **defaults)
    if job := allocation.enclosing_job():
        hosts = _filtered(allocation.nodes(job), options, f"Slurm job {job}")
        _refuse_too_few(hosts, options.nodes)
        return Fleet(for_jobs, tuple(hosts), options.nodes or len(hosts))
    known, where = _partitions_nodes(options)
    names = _filtered(known, options, where)
    if not options.nodelist and options.device != "cpu":  # a partition may also have nodes with too few GPUs, or none
        names = [name for name in names if known[name].gpus >= max(1, options.gpus_asked())] or names
    _refuse_too_few(names, options.nodes)
    size = options.nodes or (len(names) if options.nodelist else 1)
    wanted = len(names) if options.nodelist else size * settings.parallel_tests
    # Idle nodes share jobs, which then start at once. So do nodes with as many GPUs.
    names.sort(key=lambda name: (known[name].is_out_of_service, not known[name].is_idle, -known[name].gpus))
    chosen, others = names[:wanted], names[wanted:]
    note = ""
    if others:
        note = (
            f"The options asked for {len(chosen)} of the {len(names)} nodes in {where}. For all of them: "
            f"--nodes 2 --nodelist '{hostlist.compress(names)}'"
        )
    return Fleet(
        for_jobs,
        hosts=tuple(name for name in chosen if not known[name].is_out_of_service),
        size=size,
        spares=tuple(name for name in others if known[name].is_idle),
        gpus={} if options.gpus_asked() or options.device == "cpu" else {name: known[name].gpus for name in names},
        out_of_service={name: known[name].describe() for name in chosen if known[name].is_out_of_service},
        note=note,
    )


def _partitions_nodes(options: Options) -> tuple[dict[str, nodes.Node], str]:
    everyone = nodes.listed(request_as_given(options).clusters)
    partition = options.partition or os.environ.get("SBATCH_PARTITION")
    if partition:
        found = [node for node in everyone if node.partition in partition.split(",")]
    else:
        found = [node for node in everyone if node.in_default_partition or options.nodelist]
    if not found:
        have = ", ".join(sorted({node.partition for node in everyone}))
        fact = f"--partition {partition}: Slurm has no nodes there" if partition else "Slurm has no default partition"
        raise UsageError(f"{fact}. Give --partition one of: {have}")
    return {node.name: node for node in found}, f"partition {partition}" if partition else "Slurm"


def _filtered(names: Collection[str], options: Options, where: str) -> list[str]:
    listed = list(dict.fromkeys(hostlist.expand(options.nodelist))) if options.nodelist else list(names)
    excluded = set(hostlist.expand(options.exclude or ""))
    if unknown := [name for name in listed if name not in names and name not in excluded]:
        raise UsageError(f"--nodelist: {where} has no {hostlist.compress(unknown)}. It has {hostlist.compress(names)}")
    if not (left := [name for name in listed if name not in excluded]):
        raise UsageError(f"--exclude {options.exclude} leaves no host to test.")
    return left


def _refuse_too_few(names: Collection[str], size: int | None) -> None:
    if (size or 0) > len(names):
        raise UsageError(
            f"--nodes {size}: there {'is' if len(names) == 1 else 'are'} only {count(len(names), 'host')} to choose "
            f"from ({hostlist.compress(names)}). Try --nodes {len(names)}"
        )
