"""A topology as SVG: for each round, the ranks on a circle and a line for each exchange."""

import cmath
import html
from collections.abc import Iterator, Sequence

import numpy as np

from nbddp.decentralized.mixing import Matrix

MOST_RANKS, MOST_ROUNDS = 64, 12
_MOST_LABELS = 16
_COLUMNS, _CELL, _HEADING, _RADIUS = 4, 170, 30, 60
_BLUE = "#1f77b4"


def draw(title: str, matrices: Sequence[Matrix]) -> str | None:
    """``None`` for more ranks than a picture can tell apart."""
    if len(matrices[0]) > MOST_RANKS:
        return None
    shown = matrices[:MOST_ROUNDS]
    if len(shown) < len(matrices):
        title += f" (the first {MOST_ROUNDS} are shown)"
    width = max(_CELL * min(len(shown), _COLUMNS), 8 * len(title))
    height = _HEADING + _CELL * -(-len(shown) // _COLUMNS)
    parts = [part for number, matrix in enumerate(shown) for part in _round(number, matrix)]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        f'font-size="11" text-anchor="middle"><rect width="{width}" height="{height}" fill="white"/>'
        f'<text x="8" y="18" font-size="13" text-anchor="start">{html.escape(title)}</text>{"".join(parts)}</svg>'
    )


def _round(number: int, matrix: Matrix) -> Iterator[str]:
    size, (row, column) = len(matrix), divmod(number, _COLUMNS)
    centre = complex((column + 0.5) * _CELL, _HEADING + (row + 0.45) * _CELL)
    places = [centre - 1j * cmath.rect(_RADIUS, cmath.tau * rank / size) for rank in range(size)]
    dot = 9 if size <= _MOST_LABELS else 2.5
    for target, source in np.argwhere(matrix > 0).tolist():
        one_way = not matrix[source, target]
        if one_way or source < target:
            yield _line(places[source], places[target], 0.3 + 3 * matrix[target, source])
        if one_way:
            yield _arrowhead(places[source], places[target], dot)
    for rank, place in enumerate(places):
        yield f'<circle cx="{place.real:.1f}" cy="{place.imag:.1f}" r="{dot}" fill="white" stroke="black"/>'
        if size <= _MOST_LABELS:
            yield _text(place + 4j, str(rank))
    yield _text(centre + (_RADIUS + 26) * 1j, f"round {number}")


def _line(start: complex, end: complex, width: float) -> str:
    return f'<polyline points="{_points(start, end)}" stroke="{_BLUE}" stroke-width="{width:.2f}"/>'


def _arrowhead(start: complex, end: complex, clearance: float) -> str:
    heading = (end - start) / abs(end - start)
    tip = end - clearance * heading
    return f'<polygon points="{_points(tip, tip - (8 + 4j) * heading, tip - (8 - 4j) * heading)}" fill="{_BLUE}"/>'


def _points(*places: complex) -> str:
    return " ".join(f"{place.real:.1f},{place.imag:.1f}" for place in places)


def _text(place: complex, text: str) -> str:
    return f'<text x="{place.real:.1f}" y="{place.imag:.1f}">{text}</text>'
