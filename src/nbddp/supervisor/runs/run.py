"""A run: one cell or call on the ranks, with its output, metrics, warnings and outcome."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Collection
from typing import Protocol

from nbddp.protocol import client as c
from nbddp.protocol import rank as p
from nbddp.protocol.evidence import Evidence
from nbddp.protocol.timing import StepTimes
from nbddp.results.warnings import RunWarning
from nbddp.supervisor.advice.adviser import Adviser
from nbddp.supervisor.advice.profile import Profile
from nbddp.supervisor.clock import Changes, now
from nbddp.supervisor.runs.prompts import Prompts
from nbddp.supervisor.runs.transcript import Transcript

_REPORT_S = 0.1
_log = logging.getLogger(__name__)


class RankLink(Protocol):
    """What a run needs of the ranks."""

    log_pattern: str

    def reply(self, rank: int, answer: p.Answer) -> None: ...


class Run:
    """One coroutine drives it and writes here. Ten times a second, what is new goes to ``publish``."""

    def __init__(
        self,
        header: c.RunHeader,
        changes: Changes,
        publish: Callable[[c.RunProgress], None],
        link: RankLink | None = None,
    ) -> None:
        self.header, self.id, self.ranks = header, header.id, header.ranks
        self._changes, self._publish = changes, publish
        shown = set(header.ranks if header.shown is None else header.shown)
        self._hidden = set(header.ranks) - shown
        self._transcript = Transcript(shown, link.log_pattern if link else "")
        self._points: list[tuple[int, p.Charted]] = []
        self._vitals: dict[int, p.Vitals] = {}
        self._warnings: list[RunWarning] = []
        self.ignored: Collection[str] = ()
        """The codes of the warnings that the user has silenced."""
        self.adviser = Adviser(header.ranks, self.warn)
        self.profile = Profile(self._tell_of_slowness)
        self._published = c.Moment()
        self._timer: asyncio.TimerHandle | None = None
        self.prompts = Prompts(link.reply if link else lambda *_: None)
        self.on_points: list[Callable[[int, p.Points], None]] = []
        self.endings: dict[int, str] = {}
        self.status = ""
        """What the user should know just now. It is gone when the run ends."""
        self.is_queued = False
        self.activity = ""
        """What a large transfer is doing."""
        self.stop_times: list[float] = []
        self.outcome: c.RunOutcome | None = None
        """Without its value, which may be gigabytes."""
        self._report_later()

    def record(self, rank: int, event: p.Event) -> None:
        match event:
            case p.Points() | p.Gathered() | p.Trained():
                self._points.append((rank, event))
                if isinstance(event, p.Points):
                    for listener in self.on_points:
                        listener(rank, event)
                self._report_later()
            case p.Vitals():
                self._vitals[rank] = event
            case StepTimes():
                self.profile.take(rank, event, now())
            case p.Activity():
                self.activity = event.text
            case p.Ask():
                self._hidden.discard(rank)
                self.prompts.add(rank, event)
                if event.debugger:  # else the other ranks have a moment to print the same
                    self.report()
            case p.Text() | p.Display() | p.Clear() if rank not in self._hidden:
                self._transcript.add(rank, event, now())
            case _ if isinstance(event, Evidence):
                self.adviser.take(rank, event, now())

    def mark(self) -> None:
        """On its charts, where they have come to."""
        self._points.append((0, p.Mark()))

    def notify(self, text: str) -> None:
        """Add a line of nbddp's own to the output."""
        self._transcript.add_notice(text)

    def warn(self, warning: RunWarning) -> None:
        if warning not in self._warnings and warning.code not in self.ignored:
            _log.info("run %s: %s", self.id, warning)
            self._warnings.append(warning)
            self.notify(warning.text)

    def _tell_of_slowness(self, verdict: str) -> None:
        """It is no warning: the training is right."""
        if "slow-step" not in self.ignored:
            self.notify(f"{verdict} %ddp_profile shows the whole step.")

    def stop(self) -> None:
        _log.info("run %s: Stop", self.id)
        self.stop_times.append(now())
        self._changes.announce()

    def answer(self, question: c.Question, text: str | None) -> None:
        self.prompts.answer(question, text)
        self.report()

    def end(self, outcome: c.RunOutcome) -> None:
        _log.info("run %s: ended, error: %s", self.id, outcome.error and type(outcome.error).__name__)
        self.outcome, self.status = dataclasses.replace(outcome, value=None), ""
        self._transcript.close()
        self.report(outcome)
        self._changes.announce()

    def moment(self) -> c.Moment:
        return c.Moment(
            tuple(self._transcript.live_lines(now())),
            self.status,
            self.is_queued,
            dict(self._vitals),
            dict(self.endings),
            None if self.outcome else self.prompts.next(),
            tuple(self._warnings),
            self.profile.timing,
        )

    def report(self, outcome: c.RunOutcome | None = None) -> None:
        """Publish what is new, if anything is."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self.outcome:
            self._report_later()  # lines that wait for other ranks become due by time alone
            self.adviser.tick(now())
            self.profile.tick(now())
        moment, points, self._points = self.moment(), tuple(self._points), []
        outputs = tuple(self._transcript.take(now(), hold=not moment.question))
        if outputs or points or outcome or moment != self._published:
            self._published = moment
            self._publish(c.RunProgress(self.id, moment, outputs, points, outcome))

    def _report_later(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(_REPORT_S, self.report)
