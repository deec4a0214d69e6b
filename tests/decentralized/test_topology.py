import math
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gossip import teams
from nbddp.decentralized import Edge, Topology, TopologyReg
from nbddp.decentralized.network import _route
from nbddp.errors import UsageError

NAMES = ["complete", "ring", "one-peer-exp", "alternating-exp-ring"]
node_sizes = st.lists(st.integers(1, 8), min_size=1, max_size=8)


@st.composite
def doubly_stochastic(draw):
    """Each is a weighted mean of permutations. The first two make it connected, with a diagonal."""
    size = draw(st.integers(1, 64))
    orders = [np.arange(size), np.roll(np.arange(size), 1), *draw(st.lists(st.permutations(range(size)), max_size=2))]
    weights = np.array([draw(st.integers(1, 5)) for _ in orders])
    return np.tensordot(weights / weights.sum(), np.eye(size)[np.array(orders)], 1)


def assert_averages(topology):
    size, matrices = topology.world_size, topology.matrices
    assert (matrices >= 0).all()
    np.testing.assert_allclose(matrices.sum(1), 1)
    np.testing.assert_allclose(matrices.sum(2), 1)
    assert 0 < topology.spectral_gap <= 1
    cycle = np.linalg.multi_dot([*matrices[::-1], np.eye(size)])
    steps = 30 / topology.spectral_gap  # the gap says how long it takes
    np.testing.assert_allclose(np.linalg.matrix_power(cycle, math.ceil(steps / len(matrices))), 1 / size, atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_each_topology_reaches_the_mean_at_every_size(name):
    for size in range(1, 65):
        assert_averages(Topology(name, size, local_world_size=4))


@given(node_sizes)
def test_nodes_of_any_sizes_average_alone_and_in_pairs_by_turns(nodes):
    topology = Topology("alternating-exp-ring", sum(nodes), nodes)
    assert_averages(topology)
    node_of = np.repeat(range(len(nodes)), nodes)
    for number, matrix in enumerate(topology.matrices):
        apart = node_of[:, None] ^ node_of
        assert np.array_equal(matrix > 0, (apart == 0) | (apart == (number % 2) << number // 2))


@given(st.integers(2, 64))
def test_in_a_ring_and_in_one_peer_exp_a_rank_hears_one_other_at_most(size):
    for name in ("ring", "one-peer-exp"):
        assert (Topology(name, size).matrices > 0).sum(2).max() == 2
    _, targets, sources = np.nonzero(Topology("ring", size).matrices)
    assert set((targets - sources) % size) <= {0, 1, size - 1}


@pytest.mark.parametrize("size", [2, 4, 8, 16, 32, 64])
def test_one_peer_exp_is_exact_after_log2_steps(size):
    topology = Topology("one-peer-exp", size)
    assert (len(topology.matrices), topology.spectral_gap) == (math.log2(size), 1)
    assert (np.linalg.multi_dot([*topology.matrices, np.eye(size)]) == 1 / size).all()


def test_the_gap_of_a_fixed_ring_is_the_textbooks():
    own = np.eye(10)
    gap = Topology((own + np.roll(own, 1, 0) + np.roll(own, -1, 0)) / 3).spectral_gap
    assert gap == pytest.approx(1 - (1 + 2 * math.cos(math.tau / 10)) / 3)


@given(doubly_stochastic(), st.data())
def test_a_users_matrix_is_taken_until_it_is_a_little_off(matrix, data):
    assert_averages(Topology(matrix))
    matrix[data.draw(st.integers(0, len(matrix) - 1)), 0] += 1e-4
    with pytest.raises(UsageError, match="not doubly stochastic"):
        Topology(matrix)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [5, 6, 12])
def test_the_ranks_routes_meet_and_add_up_to_the_matrix(name, size):
    for matrix in Topology(name, size, local_world_size=3).matrices:
        routes, rebuilt = [_route(matrix, rank) for rank in range(size)], np.zeros((size, size))
        for rank, route in enumerate(routes):
            if route.is_clique:
                assert all(routes[member] == route for member in route.members)
                rebuilt[rank, [other for other in route.members if other != rank]] = route.weights
            else:
                assert set(route.targets) == {other for other in range(size) if rank in routes[other].sources}
                rebuilt[rank, list(route.sources)] = route.weights
        np.testing.assert_allclose(rebuilt + np.diag(1 - rebuilt.sum(1)), matrix, atol=1e-12)


def test_every_spelling_gives_the_same_matrices(monkeypatch):
    monkeypatch.setattr(TopologyReg, "registry", {})
    expected, edges = teams(3, "01", "12"), [[Edge([0, 1])], [Edge((2, 1), 0.5)]]

    @TopologyReg.register("mine")
    class Mine(Topology):
        def _get_topo_edges(self):
            return [[Edge([rank, rank + 1], 0.5)] for rank in range(self._world_size - 1)]

    spellings = [expected, np.array(expected), torch.tensor(expected), map(torch.tensor, expected), edges]
    for topology in [*map(Topology, spellings), Topology("mine", 3), Mine(world_size=3), Topology("ring", 3)]:
        assert topology.matrices.tolist() == expected


@pytest.mark.parametrize(
    ("rounds", "words"),
    [
        ("rign", "no topology 'rign'. Choose from 'complete', 'ring'"),
        ([[1, 0], [1, 0]], "column 0 sums to 2"),
        ([[1.5, -0.5], [-0.5, 1.5]], r"-0.5 at \[0, 1\]"),
        ([[math.nan, 1], [1, 0]], r"nan at \[0, 0\]"),
        ([[0, 1], [1, 0]], "spectral gap is 0"),
        (teams(4, "01 23"), "not connected: .* ranks 2-3"),
        ([[0.5, 0.5, 0], [0.5, 0.5, 0]], r"shape \(2, 3\)"),
        ([[Edge([0, 1]), Edge([1, 2])]], "at most once in a round"),
        ([Edge([0, -1])], "name ranks from 0"),
        ([], "a square matrix"),
        (3, "a square matrix"),
    ],
)
def test_a_bad_topology_is_refused_with_the_reason(rounds, words):
    with pytest.raises(UsageError, match=words):
        Topology(rounds)


def test_the_picture_has_each_rank_each_link_and_the_gap():
    def parts(topology, tag):
        return ElementTree.fromstring(topology._repr_svg_()).findall("{*}" + tag)

    ring = Topology("ring", 6)
    assert [len(parts(ring, tag)) for tag in ("circle", "polyline", "polygon")] == [12, 6, 0]
    assert parts(ring, "text")[0].text == "ring: 6 ranks, 2 rounds, spectral gap 0.5"
    assert len(parts(Topology("one-peer-exp", 3), "polygon")) == 6  # one-way links are arrows
    ring.name = "<b>&"
    assert parts(ring, "text")[0].text.startswith("<b>&")
    assert Topology("ring", 65)._repr_svg_() is None
