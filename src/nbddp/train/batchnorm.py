"""Synchronized BatchNorm for the CPU, which torch lacks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from nbddp import _torch


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so the gradient of a term is the sum of their gradients."""

    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, total = group, term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _sum_over_ranks(gradient, ctx.group), None


def _sum_over_ranks(term: torch.Tensor, group: Any) -> torch.Tensor:
    total: torch.Tensor = _SumOverRanks.apply(term, group)  # type: ignore[no-untyped-call]
    return total


@_torch.outside_graph
def synchronized_forward(layer: Any, input: torch.Tensor) -> torch.Tensor:
    """BatchNorm over all ranks' batches together. They may differ in size, or be empty."""
    group = layer.process_group
    if not (layer.training and dist.is_initialized() and dist.get_world_size(group) > 1):
        return _torch.BatchNorm.forward(layer, input)
    if input.dim() < 2:
        raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    across, by_channel = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
    own_count = torch.tensor([x.numel() // x.shape[1]], dtype=torch.float64)
    totals = _sum_over_ranks(torch.cat([x.sum(across).double(), own_count]), group)
    count = int(totals.detach()[-1])
    if count == 1:
        raise ValueError("Expected more than 1 value per channel when training, and all ranks together have 1")
    mean = (totals[:-1] / max(count, 1)).to(x.dtype)
    centred = x - mean.view(by_channel)  # a second pass: the mean of squares would lose the variance of large values
    squares = _sum_over_ranks(centred.square().sum(across), group)
    if layer.track_running_stats:
        _track(layer, mean, squares, count)
    output = centred * torch.rsqrt(squares / max(count, 1) + layer.eps).view(by_channel)
    if layer.weight is not None:
        output = output * layer.weight.view(by_channel)
    if layer.bias is not None:
        output = output + layer.bias.view(by_channel)
    return output.to(input.dtype)


@torch.no_grad()
def _track(layer: Any, mean: torch.Tensor, squares: torch.Tensor, count: int) -> None:
    layer.num_batches_tracked += 1
    weight = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    if count:
        layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), weight)
        layer.running_var.lerp_((squares / (count - 1)).to(layer.running_var.dtype), weight)


class CPUSyncBatchNorm(_torch.BatchNorm):
    """Has the state of the BatchNorm that it replaces. DDP refuses any subclass of torch's own on the CPU."""

    process_group: dist.ProcessGroup | None = None
    forward = synchronized_forward

    def _check_input_dim(self, input: torch.Tensor) -> None:
        """It stands in for the 1d, 2d and 3d layers alike."""


def synchronize_batchnorm(module: nn.Module, device: torch.device, group: dist.ProcessGroup | None) -> nn.Module:
    converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, group)
    if device.type == "cpu":
        for layer in converted.modules():
            if isinstance(layer, nn.SyncBatchNorm):
                layer.__class__ = CPUSyncBatchNorm  # type: ignore[assignment]
    return converted
