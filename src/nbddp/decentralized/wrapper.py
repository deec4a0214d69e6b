"""``DecentralizedDataParallel``."""

import contextlib
import copy
import dataclasses
import math
import numbers
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from nbddp import _torch
from nbddp.decentralized import agreement, buckets
from nbddp.decentralized.engine import Engine, after_loading, note_new_weights
from nbddp.decentralized.network import Network
from nbddp.decentralized.recipes import LR_SCHEDULER_FN_TYPE, OPTIM_FN_TYPE
from nbddp.decentralized.topology import Topology
from nbddp.errors import CheckpointError, UsageError
from nbddp.features import Feature
from nbddp.train.arguments import check_positive
from nbddp.train.self_stepping import SelfStepping
from nbddp.train.world import own_device

_FORMAT = 1
_DEEPEST_OUTPUT = 4


class DecentralizedDataParallel(SelfStepping):
    """Trains a replica of ``model`` on each rank, and averages it with its neighbours' while the next step computes.

    ``backward()`` also steps the optimizer and the schedule, and clears the gradients::

        model = DecentralizedDataParallel(net, optim_fn=optim_fn_adamw, topology="ring")
        loss_fn(model(x), y).backward()

    ``optim_fn`` makes an optimizer from a list of (name, parameter), and ``lr_scheduler_fn`` a scheduler from that
    optimizer; each is called once for each bucket. All ranks must make the wrapper, and all start from rank 0's
    weights. The options are in docs/decentralized.md.
    """

    def __init__(
        self,
        model: nn.Module,
        optim_fn: OPTIM_FN_TYPE,
        lr_scheduler_fn: LR_SCHEDULER_FN_TYPE | None = None,
        topology: Any = "complete",
        scaler: torch.amp.GradScaler | None = None,
        grad_clip_norm: float | None = 0.0,
        param_as_bucket_view: bool = True,
        sync_buffer_in_global_avg: bool = False,
        bucket_size_in_mb: float = 25,
        _local_world_size: int | None = None,
    ) -> None:
        super().__init__()
        _torch.require(Feature.DECENTRALIZED)
        del param_as_bucket_view  # for Decent-DP's scripts: here parameters always keep their own memory
        _check_arguments(model, optim_fn, lr_scheduler_fn, scaler)
        check_positive("grad_clip_norm", grad_clip_norm or None, whole=False)
        check_positive("bucket_size_in_mb", bucket_size_in_mb, whole=False, optional=False)
        check_positive("_local_world_size", _local_world_size)
        module = model.module if isinstance(model, DecentralizedDataParallel) else model
        agreement.check_module(module)
        self.topology: Topology = agreement.choose_topology(topology, _local_world_size)
        self.module = module.to(own_device())
        agreement.check_ranks_agree(module, self.topology, bucket_size_in_mb)
        agreement.take_first_ranks_weights(module)
        network = Network(self.topology)
        trained = [(name, p) for name, p in module.named_parameters() if p.requires_grad]
        shares = buckets.split(trained, bucket_size_in_mb * 2**20)
        made = [buckets.Bucket(share, network, optim_fn, lr_scheduler_fn) for share in shares]
        self.engine = Engine(module, made, network, scaler, grad_clip_norm or 0.0)
        self.scaler, self.training = scaler, module.training
        self._averages_buffers = sync_buffer_in_global_avg
        self._own_replica: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        self._averaged_at = 0
        weakref.finalize(self, module.register_load_state_dict_post_hook(after_loading).remove)
        module.zero_grad()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        self._before_forward()
        output = self.module(*args, **kwargs)
        self._watch(output)
        return output

    @_torch.outside_graph
    def _before_forward(self) -> None:
        self.engine.before_forward()
        if self._averaged_at != self.steps:
            self._own_replica = None

    @_torch.outside_graph
    def _watch(self, output: Any, depth: int = _DEEPEST_OUTPUT) -> None:
        for leaf in _torch.leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                self.engine.watch(leaf)
            elif depth and dataclasses.is_dataclass(leaf):
                self._watch([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)], depth - 1)
            elif depth and not (isinstance(leaf, torch.Tensor | ModuleType) or callable(leaf)):
                self._watch(list(getattr(leaf, "__dict__", {}).values()), depth - 1)  # a distribution, say

    # --- Steps

    @property
    def steps(self) -> int:
        """How many steps it has taken."""
        return int(self.engine.steps)

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """One for each bucket."""
        return [bucket.optimizer for bucket in self.engine.buckets]

    def get_lr(self) -> float:
        """The learning rate of the next step, in the first group of parameters."""
        return float(self.optimizers[0].param_groups[0]["lr"])

    def set_accumulate_grad(self, enable: bool = True) -> None:
        """While this is on, a backward pass only adds to the gradients."""
        self.engine.accumulating = bool(enable)
        self.engine.switches += 1

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """``set_accumulate_grad`` for the length of a ``with`` block."""
        was_on, self.engine.accumulating = self.engine.accumulating, True
        try:
            yield
        finally:
            self.engine.accumulating = was_on

    def set_adaptive_factor(self, factor: float) -> None:
        """At each step, move only this share of the way to the neighbours' weighted mean."""
        if not (isinstance(factor, numbers.Real | torch.Tensor) and 0 <= float(factor) < math.inf):
            raise UsageError(f"set_adaptive_factor({factor!r}): expected a number from 0 up. 1 is the plain rule.")
        self.engine.factor = float(factor)

    # --- The average

    @torch.no_grad()
    def consensus_distance(self) -> float:
        """The Euclidean distance of this rank's parameters from all ranks' mean. All ranks must call it."""
        self.engine.refuse_other_steps()
        return math.hypot(*(_distance(*pair) for pair in self._means()))

    def _means(self) -> Iterator[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """The module's trained parameters as they are now, and their means, a bucket at a time."""
        network, present = self.engine.network, set(map(id, self.module.parameters()))
        for bucket in self.engine.buckets:
            pairs = [
                pair for pair in zip(bucket.parameters, bucket.means(network), strict=True) if id(pair[0]) in present
            ]
            if pairs:
                yield [own for own, _ in pairs], [mean for _, mean in pairs]
        for parameter in self.engine.strangers().values():
            yield [parameter], [network.mean(parameter.detach().clone())]

    def global_avg(self, will_revert: bool = True, return_d2c: bool = False) -> float | None:
        """Give every rank the mean of all replicas. All ranks must call it.

        ``revert_global_avg`` undoes it until the next step, if ``will_revert``. With ``return_d2c`` it returns the
        ``consensus_distance`` from before.
        """
        return self._average(self._averages_buffers, will_revert, return_d2c)

    @torch.no_grad()
    def _average(self, with_buffers: bool, will_revert: bool, measure: bool) -> float | None:
        self.engine.refuse_other_steps()
        network, parts = self.engine.network, list(self._means())
        own, means = ([tensor for part in parts for tensor in part[side]] for side in (0, 1))
        distance = _distance(own, means) if measure else None
        buffers = [buffer for buffer in self.module.buffers() if with_buffers and buffer.is_floating_point()]
        # In double precision a constant buffer stays as it is, even a mask of the least number that there is.
        means += [network.mean(buffer.to(torch.float64, copy=True)).to(buffer) for buffer in buffers]
        own = own + buffers
        # Nothing has changed so far, so a collective that fails leaves every replica whole.
        kept = self._revertible() or []  # after two averages in a row, the replica is the one from before the first
        known = {id(tensor) for tensor, _ in kept}
        self._own_replica = kept + [(t, t.clone()) for t in own if id(t) not in known] if will_revert else None
        self._averaged_at = self.engine.equal_at = self.steps
        note_new_weights(self)
        _torch.foreach.copy_(own, means)
        return distance

    def _revertible(self) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
        return self._own_replica if self._averaged_at == self.steps else None

    @torch.no_grad()
    def revert_global_avg(self) -> None:
        """Give this rank its own replica back."""
        if (replica := self._revertible()) is None:
            raise UsageError("There is no average to revert. Call global_avg() first, and take no step in between.")
        for tensor, own in replica:
            tensor.copy_(own)
        self._own_replica, self.engine.equal_at = None, 0

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside, every rank has the mean of all replicas, BatchNorm's statistics included. All ranks must enter.

        A backward pass there, as for a saliency map, is no step, and its gradients go at the end.
        """
        self.engine.end_broken_pass()
        outer, self._own_replica = self._revertible(), None
        flags = {bucket.exchange: bucket.exchange.may_be_replaced for bucket in self.engine.buckets}
        gradients = [(parameter, parameter.grad) for parameter in self.engine.parameters]
        was_paused, equal_at = self.engine.is_paused, self.engine.equal_at
        try:
            self._average(with_buffers=True, will_revert=True, measure=False)
            self.engine.is_paused = True
            for parameter, _ in gradients:
                parameter.grad = None
            yield
        finally:
            self.engine.is_paused = was_paused
            for parameter, gradient in gradients:
                parameter.grad = gradient
            if self._revertible() is not None:
                self.revert_global_avg()
                for exchange, flag in flags.items():
                    exchange.may_be_replaced = flag
                self.engine.equal_at = equal_at
            self._own_replica = outer if self._averaged_at == self.steps else None

    # --- Checkpoints

    def training_state_dict(self) -> dict[str, Any]:
        """All that ``state_dict`` lacks for resuming on this rank: the step, optimizers, schedules and scaler."""
        return {
            "format": _FORMAT,
            "steps": self.steps,
            "factor": self.engine.factor,
            "buckets": [bucket.state() for bucket in self.engine.buckets],
            "scaler": self.scaler.state_dict() if self.scaler is not None else {},
        }

    def training_state_misfit(self, saved: dict[str, Any]) -> str | None:
        if saved.get("format") != _FORMAT:
            return f"its training state has format {saved.get('format')}, and this nbddp reads format {_FORMAT}"
        if [each["names"] for each in saved["buckets"]] != [bucket.names for bucket in self.engine.buckets]:
            return "it had another bucket_size_in_mb, or other frozen parameters (its .module takes the weights alone)"
        problems = (bucket.misfit(each) for bucket, each in zip(self.engine.buckets, saved["buckets"], strict=True))
        return next(filter(None, problems), None)

    def load_training_state_dict(self, saved: dict[str, Any]) -> None:
        """All ranks must call it."""
        if problem := self.training_state_misfit(saved):
            raise CheckpointError(f"This state does not fit the model: {problem}. Build it as it was when saved.")
        self.engine.go_on_from(0)
        for bucket, each in zip(self.engine.buckets, saved["buckets"], strict=True):
            bucket.restore(copy.deepcopy(each), saved["steps"])  # an optimizer keeps the very tensors that it loads
        if self.scaler is not None and saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.engine.factor, self.engine.equal_at, self._own_replica = saved["factor"], 0, None


def _distance(these: list[torch.Tensor], those: list[torch.Tensor]) -> float:
    differences = (one - other for one, other in zip(these, those, strict=True))
    norms = [torch.linalg.vector_norm(d, dtype=torch.promote_types(d.dtype, torch.float32)) for d in differences]
    return math.hypot(*torch.stack(norms).tolist())


def _check_arguments(model: Any, optim_fn: Any, lr_scheduler_fn: Any, scaler: Any) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"DecentralizedDataParallel takes a torch.nn.Module, not {model!r:.100}.")
    if not callable(optim_fn):
        raise UsageError(
            f"optim_fn is a function that makes an optimizer, not a {type(optim_fn).__name__}: each bucket needs its "
            "own. Try optim_fn=functools.partial(optim_fn_adamw, lr=1e-3)"
        )
    if lr_scheduler_fn is not None and not callable(lr_scheduler_fn):
        raise UsageError(
            f"lr_scheduler_fn is a function that makes a scheduler from an optimizer, not {lr_scheduler_fn!r:.100}. "
            "A topology is passed as topology=."
        )
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise UsageError(f"scaler takes a torch.amp.GradScaler, not {scaler!r:.100}.")
