"""What a client needs of the place where a supervisor runs, and of its link to one."""

from collections.abc import Callable
from typing import Protocol

from nbddp.launch.kept import KeptRecord
from nbddp.protocol import codec

OnFrames = Callable[[codec.Frames | None], None]
"""Called from the link's thread. ``None`` comes last, unless the link was closed from this end."""


class SupervisorLink(Protocol):
    """Frames, in order, both ways."""

    log: str
    """The supervisor's."""
    parcels: codec.Parcels | None

    def listen(self, on_frames: OnFrames) -> None: ...

    def send(self, frames: codec.Frames) -> None:
        """It never blocks, and is safe in a signal handler."""

    def alert(self) -> str:
        """What is wrong with it just now."""

    def why_lost(self) -> str: ...

    def close(self, supervisor_ends: bool) -> None:
        """What has been sent still goes out. If the supervisor ends, this returns once its process is gone."""


class SupervisorPlace(Protocol):
    """A machine, and the name of a kept cluster there. One use of it makes one link at most."""

    is_elsewhere: bool
    host: str
    """As it calls itself."""

    def record(self) -> KeptRecord | None: ...

    def start(self) -> SupervisorLink:
        """A new supervisor. The record of one that has ended gives way to it."""

    def dial(self, record: KeptRecord) -> SupervisorLink: ...

    def end(self, record: KeptRecord) -> None:
        """Shut it down, whatever its version, and forget it."""

    def close(self) -> None:
        """For a place that has made no link."""
