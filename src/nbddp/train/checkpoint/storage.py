"""A checkpoint on disk: one file, which appears whole or not at all, and beside it a folder if there are shards."""

import contextlib
import os
import pickle
import re
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from nbddp.errors import CheckpointError, DamagedCheckpointError

FORMAT = 1
HEADER = "nbddp"
COMPANION = re.compile(r"(?P<checkpoint>.+)\.(partial|shards)-[0-9a-f]{8}")
_CHUNK_BYTES = 1 << 22


def followed(path: Path) -> Path:
    """What a symbolic link points to. A rename would replace the link itself, and shards lie beside the real file."""
    return Path(os.path.realpath(path)) if os.path.islink(path) else path


def new_companion(path: Path, kind: str) -> Path:
    return path.with_name(f"{path.name}.{kind}-{secrets.token_hex(4)}")


def companions(path: Path) -> list[Path]:
    """Its shards, and what saves that were killed have left."""
    matches = filter(None, map(COMPANION.fullmatch, os.listdir(path.parent)))
    return [path.with_name(match[0]) for match in matches if match["checkpoint"] == path.name]


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def replace_file(path: Path, fill: Callable[[IO[bytes]], object]) -> None:
    partial = new_companion(path := followed(path), "partial")
    try:
        with open(partial, "xb") as file:
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, contents: dict[str, Any], shards: Path | None) -> None:
    """The rename is the commit. Until then the old file, and the old shards that it names, are untouched."""
    computes_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        if shards is not None:
            contents[HEADER]["shards"] = {"folder": shards.name, "files": {f.name: _crc(f) for f in shards.iterdir()}}
        replace_file(path, lambda file: torch.save(contents, file))
    except (OSError, RuntimeError) as error:
        if shards is not None:
            remove(shards)
        raise not_written(path, error) from error
    finally:
        torch.serialization.set_crc32_options(computes_checksums)
    for stale in set(companions(path)) - {shards}:
        remove(stale)


def not_written(path: Path, error: BaseException) -> CheckpointError:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):  # torch hides a full disk behind an error of its own
        cause = cause.__context__
    reason = (cause.strerror if cause else None) or str(error).partition("\n")[0]
    return CheckpointError(
        f"{path} could not be written: {reason}. Earlier checkpoints are whole. Make room, or save to another place."
    )


def _crc(path: Path) -> int:
    total = 0
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            total = zlib.crc32(chunk, total)
    return total


def damaged(path: Path, how: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} is damaged: {how}. Load an earlier checkpoint.")


def verify_file(path: Path) -> None:
    """torch writes a checksum for each record, and never looks at it again."""
    if not path.is_file():
        near = sorted(file.name for file in path.parent.glob(f"*{path.suffix}") if file.is_file())[-20:]
        raise CheckpointError(f"There is no checkpoint at {path}. Its folder has: {', '.join(near) or 'none'}.")
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # torch reads nothing from a record that is marked as a folder, and leaves its tensor uninitialised.
                bad = archive.testzip() or next((r.filename for r in archive.infolist() if r.external_attr & 16), None)
        except Exception as error:  # a changed byte in a header can raise nearly anything
            raise damaged(path, "it is cut short, or is not a checkpoint") from error
    if bad is not None:
        raise damaged(path, f"its record {bad} fails its checksum")


def checksums(file: IO[bytes]) -> list[int]:
    """Those that it notes for its records, or none if it is damaged."""
    try:
        with zipfile.ZipFile(file) as archive:
            return [record.CRC for record in archive.infolist()]
    except Exception:  # a changed byte in a header can raise nearly anything
        return []


def verify_shards(path: Path, shards: dict[str, Any]) -> None:
    for name, crc in shards["files"].items():
        file = path.with_name(shards["folder"]) / name
        if not file.is_file() or _crc(file) != crc:
            raise damaged(path, f"{file} {'fails its checksum' if file.is_file() else 'is missing'}")


def read(path: Path, copy: IO[bytes] | None = None) -> dict[str, Any]:
    """``copy`` stands in for a file that is on another host."""
    foreign = CheckpointError(f"{path} was not written by nbddp.save. If you trust it, open it with torch.load.")
    with copy or open(path, "rb") as file:
        file.seek(0)
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise foreign from None
        except RuntimeError as error:
            if "memory" in str(error):
                raise
            raise damaged(path, "torch cannot read it") from error
    if not (isinstance(contents, dict) and isinstance(contents.get(HEADER), dict)):
        raise foreign
    if (version := contents[HEADER].get("format")) != FORMAT:
        raise CheckpointError(f"{path} has format {version}, and this nbddp reads format {FORMAT}. Upgrade nbddp.")
    return contents
