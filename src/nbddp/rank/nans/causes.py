"""Finding, from this rank's own part of a step, the earliest place at which it had a NaN or an infinity."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal

import torch

from nbddp.rank.models.trainings import name_of
from nbddp.rank.nans.calls import Call, inner_module
from nbddp.rank.nans.numbers import fault_of
from nbddp.rank.nans.replay import Replay
from nbddp.rank.nans.tracing import Origin

Finding = Literal["forward", "loss", "backward", "gradients", "none"]


@dataclass
class Step:
    """What a rank has done since its last update."""

    calls: deque[Call]
    losses: deque[tuple[torch.Tensor, str]]
    """Each with the line of its ``backward``."""
    marks: deque[torch.Tensor]
    """Of what it has put into collectives since the first of those, before the other ranks' was added."""
    number: int = 0


@dataclass(frozen=True)
class Cause:
    """See ``NanReport``."""

    finding: Finding
    text: str
    is_located: bool = False
    sound_reductions: int = 0
    call: Call | None = None
    frames: TracebackType | None = None


def find(step: Step, namespace: Mapping[str, Any], device: torch.device, reset: Callable[[], None]) -> Cause:
    """``reset`` puts the buffers back as they were before the step."""

    def label(call: Call) -> str:
        return name_of(inner_module(call.module), namespace) or name_of(call.module, namespace)

    def located(finding: Finding, replay: Replay, origin: Origin) -> Cause:
        reset()
        at = _at(replay.call.site) if origin.operation is None else ""
        return Cause(finding, origin.text + at, True, call=replay.call, frames=replay.frames_at(origin))

    replays = [Replay(call, label(call), device) for call in step.calls]
    bad_loss = next(((fault_of(loss), site) for loss, site in step.losses if fault_of(loss)), None)
    line = _at(bad_loss[1] if bad_loss else step.losses[-1][1] if step.losses else "")
    # An output may hold infinities on purpose, as masked logits do. Then the loss is finite.
    for replay in replays if bad_loss or not step.losses else ():
        if origin := replay.forward():
            return located("forward", replay, origin)
    if bad_loss:
        obstacle = next((replay.obstacle for replay in replays if replay.obstacle), "" if replays else _UNSEEN)
        how = f"and {obstacle}" if obstacle else "though in a replay the model's output was finite"
        if not obstacle and any(replay.has_mask for replay in replays):
            how += ", but for the -inf of a mask. Look at the loss's other inputs, and for a target that is masked"
        return Cause("loss", f"the loss was {bad_loss[0]}, {how}{line}")
    for replay in reversed(replays):
        reset()
        if _has_bad_output_gradient(replay.call):
            if origin := replay.forward():
                return located("backward", replay, origin)
            return Cause("backward", f"the loss was finite, but its own backward was not{line}", call=replay.call)
        if origin := replay.backward():
            return located("backward", replay, origin)
    obstacle = next((replay.obstacle for replay in replays if replay.obstacle), "" if replays else _UNSEEN)
    how = obstacle or "a replay of the model gave finite ones"
    if (place := next((place for place, mark in enumerate(step.marks) if fault_of(mark)), None)) is not None:
        text = f"the loss was finite, but this rank's own gradients were not, and {how}{line}"
        return Cause("backward", text, sound_reductions=place)
    return Cause("gradients", f"the loss was finite, but the gradients were not by the time of the update{line}")


_UNSEEN = "no call of a module was seen, so nothing could be replayed"


def _has_bad_output_gradient(call: Call) -> bool:
    return any(map(fault_of, [*call.output_gradients.values(), *call.large_marks]))


def _at(site: str) -> str:
    return f"\n      at {site}" if site else ""
