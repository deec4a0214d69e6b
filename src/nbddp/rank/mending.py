"""Auditing and repairing this rank's models after a run that ended abnormally. The notebook decides what to do."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from torch.nn.parallel import DistributedDataParallel

from nbddp import _torch
from nbddp.decentralized import DecentralizedDataParallel
from nbddp.protocol import Audit, ModelAudit, ModelRepair, Repair
from nbddp.rank.models import Activity, Model, Models
from nbddp.rank.training_state import TrainingState, parameters_of


class Mender:
    def __init__(self, rank: int, models: Models, namespace: Mapping[str, Any]) -> None:
        self._rank, self._models, self._namespace = rank, models, namespace

    def audit(self, order: Audit, tainted: bool) -> tuple[ModelAudit, ...]:
        """``tainted`` says that this run queued an update behind a collective that was then aborted."""
        audits = (self._audit(model, target, order) for model, target in self._live())
        return tuple(dataclasses.replace(audit, tainted=tainted and audit.trained) for audit in audits)

    def repair(self, order: Repair) -> None:
        live = {model.key: (model, target) for model, target in self._live()}
        for repair in order.repairs:
            if repair.key in live:
                self._repair(*live[repair.key], repair)
        self._models.let_go()

    def _live(self) -> Iterator[tuple[Model, Any]]:
        for model in self._models.all():
            target = model.ref()
            # An FSDP module that has never run does not know yet whether it is a root.
            is_wrapper = isinstance(target, DistributedDataParallel | DecentralizedDataParallel)
            if is_wrapper or (target is not None and _torch.is_fsdp_root(target)):
                yield model, target

    def _audit(self, model: Model, target: Any, order: Audit) -> ModelAudit:
        took_part = self._models.task == order.run
        activity = model.activity if took_part else Activity()
        replicated = isinstance(target, DistributedDataParallel)
        before, after = activity.gradients_before, model.gradient_marks()
        changed = before is not None and _differ(before, after)
        if isinstance(target, DecentralizedDataParallel):
            return self._audit_decentralized(model.key, target, activity, changed)
        mid_backward = replicated and before is not None and _torch.is_mid_backward(target)
        # The forward pass may have been in an earlier cell.
        backward = ((changed and bool(after)) or mid_backward) and self._models.has_run_backward()
        details: dict[str, Any] = {}
        if replicated:
            rebuilt = _torch.has_rebuilt_buckets(target)
            model.ever_rebuilt_buckets |= rebuilt
            details = {
                "mid_backward": mid_backward,
                "buckets": (model.ever_rebuilt_buckets, rebuilt),
                "syncs_buffers": target.require_forward_param_sync,
            }
        if model.key in order.digests_of:
            details |= self._examine(model, replicated)
        return ModelAudit(
            key=model.key,
            label=self._label(target if replicated else _torch.fsdp_module(target)),
            kind=_kind(model, target),
            used=bool(activity.forwards) or activity.trained or backward,
            trained=activity.trained or backward,
            steps=activity.steps,
            torn=activity.updating,
            forwards=activity.forwards,
            mid_step=model.mid_step,
            gradients_changed=changed or bool(activity.steps),
            **details,
        )

    def _audit_decentralized(
        self, key: str, target: DecentralizedDataParallel, activity: Activity, gradients_changed: bool
    ) -> ModelAudit:
        trained = activity.trained or target.engine.is_mid_backward
        return ModelAudit(
            key=key,
            label=self._label(target),
            kind="decentralized",
            used=trained,
            trained=trained,
            torn=activity.updating,
            mid_backward=target.engine.is_mid_backward,
            gradients_changed=gradients_changed or bool(activity.steps),
            schedule=target.steps,
        )

    def _examine(self, model: Model, replicated: bool) -> dict[str, Any]:
        state = TrainingState(model, self._models)
        for scaler in state.scalers.values():
            _torch.finish_scaler_step(scaler, list(state.optimizers.values()))
        return {
            "digests": state.digests() if replicated else {},
            "other_parameters": state.has_other_parameters,
            "schedule": state.schedule(),
            "sharded_optimizer": state.has_sharded_optimizer,
        }

    def _label(self, module: Any) -> str:
        """The variable that holds it, if one does."""
        for name, value in list(self._namespace.items()):
            if not name.startswith("_") and (value is module or _torch.compiled_original(value) is module):
                return f"`{name}`"
        return f"the {type(getattr(module, 'module', module)).__name__} model"

    def _repair(self, model: Model, target: Any, repair: ModelRepair) -> None:
        if isinstance(target, DecentralizedDataParallel):
            target.engine.go_on_from(repair.step)
            if repair.clear_gradients:
                target.zero_grad()
            return
        if not isinstance(target, DistributedDataParallel):
            _torch.reset_fsdp(target, repair.clear_gradients)
        elif repair.rebuild_reducer:
            _torch.rebuild_reducer(target, model.builtin_hook)
            model.ever_rebuilt_buckets = False
        elif repair.reset:
            _torch.reset_reducer(target)
        if repair.reset or repair.clear_gradients:
            self._models.on_broken_step()
        if repair.sync_buffers:
            target.require_forward_param_sync = True
        if repair.clear_gradients:
            model.mid_step, model.synced = False, None
            optimizers = TrainingState(model, self._models).optimizers.values()
            own = target.parameters() if isinstance(target, DistributedDataParallel) else model.parameters()
            for parameter in itertools.chain(own, *map(parameters_of, optimizers)):
                parameter.grad = None
        if repair.source == self._rank:
            for rank in repair.targets:
                TrainingState(model, self._models).send(rank, target.process_group)
        elif repair.source is not None and self._rank in repair.targets:
            TrainingState(model, self._models).receive(repair.source, target.process_group)


def _kind(model: Model, target: Any) -> Literal["replicated", "sharded", "local"]:
    if not isinstance(target, DistributedDataParallel):
        return "sharded"
    hooks = [getattr(hook, "__name__", "") for hook, _ in _torch.comm_hooks(target)]
    return "local" if model.steps_alone or {"post_localSGD_hook", "noop_hook"} & set(hooks) else "replicated"


def _differ(before: list[tuple[Any, int]], after: list[tuple[Any, int]]) -> bool:
    return [(id(ref()), version) for ref, version in before] != [(id(ref()), version) for ref, version in after]
