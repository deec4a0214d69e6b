"""Making a script import its own helper modules afresh, as it would in a new process."""

import contextlib
import importlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import PathFinder
from types import ModuleType

from nbddp.rank import frames


class HelperModules:
    """A helper is a module of the user's own that was found in a script's folder, or by a path that code has added.

    One that was on the path from the start is installed, if only with ``pip install -e``. Libraries may hold its
    classes, so it is imported again only if it has been edited, or if the script has its own of that name.
    """

    def __init__(self, edited: Callable[[], Collection[str]]) -> None:
        self._first_path = set(sys.path)
        self._folders: set[str] = set()
        self._edited = edited

    @contextlib.contextmanager
    def afresh(self, folder: str) -> Iterator[None]:
        """Afterwards, those that the script did not import are back."""
        added = (entry for entry in sys.path if entry not in self._first_path)
        self._folders.update(map(os.path.realpath, (folder, os.curdir, *added)))
        importlib.invalidate_caches()
        edited = {name.partition(".")[0] for name in self._edited()}
        put_aside = {
            package: modules
            for package, modules in _users_packages().items()
            if package in edited or self._is_helper(modules) or PathFinder.find_spec(package, [folder])
        }
        for modules in put_aside.values():
            for name in modules:
                del sys.modules[name]
        try:
            yield
        finally:
            self._folders.update(os.path.realpath(entry) for entry in sys.path if entry not in self._first_path)
            for package, modules in put_aside.items():
                if package not in sys.modules:
                    sys.modules.update(modules)

    def _is_helper(self, modules: dict[str, ModuleType]) -> bool:
        return any(_root(name, file) in self._folders for name, each in modules.items() if (file := _file(each)))


def _users_packages() -> dict[str, dict[str, ModuleType]]:
    """By the top-level name. None with compiled parts, since those cannot be loaded twice."""
    packages: dict[str, dict[str, ModuleType]] = defaultdict(dict)
    for name, module in list(sys.modules.items()):
        packages[name.partition(".")[0]][name] = module

    def is_users(modules: dict[str, ModuleType]) -> bool:
        files = list(filter(None, map(_file, modules.values())))
        return bool(files) and all(file.endswith(".py") and frames.is_users(file) for file in files)

    return {name: own for name, own in packages.items() if name not in ("__main__", "__mp_main__") and is_users(own)}


def _file(module: object) -> str:
    """Without waking a lazy module."""
    is_module = issubclass(type(module), ModuleType)
    file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
    return file if isinstance(file, str) else ""


def _root(name: str, file: str) -> str:
    """The entry of ``sys.path`` under which this module was found."""
    for _ in range(1 + name.count(".") + (os.path.basename(file) == "__init__.py")):
        file = os.path.dirname(file)
    return os.path.realpath(file)
