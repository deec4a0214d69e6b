"""A notebook's hold on one supervisor, from starting or finding it to ending or leaving it."""

import atexit
import contextlib
import math
import os
import secrets
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self

from nbddp import features, gpu_settings
from nbddp.client import finding
from nbddp.client.connection import SHUT_DOWN, SupervisorConnection
from nbddp.client.frontend import Frontend
from nbddp.client.run import FollowedRun, View
from nbddp.client.textview import TextView
from nbddp.errors import NbddpError, RunIsEnding, UsageError
from nbddp.launch import kept, machine, surroundings, versions
from nbddp.launch.options import Options
from nbddp.launch.supervisors.link import SupervisorLink, SupervisorPlace
from nbddp.protocol import client as c
from nbddp.results.results import Results
from nbddp.results.run_metrics import RunMetrics
from nbddp.results.timing import Timing
from nbddp.wording import plain

RESTART_FOLLOWS_S = 1.0
"""Jupyter interrupts a kernel just before it restarts it. If no restart follows so soon, it was a Stop."""
_LAST_VIEW_S = 10.0


class Attachment:
    """``Cluster`` has one at a time. Its runs' points go to ``results``, which outlast it."""

    def __init__(self, frontend: Frontend, results: Results) -> None:
        self._frontend, self._results = frontend, results
        self._owner_pid = os.getpid()
        self._replayed: dict[str, FollowedRun] = {}
        self._gpu_settings = gpu_settings.among(os.environ)
        self._beginning, self._leaving = threading.Lock(), threading.Lock()
        self._shutdown: FollowedRun | None = None
        self._kept_as: str | None = None
        self._is_elsewhere = False
        self._unhook: Callable[[], None] | None = None
        self.connection: SupervisorConnection
        self.layout: c.Layout
        self.latest: FollowedRun | None = None
        self.background: FollowedRun | None = None
        self._timing: Timing | None = None

    @property
    def timing(self) -> Timing | None:
        """That of the run in progress, or else of the last that took steps."""
        latest = self.latest
        return (latest and latest.moment.timing) or (None if latest and not latest.is_done() else self._timing)

    # --- Getting a supervisor

    def open(self, options: Options, queue_timeout_s: float | None = None) -> Self:
        """Start the ranks, or attach if they are kept under that name already."""
        machine.refuse_windows()
        features.refuse_old_torch(versions.installed("torch"))
        ended = None
        if options.keep:
            with finding.closed_on_failure(
                finding.find(options.keep, finding.route_for(options), options.timeout)
            ) as place:
                if (record := place.record()) and record.is_running:
                    return self._attach(place, record, options)
                ended = record
                place.close()
        with finding.closed_on_failure(finding.place_for(options)) as place:
            self._connect(place.start(), place, options.keep)
        if ended:  # before the start, which may fail, as the record has gone now
            text = f"There was a kept cluster {ended.name} before. {ended.how_it_ended()}"
            self._frontend.report_earlier(text, ended.is_unseen)
        try:
            self.connection.attach(drives=True)
            self.start(options, queue_timeout_s)
        except BaseException:
            self.shutdown(TextView())
            raise
        return self

    def attach(self, name: str) -> Self:
        with finding.running(name) as (place, record):
            return self._attach(place, record, None)

    def start(self, options: Options, queue_timeout_s: float | None = None) -> None:
        """Also to start afresh. If that fails early, the ranks that were running still are."""
        run = self._make(c.RunHeader(secrets.token_hex(6)), RunMetrics(0))
        order = c.Start(options, self.surroundings(), queue_timeout_s)
        try:
            self.layout = run.follow(self._frontend.view(), lambda: self.connection.begin(run, order))
        finally:
            if self.connection.ending:
                self._let_go()
        self._gpu_settings = gpu_settings.among(os.environ)
        self._drop_background()

    def surroundings(self) -> c.Surroundings:
        return surroundings.current(self._is_elsewhere)

    def _connect(self, link: SupervisorLink, place: SupervisorPlace, kept_as: str | None) -> None:
        self._kept_as, self._is_elsewhere = kept_as, place.is_elsewhere
        self.connection = SupervisorConnection(link, kept_as, self._on_replay)
        if "ipykernel" in sys.modules:
            from nbddp import _ipykernel

            self._unhook = _ipykernel.on_shutdown(self._leave)
        atexit.register(self._at_exit)

    def _attach(self, place: SupervisorPlace, record: kept.KeptRecord, options: Options | None) -> Self:
        self._connect(finding.dial(place, record), place, record.name)
        try:
            found = self.connection.attach(drives=True, options=options)
            if found.starting:
                self._replayed[found.starting].follow(self._frontend.view())
                found = self.connection.attach(drives=True, options=options)
            if not found.layout and options:  # the notebook that began it went before it had asked for ranks
                self.start(options)
                return self
            if not found.layout:
                raise UsageError(f"The kept cluster {record.name} has no ranks. Start them with %ddp_init --keep")
            self.layout = found.layout
            self._take_over(found)
            if found.is_lost and options and not found.is_unseen:
                self.start(options)
        except BaseException:
            self.detach()
            raise
        return self

    def _take_over(self, found: c.Welcome) -> None:
        """A run that is in progress, or whose end nobody has seen, becomes this notebook's background run."""
        run = self.latest = self._replayed.get(found.current or "")
        self._timing = next(filter(None, (own.moment.timing for own in reversed(self._replayed.values()))), None)
        self._replayed.clear()
        if run:
            self._frontend.note_run(run)
        is_running = bool(run and not run.is_done())
        text = f"Attached to {self._kept_as}."
        if run and found.is_unseen:
            text += f" {run.header.label or 'A command'} {'is running' if is_running else 'has ended meanwhile'}."
            self.background = run
        self._frontend.report_earlier(f"{text} {found.remark}".strip(), self.background is not None)
        if self.background:
            self.background.follow_in_background(self._frontend.view(background=True))
            self.background.await_view(0 if is_running else _LAST_VIEW_S)

    def _on_replay(self, replay: c.Replay) -> FollowedRun:
        metrics = self._results.begin(replay.header, replay.world_size)
        run = self._replayed[replay.header.id] = self._make(replay.header, metrics)
        run.is_replayed = True
        return run

    # --- Runs

    def follow(self, order: c.Work, ranks: Iterable[int], **header: Any) -> Any:
        run = self.new_run(ranks, **header)
        return run.follow(self._frontend.view(), lambda: self.begin(run, order))

    def follow_in_background(self, order: c.Work, ranks: Iterable[int], **header: Any) -> None:
        run = self.new_run(ranks, **header)
        self._drop_background()
        self.background = run
        self.begin(run, order)
        run.follow_in_background(self._frontend.view(background=True))

    @property
    def is_training(self) -> bool:
        return self.latest is not None and self.latest is self.background and not self.latest.is_done()

    def follow_live(self, order: c.Work, ranks: Iterable[int], **header: Any) -> Any:
        """Between two steps of the background run. Raises ``RunIsEnding`` if that has ended, or is about to."""
        training = self.background
        own = c.RunHeader(secrets.token_hex(6), tuple(ranks), is_live=True, **header)
        run = self._make(own, RunMetrics(self.layout.world_size))
        try:
            return run.follow(self._frontend.view(), lambda: self.begin(run, order))
        except RunIsEnding:
            if training:
                training.is_done(within_s=_LAST_VIEW_S)
            raise

    def new_run(self, ranks: Iterable[int], name: Any = None, **fields: Any) -> FollowedRun:
        header = c.RunHeader(secrets.token_hex(6), tuple(ranks), name=None if name is None else plain(name), **fields)
        with self._beginning:
            self.refuse_if_busy()
            self._timing = self.timing
            run = self.latest = self._make(header, self._results.begin(header, self.layout.world_size))
        self._frontend.note_run(run)
        if self.layout.has_gpus:
            known, self._gpu_settings = self._gpu_settings, gpu_settings.among(os.environ)
            for name, value in sorted(self._gpu_settings.items() - known.items()):
                run.notify(gpu_settings.too_late(name, value, self.layout.options.is_remote, in_notebook=True))
        return run

    def begin(self, run: FollowedRun, order: c.Order) -> None:
        try:
            self.connection.begin(run, order)
        except BaseException as error:  # or the ranks would seem busy for ever
            run.end(c.RunOutcome(error=error))
            raise

    def refuse_if_busy(self) -> None:
        if not self.latest or self.latest.is_done():
            return
        if self.latest is self.background:
            raise UsageError(
                f"{self.latest.header.label or 'A command'} is running in the background. "
                "%%ddp --live and %ddp_push --live work between two of its steps. %ddp_status shows it, %ddp_wait "
                "joins it, and %ddp_stop stops it."
            )
        raise UsageError("The ranks are busy with another run. A cluster does one thing at a time.")

    def _make(self, header: c.RunHeader, metrics: RunMetrics) -> FollowedRun:
        run = FollowedRun(header, metrics, self.connection)
        run.advice_on = self._frontend.advice_on
        if self._kept_as:
            run.interrupt_delay_s = RESTART_FOLLOWS_S if self._unhook else 0
            run.on_shown = lambda: self.connection.tell(c.Seen(header.id))
        return run

    def _drop_background(self) -> None:
        """Its view has yet to show its error, if it has only just ended."""
        background, self.background = self.background, None
        if background:
            background.await_view(_LAST_VIEW_S)

    # --- Ending

    def shutdown(self, view: View | None = None) -> None:
        if os.getpid() != self._owner_pid:
            return
        try:
            if run := self._ask_to_shut_down():
                with contextlib.suppress(NbddpError):  # it has ended in some other way
                    run.follow(view or self._frontend.view())
        finally:
            self.connection.close(UsageError(SHUT_DOWN))
            self._let_go()
        self._drop_background()

    def detach(self) -> None:
        self.connection.detach()
        self._let_go()

    def _ask_to_shut_down(self) -> FollowedRun | None:
        with self._leaving:
            if not (self._shutdown or self.connection.ending):
                self._shutdown = FollowedRun(c.RunHeader(secrets.token_hex(6)), RunMetrics(0), self.connection)
                self._shutdown.interrupt_delay_s = RESTART_FOLLOWS_S if self._unhook else 0  # Stop costs a Job its save
                self.connection.begin(self._shutdown, c.Shutdown())
            return self._shutdown

    def _leave(self) -> None:
        """The kernel is about to end, and may be killed before its exit handlers run."""
        if self._kept_as:
            self.connection.detach()
        elif run := self._ask_to_shut_down():
            run.interrupt_delay_s = math.inf

    def _at_exit(self) -> None:
        if not self._kept_as:
            self.shutdown(TextView())
        elif os.getpid() == self._owner_pid:
            self.detach()

    def _let_go(self) -> None:
        self.connection.close(UsageError(SHUT_DOWN))
        atexit.unregister(self._at_exit)
        unhook, self._unhook = self._unhook, None
        if unhook:
            unhook()
