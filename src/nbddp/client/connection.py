"""A client's connection to one supervisor: requests go out, and events come back to the runs that they name."""

import itertools
import math
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from nbddp.client.run import FollowedRun
from nbddp.errors import Detached, NbddpError, UsageError
from nbddp.launch.options import Options
from nbddp.launch.supervisors.link import SupervisorLink
from nbddp.protocol import client as c
from nbddp.protocol import codec

ANSWER_S = 60.0
SHUT_DOWN = "This cluster has been shut down. Start one with %ddp_init, or with cluster.restart()."
_POLL_S = 0.1


class SupervisorConnection:
    """Any thread may use it. ``on_replay`` makes a ``FollowedRun`` of one that this client did not begin."""

    def __init__(self, link: SupervisorLink, kept_as: str | None, on_replay: Callable[[c.Replay], FollowedRun]) -> None:
        self._link, self._kept_as, self._on_replay = link, kept_as, on_replay
        self._ids = itertools.count(1)
        self._replies: dict[int, queue.SimpleQueue[c.Reply | None]] = {}
        self._runs: dict[str, FollowedRun] = {}
        self._closing, self._is_closed = threading.Lock(), False
        self._supervisor_ends = False
        self.ending: NbddpError | None = None
        """Once it is of no more use: what to raise for whoever tries."""
        link.listen(self._on_frames)

    def attach(self, drives: bool, options: Options | None = None) -> c.Welcome:
        who = f"process {os.getpid()} on {socket.gethostname()}"
        attached: c.Welcome = self.ask(c.Attach(drives, who, os.getpid() if self._link.parcels else None, options))
        return attached

    def begin(self, run: FollowedRun, order: c.Order) -> None:
        frames = codec.encode(c.ClientRequest(c.BeginRun(run.header, order)), self._link.parcels, str(os.getpid()))
        self._runs[run.header.id] = run
        self._link.send(frames)
        if self.ending:
            run.end(c.RunOutcome(error=self.ending))

    def tell(self, body: c.Body) -> None:
        """Safe in a signal handler."""
        self._link.send(codec.encode(c.ClientRequest(body)))

    def ask(self, body: c.Body, until: Callable[[], bool] | None = None) -> Any:
        """With ``until``, the reply may wait for the user's code. It is ``None`` if that comes true first."""
        request = c.ClientRequest(body, next(self._ids))
        replies = self._replies[request.id] = queue.SimpleQueue()
        deadline = math.inf if until else time.monotonic() + ANSWER_S
        try:
            self._link.send(codec.encode(request))
            while not (self.ending and replies.empty()) and not (until and until()):
                try:
                    reply = replies.get(timeout=_POLL_S)
                except queue.Empty:
                    self._raise_if_late(deadline)
                    continue
                if reply and reply.error:
                    raise reply.error
                if reply:
                    return reply.value
        finally:
            del self._replies[request.id]
        if self.ending:
            raise self.ending
        return None

    def alert(self) -> str:
        return self._link.alert()

    def give_up(self) -> None:
        """On a link that is silent."""
        self.close(self._detached(f"{self._link.why_lost()} Stop may not have got through."))

    def detach(self) -> None:
        self.tell(c.Detach())
        self.close(self._detached("This notebook has detached."))

    def close(self, ending: NbddpError, in_links_thread: bool = False) -> None:
        """The first reason stands."""
        self.ending = self.ending or ending
        for replies in list(self._replies.values()):
            replies.put(None)
        for run in list(self._runs.values()):
            is_cut_short = self._supervisor_ends and isinstance(self.ending, UsageError)
            run.end(
                c.RunOutcome(
                    error=NbddpError("The cluster was shut down during this run.") if is_cut_short else self.ending
                )
            )
        if self._closing.acquire(blocking=not in_links_thread):  # whoever closes the link waits for its thread
            try:
                if not self._is_closed:
                    self._link.close(self._supervisor_ends)
                    self._is_closed = True
            finally:
                self._closing.release()

    def _raise_if_late(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise NbddpError(
                self.alert() or f"The supervisor has not answered in {ANSWER_S:g} s. Its log: {self._link.log}"
            )

    def _detached(self, why: str) -> Detached:
        return Detached(
            f"{why} The kept cluster {self._kept_as} goes on, and so does its run. "
            f"To come back to it:\n%ddp_attach {self._kept_as}"
        )

    # --- In the link's thread

    def _on_frames(self, frames: codec.Frames | None) -> None:
        if frames is None:
            why = self._link.why_lost()
            self.close(NbddpError(why) if self._link.parcels else self._detached(why), in_links_thread=True)
            return
        try:
            event = codec.decode(frames)
        except FileNotFoundError as error:
            event = c.Unreadable(f"What the ranks sent was cleaned away from {error.filename}. Try it again.")
        self._take(event)

    def _take(self, event: c.Event) -> None:
        match event:
            case c.Reply():
                if replies := self._replies.get(event.id):
                    replies.put(event)
            case c.Replay():
                self._runs[event.header.id] = self._on_replay(event)
                self._take_progress(event.progress)
            case c.RunProgress():
                self._take_progress(event)
            case c.Unreadable():
                for run in list(self._runs.values())[-1:]:
                    run.end(c.RunOutcome(error=NbddpError(event.reason)))
            case c.Dismissed():
                self._supervisor_ends |= event.has_ended
                self.close(UsageError(SHUT_DOWN) if event.has_ended else self._detached(event.reason), True)

    def _take_progress(self, progress: c.RunProgress) -> None:
        outcome = progress.outcome
        if outcome and outcome.ends_supervisor:
            self._supervisor_ends, self.ending = True, self.ending or UsageError(SHUT_DOWN)
        if run := self._runs.get(progress.run):
            run.take(progress)
            if outcome and not outcome.may_log_on:
                del self._runs[progress.run]
