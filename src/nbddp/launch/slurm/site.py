"""How the site has set Slurm up, as far as that bears on a start. Where Slurm does not say, the defaults stand."""

import re
from dataclasses import dataclass

from nbddp.errors import LaunchError
from nbddp.launch.slurm import commands


@dataclass(frozen=True)
class Site:
    """What a Slurm cluster's configuration means for our job."""

    cluster: str = ""
    ports: range = range(0)
    """``SrunPortRange``: where there is a firewall, the nodes can reach a login node on these alone."""
    has_prolog: bool = False


def describe(cluster: str = "") -> Site:
    settings = dict(re.findall(r"^(\S+) *= *(.*?) *$", _show(cluster, "config"), re.MULTILINE))
    ends = re.fullmatch(r"([1-9][0-9]*)-([0-9]+)", settings.get("SrunPortRange", ""))
    return Site(
        settings.get("ClusterName", ""),
        range(int(ends[1]), int(ends[2]) + 1) if ends else range(0),
        has_prolog=settings.get("Prolog[0]", settings.get("Prolog", "")) not in ("", "(null)"),
    )


def cpus_per_gpu(cluster: str, partitions: str) -> list[int]:
    """What a job that names no CPUs gets in each of these partitions, or in the default one. 0 where nothing is set."""
    everywhere, found = _cpus_per_gpu(_show(cluster, "config")), []
    for record in re.split(r"(?m)^(?=PartitionName=)", _show(cluster, "partition"))[1:]:
        name = record.split()[0].removeprefix("PartitionName=")
        if name in partitions.split(",") if partitions else "Default=YES" in record.split():
            found.append(_cpus_per_gpu(record) or everywhere)
    return found or [everywhere]


def _cpus_per_gpu(text: str) -> int:
    found = re.search(r"\bDefCpuPerGPU\s*=\s*([0-9]+)", text)
    return int(found[1]) if found else 0


def _show(cluster: str, what: str) -> str:
    try:
        return commands.run("scontrol", "show", what, "--all", cluster=cluster, timeout_s=commands.QUERY_S)
    except LaunchError:
        return ""
