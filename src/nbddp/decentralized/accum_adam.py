"""AccumAdam: Adam whose moments are fed the mean gradient of several steps.

A rank's own gradient is noisier than an all-reduced one, and Adam's second moment would shrink the steps for it.
With a window of s steps, and k = ceil(t / s)::

    m = b1 M + (1 - b1) g        v = b2 V + (1 - b2) g^2
    x -= lr * (m / (1 - b1^k)) / (sqrt(v / (1 - b2^k)) + eps)
    B += g / s
    every s steps:  M = b1 M + (1 - b1) B,   V = b2 V + (1 - b2) B^2,   B = 0
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from nbddp._torch import foreach
from nbddp.errors import UsageError
from nbddp.train.arguments import check_positive

_SLOTS = ("exp_avg", "exp_avg_sq", "accum_grad")


class AccumAdam(torch.optim.Optimizer):
    """``accum_iter`` is the window; with 1 this is Adam. Weight decay is added to the gradient."""

    _decouples_decay = False

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        accum_iter: int = 4,
    ) -> None:
        check_positive("accum_iter", accum_iter, optional=False)
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in settings.items():
            if not value >= 0:
                raise UsageError(f"{name}={value!r}: expected a number from 0 up.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise UsageError(f"betas={betas!r}: expected two numbers from 0 up to, but below, 1. Try (0.9, 0.999)")
        super().__init__(params, {**settings, "betas": betas, "accum_iter": int(accum_iter)})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            by_step = defaultdict(list)  # a parameter that goes unused falls behind the others
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_step[self._count_step(parameter)].append(parameter)
            for step, parameters in by_step.items():
                self._update(parameters, step, group)
        return loss

    def _count_step(self, parameter: Any) -> int:
        if parameter.grad.is_sparse or parameter.is_complex():
            raise UsageError(f"{type(self).__name__} takes only dense, real gradients. Try torch.optim.SGD.")
        state = self.state[parameter]
        if not state:
            state.update({slot: torch.zeros_like(parameter) for slot in _SLOTS}, step=0)
        state["step"] += 1
        return int(state["step"])

    @torch.no_grad()
    def _update(self, parameters: list[Any], step: int, group: dict[str, Any]) -> None:
        lr, decay, window, (beta1, beta2) = (
            float(group["lr"]),
            group["weight_decay"],
            group["accum_iter"],
            group["betas"],
        )
        firsts, seconds, means = ([self.state[parameter][slot] for parameter in parameters] for slot in _SLOTS)
        gradients = [parameter.grad for parameter in parameters]
        if decay and self._decouples_decay:
            foreach.mul_(parameters, 1 - lr * decay)
        elif decay:
            gradients = foreach.add(gradients, parameters, alpha=decay)
        windows = -(-step // window)
        correction = math.sqrt(1 - beta2**windows)
        divisors = foreach.mul(seconds, beta2)
        foreach.addcmul_(divisors, gradients, gradients, 1 - beta2)
        foreach.sqrt_(divisors)
        foreach.add_(divisors, group["eps"] * correction)
        size = lr * correction / (1 - beta1**windows)
        foreach.addcdiv_(parameters, foreach.lerp(firsts, gradients, 1 - beta1), divisors, -size)
        foreach.add_(means, gradients, alpha=1 / window)
        if step % window == 0:
            foreach.lerp_(firsts, means, 1 - beta1)
            foreach.mul_(seconds, beta2)
            foreach.addcmul_(seconds, means, means, 1 - beta2)
            foreach.zero_(means)


class AccumAdamW(AccumAdam):
    """``AccumAdam`` whose weight decay shrinks the parameters directly, as AdamW's does."""

    _decouples_decay = True
