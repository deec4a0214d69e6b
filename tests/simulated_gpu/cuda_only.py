"""CUDA operators that have no CPU kernel to queue, written with others that have. Importing this installs them all."""

import ctypes
import os
import warnings

import torch

ctypes.PyDLL(os.environ["SIMULATED_GPU_OPERATORS"]).take_over_operators()
torch.backends.cudnn.enabled = False
for backend in ("flash", "mem_efficient", "cudnn"):
    getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
_library = torch.library.Library("aten", "IMPL")


def operator(function):
    with warnings.catch_warnings(action="ignore"):  # that it overrides a kernel
        _library.impl(function.__name__, function, "CUDA")


def _widened(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _sum_by_channel(batch):
    return batch.sum([0, *range(2, batch.dim())])


def _along_channels(values, batch):
    return values.reshape(-1, *[1] * (batch.dim() - 2))


@operator
def native_dropout(batch, p, train):
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return batch.clone(), torch.ones_like(batch, dtype=torch.bool)
    kept = torch.empty_like(batch, dtype=torch.bool).bernoulli_(1 - p)
    return batch * kept * (1 / (1 - p) if p < 1 else 0), kept


@operator
def native_dropout_backward(gradient, kept, scale):
    return gradient * kept * scale


@operator
def _softmax(batch, dim, half_to_float):
    """Only CUDA's can widen its input."""
    batch = batch.float() if half_to_float else batch
    return torch.ops.aten._softmax.out(batch, dim, False, out=batch.new_empty(batch.shape))


@operator
def _log_softmax(batch, dim, half_to_float):
    batch = batch.float() if half_to_float else batch
    return torch.ops.aten._log_softmax.out(batch, dim, False, out=batch.new_empty(batch.shape))


# --- SyncBatchNorm's


@operator
def batch_norm_stats(batch, eps):
    variance, mean = torch.var_mean(_widened(batch), [0, *range(2, batch.dim())], correction=0)
    return mean, (variance + eps).rsqrt()


@operator
def batch_norm_gather_stats_with_counts(batch, means, invstds, running_mean, running_var, momentum, eps, counts):
    counts = _widened(counts)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((invstds**-2 - eps + (means - mean) ** 2) * counts).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((squares / (total - 1)).to(running_var.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


@operator
def batch_norm_elemt(batch, weight, bias, mean, invstd, eps):
    scale = invstd if weight is None else invstd * weight
    result = (batch - _along_channels(mean, batch)) * _along_channels(scale, batch)
    return (result if bias is None else result + _along_channels(bias, batch)).to(batch.dtype)


@operator
def batch_norm_backward_reduce(gradient, batch, mean, invstd, weight, input_g, weight_g, bias_g):
    sum_dy = _sum_by_channel(_widened(gradient))
    sum_dy_xmu = _sum_by_channel(gradient * (batch - _along_channels(mean, batch)))
    dtype = sum_dy.dtype if weight is None else weight.dtype
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype, copy=True)


@operator
def batch_norm_backward_elemt(gradient, batch, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    total, scale = counts.sum(), invstd if weight is None else invstd * weight
    mean, shift, slope, scale = (
        _along_channels(values, batch) for values in (mean, sum_dy / total, sum_dy_xmu * invstd**2 / total, scale)
    )
    return ((gradient - shift - (batch - mean) * slope) * scale).to(batch.dtype)
