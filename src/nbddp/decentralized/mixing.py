"""Mixing matrices: the built-in ones, and what any must satisfy. Row i holds the weights that rank i gives to all."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from nbddp.errors import UsageError
from nbddp.wording import name_ranks

Matrix = NDArray[np.float64]
Nodes = Sequence[range]
"""The ranks of each node."""

TOLERANCE = 1e-6
_ROUNDING = 1e-12


def _averaging(size: int, teams: Iterable[Sequence[int]]) -> Matrix:
    """Each team takes its mean, and a rank that is in none keeps what it has."""
    matrix = np.eye(size)
    for team in teams:
        matrix[np.ix_(team, team)] = 1 / len(team)
    return matrix


def _distances(size: int) -> list[int]:
    return [1 << k for k in range(max(1, (size - 1).bit_length()))]


def _complete(size: int, _: Nodes) -> list[Matrix]:
    return [_averaging(size, [range(size)])]


def _ring(size: int, _: Nodes) -> list[Matrix]:
    end = size - size % 2  # of an odd number, the last rank and the first sit out by turns
    return [_averaging(size, ([i, (i + 1) % size] for i in range(first, end, 2))) for first in (0, 1)]


def _one_peer_exp(size: int, _: Nodes) -> list[Matrix]:
    ranks, own = np.arange(size), np.eye(size)
    # Unless the size is a power of two, XOR leaves ranks with no partner. A shift never does.
    is_power = size > 1 and size.bit_count() == 1
    return [(own + own[ranks ^ d if is_power else (ranks - d) % size]) / 2 for d in _distances(size)]


def _alternating_exp_ring(size: int, nodes: Nodes) -> list[Matrix]:
    def paired(distance: int) -> Matrix:
        partners = ({number, number ^ distance} for number in range(len(nodes)))
        return _averaging(size, ([rank for n in pair if n < len(nodes) for rank in nodes[n]] for pair in partners))

    return [matrix for distance in _distances(len(nodes)) for matrix in (_averaging(size, nodes), paired(distance))]


BUILT_IN: dict[str, Callable[[int, Nodes], list[Matrix]]] = {
    "complete": _complete,
    "ring": _ring,
    "one-peer-exp": _one_peer_exp,
    "alternating-exp-ring": _alternating_exp_ring,
}


def spectral_gap(matrices: Sequence[Matrix]) -> float:
    """One less the second largest modulus among the eigenvalues of a whole cycle, taken per step."""
    size = len(matrices[0])
    disagreement = np.eye(size) - 1 / size
    for matrix in matrices:
        disagreement = matrix @ disagreement
    left = float(np.abs(np.linalg.eigvals(disagreement)).max())
    return 1.0 if left < _ROUNDING else max(0.0, 1 - float(left ** (1 / len(matrices))))


def check(matrices: Sequence[Matrix]) -> None:
    """Refuse matrices under which the replicas would not converge to their mean."""
    for number, matrix in enumerate(matrices):
        _check_doubly_stochastic(matrix, f"Round {number} of this topology")
    if apart := set(range(len(matrices[0]))) - _reached_from_first(matrices):
        raise UsageError(
            f"This topology is not connected: nothing of rank 0's ever reaches {name_ranks(apart)}. "
            "Add a round that joins them."
        )
    if spectral_gap(matrices) < TOLERANCE:
        raise UsageError(
            "This topology passes replicas around without ever averaging them all: its spectral gap is 0. "
            "Let each rank keep a share of its own, on the diagonal."
        )


def _check_doubly_stochastic(matrix: Matrix, subject: str) -> None:
    if len(bad := np.argwhere(~(matrix >= 0))):
        row, column = bad[0]
        raise UsageError(f"{subject} has {matrix[row, column]:g} at [{row}, {column}]. Use weights from 0 to 1.")
    for axis, line in ((1, "row"), (0, "column")):
        sums = matrix.sum(axis)
        if abs(sums[worst := np.abs(sums - 1).argmax()] - 1) > TOLERANCE:
            raise UsageError(
                f"{subject} is not doubly stochastic: {line} {worst} sums to {sums[worst]:.7g}. "
                "Make every row and every column sum to 1, or the replicas' mean would drift."
            )


def _reached_from_first(matrices: Sequence[Matrix]) -> set[int]:
    hears = np.sum(matrices, axis=0) > 0
    reached, frontier = {0}, [0]
    while frontier:
        frontier = [rank for rank in np.flatnonzero(hears[:, frontier].any(1)).tolist() if rank not in reached]
        reached.update(frontier)
    return reached
