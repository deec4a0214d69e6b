"""Carrying out the repairs that the notebook has planned."""

from collections.abc import Mapping
from typing import Any

from nbddp.audits import StateCopy, TrainingRepair, WrapperRepair
from nbddp.protocol import rank as p
from nbddp.rank.models.broadcasting import broadcast
from nbddp.rank.models.registry import Model, Models, is_left_accumulating
from nbddp.rank.models.trainings import Training, trainings
from nbddp.rank.models.updates import Updates, schedulers_owed_a_step
from nbddp.train import sink


class Repairer:
    """Carries out the supervisor's ``Repair`` on this rank's models and optimizers."""

    def __init__(self, rank: int, models: Models, updates: Updates, namespace: Mapping[str, Any]) -> None:
        self._rank, self._models, self._updates, self._namespace = rank, models, updates, namespace

    def repair(self, order: p.Repair) -> None:
        took_part = self._models.task == order.run
        for model in self._models.all():
            if model.key in order.wrappers and model.ref() is not None:
                self._repair_wrapper(model, order.wrappers[model.key], took_part)
        own = trainings(self._models, self._updates, self._namespace) if order.trainings else {}
        for key, repair in order.trainings.items():
            training = own.get(key) if took_part else None
            if training:
                self._finish_step(training, repair)
            for copy in repair.copies:
                self._copy(training, copy, own)
        self._models.let_go()

    def _repair_wrapper(self, model: Model, repair: WrapperRepair, took_part: bool) -> None:
        """A rank outside the run keeps its gradients. Its reducer is reset all the same, to agree with the others."""
        model.is_left_armed = repair.reset is None and model.mid_step and model.adapter.kind == "replicated"
        if repair.reset:
            model.adapter.reset(repair.reset)
        if repair.clears_gradients and took_part:
            model.adapter.clear_gradients()
            model.mid_step, model.synced = False, None
        if took_part and is_left_accumulating(model):
            model.ref().set_accumulate_grad(False)
            sink.notify("set_accumulate_grad was left on by the cell, and is off again, so that the model trains.")
        if repair.reset or repair.clears_gradients:
            self._models.on_broken_step()

    def _finish_step(self, training: Training, repair: TrainingRepair) -> None:
        for part in training.parts if repair.clears_gradients else ():
            for parameter in part.parameters:
                parameter.grad = None
        for scheduler in schedulers_owed_a_step(training.tracked) if repair.steps_schedulers else ():
            scheduler.step()
        if repair.accepts_spoilage:
            training.tracked.spoilage, training.tracked.record.is_updating = "", False

    def _copy(self, training: Training | None, copy: StateCopy, everything: Mapping[str, Training]) -> None:
        is_target = self._rank in copy.targets
        state = training.state(copy.parts) if training and (is_target or self._rank == copy.source) else None
        if training and is_target and copy.parts:
            training.tracked.spoilage = "half copied"
        state = broadcast(state, copy.source, copy.targets)
        if training and is_target:
            others = {each.tracked.scaler() for each in everything.values()} - {training.tracked.scaler()}
            training.take(state, copy.parts, others if training.tracked.scaler() else ())
            training.tracked.spoilage, record = "", training.tracked.record
            record.updates, record.is_updating, record.is_counted = copy.updates, False, True
