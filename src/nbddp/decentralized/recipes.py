"""Ready functions for ``optim_fn`` and ``lr_scheduler_fn``. Change their settings with ``functools.partial``.

Names, arguments and defaults are Decent-DP's. Weight decay is for matrices and kernels, not for biases and norms.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbddp.decentralized.accum_adam import AccumAdam, AccumAdamW
from nbddp.decentralized.exchange import dense_strides
from nbddp.errors import UsageError
from nbddp.train.arguments import check_positive

Named = list[tuple[str, torch.Tensor]]
OPTIM_FN_TYPE = Callable[[Named], Optimizer]
LR_SCHEDULER_FN_TYPE = Callable[[Optimizer], LRScheduler]
_SLIGHT_DECAY = 2.0**-15


def optim_fn_adam(
    params: Named,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = _SLIGHT_DECAY,
    eps: float = 1e-8,
) -> Optimizer:
    """``torch.optim.Adam``."""
    groups = _by_decay(params, weight_decay)
    return torch.optim.Adam(groups, lr, (beta1, beta2), eps, fused=_can_fuse(groups))


def optim_fn_adamw(
    params: Named,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = 0.1,
    eps: float = 1e-8,
) -> Optimizer:
    """``torch.optim.AdamW``."""
    groups = _by_decay(params, weight_decay)
    return torch.optim.AdamW(groups, lr, (beta1, beta2), eps, fused=_can_fuse(groups))


def optim_fn_accum_adam(
    params: Named,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = _SLIGHT_DECAY,
    accum_iter: int = 4,
) -> Optimizer:
    """``AccumAdam``."""
    return AccumAdam(_by_decay(params, weight_decay), lr, (beta1, beta2), eps, accum_iter=accum_iter)


def optim_fn_accum_adamw(
    params: Named,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.1,
    accum_iter: int = 4,
) -> Optimizer:
    """``AccumAdamW``."""
    return AccumAdamW(_by_decay(params, weight_decay), lr, (beta1, beta2), eps, accum_iter=accum_iter)


def _by_decay(named: Named, weight_decay: float) -> list[dict[str, Any]]:
    if not weight_decay >= 0:
        raise UsageError(f"weight_decay={weight_decay!r}: expected a number from 0 up.")
    parameters = [parameter for _, parameter in named]
    return [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]


def _can_fuse(groups: list[dict[str, Any]]) -> bool | None:
    """``None`` leaves the choice to torch."""
    parameters = [parameter for group in groups for parameter in group["params"]]
    return (
        all(p.is_floating_point() and (p.is_cpu or p.is_cuda) and p.stride() == dense_strides(p) for p in parameters)
        or None
    )


def lr_scheduler_fn_cosine_with_warmup(
    optimizer: Optimizer, t_max: int, t_warmup: int, cosine_eta_min: float = 1e-6, warmup_decay: float = 0.01
) -> LRScheduler:
    """Rise in a line from ``warmup_decay`` of the learning rate over ``t_warmup`` steps; then fall along a cosine to
    ``cosine_eta_min`` over ``t_max`` more, and stay there.
    """
    check_positive("t_max", t_max, whole=False, optional=False)
    check_positive("t_warmup", t_warmup or None, whole=False)
    return _CosineWithWarmup(optimizer, t_max, t_warmup, cosine_eta_min, warmup_decay)


class _CosineWithWarmup(LRScheduler):
    """The scheduler behind the cosine recipe: a linear warm-up, and then a cosine decay to ``lowest``."""

    def __init__(self, optimizer: Optimizer, t_max: int, t_warmup: int, lowest: float, first_share: float) -> None:
        self.t_max, self.t_warmup, self.lowest, self.first_share = t_max, t_warmup, lowest, first_share
        super().__init__(optimizer)

    def get_lr(self) -> list[float | torch.Tensor]:
        if self.last_epoch < self.t_warmup:
            share = self.first_share + (1 - self.first_share) * self.last_epoch / self.t_warmup
            return [peak * share for peak in self.base_lrs]
        share = (1 + math.cos(math.pi * min(1, (self.last_epoch - self.t_warmup) / self.t_max))) / 2
        return [self.lowest + (peak - self.lowest) * share for peak in self.base_lrs]
