"""The nodes that Slurm has, and the state of each."""

import re
from dataclasses import dataclass

from nbddp.launch.slurm import commands

_OUT_OF_SERVICE = re.compile(r"down|drain|fail|maint|inval|unknown|future|reboot|\*")


@dataclass(frozen=True)
class Node:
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


def listed() -> list[Node]:
    """A node is there once for each of its partitions."""
    return parse(commands.run("sinfo", "--noheader", "--all", "--Node", "--format=%N|%P|%T|%G|%E"))


def parse(printed: str) -> list[Node]:
    rows = [[field.strip() for field in line.split("|", 4)] for line in printed.splitlines() if line.count("|") >= 4]
    return [
        Node(name, partition.rstrip("*"), partition.endswith("*"), state.lower(), _gpus(resources), reason)
        for name, partition, state, resources, reason in rows
    ]


def _gpus(resources: str) -> int:
    """From such as ``gpu:a100:4(S:0,1),gpu:t4:2,shard:16``."""
    items = (item.split(":") for item in re.sub(r"\([^)]*\)", "", resources).split(","))
    return sum(int(item[-1]) for item in items if item[0] == "gpu" and item[-1].isdecimal())
