"""A matrix product that must be exact, and a forward and backward pass, in each usable precision."""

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
    """The user may have let float32 products round more coarsely, and the check leaves that setting alone."""
    if dtype == torch.float32:
        dtype = {"tf32": torch.float16, "bf16": torch.bfloat16}.get(_torch.float32_products(device), dtype)
    return _TOLERANCES[dtype]


def check(request: Compute, device: torch.device) -> dict[str, float] | Fault:
    errors = {}
    for dtype in _usable_precisions(device):
        name = str(dtype).removeprefix("torch.")
        if wrong := _wrong_product(request.product, dtype, device):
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


def _wrong_product(product: reference.Product, dtype: torch.dtype, device: torch.device) -> str:
    tiles = _GPU_TILES if device.type == "cuda" else 1
    left = to_device(np.tile(product.left, (tiles, 1)), dtype, device)
    right = to_device(np.tile(product.right, (1, tiles)), dtype, device)
    expected = np.tile(product.result, (tiles, tiles))
    bias = torch.zeros(len(expected), dtype=dtype, device=device)  # with one, cuBLAS takes other kernels
    for computed in (torch.matmul(left, right), torch.mm(left, right), nn.functional.linear(left, right.T, bias)):
        result = to_host(computed)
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
