"""A job's loop over epochs and steps."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch.optim.lr_scheduler import ReduceLROnPlateau

from nbddp.errors import NbddpError
from nbddp.protocol.rank import Redrawn
from nbddp.train import coordination, sink
from nbddp.train.arguments import check_choice
from nbddp.train.job import restoring, signals
from nbddp.train.job.feeds import Portion
from nbddp.train.job.folder import Saved
from nbddp.train.job.history import History, HistoryRow
from nbddp.train.job.nans import Buffers
from nbddp.train.job.plan import Plan
from nbddp.train.job.progress import ProgressLine
from nbddp.train.job.stepping import Outcome
from nbddp.train.world import own_rank, world_size
from nbddp.wording import count, name_ranks

Validate = Callable[[Callable[[], bool]], dict[str, float] | None]
_MOST_LOSSES_LEFT_TO_SCALER = 10
"""In a row. A lower scale mends gradients that overflow, but never a loss that does."""


class _Ballot(NamedTuple):
    """What a rank tells the others. Clocks, signals and callbacks differ, so the ranks decide together."""

    loss: float
    has_finite_gradients: float
    has_other_values: float
    is_time_to_save: float
    signal: float
    is_asked_to_stop: float
    has_other_parameters: float


class Loop:
    """Trains for a ``Job`` from its position to the last epoch, validating, saving and reporting on the way."""

    def __init__(
        self,
        plan: Plan,
        validate: Validate,
        epochs: int,
        request: signals.EndRequest,
        on_step: Callable[[], object] | None,
        on_epoch: Callable[[], object] | None,
    ) -> None:
        self._plan, self._at, self._epochs, self._request = plan, plan.position, epochs, request
        self._validate, self._on_step, self._on_epoch = validate, on_step, on_epoch
        self._saved_at = time.monotonic()
        self._save_is_due = self._stops = self._has_doubted_best = False
        self._signal = self._bad_in_a_row = self._skipped = 0
        self._history: History | None = None
        self._early_rows: list[HistoryRow] | None = []
        """Until the history is open, which for a new run is only once a step has worked."""
        self._groups = self._count_groups()
        self._start = Redrawn(plan.folder.absolute, plan.position.step)
        self._progress = ProgressLine(epochs, visible=own_rank() == 0)

    def run(self) -> None:
        try:
            self._plan.check_optimizer()
            if self._at.step:
                self._open_history()
            self._plan.wrapping.model.train()
            while self._at.epoch < self._epochs and not self._stops:
                self._train_epoch()
                if not self._stops:
                    self._end_epoch()
            self._vote()
            self._end_if_signalled(within_epoch=False)
        finally:
            self._plan.leave()
            if self._history:
                self._history.close()

    def _train_epoch(self) -> None:
        plan, at = self._plan, self._at
        with contextlib.closing(plan.feed.portions(at.epoch)) as portions:
            for portion in portions:
                values, own_loss = self._step(portion)
                if plan.scheduler is not None and plan.scheduler_interval == "step":
                    plan.scheduler.step()
                at.step += 1
                plan.latest_values |= values
                if math.isfinite(values["loss"]) or plan.on_nan == "continue":
                    at.samples += portion.samples
                    at.loss_sum += portion.samples * values["loss"]
                self._call(self._on_step)
                if not self._bad_in_a_row:
                    self._take_over_folder()
                self._record(HistoryRow(at.step, None, values))
                if own_loss is not None:
                    sink.current.own_point("loss", self._start, at.step, own_loss)
                self._progress.step(at.epoch + 1, portion.done, at.step, values["loss"])
                self._end_if_signalled(within_epoch=True)
                if self._stops:
                    self._note_stop(self._save(within_epoch=True))
                    break
                self._save_is_due |= plan.policy.is_step(at.step)
                if self._save_is_due and not portion.is_surely_last:  # after the last, the epoch's own will do
                    self._save(within_epoch=True)

    def _step(self, portion: Portion) -> tuple[dict[str, float], float | None]:
        """Returns the means over the ranks, and this rank's own loss if it had samples."""
        plan, values = self._plan, dict[str, float]()
        is_guarded, is_scaled = plan.on_nan != "continue", plan.stepper.scaler.is_enabled()
        buffers, ballots = Buffers(plan.wrapping.model) if is_guarded else None, list[_Ballot]()

        def may_update(outcome: Outcome) -> bool:
            ballots.extend(self._vote(outcome))
            values["loss"] = sum(ballot.loss for ballot in ballots) / world_size()
            if any(ballot.has_other_values for ballot in ballots):
                values.update(_means(coordination.from_each(outcome.others)))
            if self._at.step == self._start.step:
                check_choice("best", plan.policy.best, list(dict.fromkeys(["loss", *plan.metrics, *values])))
            is_sound = math.isfinite(values["loss"]) and all(ballot.has_finite_gradients for ballot in ballots)
            self._bad_in_a_row = 0 if is_sound or not is_guarded else self._bad_in_a_row + 1
            return not self._bad_in_a_row or (is_scaled and self._bad_in_a_row < _MOST_LOSSES_LEFT_TO_SCALER)

        plan.stepper.train(portion, is_guarded and not is_scaled, may_update)
        if buffers and self._bad_in_a_row:
            buffers.put_back()
            if not is_scaled or self._bad_in_a_row >= _MOST_LOSSES_LEFT_TO_SCALER:
                self._skip_or_stop(ballots)
        own = sum(portion.sizes)
        return values, ballots[own_rank()].loss * (portion.samples / world_size() / own) if own else None

    def _skip_or_stop(self, ballots: Sequence[_Ballot]) -> None:
        ranks = [rank for rank, ballot in enumerate(ballots) if not math.isfinite(ballot.loss)]
        what = f"the loss on {name_ranks(ranks)} is" if ranks else "the gradients are"
        text = f"In step {self._at.step + 1:,}, of epoch {self._at.epoch + 1}, {what} not finite."
        if self._plan.on_nan == "stop":
            lower = f"job.resume(epochs={self._epochs}, lr={self._plan.rates.now() / 10:.3g})"
            raise NbddpError(
                f"{text} The job has stopped before the update, and its checkpoints are as they were. To go on from "
                f'the last at a tenth of the rate: {lower}. To leave out such steps, make the job with on_nan="skip".'
            )
        self._skipped += 1
        if self._skipped == 1:
            self._progress.note(f"{text} It is skipped.")

    def _end_epoch(self) -> None:
        plan, at = self._plan, self._at
        scores = self._validate(lambda: bool(self._request.signal))
        if scores is None:
            self._vote()
            # A resumed job then has no batch left in this epoch, and validates.
            self._end_if_signalled(within_epoch=True, has_no_batch_left=True)
            return
        plan.feed.end_epoch()
        loss = at.loss_sum / at.samples if at.samples else math.nan
        if plan.scheduler is not None and plan.scheduler_interval == "epoch":
            watched = [scores.get(plan.policy.best, loss)] if isinstance(plan.scheduler, ReduceLROnPlateau) else []
            plan.scheduler.step(*watched)
        at.epoch, at.loss_sum, at.samples = at.epoch + 1, 0.0, 0
        values = {f"val/{name}": score for name, score in scores.items()}
        plan.latest_values |= values
        self._record(HistoryRow(at.step, at.epoch, values))
        self._progress.epoch(at.epoch, {"loss": loss, **values})
        if self._skipped > 1:
            self._progress.note(f"{count(self._skipped, 'step')} of this epoch were skipped.")
        self._skipped = 0
        self._doubt_best()
        self._call(self._on_epoch, always_votes=True)
        if self._stops or self._save_is_due or plan.policy.is_epoch(at.epoch) or at.epoch == self._epochs:
            path = self._save(within_epoch=False)
            if self._stops:
                self._note_stop(path)

    def _call(self, callback: Callable[[], object] | None, always_votes: bool = False) -> None:
        if callback:
            callback()
        if callback or always_votes:
            has_changed = self._plan.wrapping.has_changed()
            if any(ballot.has_other_parameters for ballot in self._vote(has_other_parameters=has_changed)):
                self._plan.wrapping.follow_callback()
                self._plan.check_optimizer()
        if self._groups != (groups := self._count_groups()):
            self._groups = groups
            self._plan.rates.schedule_new_groups()
            coordination.warn(
                "A callback has added a group to the optimizer, which a resume can neither add nor take away. So that "
                "it can go back to any checkpoint, give the optimizer all groups at the start: it skips frozen ones."
            )

    def _count_groups(self) -> int:
        return len(getattr(self._plan.stepper.optimizer, "param_groups", ()))

    def _vote(self, outcome: Outcome | None = None, has_other_parameters: bool = False) -> list[_Ballot]:
        plan, outcome = self._plan, outcome or Outcome(0.0, {})
        own = _Ballot(
            outcome.loss,
            outcome.has_finite_gradients,
            bool(outcome.others),
            plan.policy.is_time(time.monotonic() - self._saved_at),
            self._request.signal,
            plan.is_asked_to_stop,
            has_other_parameters,
        )
        ballots = [_Ballot(*row) for row in coordination.numbers_from_each(own)]
        self._save_is_due |= any(ballot.is_time_to_save for ballot in ballots)
        self._stops = any(ballot.is_asked_to_stop for ballot in ballots)
        self._signal = next((n for n in signals.ENDING if any(ballot.signal == n for ballot in ballots)), 0)
        return ballots

    def _end_if_signalled(self, within_epoch: bool, has_no_batch_left: bool = False) -> None:
        if not self._signal:
            return
        saved = f" and saved {self._save(within_epoch, has_no_batch_left)}" if within_epoch else ""
        cause = "Stopped" if self._signal == signal.SIGINT else f"Ended by {signal.Signals(self._signal).name}"
        self._progress.note(f"{cause} at step {self._at.step}{saved}. To go on: job.resume(epochs={self._epochs})")
        coordination.from_each(None)  # a launcher may kill the rest as soon as one rank has left
        raise signals.outcome(self._signal)

    def _note_stop(self, path: str) -> None:
        self._progress.note(f"Ended by job.stop() at step {self._at.step} and saved {path}.")

    def _doubt_best(self) -> None:
        policy = self._plan.policy
        if self._history and not self._has_doubted_best and policy.seems_upside_down(self._history.epochs):
            self._has_doubted_best = True
            coordination.warn(
                f"val/{policy.best} seems to be better when it is higher, but the lowest counts as the best. "
                'If so, make the job with best_mode="max". Until you give one, keep= spares the highest too.'
            )

    def _save(self, within_epoch: bool, has_no_batch_left: bool = False) -> str:
        plan, at = self._plan, self._at
        path = plan.folder.path / (Saved(at.epoch + 1, at.step) if within_epoch else Saved(at.epoch)).name
        if self._early_rows is not None and coordination.on_first(plan.folder.checkpoints):
            raise NbddpError(f"No step has been finite, so the checkpoints in {plan.folder.path} were not overwritten.")
        self._take_over_folder()
        coordination.on_first(lambda: self._history.flush() if self._history else None)
        plan.feed.before_save(at.epoch, within_epoch, has_no_batch_left)
        plan.save(path)
        restoring.forget_attempt(plan.wrapping.given)
        coordination.on_first(self._prune)
        self._saved_at, self._save_is_due = time.monotonic(), False
        return str(path)

    def _prune(self) -> None:
        assert self._history is not None
        plan = self._plan
        plan.folder.delete_beginning()
        plan.folder.delete(plan.policy.surplus(plan.folder, self._history.epochs, "val/loss" in plan.latest_values))

    def _take_over_folder(self) -> None:
        if self._early_rows is not None:
            coordination.on_first(lambda: self._plan.folder.delete(self._plan.folder.checkpoints()))
            self._open_history()

    def _open_history(self) -> None:
        def on_first() -> None:
            self._history = History(self._plan.folder.path, self._start, self._at.epoch, self._plan.tensorboard)

        coordination.on_first(on_first)
        rows, self._early_rows = self._early_rows, None
        for row in rows or ():
            self._record(row)

    def _record(self, row: HistoryRow) -> None:
        if self._early_rows is not None:
            self._early_rows.append(row)
        elif self._history:
            self._history.add(row)


def _means(by_rank: Sequence[dict[str, tuple[float, int]]]) -> dict[str, float]:
    parts = {name: [own[name] for own in by_rank if name in own] for sums in by_rank for name in sums}
    return {name: sum(total for total, _ in own) / sum(samples for _, samples in own) for name, own in parts.items()}
