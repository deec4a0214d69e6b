"""A kept cluster's supervisor on an SSH host. A *relay* there joins one ssh connection to the supervisor's socket.

The relay's first words are JSON: its versions, and the cluster's record. Then it is told what to do.
"""

import json
import queue
import threading
from typing import Any

from nbddp.errors import LaunchError, NbddpError
from nbddp.launch import kept, versions
from nbddp.launch.remote import wire
from nbddp.launch.remote.curve import LOST_AFTER_S
from nbddp.launch.remote.launcher import UNREACHABLE_AFTER_S
from nbddp.launch.remote.login import ENDING_S, Login
from nbddp.launch.supervisors.link import OnFrames
from nbddp.protocol import codec

_RELAY = "nbddp.launch.supervisors.relay"
_END_S = 720.0


class OverSsh:
    """A ``SupervisorPlace``, and once it has started or dialled a supervisor, the ``SupervisorLink`` to it as well."""

    is_elsewhere = True
    parcels: codec.Parcels | None = None

    def __init__(self, name: str, route: kept.SshRoute, timeout_s: float) -> None:
        self._name, self._route, self._timeout_s = name, route, timeout_s
        self._session = Login(route.host, f"{_RELAY} {name}", route.setup, route.python)
        self._words: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._on_frames: OnFrames | None = None
        self._closed, self._relay_left = threading.Event(), threading.Event()
        self._silent_s = 0
        self._hello: dict[str, Any] = {}
        self.log = ""
        threading.Thread(target=self._receive, name="nbddp-link", daemon=True).start()
        try:
            self._hello = self._hear(timeout_s)
        except BaseException:
            self.close()
            raise
        self.host: str = self._hello["host"]
        threading.Thread(target=self._beat, name="nbddp-heartbeat", daemon=True).start()

    # --- As a place

    def record(self) -> kept.KeptRecord | None:
        return self._hello["record"] and kept.KeptRecord.of(self._hello["record"])

    def start(self) -> "OverSsh":
        if error := versions.mismatch({self._route.host: self._hello}):
            raise error
        return self._link("start")

    def dial(self, record: kept.KeptRecord) -> "OverSsh":
        return self._link("dial")

    def end(self, record: kept.KeptRecord) -> None:
        self._ask("end", _END_S)
        kept.remove_route(self._name)

    def _link(self, how: str) -> "OverSsh":
        kept.write_route(self._name, self._route)
        self.log = f"{self._ask(how, self._timeout_s)['log']} on {self._route.host}"
        return self

    def _ask(self, action: str, timeout_s: float) -> dict[str, Any]:
        self._session.link.send([action.encode()])
        return self._hear(timeout_s)

    def _hear(self, timeout_s: float) -> dict[str, Any]:
        host = self._route.host
        try:
            said = self._words.get(timeout=timeout_s)
        except queue.Empty:
            raise LaunchError(
                f"{host} has not answered in {timeout_s:g} s. Does `ssh {host} true` work?", [host]
            ) from None
        if said is None:
            raise LaunchError(self._session.why_closed(had_answered=bool(self._hello)), [host])
        words: dict[str, Any] = json.loads(said)
        if "error" in words:
            raise NbddpError(f"On {host}: {words['error']}")
        return words

    # --- As a link

    def listen(self, on_frames: OnFrames) -> None:
        self._on_frames = on_frames

    def send(self, frames: codec.Frames) -> None:
        self._session.link.send(wire.split(frames))

    def alert(self) -> str:
        if self._silent_s < UNREACHABLE_AFTER_S:
            return ""
        return f"{self._route.host}: unreachable for {self._silent_s} s. The cluster and its run go on there."

    def why_lost(self) -> str:
        return f"The link to {self._route.host} is lost."

    def close(self, supervisor_ends: bool = False) -> None:
        if supervisor_ends:
            self._relay_left.wait(4 * ENDING_S)
            kept.remove_route(self._name)
        self._closed.set()
        self._session.hang_up()
        self._session.end(0 if self.alert() else ENDING_S)

    def _receive(self) -> None:
        self._session.log_in()
        joiner = wire.Joiner()
        for chunk in self._session.link.receive(after_mark=True):
            self._silent_s = 0
            if self._on_frames is None:
                if chunk != wire.HEARTBEAT:
                    self._words.put(chunk)
            elif frames := joiner.feed(chunk):
                self._on_frames(frames)
        self._relay_left.set()
        self._words.put(None)
        self._lose()

    def _beat(self) -> None:
        # Seconds are counted, not read off a clock, which goes on while a laptop sleeps.
        while not self._closed.wait(1) and not self._relay_left.is_set():
            self._session.link.send([wire.HEARTBEAT])
            self._silent_s += 1
            if self._silent_s > LOST_AFTER_S:
                self._lose()
                return

    def _lose(self) -> None:
        if self._on_frames and not self._closed.is_set():
            self._on_frames(None)
