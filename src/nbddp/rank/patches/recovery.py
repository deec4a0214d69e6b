"""What lets a rank see, release and mend. ``--no-recovery`` leaves all of it out."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler

from nbddp import _torch
from nbddp.decentralized import DecentralizedDataParallel
from nbddp.features import Feature
from nbddp.rank.boundary import StepBoundary
from nbddp.rank.collectives.groups import NO_DEADLINE, Groups
from nbddp.rank.collectives.interceptor import Interceptor
from nbddp.rank.collectives.waits import Waits
from nbddp.rank.models.refilling import Refilling
from nbddp.rank.models.registry import Models
from nbddp.rank.models.updates import Updates
from nbddp.rank.patches.wrapping import after, around, before, before_call
from nbddp.rank.stop import Stopper

# The last three do not call their base's __init__.
_SCHEDULERS = ("LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler")


def remove_deadlines() -> None:
    if Feature.NO_DEADLINE not in _torch.without:
        around(dist.distributed_c10d, _torch.DEFAULT_TIMEOUT, lambda _default, _backend: NO_DEADLINE)


def watch_collectives(groups: Groups, interceptor: Interceptor, waits: Waits) -> object:
    """The dispatcher's kernels last as long as the returned object."""
    around(dist.distributed_c10d, _torch.GROUP_CREATION, _torch.with_plain_arguments(groups.create))
    wait = _torch.hidden_from_dynamo(waits.wait)
    around(dist.Work, "wait", lambda *args, **kwargs: wait(*args, **kwargs))
    return _torch.intercept_collectives(interceptor.make_kernel)


def watch_models(models: Models, updates: Updates, refilling: Refilling, boundary: StepBoundary) -> None:
    def before_ddps_forward(model: DistributedDataParallel, args: Any, kwargs: Any) -> None:
        refilling.refuse_if_unfilled(model)
        boundary.on_forward(model, args, kwargs)

    def after_fsdps_forward_begins(state: Any, *given: Any) -> None:
        if _torch.is_fsdp_root(state):
            boundary.on_forward(_torch.fsdp_module(state), given[1:], {})

    ddp = DistributedDataParallel
    around(ddp, "__init__", refilling.construct)
    after(ddp, "__setstate__", lambda model, *_: models.add(model, "copied"))
    after(ddp, _torch.DDP_REDUCER_HOOK, _torch.note_reduced_parameters)
    before_call(ddp, _torch.DDP_FORWARD_HOOK, before_ddps_forward)
    after(ddp, _torch.DDP_AFTER_FORWARD_HOOK, models.after_forward)
    before(ddp, "join_hook", models.before_join)
    if Feature.SHARDED_MODELS not in _torch.without:
        fsdp = _torch.fsdp_state_class()
        after(fsdp, _torch.FSDP_INIT_HOOK, lambda state, *_: models.add(_torch.fsdp_module(state), "sharded"))
        after(fsdp, _torch.FSDP_FORWARD_HOOK, after_fsdps_forward_begins)
        before(FSDPModule, "unshard", models.before_unshard)
    for name in ("__init__", "__setstate__"):
        after(DecentralizedDataParallel, name, lambda model, *_: models.add(model, "decentralized"))
    before_call(DecentralizedDataParallel, "forward", boundary.on_forward)
    for cls in (Optimizer, torch.amp.GradScaler, *(getattr(lr_scheduler, name) for name in _SCHEDULERS)):
        after(cls, "__init__", models.add_companion)
    # Copies, and what was pushed or loaded, never see __init__. Schedulers lack this method.
    lr_scheduler.LRScheduler.__setstate__ = lambda self, state: vars(self).update(state)  # type: ignore[attr-defined]
    for cls in (Optimizer, torch.amp.GradScaler, lr_scheduler.LRScheduler):
        after(cls, "__setstate__", models.add_companion)
    before(torch.amp.GradScaler, "scale", boundary.on_scale)
    before(torch.amp.GradScaler, "step", updates.before_scaler_step)
    after(torch.amp.GradScaler, "step", updates.after_scaler_step)
    boundary.before_update.append(updates.before_update)
    boundary.after_update += [updates.after_update, refilling.on_training]


def watch_backward(models: Models, stopper: Stopper, boundary: StepBoundary) -> None:
    begin = _torch.nothing_compiled_below(boundary.begin_backward)
    end = _torch.nothing_compiled_below(boundary.end_backward)

    def backward(original: Callable[..., Any], outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        models.backward_passes += 1
        seen = begin(outputs) if kwargs.get("accumulate_grad") else None
        try:
            result = original(outputs, *args, **kwargs)
        except RuntimeError:
            stopper.raise_in_place_of_cut()  # DDP waits for its buckets in C++
            raise
        if seen:
            end(seen)
        return result

    around(torch.autograd, _torch.BACKWARD_FUNCTION, backward)
