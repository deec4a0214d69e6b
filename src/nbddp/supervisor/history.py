"""What a kept cluster remembers of its runs, for clients that attach later and for saving."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from nbddp.protocol import client as c
from nbddp.results.output import Output, remember
from nbddp.results.results import Results
from nbddp.results.run_metrics import RunMetrics

MOST_OUTPUTS_KEPT = 20
"""Runs, beyond those whose metrics are named or the latest. Of an earlier one, only its part in a history stays."""


@dataclass
class Remembered:
    """One run, as far as it has been published. It takes no more room than a cell that shows it."""

    header: c.RunHeader
    world_size: int
    metrics: RunMetrics | None
    """``None`` once they can no longer be read."""
    outputs: list[Output] = field(default_factory=list)
    moment: c.Moment = field(default_factory=c.Moment)
    outcome: c.RunOutcome | None = None
    is_seen: bool = False

    def replay(self) -> c.Replay:
        points = tuple(self.metrics.replay()) if self.metrics else ()
        progress = c.RunProgress(self.header.id, self.moment, tuple(self.outputs), points, self.outcome)
        return c.Replay(self.header, self.world_size, progress)


class RunHistory:
    """It takes the very ``RunProgress`` that clients get. So a replay and what follows it miss and repeat nothing."""

    def __init__(self) -> None:
        self.results = Results()
        self.by_id: dict[str, Remembered] = {}
        self.latest: Remembered | None = None
        """Of the user's code."""

    def begin(self, header: c.RunHeader, world_size: int) -> None:
        new = Remembered(header, world_size, self.results.begin(header, world_size))
        self.by_id[header.id] = new
        if header.label:
            self.latest = new
            self._prune()

    def add(self, progress: c.RunProgress) -> None:
        if not (run := self.by_id.get(progress.run)):
            return
        run.moment, run.outcome = progress.moment, progress.outcome or run.outcome
        remember(run.outputs, progress.outputs)
        for rank, event in progress.points:
            if run.metrics:
                run.metrics.add(rank, event)
        if progress.outcome and run.metrics:
            run.metrics.end(progress.outcome)
        if run.outcome and not run.header.label:
            del self.by_id[progress.run]

    def replays(self) -> Iterator[c.Replay]:
        return (run.replay() for run in self.by_id.values() if run.metrics)

    @property
    def has_unseen_end(self) -> bool:
        return bool(self.latest and self.latest.outcome and not self.latest.is_seen)

    def _prune(self) -> None:
        current = self.results.latest_or_named()
        held = current | self.results.in_history()
        for run in self.by_id.values():
            if run.metrics and run.outcome and not run.outcome.may_log_on and run.metrics.origin not in held:
                run.metrics = None
        spent = [
            run for run in self.by_id.values() if run.outcome and not (run.metrics and run.metrics.origin in current)
        ]
        for old in spent[:-MOST_OUTPUTS_KEPT]:
            old.outputs = []
            if not old.metrics:
                del self.by_id[old.header.id]
