"""``Job``: starting, resuming and evaluating a training run that lives in a folder."""

import contextlib
import copy
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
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
from nbddp.train.data import EvaluationLoader, Place, TrainingLoader
from nbddp.train.entries import ModelEntry, entry_for
from nbddp.train.job import evaluation, history, signals, stepping
from nbddp.train.job.folder import Folder, Saved
from nbddp.train.job.loop import JobPosition, Loop, Plan
from nbddp.train.job.policy import Policy
from nbddp.train.job.stepping import Step
from nbddp.train.self_stepping import self_stepping
from nbddp.train.world import own_rank

Which = int | PathLike | None


class Job:
    """A training loop that can be stopped at any step and resumed exactly. All ranks make it, and call its methods.

    ``step(model, batch)`` returns the batch's mean loss. ``train`` and ``val`` come from ``nbddp.loader``::

        job = nbddp.Job("runs/digits", model=model, optimizer=optimizer, step=step, train=nbddp.loader(data, 32))
        job.start(epochs=30)
        job.resume(ckpt=20, epochs=60)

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
        best_mode: str = "min",
        tensorboard: bool = False,
    ) -> None:
        _check_parts(model, step)
        if self_stepping(model):
            _check_left_to_wrapper(optimizer=optimizer, scheduler=scheduler, clip_norm=clip_norm)
        else:
            _check_optimizer(model, optimizer)
        _check_loaders(train, val)
        self._metrics, self._val = _checked_metrics(metrics or {}, val), val
        check_choice("best", best, ["loss", *self._metrics])
        check_choice("precision", precision, stepping.PRECISIONS)
        intervals = ["epoch"] if isinstance(scheduler, ReduceLROnPlateau) else ["epoch", "step"]
        check_choice("scheduler_interval", scheduler_interval, intervals)
        check_positive("accumulate", accumulate, optional=False)
        check_positive("clip_norm", clip_norm, whole=False)
        policy = Policy(save_every_epochs, save_every_steps, save_every_minutes, keep, best, best_mode)
        if tensorboard:
            history.summary_writer()
        for batches in (train, val) if val is not None else (train,):
            batches.fetcher.shield_workers()
        self._folder, self._model = Folder(Path(folder).expanduser()), stepping.prepare(model, sync_batchnorm)
        stepper = stepping.Stepper(self._model, optimizer, step, precision, clip_norm)
        state = {"model": self._model, "optimizer": optimizer, "scaler": stepper.scaler, "train": train}
        state |= {} if scheduler is None else {"scheduler": scheduler}
        if optimizer is None:  # they are part of a decentralized model
            del state["optimizer"], state["scaler"]
        self._plan = Plan(
            self._folder,
            self._model,
            stepper,
            train,
            accumulate,
            scheduler,
            scheduler_interval,
            policy,
            tensorboard,
            state,
        )

    def start(self, epochs: int, *, overwrite: bool = False) -> None:
        """Train the model as it is now, from epoch 1. ``overwrite`` deletes the checkpoints that the folder has."""
        with self._writing(epochs) as request:
            coordination.on_first(lambda: self._clear(epochs, overwrite))
            self._run(self._beginning(), epochs, request)

    def resume(self, ckpt: Which = None, *, epochs: int) -> None:
        """Train up to epoch ``epochs``, from the end of epoch ``ckpt``, from ``"best"``, or from the latest checkpoint.

        If there is none, and none was asked for, it starts. Later checkpoints are set aside.
        """
        with self._writing(epochs) as request:
            found = self._open(ckpt)
            self._run(self._restore(*found, epochs, ckpt) if found else self._beginning(), epochs, request)

    def evaluate(self, ckpt: Which = None) -> dict[str, float]:
        """The loss and metrics over ``val``, of a checkpoint or of the live model, which is left as it was."""
        if self._val is None:
            raise UsageError("This job has no validation data. Pass val=nbddp.loader(val_set, 32, train=False) to Job.")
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
                self._folder.lock()
                held.callback(self._folder.unlock)
                self._folder.sweep()

            coordination.on_first(take_folder)
            if has_shards(self._model):  # now, and not an epoch later
                coordination.on_first(hosts.new_shared_folder(self._folder.path / Saved(0).name).rmdir)
            yield request

    def _run(self, position: JobPosition, epochs: int, request: signals.EndRequest) -> None:
        Loop(self._plan, self._validate, position, epochs, request).run()

    def _clear(self, epochs: int, overwrite: bool) -> None:
        if self._folder.checkpoints() and not overwrite:
            raise CheckpointError(
                f"{self._folder.path} has checkpoints ({self._folder.listing()}). To go on from the latest: "
                f"job.resume(epochs={epochs}). To delete them: job.start(epochs={epochs}, overwrite=True)"
            )
        self._folder.delete(self._folder.checkpoints())

    def _beginning(self) -> JobPosition:
        self._plan.train.go_to(Place(0))
        return JobPosition()

    def _restore(self, saved: Saved, checkpoint: Checkpoint, epochs: int, asked: Which) -> JobPosition:
        if asked not in (None, "latest") and saved.epoch > epochs:
            raise UsageError(
                f"resume(ckpt={asked!r}, epochs={epochs}): epochs counts from the start of the run, and this "
                f"checkpoint is of epoch {saved.epoch}. Try epochs={saved.epoch + epochs}"
            )
        entries = {name: entry for name, value in self._plan.state.items() if (entry := entry_for(name, value))}
        checkpoint.resume(entries)
        position = JobPosition(**checkpoint.plain_values()["position"])
        done = ", so there is nothing left to train" if position.epoch >= epochs else ""
        coordination.notify(f"Resumed from {self._folder.path / saved.name}{done}.")
        if aside := coordination.on_first(lambda: self._folder.set_aside_after(saved)):
            coordination.notify(f"The later checkpoints are now in {aside}.")
        return position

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
            wanted = [self._plan.policy.best_of(existing, history.read(self._folder.path))]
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
        return {} if self._val is None else evaluation.evaluate(self._model, self._val, self._measure, is_called_off)

    def _measure(self, batch: Any) -> dict[str, Any]:
        stepper = self._plan.stepper
        return {"loss": stepper.loss(batch)} | {name: stepper.apply(f, batch) for name, f in self._metrics.items()}

    @contextlib.contextmanager
    def _weights_of(self, ckpt: Which) -> Iterator[None]:
        found, entry = self._open(ckpt), ModelEntry(self._model)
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


def _check_parts(model: Any, step: Any) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"Job(model=) takes a torch Module, not {model!r}.")
    if not callable(step):
        raise UsageError(f"Job(step=) takes a function step(model, batch) that returns the loss, not {step!r}.")


def _check_left_to_wrapper(**options: Any) -> None:
    homes = {"optimizer": "optim_fn", "scheduler": "lr_scheduler_fn", "clip_norm": "grad_clip_norm"}
    for name, value in options.items():
        if value is not None:
            raise UsageError(
                f"Job({name}=): a decentralized model takes its own steps. Leave {name} out, and give "
                f"{homes[name]}= to DecentralizedDataParallel."
            )


def _check_optimizer(model: nn.Module, optimizer: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"Job(optimizer=) takes a torch Optimizer, not {optimizer!r}.")
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if stepped.isdisjoint(map(id, model.parameters())):
        raise UsageError("This optimizer has none of this model's parameters. Make it again from model.parameters().")


def _check_loaders(train: Any, val: Any) -> None:
    if not isinstance(train, TrainingLoader):
        raise UsageError("Job needs a loader that knows its place in the epoch. Try train=nbddp.loader(train_set, 32)")
    if val is not None and not isinstance(val, EvaluationLoader):
        raise UsageError("Job must see each validation sample once. Try val=nbddp.loader(val_set, 32, train=False)")
    for name, batches in (("train", train), ("val", val)):
        if batches is not None and not (len(batches) if name == "train" else len(batches.sampler.dataset)):
            raise UsageError(f"Job({name}=): the loader has no batch on rank {own_rank()}. Give it more samples.")


def _checked_metrics(metrics: Any, val: Any) -> dict[str, Step]:
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())) or "loss" in metrics:
        raise UsageError("Job(metrics=) takes functions of (model, batch) by name, 'loss' aside. Try {'accuracy': f}")
    if metrics and val is None:
        raise UsageError("Metrics are measured on validation data. Pass val=nbddp.loader(val_set, 32, train=False).")
    return dict(metrics)
