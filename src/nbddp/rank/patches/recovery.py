"""What lets a rank see, release and mend. ``--no-recovery`` leaves all of it out."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler

from nbddp import _torch
from nbddp.decentralized import DecentralizedDataParallel
from nbddp.rank.boundary import StepBoundary
from nbddp.rank.collectives import Interceptor
from nbddp.rank.groups import NO_DEADLINE, Groups
from nbddp.rank.models import Models
from nbddp.rank.patches.wrapping import after, around, before
from nbddp.rank.waits import Waits

# The last three do not call their base's __init__.
_SCHEDULERS = ("LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler")


def remove_deadlines() -> None:
    around(dist.distributed_c10d, _torch.DEFAULT_TIMEOUT, lambda _default, _backend: NO_DEADLINE)


def watch_collectives(groups: Groups, interceptor: Interceptor, waits: Waits) -> object:
    """The dispatcher's kernels last as long as the returned object."""
    around(dist.distributed_c10d, _torch.GROUP_CREATION, _torch.with_plain_arguments(groups.create))
    wait = _torch.hidden_from_dynamo(waits.wait)
    around(dist.Work, "wait", lambda *args, **kwargs: wait(*args, **kwargs))
    return _torch.intercept_collectives(interceptor.make_kernel)


def watch_models(models: Models, boundary: StepBoundary) -> None:
    ddp, fsdp = DistributedDataParallel, _torch.fsdp_state_class()
    after(ddp, "__init__", lambda model, *_: models.add(model, model.process_group.group_name))
    after(ddp, "__setstate__", lambda model, *_: models.add(model, "copied"))
    after(ddp, _torch.DDP_BUILTIN_HOOK, models.on_builtin_hook)
    before(ddp, _torch.DDP_FORWARD_HOOK, boundary.on_forward)
    after(fsdp, _torch.FSDP_INIT_HOOK, lambda state, *_: models.add(state, "sharded"))
    after(fsdp, _torch.FSDP_FORWARD_HOOK, boundary.on_forward)
    for name in ("__init__", "__setstate__"):
        after(DecentralizedDataParallel, name, lambda model, *_: models.add(model, "decentralized"))
    before(DecentralizedDataParallel, "forward", boundary.on_forward)
    for cls in (Optimizer, torch.amp.GradScaler, *(getattr(lr_scheduler, name) for name in _SCHEDULERS)):
        after(cls, "__init__", models.add_companion)
    # Copies, and what was pushed or loaded, never see __init__. Schedulers lack this method.
    lr_scheduler.LRScheduler.__setstate__ = lambda self, state: vars(self).update(state)  # type: ignore[attr-defined]
    for cls in (Optimizer, torch.amp.GradScaler, lr_scheduler.LRScheduler):
        after(cls, "__setstate__", models.add_companion)
    boundary.before_update.append(models.before_step)
    boundary.after_update.append(models.after_step)
