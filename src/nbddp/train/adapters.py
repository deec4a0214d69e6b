"""What is known about each kind of model. Checkpoints, recovery and ``%ddp_copy`` all ask here."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbddp import _torch
from nbddp.audits import ModelKind, WrapperReset, WrapperState
from nbddp.features import Feature
from nbddp.train.checkpoint.values import is_sharded
from nbddp.train.self_stepping import SelfStepping

_HOOKS_OF_LOCAL_SGD = {"post_localSGD_hook", "noop_hook"}


class Adapter:
    """The base of the adapters, through which checkpoints, recovery and ``%ddp_copy`` handle each kind of model.

    By itself it serves a module with no wrapper, whose ranks may be equal, by collectives of the user's own, or
    differ on purpose.
    """

    kind: ClassVar[ModelKind] = "plain"

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def inner(self) -> nn.Module:
        module: nn.Module = self.model
        return module

    def parameters(self) -> Sequence[torch.Tensor]:
        """Those that the wrapper answers for."""
        return list(self.model.parameters())

    def keeps_replicas_equal(self) -> bool:
        return False

    def wrapping(self) -> object:
        """What was fixed when the wrapper was built, and must be the same on every rank."""
        return None

    def state(self) -> dict[str, Any]:
        """What decides the numbers to come, besides the weights. All ranks must ask together."""
        return {}

    def misfit(self, saved: dict[str, Any]) -> str | None:
        return None

    def restore(self, saved: dict[str, Any]) -> None:
        pass

    def condition(self) -> WrapperState:
        """Where in a step the wrapper is."""
        return WrapperState()

    def reset(self, order: WrapperReset) -> None:
        """Make the wrapper ready for a new step, with the parameters and hooks that it was built with."""

    def clear_gradients(self) -> None:
        for parameter in self.model.parameters():
            parameter.grad = None


class Replicated(Adapter):
    """The adapter for ``DistributedDataParallel``."""

    kind = "replicated"
    model: DistributedDataParallel

    @property
    def inner(self) -> nn.Module:
        module: nn.Module = self.model.module
        return module

    def parameters(self) -> Sequence[torch.Tensor]:
        return list(_torch.replicated_parameters(self.model).values())

    def keeps_replicas_equal(self) -> bool:
        return not _HOOKS_OF_LOCAL_SGD & {getattr(hook, "__name__", "") for hook, _ in _torch.comm_hooks(self.model)}

    def wrapping(self) -> object:
        model, reduced = self.model, _torch.reduced_parameters(self.model)
        options = model.find_unused_parameters, model.static_graph, model.broadcast_buffers, model.bucket_bytes_cap
        return options, [parameter in reduced for parameter in model.parameters()]

    def state(self) -> dict[str, Any]:
        if Feature.EXACT_RESUME in _torch.without:
            return {"buckets": [], "syncs_buffers": True}
        # With three ranks or more, a gradient's place in its bucket decides the order of the sum, and so its rounding.
        buckets = _torch.bucket_layout(self.model) if self.model.process_group.size() > 2 else []
        return {"buckets": buckets, "syncs_buffers": self.model.require_forward_param_sync}

    def restore(self, saved: dict[str, Any]) -> None:
        self.model.require_forward_param_sync = saved["syncs_buffers"]
        if saved["buckets"] and Feature.EXACT_RESUME not in _torch.without:
            now, then = _torch.bucket_layout(self.model), saved["buckets"]
            if now != then and _members(now) == _members(then):
                _torch.set_bucket_layout(self.model, then)

    def condition(self) -> WrapperState:
        states = [state for _, state in _torch.comm_hooks(self.model)]
        return WrapperState(
            is_mid_backward=_torch.is_mid_backward(self.model),
            buckets=_torch.bucket_history(self.model),
            syncs_buffers=self.model.require_forward_param_sync,
            is_joined=_torch.has_joined(self.model),
            hook_state=next((type(state).__name__ for state in states if hasattr(state, "iter")), ""),
        )

    def reset(self, order: WrapperReset) -> None:
        if order.syncs_buffers:
            self.model.require_forward_param_sync = True
        if order.leaves_join:
            _torch.leave_join(self.model)
        _torch.reset_reducer(self.model)  # first, so that it is fit for use even if no new one can be made
        if order.rebuilds_buckets:
            _torch.rebuild_reducer(self.model)


class Sharded(Adapter):
    """The adapter for FSDP2, tensor parallelism, or any module with DTensor parameters. Each rank has its own part."""

    kind = "sharded"

    def parameters(self) -> Sequence[torch.Tensor]:
        state = _torch.fsdp_state(self.model)
        if state is None:
            return super().parameters()
        # A module that has never run does not know yet whether it is a root, which answers for all below it.
        return list(_torch.fsdp_parameters(state)) if _torch.is_fsdp_root(state) else []

    def reset(self, order: WrapperReset) -> None:
        if (state := _torch.fsdp_state(self.model)) and _torch.is_fsdp_root(state):
            _torch.reset_fsdp(state)

    def clear_gradients(self) -> None:
        if (state := _torch.fsdp_state(self.model)) and _torch.is_fsdp_root(state):
            _torch.clear_unsharded_gradients(state)
        for parameter in self.parameters():
            parameter.grad = None


class Decentralized(Adapter):
    """The adapter for ``DecentralizedDataParallel``.

    Its replicas differ on purpose, and it holds its own optimizers. Only its step must agree.
    """

    kind = "decentralized"
    model: SelfStepping

    @property
    def inner(self) -> nn.Module:
        return self.model.module

    def parameters(self) -> Sequence[torch.Tensor]:
        return list(self.model.engine.parameters)

    def state(self) -> dict[str, Any]:
        return self.model.training_state_dict()

    def misfit(self, saved: dict[str, Any]) -> str | None:
        return self.model.training_state_misfit(saved)

    def restore(self, saved: dict[str, Any]) -> None:
        self.model.load_training_state_dict(saved)

    def condition(self) -> WrapperState:
        return WrapperState(is_mid_backward=self.model.engine.is_mid_backward, step=self.model.steps)

    def reset(self, order: WrapperReset) -> None:
        self.model.engine.go_on_from(order.step)

    def clear_gradients(self) -> None:
        self.model.zero_grad()


def adapter_for(model: nn.Module) -> Adapter:
    if isinstance(model, DistributedDataParallel):
        return Replicated(model)
    if isinstance(model, SelfStepping):
        return Decentralized(model)
    if _torch.fsdp_state(model) or any(map(is_sharded, model.parameters(recurse=False))):
        return Sharded(model)
    return Adapter(model)


def adapters_in(model: nn.Module, kind: ModelKind | None = None) -> list[Adapter]:
    """Of every wrapper around ``model`` or its parts, or of those of one kind."""
    adapters = map(adapter_for, model.modules())
    return [adapter for adapter in adapters if adapter.kind == kind or (kind is None and adapter.kind != "plain")]


def _members(layout: list[list[int]]) -> list[int]:
    return sorted(number for bucket in layout for number in bucket)
