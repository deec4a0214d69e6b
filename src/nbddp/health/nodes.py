"""The nodes that Slurm has, and the state of each."""

import re
from dataclasses import dataclass

from nbddp.launch.slurm import commands, gpus

_OUT_OF_SERVICE = re.compile(r"down|drain|fail|maint|inval|unknown|future|reboot|\*")


@dataclass(frozen=True)
class Node:
    """A Slurm node and its state in one partition, from which a check chooses the hosts to test."""

    name: str
    partition: str
    in_default_partition: bool
    state: str
    gpus: int
    reason: str

    @property
    def is_idle(self) -> bool:
        return self.state.startswith("idle") and not self.is_out_of_service

    @property
    def is_out_of_service(self) -> bool:
        return bool(_OUT_OF_SERVICE.search(self.state))

    def describe(self) -> str:
        return f"Slurm has it as {self.state}" + (f" ({self.reason})" if self.reason not in ("", "none") else "")


def listed(cluster: str) -> list[Node]:
    """A node is there once for each of its partitions."""
    return parse(commands.run("sinfo", "--noheader", "--all", "--Node", "--format=%N|%P|%T|%G|%E", cluster=cluster))


def parse(printed: str) -> list[Node]:
    rows = [[field.strip() for field in line.split("|", 4)] for line in printed.splitlines() if line.count("|") >= 4]
    return [
        Node(name, partition.rstrip("*"), partition.endswith("*"), state.lower(), gpus.in_resources(resources), reason)
        for name, partition, state, resources, reason in rows
    ]
