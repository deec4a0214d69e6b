"""What a job was given and how far it has come: all that its checkpoints hold."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from nbddp.train import coordination
from nbddp.train.checkpoint import checkpoint
from nbddp.train.checkpoint.checkpoint import Checkpoint
from nbddp.train.job import restoring
from nbddp.train.job.feeds import Feed, feed_for
from nbddp.train.job.folder import Folder
from nbddp.train.job.policy import Policy
from nbddp.train.job.rates import Rates, Settings
from nbddp.train.job.stepping import Stepper
from nbddp.train.job.wrapping import Wrapping
from nbddp.train.numbers import are_finite
from nbddp.train.self_stepping import self_stepping


@dataclass
class JobPosition:
    """How far a job has trained, which ``Loop`` advances and each checkpoint saves."""

    epoch: int = 0
    """How many are complete."""
    step: int = 0
    loss_sum: float = 0.0
    samples: int = 0
    """Of the epoch under way, like ``loss_sum``."""


@dataclass
class Plan:
    """``Job`` begins or restores it, and ``Loop`` advances and saves it. Every method is for all ranks together."""

    folder: Folder
    wrapping: Wrapping
    stepper: Stepper
    train: Any
    accumulate: int
    scheduler: Any
    scheduler_interval: str
    policy: Policy
    metrics: tuple[str, ...]
    tensorboard: bool
    users_state: Mapping[str, Any]
    on_nan: str

    position: JobPosition = field(default_factory=JobPosition)
    latest_values: dict[str, float] = field(default_factory=dict)
    is_asked_to_stop: bool = False
    feed: Feed = field(init=False, repr=False)
    _settings_at_start: Settings | None = None
    _has_unsaved_rate: bool = False

    @property
    def rates(self) -> Rates:
        if self.stepper.optimizer is not None:
            return Rates([(self.stepper.optimizer, self.scheduler)])
        engines = [wrapper.engine for wrapper in self_stepping(self.wrapping.model)]
        return Rates([(bucket.optimizer, bucket.scheduler) for engine in engines for bucket in engine.buckets])

    def renew(self, trains: bool = True) -> None:
        self.wrapping.renew(trains)
        self.stepper.renew()

    def check_optimizer(self) -> None:
        """After the user has had the chance to unfreeze parameters, or to add groups of them."""
        if (optimizer := self.stepper.optimizer) is None:
            return
        self.rates.schedule_new_groups()
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if lacking := [name for name, parameter in self.wrapping.unfrozen().items() if id(parameter) not in held]:
            coordination.warn(
                f"The optimizer lacks {lacking[0]}, which has been unfrozen, so that does not train. Add it with "
                "optimizer.add_param_group, or make the optimizer from all of model.parameters(), frozen or not."
            )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.renew()
        self.feed, self.is_asked_to_stop = feed_for(self.train, self.accumulate), False
        try:
            yield
        finally:
            self.feed.close()

    def trained(self) -> dict[str, Any]:
        """Besides the model."""
        return {"optimizer": self.stepper.optimizer, "scheduler": self.scheduler, **self.users_state}

    def state(self) -> dict[str, Any]:
        own: dict[str, Any] = {"model": self.wrapping.model, "optimizer": self.stepper.optimizer}
        own |= {"scaler": self.stepper.scaler, "train": self.feed.state, "scheduler": self.scheduler}
        if self.stepper.optimizer is None:  # a decentralized model has its own
            del own["scaler"]
        return {name: value for name, value in own.items() if value is not None} | dict(self.users_state)

    def is_finite(self) -> bool:
        model = self.wrapping.model
        buffers = [own for layer in model.modules() if hasattr(layer, "running_mean") for own in layer.buffers(False)]
        return all(coordination.from_each(are_finite([*model.parameters(), *buffers])))

    def begin(self, rates: list[float] | None = None, keeps_data: bool = False) -> None:
        """Save the state before the first step, so that a failure before the first checkpoint can be taken back."""
        self.position, self.latest_values = JobPosition(), {}
        self._settings_at_start = self.rates.settings()
        self.set_rates(rates)
        self.wrapping.settle()
        if not keeps_data:
            self.feed.begin()
        if any(map(nn.parameter.is_lazy, self.wrapping.model.parameters())):
            coordination.on_first(self.folder.delete_beginning)
        else:
            self.feed.before_save(0, is_within=False, has_no_batch_left=False)
            self.save(self.folder.beginning)
        restoring.note_attempt(self.wrapping.given, self.folder.absolute, self.trained())

    def set_rates(self, rates: list[float] | None) -> None:
        if rates:
            self.rates.set(rates)
            self._has_unsaved_rate = True

    def save(self, path: Path) -> None:
        job = {
            "is_finite": self.is_finite(),
            "values": self.latest_values,
            "settings": self._settings_at_start,
            "parameters": self.wrapping.state(),
        }
        # Each rank may have made up a name for the folder, as from the time. Rank 0's is the one.
        checkpoint.save(coordination.from_each(path)[0], {**self.state(), "position": vars(self.position), "job": job})
        self._has_unsaved_rate = False

    def leave(self) -> None:
        """At the end of a run, however that came."""
        if not self._has_unsaved_rate:
            self.rates.leave()

    def restore(
        self, saved: Checkpoint, where: str, epochs: int, has_new_rate: bool, left_alone: Collection[str] = ()
    ) -> None:
        plain, yours = saved.plain_values(), self.rates.settings()
        job = plain.get("job", {})
        if job:
            self.wrapping.restore(job["parameters"])
        self.wrapping.settle()
        self.renew()
        own = {name: value for name, value in self.state().items() if name not in self.users_state}
        restoring.restore(saved, own, self.users_state, where, left_alone)
        self.position, self.latest_values = JobPosition(**plain["position"]), job.get("values", {})
        self._settings_at_start, self._has_unsaved_rate = job.get("settings"), False
        if undone := self.rates.undone(yours, self._settings_at_start, has_new_rate):
            rate = self.rates.rate_to_ask_for(yours)
            is_of_rate = any("learning rate" in text for text in undone)
            advice = f"To go on at your rate: job.resume(epochs={epochs}, lr={rate})" if is_of_rate else ""
            advice = advice or "To train with your settings, start a job in a new folder."
            coordination.warn(f"As in {where}, {'; '.join(undone)}. {advice}")
        if changed := self.rates.changed_functions(yours, self._settings_at_start or {}):
            coordination.warn(f"Since {where}, {'; '.join(changed)}. No function is saved, so yours applies from here.")
        self.rates.leave()
        if reason := self.feed.restarts_epoch():
            self.position.loss_sum, self.position.samples = 0.0, 0
            coordination.warn(
                f"This restarts epoch {self.position.epoch + 1} from its first batch, with the weights of step "
                f"{self.position.step:,}. {reason}."
            )
