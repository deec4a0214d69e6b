"""The first lines of each process of ours: python -P _boot.py PATH MODULE FUNCTION ARGUMENT...

It takes on the notebook's ``sys.path``, in which ipykernel 6 puts the notebook's folder first. A ``random.py`` there
does the kernel no harm, as that has imported Python's own already, and it must do us none either.
"""

import json
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class StandardLibraryFirst:
    """A finder that looks for Python's own modules only where this interpreter would have by itself."""

    def __init__(self) -> None:
        self._path = list(sys.path)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._path) if name in sys.stdlib_module_names else None


def prefer_standard_library() -> None:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), StandardLibraryFirst())


def follow_path_alone() -> None:
    """For the user's code, whose imports are as in the notebook. The finder's class may be that of ``__main__``."""
    sys.meta_path[:] = [each for each in sys.meta_path if type(each).__name__ != StandardLibraryFirst.__name__]


if __name__ == "__main__":
    path, module, function, *arguments = sys.argv[1:]
    prefer_standard_library()
    sys.path[:] = json.loads(path)
    getattr(import_module(module), function)(*arguments)
