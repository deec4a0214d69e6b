"""The test problems and their answers, worked out in float64 by NumPy in the notebook's process.

No device is judged by its own arithmetic or by a vote, so a lone device can be judged too. Every input of the network
is a number that bfloat16 holds exactly, so all precisions solve the same problem.
"""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
SHARDS = 8
"""The member of a group at place ``i`` trains on shard ``i % SHARDS`` of the batch."""
LEARNING_RATE = 0.125
_DDP_STEPS = 3
_SUM_BITS = 7  # bfloat16 counts exactly to 256
_PRODUCT_SIZE = 1 << _SUM_BITS
_SQUARE = _PRODUCT_SIZE, _PRODUCT_SIZE


@dataclass(frozen=True)
class ReferenceNetwork:
    """``tanh(inputs @ first.T) @ second``, with half the mean over rows of the squared error as its loss."""

    inputs: Array
    targets: Array
    first: Array
    second: Array


@dataclass(frozen=True)
class Pass:
    """The correct output and gradients of one forward and backward pass, which a device's are compared with."""

    output: Array
    gradients: tuple[Array, Array]


@dataclass(frozen=True)
class Product:
    """A matrix product for a device to repeat. No order of adding rounds it, in a precision with so many bits."""

    left: Array
    right: Array
    result: Array
    input_bits: int
    result_bits: int


def forward_and_backward(seed: int) -> tuple[ReferenceNetwork, Pass]:
    network = _network(seed, rows=64, width=256)
    return network, _solve(network, network.first, network.second, np.full(64, 1 / 64))


def products(seed: int) -> tuple[Product, ...]:
    """One of whole numbers that are small enough for any precision, and two whose sums fill float32 and float64."""
    generator = np.random.default_rng(seed)
    left, right = generator.integers(-1, 2, (2, *_SQUARE)).astype(np.float64)
    found = [Product(left, right, left @ right, 1, 8)]
    for widths in ((9, 8), (23, 23)):
        left, right = (generator.integers(3 << (bits - 2), 1 << bits, _SQUARE).astype(np.float64) for bits in widths)
        found.append(Product(left, right, left @ right, max(widths), sum(widths) + _SUM_BITS))
    return tuple(found)


def shuffles(seed: int, bits: int) -> tuple[Product, Product]:
    """Products that only move numbers of so many random bits, once in each operand. NumPy needs no arithmetic."""
    generator = np.random.default_rng(seed)
    numbers = generator.integers(1 << (bits - 1), 1 << bits, _SQUARE) * generator.choice([-1, 1], _SQUARE)
    dense = np.ldexp(numbers.astype(np.float64), generator.integers(-3, 4, _SQUARE) - bits)
    order = generator.permutation(_PRODUCT_SIZE)
    moves = np.eye(_PRODUCT_SIZE)[order]
    return Product(moves, dense, dense[order], bits, bits), Product(dense, moves.T, dense[:, order], bits, bits)


@functools.lru_cache(maxsize=8)
def training(seed: int, members: int) -> tuple[ReferenceNetwork, tuple[Pass, ...]]:
    """Steps of SGD on the mean of the members' gradients."""
    rows = 4
    network = _network(seed, rows * SHARDS, width=64)
    row_weights = np.repeat(np.bincount(np.arange(members) % SHARDS, minlength=SHARDS), rows) / (members * rows)
    first, second, steps = network.first, network.second, []
    for _ in range(_DDP_STEPS):
        steps.append(step := _solve(network, first, second, row_weights))
        first, second = first - LEARNING_RATE * step.gradients[0], second - LEARNING_RATE * step.gradients[1]
    return network, tuple(steps)


def error(result: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest expected value. A NaN or a wrong shape is infinitely wrong."""
    if result.shape != expected.shape or not np.isfinite(result).all():
        return float("inf")
    return float(np.abs(result - expected).max() / np.abs(expected).max())


def _network(seed: int, rows: int, width: int) -> ReferenceNetwork:
    generator = np.random.default_rng(seed)

    def draw(*shape: int) -> Array:
        return generator.integers(-64, 65, shape) / 64

    inputs, outputs = width // 2, width // 4
    return ReferenceNetwork(draw(rows, inputs), draw(rows, outputs), draw(width, inputs) / 4, draw(width, outputs) / 8)


def _solve(network: ReferenceNetwork, first: Array, second: Array, row_weights: Array) -> Pass:
    hidden = np.tanh(network.inputs @ first.T)
    output = hidden @ second
    at_output = (output - network.targets) * row_weights[:, None]
    at_hidden = (at_output @ second.T) * (1 - hidden**2)
    return Pass(output, (at_hidden.T @ network.inputs, hidden.T @ at_output))
