"""The few ways in which we patch.

Some patches run in every step, when their code has left the CPU's cache and a call costs microseconds. So each way
is one function deep, and none is built on another.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from nbddp import _torch

applied: set[str] = set()
"""The names of all that has been patched in this process."""


def around(owner: Any, name: str, wrapper: Callable[..., Any], listed_as: Any = None) -> Callable[[], None]:
    """Make ``owner.name(...)`` call ``wrapper(original, ...)``. Returns what undoes it."""
    original = getattr(owner, name)
    _torch.never_compiled(getattr(wrapper, "__func__", wrapper))

    @functools.wraps(original)
    @_torch.never_compiled
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replace(owner, name, patched, listed_as)


def replace(owner: Any, name: str, new: Any, listed_as: Any = None) -> Callable[[], None]:
    """Returns what undoes it. A subclass's override is ``listed_as`` its base's."""
    original = getattr(owner, name)
    setattr(owner, name, new)
    applied.add(f"{(listed_as or owner).__name__.rpartition('.')[2]}.{name}")
    return lambda: setattr(owner, name, original)


def before(cls: Any, name: str, note: Callable[..., object], listed_as: Any = None) -> Callable[[], None]:
    """Call ``note`` with a method's positional arguments, before the method."""
    method, hidden = getattr(cls, name), _torch.hidden_in_eager(note)

    @functools.wraps(method)
    @_torch.never_compiled
    def patched(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            hidden(*args)
        return method(*args, **kwargs)

    return replace(cls, name, patched, listed_as)


def before_call(cls: type, name: str, note: Callable[[Any, tuple[Any, ...], dict[str, Any]], None]) -> None:
    """Call ``note`` with the object, and the method's positional and keyword arguments, before the method."""
    method, hidden = getattr(cls, name), _torch.hidden_in_eager(note)

    @functools.wraps(method)
    @_torch.never_compiled
    def patched(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            hidden(owner, args, kwargs)
        return method(owner, *args, **kwargs)

    replace(cls, name, patched)


def after(cls: type, name: str, note: Callable[..., object]) -> None:
    """Call ``note`` with a method's positional arguments, once the method has returned."""
    method, hidden = getattr(cls, name), _torch.hidden_in_eager(note)

    @functools.wraps(method)
    @_torch.never_compiled
    def patched(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if not torch.compiler.is_compiling():
            hidden(*args)
        return result

    replace(cls, name, patched)


def eager_only(note: Callable[..., object]) -> Callable[..., None]:
    """Where Dynamo traces through this, it finds nothing to compile and no reason to break the graph."""
    hidden = _torch.hidden_in_eager(note)

    @_torch.never_compiled
    def noted(*args: Any) -> None:
        if not torch.compiler.is_compiling():
            hidden(*args)

    return noted


class ImportWatcher:
    """Calls a function once the user has imported a module. We never import a framework first."""

    def __init__(self, callbacks: dict[str, Callable[[ModuleType], None]]) -> None:
        self._callbacks = callbacks
        self._finding: set[str] = set()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._callbacks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_patch(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    self._patch(module)

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec

    def _patch(self, module: ModuleType) -> None:
        try:
            self._callbacks[module.__name__](module)
        except AttributeError as error:  # another release has moved something; it should still be importable
            print(
                f"nbddp does not know this version of {module.__name__}, so its support is partial: {error}",
                file=sys.stderr,
            )
