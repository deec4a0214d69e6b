"""Checkpoints where ranks do not see the same files. They live on rank 0's host, and what others have is ignored."""

import contextlib
import functools
import io
import os
from pathlib import Path

from nbddp.errors import CheckpointError
from nbddp.train import coordination
from nbddp.train.checkpoint import storage
from nbddp.train.world import own_rank
from nbddp.wording import name_ranks

_CHUNK_BYTES = 1 << 26


def _ranks_where(condition: bool) -> list[int]:
    return [rank for rank, holds in enumerate(coordination.from_each(condition)) if holds]


def refuse_other_paths(path: str | os.PathLike[str]) -> None:
    """Two are the same if they are written alike, or lead to one place."""
    (first, first_place), *others = coordination.from_each((Path(path), os.path.realpath(os.path.expanduser(path))))
    for rank, (own, own_place) in enumerate(others, 1):
        if own != first and own_place != first_place:
            raise CheckpointError(
                f"Rank 0 saves to {first}, and rank {rank} to {own}. Nothing was written. One checkpoint holds the "
                "state of all ranks, also where they differ, so give all the same path."
            )


def is_on_first(what: str, has_it: bool) -> bool:
    """It raises if only other ranks have it: to start afresh would throw away a run whose hosts have changed places."""
    holders = _ranks_where(has_it)
    if holders and holders[0]:
        raise CheckpointError(
            f"{what} is on {name_ranks(holders)}, but not on rank 0, whose host keeps the checkpoints. "
            "Copy it to that host, or name the host that has it first."
        )
    return bool(holders)


def fetch(path: Path) -> io.BytesIO | None:
    """Rank 0's file, for a rank that does not see that very file: it may have none, or one of an earlier run."""
    (first_path, first), *others = views = coordination.from_each((path, _identity(path)))
    for rank, (own_path, own) in enumerate(others, 1):
        if own_path != first_path and own not in (None, first):
            raise CheckpointError(
                f"Rank 0 loads {first_path}, and rank {rank} loads {own_path}. One checkpoint holds the state of all "
                "ranks, so give all the same path."
            )
    if first is None or all(own == first for _, own in others):
        return None
    copy = None if views[own_rank()][1] == first else io.BytesIO()
    for offset in range(0, first[0], _CHUNK_BYTES):
        chunk = coordination.from_first(functools.partial(_read, path, offset))
        if copy is not None:
            copy.write(chunk)
    return copy


def _identity(path: Path) -> tuple[int, ...] | None:
    """Its size first. The device number is left out, as each host gives a network file system its own."""
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            return status.st_size, status.st_ino, status.st_mtime_ns, *storage.checksums(file)
    except OSError:
        return None


def _read(path: Path, offset: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(_CHUNK_BYTES)


def new_shared_folder(path: Path) -> Path:
    """A folder for the shards of ``path``. Written to several hosts' own disks, they could never be loaded."""

    def make() -> Path:
        (folder := storage.new_companion(path, "shards")).mkdir()
        return folder

    folder = coordination.on_first(make)
    if blind := _ranks_where(not _is_folder(folder)):
        coordination.on_first(folder.rmdir)
        raise CheckpointError(
            f"Each rank writes its own shards, and {folder.parent} is not the same folder on {name_ranks(blind)} "
            f"as on rank 0. Nothing was written. Choose a folder on a file system that all hosts share."
        )
    return folder


def _is_folder(path: Path) -> bool:
    for parent in reversed(path.parents):
        with contextlib.suppress(OSError):
            os.scandir(parent).close()  # NFS remembers that a name was missing until its folder is opened again
    return os.path.isdir(path)
