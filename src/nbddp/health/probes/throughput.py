"""Timing a forward pass."""

import statistics
import time

import torch
from torch import nn

from nbddp.health.probes.tensors import seconds

_LEAST_SAMPLES = 5


def flop_per_s(window_s: float, device: torch.device) -> float:
    if device.type == "cuda":
        # A GPU has no scheduler's noise, and one that throttles has fast moments, so the typical pass counts.
        return statistics.median(_sample(window_s, 4096, 4096, torch.float16, device))
    # Noise only ever slows a pass down. One thread's pass fits in a time slice, so some run undisturbed.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return max(_sample(window_s, 128, 256, torch.float32, device))
    finally:
        torch.set_num_threads(threads)


def _sample(window_s: float, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> list[float]:
    generator = torch.Generator(device).manual_seed(0)  # constants would draw less power than real data
    inputs = torch.randn(rows, width, generator=generator, dtype=dtype, device=device)
    weight = torch.randn(width, width, generator=generator, dtype=dtype, device=device) / width**0.5

    def forward() -> None:
        torch.mm(torch.matmul(nn.functional.linear(inputs, weight).relu(), weight).relu() @ weight, weight)

    forward()
    flop, rates, deadline = 4 * 2 * rows * width * width, list[float](), time.monotonic() + window_s
    while len(rates) < _LEAST_SAMPLES or time.monotonic() < deadline:
        rates.append(flop / seconds(forward, device))
    return rates
