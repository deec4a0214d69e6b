"""Examining the devices of one cluster: each by itself, and then together."""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nbddp.health import counters, requests
from nbddp.health.bench import Bench, sift
from nbddp.health.findings import FAULTS, Device, Fault, Findings, Seat
from nbddp.health.links import LinkExam
from nbddp.health.pace import Like, Pace
from nbddp.health.settings import Settings
from nbddp.health.units import flops
from nbddp.wording import clock, count

_WINDOW_S = 0.25
# A healthy CPU runs at under half its speed for as long as the other thread of its core is busy.
_LEAST_SHARE = {"cpu": 0.3, "cuda": 0.75}


@dataclass(frozen=True)
class Paces:
    """The speeds of devices and links so far, which all the exams of one check share as a yardstick."""

    devices: Pace[Seat] = field(default_factory=Pace)
    links: Pace[tuple[Seat, ...]] = field(default_factory=Pace)


class Exam:
    """Tests the devices of one cluster, and the links between them if asked, and collects the ``Findings``."""

    def __init__(self, settings: Settings, paces: Paces, memory_share: float, gpus_asked: int) -> None:
        """``gpus_asked`` is for each host."""
        self._gpus_asked = gpus_asked
        self._settings, self._paces, self._memory_share = settings, paces, memory_share
        self._sound: dict[int, Device] = {}
        """By rank: those in which nothing has been found so far."""
        self._bench: Bench
        self._passes, self._ends_at = 0, 0.0
        self.findings = Findings()
        """They hold what is known even if the examination is cut short."""

    def describe(self, step: str) -> str:
        """The step in progress, as the user is told."""
        if not self._passes:
            return step
        left = clock(self._ends_at - time.monotonic())
        return f"burn-in, pass {self._passes + 1}, {left} left, {count(self.findings.faults(), 'fault')} so far"

    def conduct(self, bench: Bench) -> None:
        self._bench, self._ends_at = bench, time.monotonic() + self._settings.duration_s
        self._sound = {n: Device(bench.seat(n), rank.device, n) for n, rank in enumerate(bench.ranks)}
        for device in self._sound.values():
            self.findings.add(device)
        self._identify()
        while self._sound and (not self._passes or time.monotonic() < self._ends_at):
            self._make_pass(seed=self._passes)
            self._passes += 1
            passed = f"passed {self._settings.test_kind}" + (f" {self._passes:,} times" if self._passes > 1 else "")
            for device in self._sound.values():
                self.findings.add(replace(device, verdict="ok", evidence=passed + counters.throttling(device.counters)))

    def _make_pass(self, seed: int) -> None:
        compute = requests.Compute.of(seed)
        for number, errors in self._ask("checking forward and backward", compute).items():
            self._update(number, errors=errors)
        fill = requests.FillMemory(self._memory_share / max(self._sharers().values(), default=1))
        for number, tested_bytes in self._ask("testing memory", fill).items():
            self._update(number, memory_tested_bytes=tested_bytes)
        self._judge_speed()
        if self._settings.tests_links:
            self._examine_links(seed)

    def _examine_links(self, seed: int) -> None:
        links, is_whole = LinkExam(self._bench, self._sound, self._condemn, self._settings.job_timeout_s, seed), False
        try:
            links.conduct(self._paces.links)
            is_whole = True
        finally:
            for link in links.standing():
                if is_whole or link.verdict in FAULTS:  # the others' speed may not have been judged
                    self.findings.add(link)

    def _sharers(self) -> dict[Seat, int]:
        """How many ranks each one's device has."""
        places = {device.seat: (device.seat.host, device.device) for device in self._sound.values()}
        counts = Counter(places.values())
        return {seat: counts[place] for seat, place in places.items()}

    def _identify(self) -> None:
        for number, found in self._ask("opening the device", requests.Describe()).items():
            seat = self._sound[number].seat
            for place in range(found.visible_gpus, self._gpus_asked):
                absent = Device(Seat(seat.host, place)).with_fault(self._absence(found))
                self.findings.devices[absent.seat] = absent  # its rank has another's GPU, or the CPU
            if found.visible_gpus <= (seat.local_rank or 0) < self._gpus_asked:
                del self._sound[number]
                continue
            self._update(number, model=found.model, uuid=found.uuid)
            if found.uuid is None:
                why = "" if found.visible_gpus else ", as torch sees no GPU"
                self.findings.note(f"Ranks ran on the CPU{why}. No GPU was tested there.")

    def _absence(self, found: requests.Description) -> Fault:
        if found.has_cpu_build:
            return Fault("untested", "this torch was built without CUDA. Install one that can use the GPUs")
        asked = f"{count(self._gpus_asked, 'GPU')} {'was' if self._gpus_asked == 1 else 'were'} asked for"
        return Fault("device_error", f"{asked}, and torch sees {found.visible_gpus or 'none'}")

    def _judge_speed(self) -> None:
        ranks = {device.seat: number for number, device in self._sound.items()}

        def measure(seats: Collection[Seat], longer: int) -> dict[Seat, float]:
            doing = "timing the forward pass" + (" again" if longer > 1 else "")
            timed = self._ask(doing, requests.TimeForward(_WINDOW_S * longer), [ranks[seat] for seat in seats])
            for number, found in timed.items():
                self._update(number, forward_flop_per_s=found.flop_per_s, counters=found.counters)
                if self._sound[number].uuid and not found.counters:
                    self.findings.note("A GPU's ECC counters could not be read. They need: pip install nvidia-ml-py")
                if damage := counters.damage(found.counters):
                    self._condemn(number, damage)
            return {self._sound[n].seat: found.flop_per_s for n, found in timed.items() if n in self._sound}

        sharers = self._sharers()  # ranks on one GPU take turns, and are as many times slower
        likes = {
            device.seat: Like((device.model, device.kind == "cuda" and sharers[device.seat]), _LEAST_SHARE[device.kind])
            for device in self._sound.values()
        }
        for seat, slowness in self._paces.devices.find_slow(measure(ranks, 1), likes, measure).items():
            throttled = counters.throttling(self._sound[ranks[seat]].counters)
            self._condemn(ranks[seat], Fault("slow", slowness.describe(flops) + throttled))

    def _ask(self, doing: str, request: requests.Request, ranks: Collection[int] | None = None) -> Mapping[int, Any]:
        """The answers of the sound devices that pass."""
        asked = {number: request for number in self._sound if ranks is None or number in ranks}
        window_s = request.window_s if isinstance(request, requests.TimeForward) else 0
        return sift(self._bench.ask(doing, asked, self._settings.job_timeout_s + window_s), self._condemn)

    def _update(self, number: int, **facts: Any) -> None:
        self._sound[number] = replace(self._sound[number], **facts)

    def _condemn(self, number: int, fault: Fault) -> None:
        if device := self._sound.pop(number, None):
            self.findings.add(device.with_fault(fault))
