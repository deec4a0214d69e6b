"""``stale-module``, ``stale-value`` and ``shadowed-name``: names that do not mean what the user thinks."""

import contextlib
import os
import reprlib
import sys
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from nbddp import _ipython
from nbddp.protocol import evidence as e
from nbddp.protocol.rank import Execute, RankSpec
from nbddp.rank import frames
from nbddp.rank.checks.uses import Uses
from nbddp.rank.reporting.evidence import EvidenceBuffer
from nbddp.rank.shell.shell import RankShell
from nbddp.rank.shell.variables import Variables


class _Source(NamedTuple):
    """A module's file as it was when it was imported."""

    path: str
    stamp: tuple[int, int]
    checksum: int


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_mtime_ns, status.st_size


class NameCheck:
    """It lasts as long as the rank, to remember the local modules that have been imported."""

    def __init__(self, spec: RankSpec, shell: RankShell, variables: Variables, buffer: EvidenceBuffer) -> None:
        self._shell, self._variables, self._buffer = shell, variables, buffer
        self._provided = {"rank": spec.rank, "world_size": spec.world_size}
        self._sources: dict[str, _Source] = {}
        self._codes: Collection[e.Code] = ()
        self._cell = ""
        self._shadows: dict[str, str] = {}

    def note_import(self, name: str, path: str) -> None:
        if frames.is_users(path):
            with contextlib.suppress(OSError):
                self._sources[name] = _Source(path, _stamp(path), zlib.crc32(Path(path).read_bytes()))

    def begin(self, cell: Execute | None, codes: Collection[e.Code]) -> None:
        self._cell, self._codes = (cell.code, codes) if cell else ("", ())
        uses, self._shadows = self._uses(), self._shadowed()
        outdated = self._variables.as_pushed(cell.outdated) if cell and "stale-value" in codes else set()
        if outdated and (used := outdated & uses.variables):
            self._buffer.add(e.StaleValues(tuple(sorted(used))))
        for name, value in self._shadows.items():
            if name in uses.variables:
                self._buffer.add(e.Shadowed(name, value))
        if "reload" not in self._cell and "sys.modules" not in self._cell:
            self._look_at_modules(uses)

    def look_at_shadows(self) -> None:
        for name, value in self._shadowed().items():
            if self._shadows.get(name) != value:
                self._shadows[name] = value
                self._buffer.add(e.Shadowed(name, value))

    def end(self) -> None:
        """The cell may have edited a module itself, or failed to reload one."""
        self.look_at_shadows()
        self._look_at_modules(self._uses())

    def _uses(self) -> Uses:
        source = self._shell.input_transformer_manager.transform_cell
        return Uses(lambda: source(self._cell), self._shell.user_ns, self._sources)

    def _shadowed(self) -> dict[str, str]:
        found = {}
        for name, own in self._provided.items() if "shadowed-name" in self._codes else ():
            value = self._shell.user_ns.get(name, own)
            is_number = isinstance(value, int | float | str) or type(value).__module__ == "numpy"
            if is_number and str(value) not in (str(own), f"{own}.0"):
                found[name] = reprlib.repr(value if isinstance(value, str) else value + 0)
            elif not is_number and not _is_tensor_of(value, own):
                found[name] = f"a {type(value).__name__}"
        return found

    def edited(self) -> list[str]:
        """The user's modules whose files have changed since they were imported."""
        return [name for name, source in list(self._sources.items()) if name in sys.modules and _is_edited(source)]

    def _look_at_modules(self, uses: Uses) -> None:
        if "stale-module" not in self._codes or self._reloads_by_itself():
            return
        if used := {
            name for name in self.edited() if name in uses.modules or self._has_taken_from(name, uses.variables)
        }:
            self._buffer.add(e.StaleModules(tuple(sorted(used))))

    def _has_taken_from(self, module: str, variables: Collection[str]) -> bool:
        """As ``from settings import RATE`` does."""
        theirs, own = vars(sys.modules[module]), self._shell.user_ns
        plain = [name for name in variables if type(own.get(name)) in (int, float, str, bool, tuple, list, dict)]
        return any(theirs.get(name) is own[name] for name in plain if name not in self._provided)

    def _reloads_by_itself(self) -> bool:
        """``%autoreload`` may put new code into the old functions, with no import."""
        autoreload = _ipython.autoreload_of(self._shell)
        return bool(autoreload and autoreload.is_on) or "autoreload" in self._cell


def _is_tensor_of(value: object, number: int) -> bool:
    """One on a GPU gets the benefit of the doubt, since reading it would wait."""
    tolist = getattr(value, "tolist", None)
    is_single = type(value).__module__ == "torch" and getattr(value, "shape", None) in ((), (1,))
    return bool(is_single and tolist and (getattr(value, "is_cuda", False) or tolist() in (number, [number])))


def _is_edited(source: _Source) -> bool:
    try:
        return _stamp(source.path) != source.stamp and zlib.crc32(Path(source.path).read_bytes()) != source.checksum
    except OSError:  # a file that has gone cannot be reloaded
        return False
