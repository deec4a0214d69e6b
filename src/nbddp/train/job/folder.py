"""A job's folder: which checkpoints it has, who may write it, and what is kept. Only rank 0 touches it."""

import contextlib
import errno
import fcntl
import itertools
import math
import os
import re
import shutil
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nbddp.errors import CheckpointError
from nbddp.train.checkpoint import storage
from nbddp.wording import ranges

HISTORY = "history.jsonl"
_BEGINNING = ".beginning"
_NAME = re.compile(r"epoch-([0-9]+)(?:-step-([0-9]+))?\.pt")
_held: set[Path] = set()
"""The system's locks are per process, so two jobs in one process are told apart here."""


@dataclass(frozen=True, order=True)
class Saved:
    """Identifies one checkpoint in a job's ``Folder``, and gives its file name."""

    epoch: int
    step: float = math.inf
    """Finite if it was saved within the epoch."""

    @property
    def name(self) -> str:
        return f"epoch-{self.epoch:04}" + ("" if self.step == math.inf else f"-step-{self.step:08}") + ".pt"


class Folder:
    """Locks a ``Job``'s folder, and lists, deletes and sets aside the checkpoints in it."""

    def __init__(self, path: Path) -> None:
        self._given, self.absolute = path, str(path.absolute())

    @property
    def path(self) -> Path:
        """As it was given, for as long as that leads to the same place."""
        with contextlib.suppress(FileNotFoundError):  # the working folder has been removed
            if str(self._given.absolute()) == self.absolute:
                return self._given
        return Path(self.absolute)

    @property
    def beginning(self) -> Path:
        """The state before the first step, which is there until the first checkpoint is."""
        return self.path / _BEGINNING

    def checkpoints(self) -> list[Saved]:
        """Oldest first."""
        try:
            matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        except FileNotFoundError:
            return []
        found = {Saved(int(match[1]), int(match[2]) if match[2] else math.inf): match[0] for match in matches}
        return sorted(saved for saved, name in found.items() if saved.name == name)

    def listing(self) -> str:
        saved = self.checkpoints()
        ends = ranges(one.epoch for one in saved if one.step == math.inf)
        within = [repr(one.name) for one in saved if one.step != math.inf][-5:]
        return ", ".join([f"epochs {ends}", *within] if ends else within) or "none"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The lock goes with the process, however that ends, and loader workers do not inherit it."""
        self.path.mkdir(parents=True, exist_ok=True)
        file = self.path.resolve() / ".lock"
        if file in _held:
            raise self._taken("this process")
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _held.add(file)
            self._lock(descriptor)
            os.write(descriptor, f"pid {os.getpid()} on {socket.gethostname()}".ljust(200).encode())
            yield
        finally:
            _held.discard(file)
            os.close(descriptor)

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                holder = os.read(descriptor, 200).decode(errors="replace").strip()
                raise self._taken(holder or "another process") from None
            print(f"{self.path} cannot be locked ({error.strerror}), so run no second job in it.", file=sys.stderr)

    def _taken(self, holder: str) -> CheckpointError:
        return CheckpointError(f"Another job is writing {self.path} ({holder}). Stop it, or choose another folder.")

    def sweep(self) -> None:
        """Remove what a killed job had not finished writing, or deleting."""
        for match in filter(None, map(storage.COMPANION.fullmatch, os.listdir(self.path))):
            ours = _NAME.fullmatch(match["checkpoint"]) or match["checkpoint"] in (HISTORY, _BEGINNING)
            if ours and (match[2] == "partial" or not (self.path / match["checkpoint"]).exists()):
                storage.remove(self.path / match[0])

    def delete(self, checkpoints: list[Saved]) -> None:
        for saved in checkpoints:
            _remove(self.path / saved.name)

    def delete_beginning(self) -> None:
        _remove(self.beginning)

    def set_aside_after(self, kept: Saved) -> Path | None:
        """Move the later checkpoints, with a copy of the history, to a new folder."""
        later = [saved for saved in self.checkpoints() if saved > kept]
        if not later:
            return None
        aside = next(path for n in itertools.count(1) if not (path := self.path / "set-aside" / str(n)).exists())
        aside.mkdir(parents=True)
        if (self.path / HISTORY).exists():
            shutil.copy(self.path / HISTORY, aside)
        for saved in reversed(later):  # so that a kill leaves a run with no gap
            for path in (*storage.companions(self.path / saved.name), self.path / saved.name):
                path.rename(aside / path.name)
        return aside


def _remove(checkpoint: Path) -> None:
    for path in (checkpoint, *storage.companions(checkpoint)):
        storage.remove(path)
