"""Examining how sound devices communicate: each with itself, then in pairs, and then all together."""

import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbddp.health import pairing, reference, requests
from nbddp.health.bench import Bench, sift
from nbddp.health.findings import FAULTS, Device, Fault, Link, Seat, gravity
from nbddp.health.pace import Like, Pace
from nbddp.health.units import bandwidth
from nbddp.wording import name_ranks

Ends = tuple[Seat, ...]
PAIR_TIMEOUT_S = 30.0
_WINDOW_S = 0.2
_LEAST_SHARE = {"gloo": 0.15, "nccl": 0.6}  # gloo's speed is mostly that of the CPUs' schedulers
_LATE_S = 5.0
_MOST_STARVED_SHARE = 0.6


class LinkExam:
    """The part of an ``Exam`` that tests communication between the devices that have passed alone."""

    def __init__(
        self,
        bench: Bench,
        sound: Mapping[int, Device],
        condemn: Callable[[int, Fault], None],
        timeout_s: float,
        seed: int,
    ) -> None:
        """``condemn`` takes a rank out of ``sound``."""
        self._bench, self._sound, self._condemn, self._timeout_s, self._seed = bench, sound, condemn, timeout_s, seed
        self._ranks = {device.seat: number for number, device in sound.items()}
        self._backend = bench.ranks[0].backend
        self._stores: dict[int, requests.Address] = {}
        self._links: dict[Ends, Link] = {}
        self._starved: set[Ends] = set()
        """Links that were held back by a busy CPU when they were last timed."""

    def conduct(self, pace: Pace[Ends]) -> None:
        self._stores = self._ask("opening a store", dict.fromkeys(self._sound, requests.OpenProbeStore()))
        # With no peer to suspect, this tells a fault in one rank's collectives from one in a link.
        for (seat,), alone in self._meet("checking DDP on each device", [(seat,) for seat in self._ranks]).items():
            if alone.verdict in FAULTS:
                self._condemn(self._ranks[seat], Fault(alone.verdict, alone.evidence))
        pairs = self._reachable(pairing.links_among(device.seat for device in self._sound.values()))
        self._judge_speed(self._test_pairs("checking links", pairs, _WINDOW_S, check=True), pace)
        self._blame_common_ends()
        everyone = tuple(device.seat for device in self._sound.values())
        if len(everyone) > 2 and all(link.verdict == "ok" for link in self.standing()):
            group = self._meet("checking DDP on all devices", [everyone]).get(everyone)
            if group and group.verdict in FAULTS:
                self._links[everyone] = replace(group, evidence=f"all together, but in no pair: {group.evidence}")

    def standing(self) -> list[Link]:
        """A link to a bad device says nothing of the link."""
        return [link for ends, link in self._links.items() if self._are_sound(ends)]

    def _are_sound(self, ends: Ends) -> bool:
        return all(self._ranks[end] in self._sound for end in ends)

    def _reachable(self, pairs: Sequence[tuple[Seat, Seat]]) -> list[Ends]:
        """The pairs whose second end can connect to the first. The others are failed links."""
        leaders: dict[int, list[requests.Address]] = {}
        for first, second in pairs:
            if first.host != second.host:
                leaders.setdefault(self._ranks[second], []).append(self._stores[self._ranks[first]])
        refusals = self._ask("connecting hosts", {n: requests.Knock(tuple(own)) for n, own in leaders.items()})
        for first, second in pairs:
            host, port = address = self._stores[self._ranks[first]]
            if why := refusals.get(self._ranks[second], {}).get(address):
                fault = Fault("no_answer", f"{second.host} cannot connect to {first.host} at {host} port {port}: {why}")
                self._links[first, second] = self._link((first, second)).with_fault(fault)
        return [pair for pair in pairs if pair not in self._links]

    def _test_pairs(self, doing: str, pairs: Iterable[Ends], window_s: float, check: bool) -> dict[Ends, float]:
        """Returns the bandwidth of those that pass."""
        speeds = {}
        for place, simultaneous in enumerate(rounds := pairing.in_rounds(pairs), 1):
            for ends, link in self._meet(
                f"{doing}, set {place} of {len(rounds)}", simultaneous, window_s, check
            ).items():
                self._links[ends] = link
                if link.verdict == "ok" and link.speed:
                    speeds[ends] = link.speed.all_reduce_bytes_per_s
        return speeds

    def _judge_speed(self, speeds: Mapping[Ends, float], pace: Pace[Ends]) -> None:
        def measure(pairs: Collection[Ends], longer: int) -> dict[Ends, float]:
            timed = self._test_pairs("timing links again", pairs, _WINDOW_S * longer, check=False)
            return {ends: speed for ends, speed in timed.items() if ends not in self._starved}

        speeds = {ends: speed for ends, speed in speeds.items() if self._are_sound(ends)}
        for ends, slowness in pace.find_slow(speeds, {ends: self._like(ends) for ends in speeds}, measure).items():
            fault = Fault("slow", f"all_reduce ran {slowness.describe(bandwidth)}")
            self._links[ends] = self._links[ends].with_fault(fault)

    def _like(self, ends: Ends) -> Like:
        devices = [self._sound[self._ranks[end]] for end in ends]
        # A host's GPUs are not all wired alike, so there a link's like is the same link of another host.
        places = tuple(end.local_rank for end in ends) if devices[0].kind == "cuda" else ()
        name = self._backend, ends[0].host == ends[1].host, frozenset(device.model for device in devices), places
        return Like(name, _LEAST_SHARE["nccl" if "nccl" in self._backend else "gloo"])

    def _blame_common_ends(self) -> None:
        for seat, links in pairing.common_ends(self.standing()).items():
            worst = max(links, key=lambda link: gravity(link.verdict))
            partners = ", ".join(str(end) for link in links for end in link.ends if end != seat)
            evidence = f"it failed with {partners}, which work with others: {worst.evidence}"
            self._condemn(self._ranks[seat], Fault(worst.verdict, evidence))

    def _meet(
        self, doing: str, groups: Iterable[Ends], window_s: float | None = None, check: bool = True
    ) -> dict[Ends, Link]:
        """Test these groups at the same time. One in which a device fails by itself is left out of the result."""
        asked: dict[int, requests.Request] = {}
        groups = list(filter(self._are_sound, groups))
        largest = max(map(len, groups), default=0)
        timeout_s = self._timeout_s if largest > 2 else min(self._timeout_s, PAIR_TIMEOUT_S)
        for ends in groups:
            members = tuple(self._ranks[end] for end in ends)
            name = f"nbddp-check-{secrets.token_hex(6)}"
            meeting = requests.Meeting(name, members, self._backend, self._stores[members[0]], timeout_s)
            training = reference.training(self._seed, len(members)) if check else None
            asked |= dict.fromkeys(members, requests.Communicate(meeting, training, window_s))
        # A sound rank gives up on its peers by itself. One that is still silent after that is the one that hangs.
        answers = self._bench.ask(doing, asked, 2 * timeout_s + _LATE_S, together=largest > 1)
        talks = sift(answers, self._condemn)
        return {ends: self._judge(ends, talks) for ends in groups if self._are_sound(ends)}

    def _judge(self, ends: Ends, talks: Mapping[int, requests.Talk]) -> Link:
        link = self._link(ends)
        faults = {number: fault for number in link.ranks or () if (fault := talks[number].fault)}
        self._starved.discard(ends)
        if self._backend == "gloo" and sum(talks[n].starved_share for n in link.ranks or ()) > _MOST_STARVED_SHARE:
            self._starved.add(ends)
        if not faults:
            evidence = "passed broadcast, all_reduce, all_gather and DDP"
            return replace(link, verdict="ok", evidence=evidence, speed=talks[self._ranks[ends[0]]].speed)
        worst = max(faults.values(), key=lambda fault: gravity(fault.verdict))
        where = name_ranks(number for number, fault in faults.items() if fault == worst)
        return link.with_fault(Fault(worst.verdict, worst.evidence + (f" (on {where})" if len(ends) > 1 else "")))

    def _link(self, ends: Ends) -> Link:
        return Link(ends, tuple(self._ranks[end] for end in ends))

    def _ask(self, doing: str, asked: Mapping[int, requests.Request]) -> dict[int, Any]:
        return sift(self._bench.ask(doing, asked, self._timeout_s), self._condemn)
