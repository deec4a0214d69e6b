"""Making a script import its own helper modules afresh, as it would in a new process."""

import contextlib
import importlib
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import PathFinder
from types import ModuleType

from nbddp.rank import frames


class HelperModules:
    """A helper is a module of the user's own that was found in a script's folder, or by a path that code has added.

    Those that an earlier script imported are always imported again. Live objects may need those that a cell imported,
    and libraries those that were on the path from the start, as by ``pip install -e``. So these stay, until one has
    been edited or the script has its own of that name.
    """

    def __init__(self, edited: Callable[[], Collection[str]]) -> None:
        self._first_path, self._edited = set(sys.path), edited
        self._folders: set[str] = set()
        self._of_scripts: set[str] = set()

    @contextlib.contextmanager
    def afresh(self, folder: str, only_outdated: bool) -> Iterator[None]:
        """Afterwards, those that the script did not import are back."""
        self._note_folders(folder)
        importlib.invalidate_caches()
        packages, edited = _users_packages(), {name.partition(".")[0] for name in self._edited()}
        outdated = {name for name, own in packages.items() if name in edited or _is_shadowed(name, own, folder)}
        helpers = {name for name, own in packages.items() if not self._folders.isdisjoint(_roots(own))}
        if not outdated:  # else any helper may hold what it has imported from those
            helpers &= set() if only_outdated else self._of_scripts
        put_aside = {name: packages[name] for name in outdated | helpers}
        for name in itertools.chain(*put_aside.values()):
            del sys.modules[name]
        before = set(sys.modules)
        try:
            yield
        finally:
            self._note_folders(folder)
            self._of_scripts.update(sys.modules.keys() - before)
            for package, modules in put_aside.items():
                if package not in sys.modules:
                    sys.modules.update(modules)

    def _note_folders(self, folder: str) -> None:
        added = (entry for entry in sys.path if entry not in self._first_path)
        self._folders.update(map(os.path.realpath, (folder, os.curdir, *added)))


def _is_shadowed(package: str, modules: dict[str, ModuleType], folder: str) -> bool:
    found = PathFinder.find_spec(package, [folder])
    return bool(found) and os.path.realpath(folder) not in _roots(modules)


def _roots(modules: dict[str, ModuleType]) -> set[str]:
    return {_root(name, file) for name, each in modules.items() if (file := _file(each))}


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
