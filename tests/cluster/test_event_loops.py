"""gloo's event loops give way to other threads while a core is idle, and only then."""

import os
import subprocess
import sys

import pytest

import nbddp
from nbddp.protocol.rank import RankSpec
from nbddp.rank.collectives import event_loops
from support import IS_OLDEST_TORCH

pytestmark = pytest.mark.skipif(sys.platform != "linux" or IS_OLDEST_TORCH, reason="it needs Linux, and named threads")

HELPERS = """
import os, time
from pathlib import Path
from nbddp import _cores
from nbddp.rank.collectives import event_loops
event_loops._EVERY_S = 0

def policies(of_loops=True):
    found = []
    for thread in os.listdir("/proc/self/task"):
        try:
            if (Path(f"/proc/self/task/{thread}/comm").read_text() == "gloo_tcp_loop\\n") == of_loops:
                found.append(os.sched_getscheduler(int(thread)))
        except OSError:
            pass
    return found

def with_idle(cores, expected):
    readings, deadline = [], time.monotonic() + 60
    _cores.read = lambda: readings.append(now := time.monotonic()) or _cores.Reading(now, cores * now)
    while len(readings) < 3:  # the second has then been set against the first, and acted on
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert set(policies()) == {expected}
    one = torch.ones(1)
    dist.all_reduce(one)
    assert one == 2 and set(policies(of_loops=False)) == {os.SCHED_OTHER}
"""


def test_the_loops_of_every_group_follow_the_load_and_no_other_thread_does(pair):
    pair.run(HELPERS)
    pair.run("with_idle(0.1, os.SCHED_BATCH)")
    with pytest.raises(nbddp.RankError):
        pair.run("1 / rank; dist.barrier()")
    pair.run("group = dist.new_group(); with_idle(0.1, os.SCHED_BATCH)")
    assert len(pair.pull("policies()")) >= 2
    pair.run("with_idle(0.005, os.SCHED_OTHER)")


def test_a_policy_that_the_user_chose_stands(pair):
    pair.run(HELPERS)
    pair.run("with_idle(1, os.SCHED_BATCH)")
    pair.run(
        """
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
event_loops.give_way(False)
found = set(policies())
os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
"""
    )
    assert pair.pull("found") == {os.SCHED_BATCH}


def test_the_health_check_times_every_link_under_the_usual_policy(pair):
    pair.run(HELPERS)
    pair.run(
        """
with_idle(1, os.SCHED_BATCH)
from nbddp.health.probes import meeting
await_members, seen = meeting._await_members, []
def look_at_the_end(*args):
    if args[-1] == "finish":
        time.sleep(0.3)  # several ticks
        seen.append(policies().count(os.SCHED_OTHER))
    await_members(*args)
meeting._await_members = look_at_the_end
"""
    )
    nbddp.check(pair)
    pair.run("meeting._await_members = await_members; with_idle(1, os.SCHED_BATCH)")
    assert min(pair.pull("seen")) >= 1


@pytest.mark.parametrize(
    ("device", "ranks", "ranks_here", "is_chosen"),
    [("cpu", 2, 2, True), ("cuda:0", 2, 2, False), ("cpu", 4, 2, False), ("cpu", 1, 1, False)],
)
def test_only_cpu_ranks_that_are_all_on_one_host_choose(monkeypatch, device, ranks, ranks_here, is_chosen):
    choices = []
    monkeypatch.setattr(event_loops, "give_way", choices.append)
    monkeypatch.setattr(event_loops, "_EVERY_S", 0)
    spec = RankSpec(0, ranks, device, "gloo", "", 1, "", True, {"LOCAL_WORLD_SIZE": str(ranks_here)})
    event_loops.EventLoops(spec).tick()
    assert bool(choices) == is_chosen


def test_idle_cores_that_a_process_may_not_use_do_not_count():
    code = """
import os, time
from nbddp import _cores
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
first = _cores.read()
while time.monotonic() < first.at_s + 0.5: pass
assert not _cores.read().had_idle(0.2, since=first)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
