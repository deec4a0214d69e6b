"""Reporting on this rank's models after a run that ended abnormally. The notebook decides what to do."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nbddp import _torch
from nbddp.audits import FollowerAudit, ModelKind, PartAudit, Position, RankAudit, TrainingAudit, WrapperAudit
from nbddp.protocol import rank as p
from nbddp.rank.models import followers, samples
from nbddp.rank.models.registry import (
    Model,
    ModelActivity,
    Models,
    gradient_marks,
    gradients_differ,
    is_left_accumulating,
    parameters_of,
)
from nbddp.rank.models.trainings import Training, crc, name_of, trainings
from nbddp.rank.models.updates import Part, Record, Updates, schedulers_owed_a_step, settings_of, versions_of
from nbddp.train.checkpoint.values import is_sharded
from nbddp.train.entries import is_sharded_optimizer
from nbddp.train.replicas import checksum


class Auditor:
    """Answers the supervisor's ``Audit`` with the state of this rank's models and optimizers."""

    def __init__(self, models: Models, updates: Updates, namespace: Mapping[str, Any]) -> None:
        self._models, self._updates, self._namespace = models, updates, namespace

    def audit(self, order: p.Audit, is_tainted: bool, has_compiled_step: bool) -> RankAudit:
        """``is_tainted`` says that this run queued an update behind a collective that was then aborted."""
        took_part = self._models.task == order.run
        models = [model for model in self._models.all() if model.parameters()]
        wrappers = {model.key: self._audit_wrapper(model, took_part, is_tainted) for model in models}
        audits, trained = {}, list[torch.Tensor]()
        for key, training in trainings(self._models, self._updates, self._namespace).items():
            is_unseen = training.optimizer is None or has_compiled_step
            if took_part and self._is_active(training, wrappers, is_unseen):
                self._note_spoilage(training, is_tainted)
                audits[key] = TrainingAudit(is_active=True)
            if key in order.examined:
                audits[key] = self._examine(training, took_part, key in audits, is_unseen)
                trained += (parameter for part in training.parts for parameter in part.parameters)
        has_backward = took_part and self._models.backward_passes > 0
        if not (order.with_followers and took_part):
            return RankAudit(wrappers, audits, has_run_backward=has_backward)
        counters = followers.counters(self._namespace)
        return RankAudit(wrappers, audits, self._audit_followers(trained), counters, has_backward)

    # --- Wrappers

    def _audit_wrapper(self, model: Model, took_part: bool, is_tainted: bool) -> WrapperAudit:
        activity, adapter = model.activity if took_part else ModelActivity(), model.adapter
        state, before, now = adapter.condition(), activity.gradients_before, gradient_marks(model.parameters())
        changed = before is not None and gradients_differ(before, now)
        # The forward pass may have been in an earlier cell.
        has_backward = took_part and self._models.backward_passes > 0
        trained = activity.trained or (has_backward and ((changed and bool(now)) or state.is_mid_backward))
        changed |= trained and has_backward and adapter.kind == "sharded"  # FSDP2 keeps some gradients to itself
        return WrapperAudit(
            label=self._label(model),
            kind=adapter.kind,
            state=state,
            trained=trained,
            used=trained or activity.forwards_begun > 0 or (took_part and is_left_accumulating(model)),
            position=Position(activity.forwards_begun, activity.forwards_ended, activity.steps, model.mid_step),
            gradients_changed=trained and (changed or activity.steps > 0),
            is_changed_mid_step=activity.versions not in (None, _torch.versions(model.parameters())),
            is_spoilt=trained and (is_tainted or self._is_torn(model)),
        )

    def _is_torn(self, model: Model) -> bool:
        tracked = map(self._updates.of, self._models.companions(Optimizer))
        return any(each.record.is_updating and any(part.model is model for part in each.parts) for each in tracked)

    def _label(self, model: Model) -> str:
        name = self._name(model)
        return f"`{name}`" if name else f"the {type(model.adapter.inner).__name__} model"

    def _name(self, model: Model) -> str:
        return name_of(model.ref(), self._namespace) or name_of(model.adapter.inner, self._namespace)

    # --- Optimizers

    def _is_active(self, training: Training, wrappers: Mapping[str, WrapperAudit], is_unseen: bool) -> bool:
        """Whether this run has updated it, or has got as far as a gradient for it."""
        record = training.tracked.record
        if record.updates or record.is_updating or training.tracked.spoilage:
            return True
        if is_unseen or any(part.model for part in training.parts):
            return any(part.key in wrappers and wrappers[part.key].trained for part in training.parts)
        now = gradient_marks([parameter for part in training.parts for parameter in part.parameters])
        return self._models.backward_passes > 0 and bool(now) and gradients_differ(record.gradients_before, now)

    def _note_spoilage(self, training: Training, is_tainted: bool) -> None:
        tracked = training.tracked
        if is_tainted:
            tracked.spoilage = tracked.spoilage or "aborted"
        elif tracked.record.is_updating:
            tracked.spoilage = tracked.spoilage or "torn"

    def _examine(self, training: Training, took_part: bool, is_active: bool, is_unseen: bool) -> TrainingAudit:
        tracked, optimizer = training.tracked, training.optimizer
        record = tracked.record if took_part else Record()
        is_unseen = is_unseen and not record.updates
        for scaler in training.scalers if optimizer and took_part else ():
            _torch.finish_scaler_step(scaler, [optimizer] if optimizer else [])
        name = name_of(optimizer, self._namespace) if optimizer else ""
        named = [name_of(each, self._namespace) for each in [*training.schedulers, tracked.scaler()] if each]
        wrapped = [part for part in training.parts if part.model]
        settings = {number: crc(values) for number, values in record.settings.items()}
        return TrainingAudit(
            is_active=is_active,
            label=f"`{name}`" if name else f"the {type(optimizer).__name__} optimizer" if optimizer else "",
            names=tuple(filter(None, [name, *named])),
            parts={part.key: self._examine_part(part, record, is_unseen and took_part) for part in training.parts},
            is_unseen=is_unseen,
            is_sharded=optimizer is not None and is_sharded_optimizer(optimizer),
            updates=record.updates,
            turns=(record.first_turn, record.last_turn),
            is_mid_step=any(part.model.mid_step for part in wrapped if part.model) if wrapped else None,
            is_touched=record.updates > 0 and versions_of(tracked) != record.versions,
            spoilage=tracked.spoilage,
            settings={record.updates + 1: crc(settings_of(optimizer) if optimizer else None)} | settings,
            schedule=training.schedule(),
            is_owed_schedule=took_part and bool(schedulers_owed_a_step(tracked)),
            counters=training.counters(),
        )

    def _examine_part(self, part: Part, record: Record, is_unseen: bool) -> PartAudit:
        model, now = part.model, samples.digest(part.sampler.take())
        kind: ModelKind = "plain"
        if any(map(is_sharded, part.parameters)):
            kind = "sharded"
        elif model and model.adapter.keeps_replicas_equal() and not model.steps_alone:
            kind = "replicated"
        first, before = samples.digest(record.first.get(part.key)), [samples.digest(record.before.get(part.key))]
        if is_unseen and model:
            at_forward = list(map(samples.digest, model.activity.samples))
            first, before = next(iter(at_forward), None), at_forward[-2:]
            now = samples.digest(samples.Sampler(model.parameters()).take())
        elif not record.first:
            first = now
        name = self._name(model) if model else self._name_holding(part.parameters)
        return PartAudit(
            label=self._label(model) if model else name and f"`{name}`",
            name=name,
            kind=kind,
            has_buffers=model is not None and next(model.ref().buffers(), None) is not None,
            first=first,
            before=tuple(each for each in before if each is not None),
            after=samples.digest(record.after.get(part.key)),
            now=now,
            checksum=_checksum(part.parameters),
        )

    def _name_holding(self, parameters: list[torch.Tensor]) -> str:
        for name, value in followers.variables(self._namespace).items():
            held = value.parameters() if isinstance(value, nn.Module) else [value]
            if any(each is parameters[0] for each in held):
                return name
        return ""

    # --- All else

    def _audit_followers(self, trained: list[torch.Tensor]) -> dict[str, FollowerAudit]:
        optimizers = self._models.companions(Optimizer)
        stepped = [*trained, *(parameter for optimizer in optimizers for parameter in parameters_of(optimizer))]
        known = [*optimizers, *stepped, *(parameter.grad for parameter in stepped if parameter.is_leaf)]
        sharded = [model.ref() for model in self._models.all() if model.adapter.kind == "sharded"]
        known += (gathered for module in sharded for gathered in module.parameters() if not is_sharded(gathered))
        by_hand = {} if trained else followers.trainable(self._namespace, known)
        trained = trained or [tensor for tensors in by_hand.values() for tensor in tensors]
        found = followers.mirroring(self._namespace, trained, known) | by_hand if trained else {}
        return {
            name: FollowerAudit(
                checksum=_checksum(tensors),
                changes=_torch.versions(tensors),
                is_sharded=any(map(is_sharded, tensors)),
                is_trained=name in by_hand,
                has_gradients=name in by_hand and any(tensor.grad is not None for tensor in tensors),
            )
            for name, tensors in found.items()
        }


def _checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Shards differ on purpose, so of those only the counts of their changes are compared."""
    return crc(sorted(_torch.version(tensor) if is_sharded(tensor) else checksum(tensor) for tensor in tensors))
