"""The records by which kept clusters are found. They are JSON, so that every version of nbddp can list them.

They are in the home folder, which a site's login nodes share and no cleaner empties.
"""

import contextlib
import dataclasses
import json
import os
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil

from nbddp.errors import LaunchError, NbddpError

FORMAT = 1
REFRESH_S = 60.0
_STALE_S = 600.0


@dataclass(frozen=True)
class KeptRecord:
    """A supervisor writes its own. It stays after the end only to say where the results are."""

    name: str
    host: str
    pid: int
    token: str
    """It is on the supervisor's command line, and tells it from a later process with the same id."""
    folder: str
    """Where its socket is."""
    log: str
    python: str
    versions: Mapping[str, str | None]
    devices: str = ""
    run: str = "starting"
    clients: int = 0
    idle_since: float | None = None
    idle_s: float | None = None
    remark: str = ""
    ending: str = ""
    is_unseen: bool = False
    """It ended with a run that no notebook had shown."""
    written_at: float = field(default=0.0, compare=False)
    is_running: bool = field(default=False, compare=False)
    """As judged when it was read."""

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        known = {each.name for each in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in stored.items() if name in known})

    def has_process(self) -> bool:
        """On this machine."""
        try:
            return self.token in psutil.Process(self.pid).cmdline()
        except psutil.Error:
            return False

    def how_it_ended(self) -> str:
        return self.ending or f"It was killed, or {self.host} went down. The supervisor's log there: {self.log}"


@dataclass(frozen=True)
class SshRoute:
    """How this machine reaches a kept cluster whose supervisor is on an SSH host."""

    host: str
    setup: tuple[str, ...]
    python: str | None


def private_folder(kind: str) -> Path:
    """Made if need be, and closed to other users."""
    _root().mkdir(0o700, parents=True, exist_ok=True)
    _root().chmod(0o700)
    (_root() / kind).mkdir(0o700, exist_ok=True)
    return _root() / kind


def names() -> list[str]:
    return sorted({path.stem for kind in ("kept", "routes") for path in _root().glob(f"{kind}/*.json")})


def read(name: str) -> KeptRecord | None:
    if (stored := _load("kept", name)) is None:
        return None
    record = KeptRecord.of(stored)
    # On another host, only the age of its record can tell.
    is_here = record.host == socket.gethostname()
    is_alive = record.has_process() if is_here else time.time() < record.written_at + _STALE_S
    return dataclasses.replace(record, is_running=is_alive and not record.ending)


def claim(record: KeptRecord) -> None:
    """Of two supervisors that want one name, one wins."""
    try:
        _store("kept", record.name, _fields(record), is_new=True)
    except FileExistsError:
        raise LaunchError(f"Another notebook has just started {record.name}. Run this again to attach.") from None
    except OSError as error:
        raise LaunchError(
            f"--keep needs to write in {_root()}: {error.strerror}. Name another place with %env XDG_STATE_HOME=DIR"
        ) from None


def write(record: KeptRecord) -> None:
    _store("kept", record.name, _fields(record))


def remove(name: str) -> None:
    (_root() / "kept" / f"{name}.json").unlink(missing_ok=True)


def read_route(name: str) -> SshRoute | None:
    stored = _load("routes", name)
    return SshRoute(stored["host"], tuple(stored["setup"]), stored["python"]) if stored else None


def write_route(name: str, route: SshRoute) -> None:
    _store("routes", name, dataclasses.asdict(route))


def remove_route(name: str) -> None:
    (_root() / "routes" / f"{name}.json").unlink(missing_ok=True)


def _root() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "nbddp").absolute()


def _fields(record: KeptRecord) -> dict[str, Any]:
    fields = dataclasses.asdict(record) | {"written_at": time.time()}
    del fields["is_running"]
    return fields


def _load(kind: str, name: str) -> dict[str, Any] | None:
    path = _root() / kind / f"{name}.json"
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise NbddpError(f"{path} cannot be read: {error}. If {name} is not running, delete that file.") from None
    if stored["format"] > FORMAT:
        raise NbddpError(f"{path} is a newer nbddp's. Use that version for {name}, or upgrade this one.")
    return stored


def _store(kind: str, name: str, fields: dict[str, Any], is_new: bool = False) -> None:
    path = private_folder(kind) / f"{name}.json"
    partial = path.with_suffix(f".{socket.gethostname()}.{os.getpid()}")
    try:
        partial.write_text(json.dumps({"format": FORMAT, **fields}, indent=1))
        (os.link if is_new else os.replace)(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            partial.unlink()
