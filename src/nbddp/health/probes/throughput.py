"""Timing a forward pass, and checking what it gives: some devices go wrong only under load."""

import math
import statistics
import time

import numpy as np
import torch
from torch import nn

from nbddp.health import reference
from nbddp.health.findings import Fault
from nbddp.health.probes import arithmetic
from nbddp.health.probes.tensors import seconds, to_host

_LEAST_SAMPLES = 5
_COMPARED = 32
"""About so many rows and columns."""
_HALF_ERROR = 0.1  # the user may let thousands of terms be added up in float16


def flop_per_s(window_s: float, device: torch.device) -> float | Fault:
    if device.type == "cuda":
        # A GPU has no scheduler's noise, and one that throttles has fast moments, so the typical pass counts.
        rates = _sample(window_s, 4096, 4096, torch.float16, device)
        return rates if isinstance(rates, Fault) else statistics.median(rates)
    # Noise only ever slows a pass down. One thread's pass fits in a time slice, so some run undisturbed.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        rates = _sample(window_s, 128, 256, torch.float32, device)
    finally:
        torch.set_num_threads(threads)
    return rates if isinstance(rates, Fault) else max(rates)


def _sample(window_s: float, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> list[float] | Fault:
    """The first pass is compared in part with NumPy's, and every later one must repeat it bit for bit."""
    generator = torch.Generator(device).manual_seed(0)  # constants would draw less power than real data
    inputs = torch.randn(rows, width, generator=generator, dtype=dtype, device=device)
    weight = torch.randn(width, width, generator=generator, dtype=dtype, device=device) / width**0.5
    products: list[torch.Tensor] = []

    def forward() -> None:
        products[:] = [nn.functional.linear(inputs, weight)]
        products.append(torch.matmul(products[0].relu(), weight))
        products.append(products[1].relu() @ weight)
        products.append(torch.mm(products[2], weight))

    forward()
    first, allowed = list(products), max(arithmetic.tolerance(dtype, device), _HALF_ERROR if dtype.itemsize == 2 else 0)
    if (error := _error(inputs, weight, first)) > allowed:
        return Fault("wrong_result", f"a large matrix product was off by {error:.1e}, where {allowed:g} is allowed")
    flop, rates, deadline = 4 * 2 * rows * width * width, list[float](), time.monotonic() + window_s
    while len(rates) < _LEAST_SAMPLES or time.monotonic() < deadline:
        rates.append(flop / seconds(forward, device))
        if wrong := int(sum((new != old).sum() for new, old in zip(products, first, strict=True))):
            return Fault(
                "wrong_result", f"under load, {wrong:,} values of pass {len(rates) + 1:,} were not the first's"
            )
    return rates


def _error(inputs: torch.Tensor, weight: torch.Tensor, products: list[torch.Tensor]) -> float:
    rows, columns = (slice(None, None, max(1, len(each) // _COMPARED) | 1) for each in (inputs, weight))
    lefts = [to_host(each[rows]) for each in (inputs, *products[:3])]
    lefts[1:3] = [np.maximum(left, 0) for left in lefts[1:3]]
    rights = [to_host(weight[columns]).T, *[to_host(weight[:, columns])] * 3]
    if not all(product.isfinite().all() for product in products):
        return math.inf
    triples = zip(lefts, rights, products, strict=True)
    return max(reference.error(to_host(product[rows, columns]), left @ right) for left, right, product in triples)
