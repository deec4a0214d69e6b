"""Parameters that are updated and exchanged together, with an optimizer and a schedule of their own."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from nbddp import _torch
from nbddp.decentralized.exchange import Exchange, Flat
from nbddp.decentralized.network import Network
from nbddp.decentralized.recipes import LR_SCHEDULER_FN_TYPE, OPTIM_FN_TYPE, Named
from nbddp.errors import UsageError
from nbddp.train.checkpoint.misfits import optimizer_misfit
from nbddp.train.checkpoint.values import laid_out_like


def split(parameters: Sequence[tuple[str, torch.Tensor]], most_bytes: float) -> list[Named]:
    """From the last parameter to the first, as backward usually goes. A bucket has one dtype."""
    buckets: list[Named] = []
    filling: dict[torch.dtype, tuple[Named, int]] = {}
    for name, parameter in reversed(parameters):
        bucket, used = filling.get(parameter.dtype, ([], 0))
        if not bucket or used + parameter.nbytes > most_bytes:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.insert(0, (name, parameter))
        filling[parameter.dtype] = bucket, used + parameter.nbytes
    return buckets


class Bucket:
    """Parameters that ``Engine`` updates together, with their own optimizer, scheduler and ``Exchange``."""

    def __init__(
        self, named: Named, network: Network, optim_fn: OPTIM_FN_TYPE, lr_scheduler_fn: LR_SCHEDULER_FN_TYPE | None
    ) -> None:
        self.names, self.parameters = [name for name, _ in named], [parameter for _, parameter in named]
        self.optimizer = optim_fn(list(named))
        _check_optimizer(self.optimizer, self.parameters)
        self.scheduler = lr_scheduler_fn(self.optimizer) if lr_scheduler_fn else None
        if lr_scheduler_fn:
            _check_scheduler(self.scheduler, self.optimizer)
        self.exchange = Exchange(self.parameters, network)
        self.steps = 0

    def update(self, factor: float, use_gradients: bool) -> None:
        """One step of the update rule, and the start of the next one's exchange."""
        self.exchange.mix(factor)
        if use_gradients:
            self.optimizer.step()
        # A fused optimizer does not count its change, by which autograd knows a graph that holds the old weights.
        torch.autograd.graph.increment_version(self.parameters)
        self.clear_gradients()
        self.count_step(stepped=use_gradients)
        self.exchange.start(self.steps)

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def count_step(self, stepped: bool) -> None:
        if self.scheduler is not None and stepped:
            self.scheduler.step()
        elif self.scheduler is not None:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the optimizer has not stepped
                self.scheduler.step()
        self.steps += 1

    def means(self, network: Network) -> list[torch.Tensor]:
        """Each parameter's mean over all ranks."""
        flat = Flat(self.parameters, self.parameters[0].device, self.parameters[0].dtype)
        _torch.foreach.copy_(flat.views, self.parameters)
        flat.whole.copy_(network.mean(flat.whole))
        return flat.views

    def state(self) -> dict[str, Any]:
        schedule = None if self.scheduler is None else self.scheduler.state_dict()
        return {"names": self.names, "optimizer": self.optimizer.state_dict(), "scheduler": schedule}

    def misfit(self, saved: dict[str, Any]) -> str | None:
        if (saved["scheduler"] is None) != (self.scheduler is None):
            return "only one of the two has an lr_scheduler_fn"
        return optimizer_misfit(self.optimizer, saved["optimizer"])

    def restore(self, saved: dict[str, Any], steps: int) -> None:
        self.optimizer.load_state_dict(saved["optimizer"])
        for parameter, slots in self.optimizer.state.items():
            if isinstance(parameter, torch.Tensor):
                slots.update({key: laid_out_like(value, parameter) for key, value in slots.items()})
        if self.scheduler is not None:
            self.scheduler.load_state_dict(saved["scheduler"])
        self.clear_gradients()
        self.steps = steps


def _check_optimizer(optimizer: Any, parameters: Sequence[torch.Tensor]) -> None:
    example = "Try optim_fn=lambda named: torch.optim.SGD([p for _, p in named], lr=0.1)"
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"optim_fn must return an optimizer, and returned {optimizer!r:.100}. {example}")
    if not {id(p) for group in optimizer.param_groups for p in group["params"]} <= set(map(id, parameters)):
        raise UsageError(f"optim_fn is called for each bucket, and must use only the parameters it is given. {example}")
    if hasattr(optimizer, "pre_average_hook"):
        raise UsageError("This optimizer has a pre_average_hook, which nbddp would never call. Do its work in step().")


def _check_scheduler(scheduler: Any, optimizer: Optimizer) -> None:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UsageError(
            "A schedule is stepped inside backward, where ReduceLROnPlateau would have no metric. "
            "Leave lr_scheduler_fn out, and make one for each of model.optimizers yourself."
        )
    if not hasattr(scheduler, "step") or getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise UsageError(
            f"lr_scheduler_fn must return a scheduler of the optimizer that it is given, not {scheduler!r:.100}. "
            "Try lr_scheduler_fn=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1000)"
        )
