"""Who averages with whom at each step."""

import functools
import itertools
import numbers
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from nbddp.decentralized import mixing, picture
from nbddp.decentralized.mixing import Matrix
from nbddp.errors import UsageError
from nbddp.train import world
from nbddp.train.arguments import check_positive
from nbddp.wording import count

T = TypeVar("T", bound="type[Topology]")


@dataclass
class Edge:
    """Ranks that average among themselves. Each keeps ``weight`` of its own, by default an equal share."""

    ranks: Sequence[int]
    weight: float | None = None


class Topology:
    """A cycle of mixing matrices: step t uses ``matrices[t % len(matrices)]``. A notebook shows it as a picture.

    ``rounds`` is a name, one matrix, or a list in which each round is a matrix or a list of ``Edge``::

        Topology("one-peer-exp", world_size=8)
        Topology([[Edge([0, 1]), Edge([2, 3])], [Edge([1, 2])]])

    ``local_world_size`` is the number of ranks on a node, or a list with each node's.
    """

    def __init__(
        self, rounds: Any = None, world_size: int | None = None, local_world_size: int | Sequence[int] | None = None
    ) -> None:
        check_positive("world_size", world_size)
        size = int(world_size or world.world_size())
        nodes = _nodes(size, own_node_size() if local_world_size is None else local_world_size)
        # A subclass written for Decent-DP reads these.
        self._world_size, self._local_world_size, self._n_nodes = size, len(nodes[0]), len(nodes)
        self.name = rounds if isinstance(rounds, str) else "custom" if rounds is not None else type(self).__name__
        if not isinstance(rounds, str):
            matrices = _as_matrices(self._get_topo_edges() if rounds is None else rounds, size, world_size is not None)
            mixing.check(matrices)
        elif rounds in TopologyReg.registry:
            matrices = list(TopologyReg.registry[rounds](None, size, list(map(len, nodes))).matrices)
        elif rounds in mixing.BUILT_IN:
            matrices = mixing.BUILT_IN[rounds](size, nodes)
        else:
            known = ", ".join(map(repr, {**mixing.BUILT_IN, **TopologyReg.registry}))
            raise UsageError(f"There is no topology {rounds!r}. Choose from {known}, or pass your own matrices.")
        self.matrices: Matrix = np.stack(matrices)
        self.matrices.flags.writeable = False

    def _get_topo_edges(self) -> list[list[Edge]]:
        """A subclass gives its rounds here."""
        raise UsageError("A topology needs a name, matrices or edges. Try Topology('ring', world_size=4)")

    @property
    def world_size(self) -> int:
        return int(self.matrices.shape[1])

    @functools.cached_property
    def spectral_gap(self) -> float:
        """The share of the replicas' disagreement that a step removes in the long run. 1 is exact consensus."""
        return mixing.spectral_gap(list(self.matrices))

    def __repr__(self) -> str:
        return f"<Topology {self._summary()}>"

    def _repr_svg_(self) -> str | None:
        return picture.draw(self._summary(), list(self.matrices))

    def _summary(self) -> str:
        sizes = f"{count(self.world_size, 'rank')}, {count(len(self.matrices), 'round')}"
        return f"{self.name}: {sizes}, spectral gap {self.spectral_gap:.3g}"


class TopologyReg:
    """Names for subclasses of ``Topology``: decorate one with ``@TopologyReg.register("mine")``."""

    registry: ClassVar[dict[str, type[Topology]]] = {}

    @classmethod
    def register(cls, name: str) -> Callable[[T], T]:
        def enter(subclass: T) -> T:
            cls.registry[name] = subclass
            return subclass

        return enter


def own_node_size() -> int:
    text = os.environ.get("LOCAL_WORLD_SIZE", "1")
    if not text.strip().isdecimal() or not int(text):
        raise UsageError(f"LOCAL_WORLD_SIZE is {text!r}. Set it to the number of ranks on this node.")
    return int(text)


def _nodes(size: int, local: int | Sequence[int]) -> list[range]:
    sizes: list[Any] = [local] * size if isinstance(local, numbers.Number) else list(local)  # type: ignore[arg-type]
    for each in sizes:
        check_positive("local_world_size", each, optional=False)
    if sum(sizes) < size:
        raise UsageError(f"local_world_size={local!r} has room for {sum(sizes)} of {size} ranks. List every node.")
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [range(start, min(end, size)) for start, end in bounds if start < size]


def _as_matrices(given: Any, size: int, size_is_known: bool) -> list[Matrix]:
    try:
        rounds = list(given)
        is_one_round = isinstance(first := next(iter(rounds)), Edge) or (len(first) and _is_number(first[0]))
        rounds = [rounds] if is_one_round else rounds
        edges = [edge for each in rounds for edge in each if isinstance(edge, Edge)]
        if not size_is_known:
            size = max(size, 1 + max(rank for edge in edges for rank in edge.ranks)) if edges else len(rounds[0])
        matrices = [_from_edges(r, size) if all(isinstance(e, Edge) for e in r) else _from_rows(r) for r in rounds]
    except UsageError:
        raise
    except (TypeError, ValueError, StopIteration):
        raise UsageError(
            f"A topology is a name, a square matrix, or a list of matrices or of lists of Edge, not {given!r:.200}."
        ) from None
    for number, matrix in enumerate(matrices):
        if matrix.shape != (size, size):
            raise UsageError(
                f"Round {number} of this topology has shape {matrix.shape}. "
                f"For {count(size, 'rank')}, make it {(size, size)}."
            )
    return matrices


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0


def _from_rows(rows: Any) -> Matrix:
    return np.array([row.tolist() if hasattr(row, "tolist") else row for row in rows], dtype=np.float64)


def _from_edges(edges: Sequence[Edge], size: int) -> Matrix:
    matrix, free = np.eye(size), set(range(size))
    for edge in edges:
        ranks = list(edge.ranks)
        if not ranks or len(set(ranks)) < len(ranks) or not free.issuperset(ranks):
            raise UsageError(f"{edge}: name ranks from 0 to {size - 1}, each at most once in a round.")
        free.difference_update(ranks)
        if len(ranks) > 1:
            own = 1 / len(ranks) if edge.weight is None else edge.weight
            matrix[np.ix_(ranks, ranks)] = (1 - own) / (len(ranks) - 1)
            matrix[ranks, ranks] = own
    return matrix
