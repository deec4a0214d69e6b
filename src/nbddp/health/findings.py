"""What a check finds out about devices and links."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

Verdict = Literal["ok", "wrong_result", "device_error", "slow", "no_answer", "untested"]
FAULTS: tuple[Verdict, ...] = ("wrong_result", "device_error", "no_answer", "slow")
_GRAVEST_FIRST: tuple[Verdict, ...] = (*FAULTS, "ok", "untested")


def gravity(verdict: Verdict) -> int:
    return -_GRAVEST_FIRST.index(verdict)


@dataclass(frozen=True)
class Fault:
    """What went wrong in one test of a device or link: a verdict, and the evidence that the user is shown."""

    verdict: Verdict
    evidence: str


class Seat(NamedTuple):
    """Where a device is. Unlike a rank, it is the same in every job of a check."""

    host: str
    local_rank: int | None = None
    """``None`` stands for the whole host."""

    def __str__(self) -> str:
        return self.host if self.local_rank is None else f"{self.host}:{self.local_rank}"

    def order(self) -> tuple[int, str, int]:
        """A key that sorts node2 before node10."""
        return len(self.host), self.host, -1 if self.local_rank is None else self.local_rank


@dataclass(frozen=True, kw_only=True)
class _Result:
    """The verdict that ``Device`` and ``Link`` both have, and the rule for combining repeated tests."""

    verdict: Verdict = "untested"
    evidence: str = ""

    def with_fault(self, fault: Fault) -> Self:
        return replace(self, verdict=fault.verdict, evidence=fault.evidence)

    def then(self, later: Self) -> Self:
        """What stands after a further test. One failure counts, however often the test passes."""
        if self.verdict in FAULTS and later.verdict == self.verdict:
            return self
        return max(later, self, key=lambda result: gravity(result.verdict))


@dataclass(frozen=True)
class Device(_Result):
    """One device's identity, measurements and verdict, as kept in ``Findings``."""

    seat: Seat
    device: str | None = None
    rank: int | None = None
    """In the job that tested it."""
    model: str | None = None
    uuid: str | None = None
    forward_flop_per_s: float | None = None
    errors: Mapping[str, float] = field(default_factory=dict)
    """By precision: the largest difference from the reference, as a share of the reference's largest value."""
    memory_tested_bytes: int | None = None
    counters: Mapping[str, int] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return str(self.device).partition(":")[0]


@dataclass(frozen=True)
class LinkSpeed:
    """The bandwidth and latency that were measured over a ``Link``."""

    broadcast_bytes_per_s: float
    all_reduce_bytes_per_s: float
    broadcast_latency_s: float
    all_reduce_latency_s: float


@dataclass(frozen=True)
class Link(_Result):
    """The verdict and speed of the connection between devices, as kept in ``Findings``."""

    ends: tuple[Seat, ...]
    """Two, but for a group that failed although no pair in it did."""
    ranks: tuple[int, ...] | None = None
    speed: LinkSpeed | None = None

    @property
    def hosts(self) -> frozenset[str]:
        return frozenset(end.host for end in self.ends)


@dataclass
class Findings:
    """All that a check has learnt about devices and links so far, from which its report is made."""

    devices: dict[Seat, Device] = field(default_factory=dict)
    links: dict[frozenset[Seat], Link] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, result: Device | Link) -> None:
        if isinstance(result, Device):
            self.devices[result.seat] = self.devices.get(result.seat, result).then(result)
        else:
            key = frozenset(result.ends)
            self.links[key] = self.links.get(key, result).then(result)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def absorb(self, other: "Findings") -> None:
        for device in other.devices.values():
            self.add(device)
        for link in other.links.values():
            self.add(link)
        for text in other.notes:
            self.note(text)

    def cut_short(self, why: str, keeps_passes: bool = False) -> None:
        """What has not failed is untested, unless it has made a whole pass and that is to count."""
        for seat, device in list(self.devices.items()):
            if (device.verdict == "ok" and not keeps_passes) or not (device.verdict in FAULTS or device.evidence):
                self.devices[seat] = device.with_fault(Fault("untested", why))

    def faults(self) -> int:
        return sum(result.verdict in FAULTS for table in (self.devices, self.links) for result in list(table.values()))

    def accused_hosts(self) -> set[str]:
        hosts = {seat.host for seat, device in self.devices.items() if device.verdict in FAULTS}
        return hosts.union(*(link.hosts for link in self.links.values() if link.verdict in FAULTS))
