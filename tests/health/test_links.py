"""The verdicts on links, with ranks that answer from a table."""

from types import SimpleNamespace

import pytest

from nbddp.health import requests
from nbddp.health.findings import Device, Fault, LinkSpeed, Seat
from nbddp.health.links import LinkExam
from nbddp.health.pace import Pace

FAST, SLOW = LinkSpeed(1e9, 1e9, 1e-4, 1e-4), LinkSpeed(1e7, 1e7, 1e-4, 1e-4)


def examine(talks, backend="gloo"):
    """One device on each of four hosts. Returns the verdicts that are not ok, by rank or ranks."""

    def answer(request):
        if isinstance(request, requests.Communicate):
            return talks.get(request.meeting.members, requests.Talk(speed=FAST))
        return ("address", 1) if isinstance(request, requests.OpenProbeStore) else {}

    def condemn(rank, fault):
        del sound[rank]
        found[rank] = fault.verdict

    sound, found = {rank: Device(Seat(f"host{rank}", 0), "cpu", rank) for rank in range(4)}, {}
    bench = SimpleNamespace(
        ranks=[SimpleNamespace(backend=backend)],
        ask=lambda _, asked, *__, **___: {rank: answer(request) for rank, request in asked.items()},
    )
    exam = LinkExam(bench, sound, condemn, timeout_s=1, seed=0)
    exam.conduct(Pace())
    return found | {link.ranks: link.verdict for link in exam.standing() if link.verdict != "ok"}


def test_a_slow_link_is_named():
    assert examine({(1, 3): requests.Talk(speed=SLOW)}) == {(1, 3): "slow"}


def test_a_device_whose_every_link_is_slow_is_named_in_their_place():
    assert examine(dict.fromkeys([(0, 2), (1, 2), (2, 3)], requests.Talk(speed=SLOW))) == {2: "slow"}


@pytest.mark.parametrize(("backend", "found"), [("gloo", {}), ("nccl", {(1, 3): "slow"})])
def test_a_busy_cpu_excuses_gloo_only(backend, found):
    assert examine({(1, 3): requests.Talk(speed=SLOW, starved_share=1.1)}, backend) == found


def test_a_failure_that_takes_all_ranks_is_reported_as_that():
    assert examine({(0, 1, 2, 3): requests.Talk(Fault("no_answer", "timed out"))}) == {(0, 1, 2, 3): "no_answer"}
