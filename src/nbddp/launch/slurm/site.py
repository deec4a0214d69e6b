"""How the site has set Slurm up, as far as that bears on a start. Where Slurm does not say, the defaults stand."""

import re
from dataclasses import dataclass

from nbddp.errors import LaunchError
from nbddp.launch.slurm import commands, gpus


@dataclass(frozen=True)
class Site:
    cluster: str = ""
    ports: range = range(0)
    """``SrunPortRange``: where there is a firewall, the nodes can reach a login node on these alone."""
    has_prolog: bool = False


def describe(cluster: str = "") -> Site:
    try:
        printed = commands.run("scontrol", "show", "config", cluster=cluster, timeout_s=commands.QUERY_S)
    except LaunchError:
        return Site()
    settings = dict(re.findall(r"^(\S+)\s*= *(.*?)\s*$", printed, re.MULTILINE))
    ends = re.fullmatch(r"([1-9][0-9]*)-([0-9]+)", settings.get("SrunPortRange", ""))
    return Site(
        settings.get("ClusterName", ""),
        range(int(ends[1]), int(ends[2]) + 1) if ends else range(0),
        has_prolog=settings.get("Prolog[0]", settings.get("Prolog", "")) not in ("", "(null)"),
    )


def most_gpus_on_a_node(cluster: str, partition: str | None) -> int:
    """0 if that is not known."""
    where = [f"--partition={partition}"] if partition else []
    try:
        printed = commands.run(
            "sinfo", "--noheader", "--format=%G", *where, cluster=cluster, timeout_s=commands.QUERY_S
        )
    except LaunchError:
        return 0
    return max(map(gpus.in_resources, printed.splitlines()), default=0)
