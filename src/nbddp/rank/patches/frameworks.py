"""Lightning, fastai, Accelerate and Transformers: charts of logs, a second run, and ranks that train alone."""

import contextlib
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from nbddp.errors import UsageError
from nbddp.rank import frames
from nbddp.rank.models.registry import Models, Progress
from nbddp.rank.patches.wrapping import ImportWatcher, after, around, before
from nbddp.train.logging import log

_NOT_CHARTED = ("epoch", "step", "total_flos")
_NOT_CHARTED_ENDINGS = ("_runtime", "_per_second", "_preparation_time")


class Frameworks:
    """Patches Lightning, fastai, Accelerate, Transformers and tqdm on a rank, each when the user imports it."""

    def __init__(self, world_size: int, models: Models) -> None:
        self._world_size, self._models = world_size, models
        self._ranks_in_run = 0
        self._accelerator_made = False
        self._logged_at: dict[str, int] = {}
        self._accelerators: weakref.WeakSet[Any] = weakref.WeakSet()
        callbacks: dict[str, Callable[[ModuleType], None]] = {
            "accelerate.accelerator": self._patch_accelerate,
            "fastai.distributed": self._patch_fastai,
            "tqdm.notebook": _use_text_bars,
            "transformers.trainer": self._patch_transformers,
        }
        for fabric, lightning in [("lightning.fabric", "lightning.pytorch"), ("lightning_fabric", "pytorch_lightning")]:
            callbacks[f"{fabric}.fabric"] = lambda module: after(module.Fabric, "__init__", self._check_strategy)
            callbacks[f"{lightning}.trainer.trainer"] = self._patch_lightning
        ImportWatcher(callbacks)
        models.on_broken_step = self._restart_accumulation

    def begin(self, ranks_in_run: int) -> None:
        self._ranks_in_run, self._accelerator_made = ranks_in_run, False
        self._logged_at.clear()

    def _warn_if_alone(self, what: str, world_size: int, advice: str) -> None:
        if world_size == 1 < self._ranks_in_run:
            print(f"nbddp warning: with this {what}, each rank trains alone. {advice}", file=sys.stderr)

    def _chart(self, values: Mapping[str, Any], step: int) -> None:
        for name, value in values.items():
            if name not in _NOT_CHARTED and not name.endswith(_NOT_CHARTED_ENDINGS):
                with contextlib.suppress(UsageError):  # they may log text too
                    log({name: value}, step=step)

    # --- Lightning

    def _patch_lightning(self, module: ModuleType) -> None:
        after(module.Trainer, "__init__", self._on_lightning_trainer)
        # A fit that fails drops its DDP wrapper here, before we have compared the replicas.
        before(module.Trainer, "_teardown", lambda _: self._models.hold() if sys.exception() else None)
        connector = module._LoggerConnector
        # Loggers see only every 50th step, and nothing at all with logger=False.
        before(connector, "update_train_step_metrics", lambda own: self._on_lightning_log(own, own.metrics["log"]))
        before(connector, "log_metrics", self._on_lightning_log)

    def _on_lightning_log(self, connector: Any, values: Mapping[str, Any] | None = None, *_: Any) -> None:
        trainer, step = connector.trainer, connector.trainer.global_step
        fresh = {name: value for name, value in (values or {}).items() if self._logged_at.get(name) != step}
        self._logged_at = dict.fromkeys(values or {}, step)
        self._chart(fresh, step)
        if (
            fresh
            and not trainer.training
            and any(map(_is_shared_out, (trainer.val_dataloaders, trainer.test_dataloaders)))
        ):
            advice = "Give the Trainer a plain DataLoader."
            warnings.warn(
                f"Lightning's sync_dist means are off when ranks have unequal counts, as nbddp.loader's may. {advice}",
                stacklevel=1,
            )

    def _on_lightning_trainer(self, trainer: Any, *_: Any) -> None:
        self._check_strategy(trainer)
        trainer._nbddp_progress = _LightningProgress(trainer)
        self._models.add_companion(trainer._nbddp_progress)

    def _check_strategy(self, owner: Any, *_: Any) -> None:
        nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1))
        counts = f"devices={self._world_size // nodes}"
        if nodes > 1:
            counts += f", num_nodes={nodes}"
        name, advice = type(owner).__name__, f'Pass {counts}, strategy="ddp".'
        if getattr(owner.strategy, "_start_method", "popen") != "popen":
            raise UsageError(f"This {name}'s strategy starts processes of its own, but the ranks are running. {advice}")
        self._warn_if_alone(name, owner.strategy.world_size, advice)

    # --- fastai

    def _patch_fastai(self, module: ModuleType) -> None:
        def fit(original: Callable[..., Any], learner: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(learner, *args, **kwargs)
            except BaseException:
                # Only a fit that ends well gives the learner back its plain model and loaders.
                is_distributed = any(isinstance(callback, module.DistributedTrainer) for callback in learner.cbs)
                if is_distributed and isinstance(learner.model, DistributedDataParallel):
                    self._models.hold()
                    learner.model, shared_out = learner.model.module, module.DistributedDL
                    learner.dls.loaders = [own.dl if isinstance(own, shared_out) else own for own in learner.dls]
                raise

        around(module.Learner, "fit", fit)

    # --- Accelerate and Transformers

    def _patch_accelerate(self, module: ModuleType) -> None:
        def init(original: Callable[..., None], accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
            callers = (frame.f_globals.get("__name__", "") for frame in frames.outwards(sys._getframe()))
            for_trainer = "transformers.trainer" in callers  # which resets the state itself, when it should
            if not for_trainer and not self._accelerator_made:
                # Accelerate keeps its settings in the process, and would hold this cell to an earlier one's.
                module.AcceleratorState._reset_state()
                module.GradientState._reset_state()
            self._accelerator_made = True
            original(accelerator, *args, **kwargs)
            self._accelerators.add(accelerator)
            advice = "Leave out the argument that chooses the device, or %ddp_restart --device cpu"
            self._warn_if_alone("Trainer" if for_trainer else "Accelerator", accelerator.num_processes, advice)

        around(module.Accelerator, "__init__", init)
        before(module.Accelerator, "prepare_data_loader", _refuse_to_share_twice)

    def _restart_accumulation(self) -> None:
        """Each rank counts its own micro-batches, and ranks that disagree would reduce at different ones."""
        for accelerator in self._accelerators:
            accelerator.step = 0

    def _patch_transformers(self, module: ModuleType) -> None:
        after(module.Trainer, "log", lambda t, *_: self._chart(t.state.log_history[-1], t.state.global_step))


def _is_shared_out(loader: Any) -> bool:
    return type(getattr(loader, "sampler", None)).__module__.startswith("nbddp.")


def _refuse_to_share_twice(_accelerator: Any, loader: Any = None, *_: Any) -> None:
    if _is_shared_out(loader):
        raise UsageError(
            "Accelerate shares a loader out among the ranks, and nbddp.loader has done so already, so most of the data "
            "would be dropped. Give prepare a plain DataLoader, or leave this one out of prepare."
        )


def _use_text_bars(module: ModuleType) -> None:
    """``tqdm.auto`` takes its bars from here. A widget on a rank reaches nobody, but text bars show live."""
    text = sys.modules["tqdm.std"]
    vars(module).update(tqdm=text.tqdm, trange=text.trange)


class _LightningProgress(Progress):
    """A ``Trainer`` goes on from its own counts, so they must be equal on all ranks when ``fit`` is called again."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def belongs_to(self, module: object) -> bool:
        return self._trainer.lightning_module is module

    def place(self) -> tuple[int, ...]:
        return self._trainer.current_epoch, self._trainer.global_step

    def counters(self) -> list[Any]:
        loop = self._trainer.fit_loop
        optimization = loop.epoch_loop.automatic_optimization, loop.epoch_loop.manual_optimization
        return [loop.epoch_progress, optimization[0].optim_progress, optimization[1].optim_step_progress]
