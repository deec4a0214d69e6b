"""The evidence for ``same-file``: which files this rank overwrites."""

import functools
import os
import re
import sys
from typing import Any

import psutil

from nbddp.protocol.evidence import Written
from nbddp.protocol.rank import RankSpec
from nbddp.rank import frames
from nbddp.rank.reporting.evidence import EvidenceBuffer

MOST_FILES = 1000
_LOCKS = re.compile(r"(^|[._-])(lock|lck|pid)(file)?$", re.IGNORECASE)
_CACHING = re.compile(
    r"cache|(?<!b)lock|huggingface_hub|_inductor|_dynamo|triton|font_manager|pickleshare|^nbddp\.train",
    re.IGNORECASE,
)
_THREADING = ("nbddp.rank", "threading", "concurrent", "ipykernel")
_NETWORK_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "weka", "fuse.")


class FileCheck:
    """Is told of each file that is opened to be overwritten, on any thread."""

    def __init__(self, spec: RankSpec, buffer: EvidenceBuffer) -> None:
        self._spec, self._buffer, self._pid = spec, buffer, os.getpid()
        self._seen: set[str] = set()

    def note(self, file: Any) -> None:
        if len(self._seen) >= MOST_FILES or not isinstance(file, str | bytes | os.PathLike) or os.getpid() != self._pid:
            return
        given = os.fsdecode(file)
        path = os.path.realpath(given)
        if path in self._seen or given.startswith(("/dev/std", "/dev/fd", "/proc/")) or not os.path.isfile(path):
            return
        if not _LOCKS.search(os.path.basename(path)) and not _is_a_cache(path):
            self._seen.add(path)
            node = None if self._spec.is_remote and _is_on_network(os.path.dirname(path)) else self._spec.node
            self._buffer.add(Written(path, node, frames.users_site(sys._getframe())))


def _is_a_cache(path: str) -> bool:
    """Whether a library writes it for itself. A file that the user's own line names is none, whatever its name."""
    libraries: list[str] = []  # between our patch and the user's code
    for frame in frames.outwards(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if frames.is_users(frame.f_code.co_filename):
            break
        libraries = [] if module == "nbddp.rank.patches.checks" else [*libraries, f"{module} {frame.f_code.co_name}"]
    else:  # a library's own thread, unless the save is all that it runs
        return not all(library.startswith(_THREADING) for library in libraries)
    libraries = [library for library in libraries if not library.startswith("nbddp.rank")]
    is_in_import = any(library.startswith(("importlib", "_frozen_importlib")) for library in libraries)
    is_hidden = bool(re.search(r"/(\.(cache|config)|__pycache__|site-packages)/", path))
    return is_in_import or any(map(_CACHING.search, libraries)) or (is_hidden and bool(libraries))


@functools.lru_cache(maxsize=256)
def _is_on_network(folder: str) -> bool:
    mounts = [
        each for each in psutil.disk_partitions(all=True) if f"{folder}/".startswith(each.mountpoint.rstrip("/") + "/")
    ]
    return bool(mounts) and max(mounts, key=lambda each: len(each.mountpoint)).fstype.startswith(_NETWORK_SYSTEMS)
