"""Matrix products that must be exact, and a forward and backward pass, in each usable precision."""

import numpy as np
import torch
from torch import nn

from nbddp import _torch
from nbddp.health import reference
from nbddp.health.findings import Fault
from nbddp.health.probes.tensors import to_device, to_host
from nbddp.health.requests import Compute

# Each is ten times or more what rounding gives. Smaller faults show in the exact product.
_TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 1.5e-2, torch.bfloat16: 0.12}
_BITS = {torch.float64: 53, torch.float32: 24, torch.float16: 11, torch.bfloat16: 8}
_GPU_TILES = 16  # enough blocks to reach every multiprocessor


class ProbeModel(nn.Module):
    """A ``ReferenceNetwork`` as a torch module, on which the arithmetic and DDP tests run."""

    def __init__(self, network: reference.ReferenceNetwork, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.first = nn.Parameter(to_device(network.first, dtype, device))
        self.second = nn.Parameter(to_device(network.second, dtype, device))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.tanh(nn.functional.linear(inputs, self.first)) @ self.second

    def gradient_error(self, expected: reference.Pass) -> float:
        pairs = zip((self.first, self.second), expected.gradients, strict=True)
        return max(reference.error(to_host(parameter.grad), gradient) for parameter, gradient in pairs)


def loss(output: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (output - targets).square().sum(1).mean() / 2


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    return _TOLERANCES[_rounding_of(dtype, device)]


def _rounding_of(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The user may have let float32 products round their inputs, and the check leaves that setting alone."""
    coarser = {"tf32": torch.float16, "bf16": torch.bfloat16} if dtype == torch.float32 else {}
    return coarser.get(_torch.float32_products(device), dtype)


def check(request: Compute, device: torch.device) -> dict[str, float] | Fault:
    errors = {}
    for dtype in _usable_precisions(device):
        name = str(dtype).removeprefix("torch.")
        input_bits = _BITS[_rounding_of(dtype, device)]
        fitting = [own for own in request.products if own.input_bits <= input_bits and own.result_bits <= _BITS[dtype]]
        for number, product in enumerate([*fitting, *reference.shuffles(request.seed, input_bits)]):
            if wrong := _wrong_product(product, dtype, device, all_ways_whole=number == 0):
                return Fault("wrong_result", f"a {name} matrix product that must be exact had {wrong}")
        allowed, found = tolerance(dtype, device), _pass_errors(request, dtype, device)
        for part, error in found.items():
            if error > allowed:
                return Fault("wrong_result", f"the {name} {part} was off by {error:.1e}, where {allowed:g} is allowed")
        errors[name] = max(found.values())
    return errors


def _usable_precisions(device: torch.device) -> list[torch.dtype]:
    has_bfloat16 = device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    return [dtype for dtype in _TOLERANCES if has_bfloat16 or dtype != torch.bfloat16]


def _wrong_product(product: reference.Product, dtype: torch.dtype, device: torch.device, all_ways_whole: bool) -> str:
    def linear(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(left, right.T, right.new_zeros(right.shape[1]))  # a bias takes other kernels

    for multiply in (torch.matmul, torch.mm, linear):
        tiles = _GPU_TILES if device.type == "cuda" and (all_ways_whole or multiply is torch.matmul) else 1
        left = to_device(np.tile(product.left, (tiles, 1)), dtype, device)
        right = to_device(np.tile(product.right, (1, tiles)), dtype, device)
        result, expected = to_host(multiply(left, right)), np.tile(product.result, (tiles, tiles))
        if wrong := np.count_nonzero(result != expected):
            return f"{wrong:,} of {expected.size:,} values wrong, by up to {reference.error(result, expected):.1e}"
    return ""


def _pass_errors(request: Compute, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    model = ProbeModel(request.network, dtype, device)
    output = model(to_device(request.network.inputs, dtype, device))
    loss(output, to_device(request.network.targets, dtype, device)).backward()
    return {
        "forward pass": reference.error(to_host(output), request.expected.output),
        "backward pass": model.gradient_error(request.expected),
    }
