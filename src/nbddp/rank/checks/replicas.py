"""The evidence for ``replicas-differ``: digests of DDP models, and of what could drive them apart."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.protocol.evidence import Replica
from nbddp.rank.checks import digests
from nbddp.rank.checks.pace import Pace, Update, is_due
from nbddp.rank.checks.traffic import Traffic
from nbddp.rank.models.registry import Model, Models
from nbddp.rank.models.samples import Layout, pieces
from nbddp.rank.models.trainings import name_of
from nbddp.rank.models.updates import Part, Record
from nbddp.rank.reporting.evidence import EvidenceBuffer


@dataclass
class _Stepping:
    """One optimizer's updates of one model. It holds neither, since a function's may go before the cell ends."""

    model: Model
    record: Record
    optimizer: Callable[[], torch.optim.Optimizer | None]
    joins: int
    """The model's, at the last look."""
    epochs: int = 0
    joined_at: int = 0
    """Within ``join()``, ranks count their steps alike only from its start."""
    looked_at: int = -1
    forwards: int = 0
    is_bypassed: bool = False
    facts: Replica | None = None
    names: Sequence[str] = ()
    sizes: list[int] = field(default_factory=list)
    layout: Layout = field(default_factory=list)
    rates: tuple[float, ...] = ()

    def catch_up(self, step: int) -> None:
        forwards, optimizer = self.model.activity.training_forwards, self.optimizer()
        self.is_bypassed |= self.looked_at >= 0 and forwards - self.forwards < step - self.looked_at
        self.looked_at, self.forwards, self.rates = step, forwards, rates_of(optimizer) if optimizer else self.rates


class ReplicaCheck:
    """Samples each DDP model before some of its updates, and at the end of the run.

    ``issued`` counts a group's collectives, and so tells whether two ranks are at the same point of the program.
    """

    def __init__(
        self,
        models: Models,
        namespace: Mapping[str, Any],
        issued: Callable[[str], int],
        pace: Pace,
        traffic: Traffic,
        buffer: EvidenceBuffer,
    ) -> None:
        self._models, self._namespace, self._issued = models, namespace, issued
        self._pace, self._traffic, self._buffer = pace, traffic, buffer
        self._steppings: dict[tuple[str, int], _Stepping] = {}

    def before_update(self, update: Update, part: Part, model: Model) -> None:
        key = model.key, update.number
        if (own := self._steppings.get(key)) is None:
            own = _Stepping(model, update.tracked.record, weakref.ref(update.optimizer), model.joins)
            own.is_bypassed = self._pace.passes > 0 and not (model.activity.training_forwards or model.mid_step)
            self._steppings[key] = own
        if own.joins != model.joins:
            own.joins, own.epochs, own.joined_at = model.joins, own.epochs + 1, update.done
        steps = update.done - own.joined_at
        if not (is_due(steps) and is_due(own.epochs) and _should_be_equal(model)):
            return
        wrapper = model.ref()
        names = {id(parameter): name for name, parameter in wrapper.module.named_parameters()}
        own.names, own.layout = [names.get(id(parameter), "") for parameter in part.parameters], part.sampler.layout
        own.sizes = [parameter.numel() for parameter in part.parameters]
        own.catch_up(update.done)
        self._send_before_update(own, update, part, (*key, steps, self._issued(wrapper.process_group.group_name)))

    def before_backward(self) -> None:
        """For models whose updates cannot be seen, as they are written by hand or compiled."""
        for model in self._models.all():
            model.may_step_alone |= not model.is_last_synced
            is_due_now = model.activity.training_forwards and is_due(self._pace.passes)
            if is_due_now and not (model.may_step_alone or self._pace.awaits_optimizer) and _should_be_equal(model):
                self._send_whole(model, self._pace.passes)

    def end(self) -> None:
        for (key, number), own in self._steppings.items():
            own.catch_up(step := own.record.updates - 1)
            # Recovery samples every update, and that is all there is of a model that has gone. But a wrapper that
            # went before its optimizer's last update has no sample, and each rank collects its garbage at its own time.
            if own.facts and key in own.record.before and not (own.model.joins or own.model.steps_alone):
                facts = dataclasses.replace(own.facts, moment=(key, number, step, "last"), step=step, is_last=True)
                sampled = pieces(own.record.before[key], own.layout, len(own.names))
                self._send(self._with_news(own, facts), own.names, sampled)
        for model in self._models.all():
            is_used = model.activity.forwards_begun or model.activity.steps
            if is_used and _should_be_equal(model) and (model.activity.steps or not model.may_step_alone):
                self._send_whole(model, None)

    def _send_before_update(self, own: _Stepping, update: Update, part: Part, moment: tuple[object, ...]) -> None:
        facts = self._facts(own.model, moment, update.done, dict(zip(own.names, part.parameters, strict=True)))
        own.facts = facts = self._with_news(own, facts)
        gradients = [parameter.grad for parameter in part.parameters if parameter.grad is not None]
        states = [update.optimizer.state.get(parameter) for parameter in part.parameters]
        moments = [value for value in _torch.leaves(states) if torch.is_tensor(value) and value.dim()]
        facts = dataclasses.replace(facts, gradient_changes=_torch.versions(gradients))
        self._send(facts, own.names, part.parameters, gradients, moments)

    def _send_whole(self, model: Model, step: int | None) -> None:
        wrapper, reduced = model.ref(), _torch.reduced_parameters(model.ref())
        named = {n: p for n, p in _torch.replicated_parameters(wrapper).items() if p.requires_grad or p in reduced}
        moment = model.key, step, self._issued(wrapper.process_group.group_name)
        facts = dataclasses.replace(self._facts(model, moment, step, named), is_last=step is None)
        for (key, _), own in self._steppings.items():
            if key == model.key:
                facts = self._with_news(own, facts)
        self._send(facts, list(named), list(named.values()))

    def _with_news(self, own: _Stepping, facts: Replica) -> Replica:
        is_bypassed, is_averaged = facts.is_bypassed or own.is_bypassed, self._traffic.may_carry(own.sizes)
        return dataclasses.replace(facts, is_bypassed=is_bypassed, is_averaged=is_averaged, rates=own.rates)

    def _facts(
        self, model: Model, moment: tuple[object, ...], step: int | None, named: Mapping[str, torch.Tensor]
    ) -> Replica:
        wrapper, reduced = model.ref(), _torch.reduced_parameters(model.ref())
        name = name_of(wrapper, self._namespace) or name_of(wrapper.module, self._namespace)
        hooks = [getattr(hook, "__module__", "") for hook, _ in _torch.comm_hooks(wrapper)]
        return Replica(
            moment,
            tuple(dist.get_process_group_ranks(wrapper.process_group)),
            f"`{name}`" if name else f"the {type(wrapper.module).__name__} model",
            step,
            {},
            unreduced=frozenset(
                n for n, parameter in named.items() if parameter.requires_grad and parameter not in reduced
            ),
            steps_unsynced=not model.is_last_synced and bool(model.synced),
            has_joined=_torch.has_joined(wrapper),
            has_own_hook=not all(str(module).startswith("torch.") for module in hooks),
        )

    def _send(
        self,
        facts: Replica,
        names: Sequence[str],
        parameters: Sequence[torch.Tensor | None],
        gradients: Sequence[torch.Tensor] = (),
        moments: Sequence[torch.Tensor] = (),
    ) -> None:
        weights, slopes, state = digests.Digests(parameters), digests.of_some(gradients), digests.of_some(moments)

        def make() -> Replica:
            by_name = dict(zip(names, weights.read(), strict=True))
            return dataclasses.replace(facts, digests=by_name, gradients=slopes.total(), optimizer_state=state.total())

        self._buffer.add_when_ready(make, weights, slopes, state)


def rates_of(optimizer: torch.optim.Optimizer) -> tuple[float, ...]:
    """One that is a tensor is left out, since reading it would wait for the GPU."""
    return tuple(float(group["lr"]) for group in optimizer.param_groups if isinstance(group.get("lr"), int | float))


def _should_be_equal(model: Model) -> bool:
    is_local = model.steps_alone or model.synced is False or model.is_unfilled
    if is_local or not isinstance(wrapper := model.ref(), torch.nn.parallel.DistributedDataParallel):
        return False
    return model.adapter.keeps_replicas_equal() and wrapper.process_group.group_name in _torch.listed_groups()
