"""Finding, from this rank's own part of a step, the earliest place at which it had a NaN or an infinity."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch

from nbddp.protocol.evidence import NanFinding
from nbddp.rank.models.trainings import name_of
from nbddp.rank.nans.calls import Call, inner_module
from nbddp.rank.nans.replay import Replay
from nbddp.rank.nans.tracing import Origin
from nbddp.train.numbers import fault_of
from nbddp.wording import at

_UNSEEN = "no call of a module was seen, so nothing could be replayed"


@dataclass
class Step:
    """What a rank has done since its last update."""

    calls: deque[Call]
    marks: deque[torch.Tensor]
    """Of what it has put into collectives since its first loss, before the other ranks' was added."""
    loss: tuple[torch.Tensor, str] | None = None
    """The latest, with the line of its ``backward``. A bad one ends the step, so any before it were finite."""
    number: int = 0


@dataclass(frozen=True)
class Cause:
    """See ``NanReport``."""

    finding: NanFinding
    text: str
    is_located: bool = False
    sound_reductions: int = 0
    call: Call | None = None
    frames: TracebackType | None = None


def find(step: Step, namespace: Mapping[str, Any], device: torch.device, reset: Callable[[], None]) -> Cause:
    """``reset`` puts the buffers back as they were before the step."""

    def label(call: Call) -> str:
        return name_of(inner_module(call.module), namespace) or name_of(call.module, namespace)

    def located(finding: NanFinding, replay: Replay, origin: Origin) -> Cause:
        reset()
        where = at(replay.call.site) if origin.operation is None else ""
        return Cause(finding, origin.text + where, True, call=replay.call, frames=replay.frames_at(origin))

    replays = [Replay(call, label(call), device) for call in step.calls]
    loss, site = step.loss or (None, "")
    bad_loss, line = fault_of(loss), at(site)
    # An output may hold infinities on purpose, as masked logits do. Then the loss is finite.
    for replay in replays if bad_loss or not step.loss else ():
        if origin := replay.forward():
            return located("forward", replay, origin)
    if bad_loss:
        obstacle = _obstacle(replays)
        how = f"and {obstacle}" if obstacle else "though in a replay the model's output was finite"
        if not obstacle and any(replay.has_mask for replay in replays):
            how += ", but for the -inf of a mask. Look at the loss's other inputs, and for a target that is masked"
        return Cause("loss", f"the loss was {bad_loss}, {how}{line}")
    for replay in reversed(replays):
        reset()
        if _has_bad_output_gradient(replay.call):
            if origin := replay.forward():
                return located("backward", replay, origin)
            return Cause("backward", f"the loss was finite, but its own backward was not{line}", call=replay.call)
        if origin := replay.backward():
            return located("backward", replay, origin)
    how = _obstacle(replays) or "a replay of the model gave finite ones"
    if (place := next((place for place, mark in enumerate(step.marks) if fault_of(mark)), None)) is not None:
        text = f"the loss was finite, but this rank's own gradients were not, and {how}{line}"
        return Cause("backward", text, sound_reductions=place)
    return Cause("gradients", f"the loss was finite, but the gradients were not by the time of the update{line}")


def _obstacle(replays: list[Replay]) -> str:
    return next((replay.obstacle for replay in replays if replay.obstacle), "" if replays else _UNSEEN)


def _has_bad_output_gradient(call: Call) -> bool:
    return any(map(fault_of, [*call.output_gradients.values(), *call.large_marks]))
