"""``Job``: starting, resuming and evaluating a training run that lives in a folder."""

import contextlib
import copy
import functools
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from nbddp.errors import CheckpointError, DamagedCheckpointError, UsageError
from nbddp.train import coordination
from nbddp.train.arguments import check_choice, check_positive
from nbddp.train.checkpoint import hosts
from nbddp.train.checkpoint.checkpoint import Checkpoint, PathLike
from nbddp.train.checkpoint.values import has_shards, is_sharded
from nbddp.train.data import EvaluationLoader, TrainingLoader
from nbddp.train.entries import ModelEntry
from nbddp.train.fetching import workers_shielded
from nbddp.train.job import checks, evaluation, history, nans, restoring, signals, stepping
from nbddp.train.job.folder import Folder, Saved
from nbddp.train.job.loop import Loop
from nbddp.train.job.plan import Plan
from nbddp.train.job.policy import Policy
from nbddp.train.job.stepping import Step
from nbddp.train.job.wrapping import Wrapping
from nbddp.train.self_stepping import self_stepping

Which = int | PathLike | None
Callback = Callable[["Job"], object]


class Job:
    """A training loop that can be stopped at any step and resumed exactly. All ranks make it, and call its methods.

    ``step(model, batch)`` returns the batch's mean loss, or a dict with ``"loss"`` and other values to chart::

        job = nbddp.Job("runs/digits", model=model, optimizer=optimizer, step=step, train=nbddp.loader(data, 32))
        job.start(epochs=30)
        job.resume(ckpt=20, epochs=60, lr=1e-4)

    The options are in docs/jobs.md.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        step: Step,
        train: Any,
        val: Any = None,
        metrics: Mapping[str, Step] | None = None,
        scheduler: Any = None,
        scheduler_interval: str = "epoch",
        precision: str = "fp32",
        accumulate: int = 1,
        clip_norm: float | None = None,
        sync_batchnorm: bool = False,
        save_every_epochs: int | None = 1,
        save_every_steps: int | None = None,
        save_every_minutes: float | None = None,
        keep: int | None = None,
        best: str = "loss",
        best_mode: str | None = None,
        tensorboard: bool = False,
        state: Mapping[str, Any] | None = None,
        on_step: Callback | None = None,
        on_epoch: Callback | None = None,
        on_nan: str = "stop",
    ) -> None:
        checks.check_folder(folder)
        checks.check_parts(model, step)
        if self_stepping(model):
            checks.check_left_to_wrapper(optimizer=optimizer, scheduler=scheduler, clip_norm=clip_norm)
        else:
            checks.check_optimizer(model, optimizer)
        checks.check_loaders(train, val)
        checks.check_callbacks(on_step=on_step, on_epoch=on_epoch)
        checks.check_state(state := {} if state is None else state)
        self._metrics, self._val = checks.checked_metrics(metrics or {}, val), val
        if val is None or not isinstance(best, str):  # else it may be a value that step returns
            check_choice("best", best, ["loss", *self._metrics])
        check_choice("precision", precision, stepping.PRECISIONS)
        intervals = ["epoch"] if isinstance(scheduler, ReduceLROnPlateau) else ["epoch", "step"]
        check_choice("scheduler_interval", scheduler_interval, intervals)
        check_choice("on_nan", on_nan, nans.CHOICES)
        check_positive("accumulate", accumulate, optional=False)
        check_positive("clip_norm", clip_norm, whole=False)
        policy = Policy(save_every_epochs, save_every_steps, save_every_minutes, keep, best, best_mode)
        if tensorboard:
            history.summary_writer()
        self._folder, wrapping = Folder(Path(folder).expanduser()), Wrapping(model, sync_batchnorm)
        self._plan = Plan(
            folder=self._folder,
            wrapping=wrapping,
            stepper=stepping.Stepper(wrapping, optimizer, step, precision, clip_norm),
            train=train,
            accumulate=accumulate,
            scheduler=scheduler,
            scheduler_interval=scheduler_interval,
            policy=policy,
            metrics=tuple(self._metrics),
            tensorboard=tensorboard,
            users_state=state,
            on_nan=on_nan,
        )
        self._on_step, self._on_epoch = on_step, on_epoch

    @property
    def model(self) -> nn.Module:
        """As it was given: without the wrapper that the job may have put around it."""
        return self._plan.wrapping.given

    @property
    def epoch(self) -> int:
        """How many are complete."""
        return self._plan.position.epoch

    @property
    def step(self) -> int:
        """How many are done, in all epochs together."""
        return self._plan.position.step

    @property
    def values(self) -> dict[str, float]:
        """The latest of each name that it charts, such as ``loss`` and ``val/loss``. They are the same on all ranks."""
        return dict(self._plan.latest_values)

    def start(self, epochs: int, *, overwrite: bool = False) -> None:
        """Train the model as it is now, from epoch 1. ``overwrite`` deletes the folder's checkpoints after a step."""
        with self._writing(epochs) as request:
            coordination.on_first(lambda: None if overwrite else self._refuse_to_overwrite(epochs))
            self._plan.begin()
            self._run(epochs, request)

    def resume(self, ckpt: Which = None, *, epochs: int, lr: float | Sequence[float] | None = None) -> None:
        """Train up to epoch ``epochs``, from the end of epoch ``ckpt``, from ``"best"``, or from the latest checkpoint.

        If there is none, and none was asked for, it starts. Later checkpoints are set aside. ``lr`` sets the learning
        rate now, and scales the rest of the schedule alike.
        """
        rates = self._plan.rates.checked(lr)
        with self._writing(epochs) as request:
            if found := self._open(ckpt):
                self._restore(*found, epochs, ckpt, rates)
            else:
                self._begin_again(epochs, rates)
            self._run(epochs, request)

    def stop(self) -> None:
        """From a callback, on any rank: all save after this step or epoch, and ``start`` or ``resume`` returns."""
        self._plan.is_asked_to_stop = True

    def evaluate(self, ckpt: Which = None) -> dict[str, float]:
        """The loss and metrics over ``val``, of a checkpoint or of the live model, which is left as it was."""
        if self._val is None:
            raise UsageError("This job has no validation data. Pass val=nbddp.loader(val_set, 32, train=False) to Job.")
        self._plan.renew(trains=False)
        with contextlib.nullcontext() if ckpt is None else self._weights_of(ckpt):
            return self._validate(lambda: False) or {}

    def __repr__(self) -> str:
        return f"<nbddp.Job in {self._folder.path}; checkpoints: {self._folder.listing()}>"

    # --- Training

    @contextlib.contextmanager
    def _writing(self, epochs: int) -> Iterator[signals.EndRequest]:
        check_positive("epochs", epochs, optional=False)
        with signals.deferred() as request, contextlib.ExitStack() as held:

            def take_folder() -> None:
                held.enter_context(self._folder.locked())
                self._folder.sweep()

            coordination.on_first(take_folder)
            held.enter_context(self._plan.running())
            for batches in (self._plan.train, self._val):
                if isinstance(batches, TrainingLoader | EvaluationLoader):
                    batches.fetcher.shield_workers()
                else:
                    held.enter_context(workers_shielded(batches))
            if has_shards(self.model):  # now, and not an epoch later
                coordination.on_first(hosts.new_shared_folder(self._folder.path / Saved(0).name).rmdir)
            yield request

    def _run(self, epochs: int, request: signals.EndRequest) -> None:
        callbacks = [callback and functools.partial(callback, self) for callback in (self._on_step, self._on_epoch)]
        Loop(self._plan, self._validate, epochs, request, *callbacks).run()

    def _refuse_to_overwrite(self, epochs: int) -> None:
        if self._folder.checkpoints():
            raise CheckpointError(
                f"{self._folder.path} has checkpoints ({self._folder.listing()}). To go on from the latest: "
                f"job.resume(epochs={epochs}). To delete them: job.start(epochs={epochs}, overwrite=True)"
            )

    def _begin_again(self, epochs: int, rates: list[float] | None) -> None:
        """With no checkpoint. An attempt that failed before its first is taken back."""
        plan = self._plan
        made_anew = restoring.made_anew_since_attempt(self.model, self._folder.absolute, plan.trained())
        if made_anew is not None:
            try:
                plan.restore(
                    Checkpoint(self._folder.beginning), "the first attempt", epochs, rates is not None, made_anew
                )
            except CheckpointError as error:
                raise CheckpointError(
                    "This model was trained here before, with no checkpoint, and cannot be put back as it was. "
                    f"To train it as it is now: job.start(epochs={epochs})\n{error}"
                ) from None
            coordination.notify("The last attempt left no checkpoint, so this starts again from where that one did.")
        plan.begin(rates, keeps_data=made_anew is not None)

    def _restore(
        self, saved: Saved, checkpoint: Checkpoint, epochs: int, asked: Which, rates: list[float] | None
    ) -> None:
        plan, where = self._plan, str(self._folder.path / saved.name)
        if asked not in (None, "latest") and saved.epoch > epochs:
            raise UsageError(
                f"resume(ckpt={asked!r}, epochs={epochs}): epochs counts from the start of the run, and this "
                f"checkpoint is of epoch {saved.epoch}. Try epochs={saved.epoch + epochs}"
            )
        plan.restore(checkpoint, where, epochs, has_new_rate=rates is not None)
        restoring.warn_of_unused(checkpoint, plan.state(), where)
        plan.set_rates(rates)
        done = ", so there is nothing left to train" if plan.position.epoch >= epochs else ""
        coordination.notify(f"Resumed from {where}{done}.")
        if not plan.is_finite():
            finite = coordination.on_first(lambda: plan.policy.last_finite(self._folder))
            way_back = f" The last that are finite: job.resume({finite.name!r}, epochs={epochs})" if finite else ""
            coordination.warn(f"The weights in {where} are not finite.{way_back}")
        if aside := coordination.on_first(lambda: self._folder.set_aside_after(saved)):
            coordination.notify(f"The later checkpoints are now in {aside}.")

    # --- Finding checkpoints

    def _open(self, ckpt: Which) -> tuple[Saved, Checkpoint] | None:
        """The newest of those that ``ckpt`` can mean that is whole."""
        self._check_other_hosts()
        candidates = coordination.on_first(lambda: self._candidates(ckpt))
        for saved in reversed(candidates):
            try:
                return saved, Checkpoint(self._folder.path / saved.name)
            except DamagedCheckpointError as error:
                if saved == candidates[0]:
                    raise
                coordination.warn(f"{str(error).rpartition('. ')[0]}. Falling back to the checkpoint before it.")
        return None

    def _check_other_hosts(self) -> None:
        own: list[Saved] = []
        with contextlib.suppress(OSError):  # only rank 0 needs to be able to read the folder
            own = self._folder.checkpoints()[-1:]
        if hosts.is_on_first(f"The run in {self._folder.path}", bool(own)):
            latest = coordination.from_each(own)
            if (rank := latest.index(max(latest))) != 0:
                coordination.warn(
                    f"On rank {rank}, {self._folder.path} is another folder, with the later {latest[rank][0].name}. "
                    "Only rank 0's counts."
                )

    def _candidates(self, ckpt: Which) -> list[Saved]:
        existing = self._folder.checkpoints()
        if ckpt is None or (ckpt == "latest" and existing):
            return existing
        if ckpt == "best":
            wanted = [self._plan.policy.best_of(self._folder, history.read(self._folder.path))]
        elif isinstance(ckpt, numbers.Integral):
            wanted = [Saved(int(ckpt))]
        elif isinstance(ckpt, str | os.PathLike):
            paths = (Path(ckpt).resolve(), (self._folder.path / ckpt).resolve())
            wanted = [saved for saved in existing if (self._folder.path / saved.name).resolve() in paths]
        else:
            raise UsageError(f"ckpt={ckpt!r}: expected an epoch, 'latest', 'best' or a checkpoint's name. Try ckpt=1")
        if found := [saved for saved in existing if saved in wanted]:
            return found
        unscored = " The best is chosen on val=, at the end of an epoch." if ckpt == "best" else ""
        raise CheckpointError(
            f"{self._folder.path} has no checkpoint {ckpt!r}. It has: {self._folder.listing()}.{unscored}"
        )

    # --- Evaluation

    def _validate(self, is_called_off: Callable[[], bool]) -> dict[str, float] | None:
        model = self._plan.wrapping.model
        return {} if self._val is None else evaluation.evaluate(model, self._val, self._measure, is_called_off)

    def _measure(self, batch: Any) -> dict[str, Any]:
        stepper = self._plan.stepper
        loss, others = stepper.outputs(batch)
        return {"loss": loss} | others | {name: stepper.apply(f, batch) for name, f in self._metrics.items()}

    @contextlib.contextmanager
    def _weights_of(self, ckpt: Which) -> Iterator[None]:
        found, entry = self._open(ckpt), ModelEntry(self._plan.wrapping.model)
        assert found is not None
        live = entry.state()
        live.update({key: _spare_copy(value) for key, value in live.items()})
        try:
            found[1].restore({"model": entry})
            yield
        finally:
            with signals.deferred():  # a Stop here would leave a mixture of two models
                entry.restore(live)


def _spare_copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone() if is_sharded(value) else value.to("cpu", copy=True)
    return copy.deepcopy(value)
