import itertools
import random
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbddp.health import pairing
from nbddp.health.findings import Seat
from nbddp.health.planner import Outcome, Planner


def names(number):
    return [f"gpu-{index}" for index in range(number)]


@dataclass
class Site:
    """A job with a bad node or a cut link in it fails, and says nothing of why."""

    bad: frozenset = frozenset()
    cut: frozenset = frozenset()
    busy: frozenset = frozenset()
    rounds: int = 0
    jobs: int = 0

    def survey(self, hosts, size, **options):
        planner, self.met = Planner(hosts, size, **options), set()
        while groups := planner.next_round():
            members = list(itertools.chain(*groups))
            assert len(members) == len(set(members)), "a node was in two jobs at once"
            self.rounds, self.jobs = self.rounds + 1, self.jobs + len(groups)
            assert self.rounds < 50
            for group in groups:
                self.met.add(frozenset(group))
                planner.record(group, self.outcome(frozenset(group)))
        return planner

    def outcome(self, group):
        if group & self.busy:
            return Outcome(unavailable=group & self.busy)
        return Outcome() if group & self.bad or any(link <= group for link in self.cut) else Outcome(worked=group)


def pairs(*links):
    return frozenset(frozenset(f"gpu-{end}" for end in link) for link in links)


@pytest.mark.parametrize(("size", "most_rounds"), [(2, 4), (1000, 5)], ids=["in pairs", "all at once"])
@pytest.mark.parametrize("faults", [1, 10, 100])
def test_a_thousand_nodes_take_a_few_rounds(size, most_rounds, faults):
    hosts = names(1000)
    bad = frozenset(random.Random(faults).sample(hosts, faults))
    cut = frozenset(link for link in pairs((10, 11), (500, 501)) if not link & bad)
    site = Site(bad, cut)
    planner = site.survey(hosts, size)
    assert planner.bad_hosts().keys() == bad
    assert planner.bad_links() == dict.fromkeys(cut, True) and cut
    assert site.rounds <= most_rounds
    assert site.jobs <= 1 + 500 + 3 * faults + 4


def test_rounds_do_not_grow_with_the_cluster():
    def rounds(nodes, bad):
        (site := Site(frozenset(bad))).survey(names(nodes), 2)
        return site.rounds

    assert [rounds(nodes, []) for nodes in (10, 100, 1000)] == [1, 1, 1]
    assert [rounds(nodes, ["gpu-3"]) for nodes in (10, 100, 1000)] == [2, 2, 2]


@pytest.mark.parametrize("link", [(0, 1), (0, 2), (1, 2)])
def test_among_few_nodes_any_cut_link_is_found(link):
    planner = Site(cut=pairs(link)).survey(names(3), 2, all_pairs=True)
    assert (planner.bad_hosts(), planner.bad_links()) == ({}, dict.fromkeys(pairs(link), True))


def test_a_lone_failed_pair_is_settled_by_spare_nodes_or_else_left_in_doubt():
    site = Site(bad=frozenset({"gpu-1"}))
    assert site.survey(names(2), 2).bad_links() == dict.fromkeys(pairs((0, 1)), False)
    assert site.survey(names(2), 2, spares=["spare-1", "spare-2"]).bad_hosts().keys() == {"gpu-1"}


def test_the_partner_of_a_node_that_is_never_scheduled_gets_another():
    site = Site(busy=frozenset({"gpu-0"}))
    planner = site.survey(names(4), 2)
    assert not planner.bad_hosts() and not planner.bad_links()
    assert any("gpu-1" in group and "gpu-0" not in group for group in site.met)


def test_where_everything_is_broken_it_gives_up_and_accuses_no_node():
    site = Site(bad=frozenset(names(1000)))
    assert not site.survey(names(1000), 2).bad_hosts()
    assert site.rounds <= 5


def test_a_start_that_names_one_bad_host_at_a_time_is_not_repeated_for_each():
    class FirstFailure(Site):
        def outcome(self, group):
            named.update(first := sorted(group & self.bad)[:1])
            return Outcome(faulty=frozenset(first)) if first else Outcome(worked=group)

    named, site = set(), FirstFailure(frozenset(random.Random(0).sample(names(1000), 100)))
    site.survey(names(1000), 1000)
    assert named == site.bad and site.rounds <= 8


@given(st.integers(6, 40), st.integers(2, 8), st.data())
def test_every_bad_node_is_named_and_no_other(nodes, size, data):
    hosts = names(nodes)
    bad = frozenset(data.draw(st.sets(st.sampled_from(hosts), max_size=nodes // 3)))
    planner = Site(bad).survey(hosts, size)
    assert planner.bad_hosts().keys() == bad and not planner.bad_links()


@given(st.lists(st.integers(1, 10), min_size=1, max_size=12))
def test_a_jobs_links_reach_every_device_and_none_is_in_two_at_once(sizes):
    seats = [Seat(f"gpu-{host}", place) for host, size in enumerate(sizes) for place in range(size)]
    links = pairing.links_among(seats)
    assert {end for link in links for end in link} == set(seats if len(seats) > 1 else ())
    rounds = pairing.in_rounds(links)
    assert sorted(itertools.chain(*rounds)) == sorted(links) and len(rounds) < 32
    assert all(len(set(itertools.chain(*together))) == 2 * len(together) for together in rounds)
