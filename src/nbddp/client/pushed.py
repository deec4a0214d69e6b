"""Noticing that the notebook has changed a variable since it was pushed, which ``stale-value`` rests on.

This runs before every cell, so a large value is only sampled. Private attributes, which are often caches, are left out.
"""

import contextlib
import itertools
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from nbddp._python import globals_read

_MOST_PARTS = 300
_MOST_ITEMS = 30
_MOST_NUMBERS = 4096
_PLAIN = (bool, int, float, complex, range, PurePath, type(None))
Outline = dict[tuple[object, ...], object]
"""By the path to each part of a value, what that part was like."""


class PushedValues:
    """Remembers an outline of each pushed variable. It keeps no value alive."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._outlines: dict[str, Outline] = {}

    def note(self, values: Mapping[str, Any]) -> None:
        """After a push. The variables that pushed functions use have gone along."""
        own = {name: value for name, value in values.items() if self._namespace.get(name, self) is value}
        self.forget(values)
        for name in self._used_by(own.values()) - values.keys():
            value = self._namespace[name]
            if name not in self._outlines or isinstance(value, (*_PLAIN, str, bytes, tuple, type, FunctionType)):
                own[name] = value
        self._outlines |= {name: outline(value) for name, value in own.items()}

    def forget(self, names: Iterable[str]) -> None:
        for name in list(names):
            self._outlines.pop(name, None)

    def changed(self) -> frozenset[str]:
        now = {name: outline(self._namespace[name]) for name in self._outlines if name in self._namespace}
        return frozenset(name for name, new in now.items() if _differs(self._outlines[name], new))

    @contextlib.contextmanager
    def changing_on_both_sides(self) -> Iterator[None]:
        """What changes inside is about to change on the ranks too."""
        before = self.changed()
        yield
        self._outlines |= {name: outline(self._namespace[name]) for name in self.changed() - before}

    def _used_by(self, values: Iterable[Any]) -> set[str]:
        found, pending = set[str](), list(values)
        while pending:
            value = pending.pop()
            owner = value if isinstance(value, type) else type(value)
            for function in [value, *vars(owner).values()]:
                if isinstance(function, FunctionType) and function.__globals__ is self._namespace:
                    new = (globals_read(function.__code__) & self._namespace.keys()) - found
                    found |= new
                    pending += (self._namespace[name] for name in new)
        return found


def _differs(old: Outline, new: Outline) -> bool:
    """Only in parts that both have, since an attribute may appear by being read."""
    return any(new.get(path, look) != look for path, look in old.items())


def outline(value: Any) -> Outline:
    found: Outline = {}
    pending: deque[tuple[tuple[object, ...], Any]] = deque([((), value)])
    while pending and len(found) < _MOST_PARTS:
        path, part = pending.popleft()
        found[path] = type(part).__qualname__
        with contextlib.suppress(Exception):  # a value that cannot be read counts by its type alone
            found[path] = type(part).__qualname__, _look(part)
            pending += (((*path, step), inner) for step, inner in _parts(part))
    return found


def _look(value: Any) -> object:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, str | bytes):
        return hash(value)
    if isinstance(value, FunctionType):
        return _code_look(value.__code__)
    if _is_a(value, "torch", "Tensor"):
        if not value.is_cpu:  # reading it would wait for the GPU
            return value.shape, value.dtype
        return value.shape, value.dtype, _sample(value.detach()).double().numpy().tobytes()
    if _is_a(value, "numpy", "ndarray") or _is_a(value, "numpy", "generic"):
        return value.shape, str(value.dtype), value.flat[:: _stride(value.size, _MOST_NUMBERS)].tobytes()
    if _is_a(value, "pandas", "DataFrame") or _is_a(value, "pandas", "Series"):
        return value.shape, zlib.crc32(value.iloc[:: _stride(len(value), _MOST_ITEMS)].to_csv().encode())
    if isinstance(value, set | frozenset):
        return len(value), hash(frozenset(value)) if len(value) <= _MOST_NUMBERS else 0
    if isinstance(value, dict):
        return len(value), [key for key in itertools.islice(value, _MOST_PARTS) if isinstance(key, (*_PLAIN, str))]
    if isinstance(value, list | tuple):
        return len(value)
    settings = [] if isinstance(value, ModuleType) else getattr(value, "__dict__", {}).items()
    names = (name for name, part in settings if name[0] != "_" and isinstance(part, (*_PLAIN, str)))
    return sorted(name for name in names if not hasattr(getattr(type(value), name, None), "__get__"))  # no cached one


def _parts(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, dict):
        yield from enumerate(itertools.islice(value.values(), _MOST_PARTS))
    elif isinstance(value, list | tuple):
        yield from enumerate(value[:: _stride(len(value), _MOST_ITEMS)])
    elif isinstance(value, FunctionType):
        yield from enumerate((value.__defaults__, value.__kwdefaults__))
    elif isinstance(value, type):
        if value.__module__ == "__main__":
            yield from ((n, a) for n, a in vars(value).items() if isinstance(a, FunctionType) or n[0] != "_")
    elif not isinstance(value, ModuleType) and hasattr(value, "__dict__"):
        yield from ((name, part) for name, part in vars(value).items() if name[0] != "_" and name != "training")
        if _is_a(value, "torch.nn", "Module"):
            yield from itertools.islice(value.named_parameters(), _MOST_ITEMS)


def _code_look(code: Any) -> object:
    """Without its file and lines, which differ each time that its cell runs."""
    constants = [_code_look(each) if hasattr(each, "co_code") else repr(each) for each in code.co_consts]
    return code.co_code, code.co_names, constants


def _sample(tensor: Any) -> Any:
    """Evenly along each axis, which copies nothing."""
    for axis, length in enumerate(tensor.shape):
        if tensor.numel() > _MOST_NUMBERS:
            most = max(round(_MOST_NUMBERS ** (1 / tensor.dim())), _MOST_NUMBERS * length // tensor.numel())
            tensor = tensor[(slice(None),) * axis + (slice(None, None, _stride(length, most)),)]
    return tensor


def _stride(length: int, most: int) -> int:
    return max(1, -(-length // most))


def _is_a(value: object, module: str, name: str) -> bool:
    """Without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
