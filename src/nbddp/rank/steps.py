"""Counting a run's steps, whatever its loop looks like. Ranks that run the same loop count the same."""

from collections.abc import Callable

from nbddp import _torch
from nbddp.rank.boundary import Backward, StepBoundary
from nbddp.rank.checks.pace import Pace
from nbddp.rank.models.registry import Models
from nbddp.rank.models.updates import Record

_MOST_OPTIMIZERS = 8


class Steps:
    """A step ends with an update, and of optimizers that take turns, as a GAN's do, with the last one's.

    Where the update is by hand or compiled, and so cannot be seen, it ends with a synchronizing backward pass.
    """

    def __init__(self, models: Models, boundary: StepBoundary, pace: Callable[[], Pace]) -> None:
        self._models, self._boundary, self._pace = models, boundary, pace
        self.on_end: list[Callable[[int], None]] = []
        """They are told how many are done."""
        self.reset()

    def reset(self) -> None:
        self.done = 0
        self._last_in_turn: Record | None = None
        self._turns: list[Record] = []
        self._has_updated_in_backward = False

    def after_update(self, record: Record) -> None:
        if _torch.current_backward() != -1:
            self._has_updated_in_backward = True
            return
        if record is not self._last_in_turn:
            if any(record is earlier for earlier in self._turns):  # so the round has begun again
                self._last_in_turn, self._turns = self._turns[-1], []
            elif len(self._turns) >= _MOST_OPTIMIZERS:  # each step makes a new one
                self._last_in_turn, self._turns = None, []
            self._turns.append(record)
        if record is self._last_in_turn:
            self._turns.clear()
            self._end()
        elif self._last_in_turn is None:
            self._end()

    def after_backward(self, _: Backward) -> None:
        if self._has_updated_in_backward:
            self._has_updated_in_backward = False
            self._end()
            return
        pace = self._pace()
        if pace.has_turns or (pace.awaits_optimizer and not self._boundary.has_compiled_step):
            return
        if all(model.is_last_synced for model in self._models.all() if model.mid_step and model.activity.trained):
            self._end()

    def _end(self) -> None:
        self.done += 1
        for listener in self.on_end:
            listener(self.done)
