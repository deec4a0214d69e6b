"""The exceptions that nbddp raises."""

from collections.abc import Collection, Iterable
from typing import Any


class NbddpError(Exception):
    """The base of every nbddp error."""

    _is_ours = False

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback, whose frames would be ours and not the user's.
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}", *getattr(self, "__notes__", ())]


class UsageError(NbddpError, ValueError):
    """The request makes no sense as it stands. Nothing was changed."""


class RunIsEnding(UsageError):
    """A live run found no further step to come between. Nothing was run."""


class LaunchError(NbddpError):
    """The cluster could not start. Nothing of it is left. ``hosts`` are those at fault, where that is known."""

    def __init__(self, message: str, hosts: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.hosts = list(hosts)


class UnreachableError(LaunchError):
    """The pairs of hosts in ``links`` cannot connect to each other."""

    def __init__(self, message: str, links: Iterable[tuple[str, str]] = ()) -> None:
        super().__init__(message)
        self.links = list(links)


class GpusMissing(LaunchError):
    """GPUs were asked for that ``hosts`` lack: those at these ``places`` of ``--gpus``, or else all."""

    places: Collection[int] = ()


class NeverScheduled(LaunchError):
    """Slurm refused a check's job, or kept it waiting too long. That says nothing of the hosts' health."""


class Detached(NbddpError):
    """This notebook no longer follows a kept cluster. The cluster and its run go on."""


class Attached(NbddpError):
    """Nothing is wrong. ``%ddp_init`` has found work in a kept cluster, and raises this to stop Run All."""


class CheckpointError(NbddpError):
    """A checkpoint could not be written, found or loaded, or a job's folder could not be used."""


class DamagedCheckpointError(CheckpointError):
    """The checkpoint is not as it was written. Nothing was loaded from it."""


class _ErrorOnRanks(NbddpError):
    """The base of the errors that name ranks."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class RankError(_ErrorOnRanks):
    """Your code raised on the ranks listed in ``ranks``."""

    _missing_names: Iterable[str] = ()
    _missing: Iterable[Any] = ()


class DeadlockError(_ErrorOnRanks):
    """The ranks listed in ``ranks`` issued a collective that could never complete."""


class RankDiedError(_ErrorOnRanks):
    """The processes of the ranks listed in ``ranks`` ended, or their GPU state was ruined."""

    _advice = ""
    """The part of the message that is about going on in a notebook."""


class Stopped(KeyboardInterrupt):
    """The user pressed Stop. The message says where the ranks were."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mKeyboardInterrupt\x1b[0m: {self}"]


# Front ends and nbclient go by the class's name, and to them this is an ordinary interrupt.
Stopped.__name__ = "KeyboardInterrupt"
