"""A job's loop over epochs and steps."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from nbddp.protocol.rank import Redrawn
from nbddp.train import coordination, sink
from nbddp.train.checkpoint import checkpoint
from nbddp.train.data import Place, TrainingLoader
from nbddp.train.job import signals
from nbddp.train.job.folder import Folder, Saved
from nbddp.train.job.history import History, HistoryRow
from nbddp.train.job.policy import Policy
from nbddp.train.job.progress import ProgressLine
from nbddp.train.job.stepping import Stepper
from nbddp.train.world import collective_device, own_rank, world_size

Validate = Callable[[Callable[[], bool]], dict[str, float] | None]


@dataclass(frozen=True)
class Plan:
    """What a job was given."""

    folder: Folder
    model: nn.Module
    stepper: Stepper
    train: TrainingLoader
    accumulate: int
    scheduler: Any
    scheduler_interval: str
    policy: Policy
    tensorboard: bool
    state: dict[str, Any]


@dataclass
class JobPosition:
    """How far a job has trained, which ``Loop`` advances and each checkpoint saves."""

    epoch: int = 0
    """How many are complete."""
    step: int = 0
    loss_sum: float = 0.0
    samples: int = 0
    """Of the epoch under way, like ``loss_sum``."""


class Loop:
    """Trains for a ``Job`` from a position to the last epoch, validating, saving and reporting on the way."""

    def __init__(
        self, plan: Plan, validate: Validate, position: JobPosition, epochs: int, request: signals.EndRequest
    ) -> None:
        self._plan, self._at, self._epochs, self._request = plan, position, epochs, request
        self._validate = validate
        self._saved_at = time.monotonic()
        self._save_is_due = False
        self._history: History | None = None
        self._start = Redrawn(str(plan.folder.path.resolve()), position.step)
        self._steps_per_epoch = -(-len(plan.train) // plan.accumulate)
        steps_left = len(self._coming_steps()) + (epochs - position.epoch - 1) * self._steps_per_epoch
        self._progress = ProgressLine(epochs, steps_left, visible=own_rank() == 0)

    def run(self) -> None:
        try:
            coordination.on_first(self._open_history)
            self._plan.model.train()
            while self._at.epoch < self._epochs:
                self._train_epoch()
                self._end_epoch()
            self._end_if(self._vote()[1], within_epoch=False)
        finally:
            if self._history:
                self._history.close()

    def _coming_steps(self) -> list[list[int]]:
        """For each step that is left in this epoch, the sizes of its batches."""
        sizes, each = self._plan.train.coming_sizes(), self._plan.accumulate
        return [sizes[start : start + each] for start in range(0, len(sizes), each)]

    def _train_epoch(self) -> None:
        plan, at, steps = self._plan, self._at, self._coming_steps()
        batches = iter(plan.train)
        try:
            for number, sizes in enumerate(steps, 1):
                own_loss = float(plan.stepper.train(batches, sizes))
                if plan.scheduler is not None and plan.scheduler_interval == "step":
                    plan.scheduler.step()
                loss, ending = self._vote(own_loss)
                at.step += 1
                at.samples += sum(sizes) * world_size()
                at.loss_sum += sum(sizes) * world_size() * loss
                self._record(HistoryRow(at.step, None, {"loss": loss}))
                sink.current.own_point("loss", self._start, at.step, own_loss)
                self._progress.step(at.epoch + 1, 1 - (len(steps) - number) / self._steps_per_epoch, loss)
                self._end_if(ending, within_epoch=True)
                self._save_is_due |= plan.policy.is_step(at.step)
                if self._save_is_due and number < len(steps):  # after the last, the epoch's own will do
                    self._save(within_epoch=True)
            next(batches, None)  # so that the loader sees its epoch end
        finally:
            batches.close()  # type: ignore[attr-defined]  # a traceback would keep its workers alive

    def _end_epoch(self) -> None:
        plan, at = self._plan, self._at
        scores = self._validate(lambda: bool(self._request.signal))
        if scores is None:
            # A resumed job then has no batch left in this epoch, and validates.
            plan.train.go_to(Place(at.epoch, len(plan.train.sampler.dataset)))
            self._end_if(self._vote()[1], within_epoch=True)
            return
        loss = at.loss_sum / at.samples
        if plan.scheduler is not None and plan.scheduler_interval == "epoch":
            watched = [scores.get(plan.policy.best, loss)] if isinstance(plan.scheduler, ReduceLROnPlateau) else []
            plan.scheduler.step(*watched)
        at.epoch, at.loss_sum, at.samples = at.epoch + 1, 0.0, 0
        values = {f"val/{name}": score for name, score in scores.items()}
        self._record(HistoryRow(at.step, at.epoch, values))
        self._progress.epoch(at.epoch, {"loss": loss, **values})
        if self._save_is_due or plan.policy.is_epoch(at.epoch) or at.epoch == self._epochs:
            self._save(within_epoch=False)

    def _vote(self, loss: float = 0.0) -> tuple[float, int]:
        """The mean loss, and the signal that any rank has had. Clocks and signals differ, so ranks decide together."""
        is_time = self._plan.policy.is_time(time.monotonic() - self._saved_at)
        own = [loss, is_time, *(self._request.signal == n for n in signals.ENDING)]
        votes = torch.tensor(own, dtype=torch.float64, device=collective_device() if world_size() > 1 else "cpu")
        if world_size() > 1:
            dist.all_reduce(votes)
        total, due, *heard = votes.tolist()
        self._save_is_due |= bool(due)
        return total / world_size(), next((n for n, ranks in zip(signals.ENDING, heard, strict=True) if ranks), 0)

    def _end_if(self, ending: int, within_epoch: bool) -> None:
        if not ending:
            return
        saved = f" and saved {self._save(within_epoch)}" if within_epoch else ""
        cause = "Stopped" if ending == signal.SIGINT else f"Ended by {signal.Signals(ending).name}"
        self._progress.note(f"{cause} at step {self._at.step}{saved}. To go on: job.resume(epochs={self._epochs})")
        coordination.from_each(None)  # a launcher may kill the rest as soon as one rank has left
        raise signals.outcome(ending)

    def _save(self, within_epoch: bool) -> str:
        at = self._at
        path = self._plan.folder.path / (Saved(at.epoch + 1, at.step) if within_epoch else Saved(at.epoch)).name
        coordination.on_first(lambda: self._history.flush() if self._history else None)
        checkpoint.save(path, {**self._plan.state, "position": vars(at)})
        coordination.on_first(self._prune)
        self._saved_at, self._save_is_due = time.monotonic(), False
        return str(path)

    def _prune(self) -> None:
        assert self._history is not None
        self._plan.folder.delete(self._plan.policy.surplus(self._plan.folder.checkpoints(), self._history.epochs))

    def _open_history(self) -> None:
        self._history = History(self._plan.folder.path, self._start, self._at.epoch, self._plan.tensorboard)

    def _record(self, row: HistoryRow) -> None:
        if self._history:
            self._history.add(row)
