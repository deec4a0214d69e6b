"""Making code from cells as good as code from a file: for worker processes, and for ``inspect``."""

import inspect
import linecache
import multiprocessing.reduction
import re
import sys
from collections.abc import Callable
from typing import IO, Any

from nbddp.rank.patches.wrapping import around
from nbddp.transfer.pickling import ForWorker


def treat_cells_as_files() -> None:
    around(multiprocessing.reduction, "dump", _dump)
    around(inspect, "getfile", _getfile)


def _is_in_cells() -> bool:
    return not hasattr(sys.modules["__main__"], "__file__")  # under %run it is the script


def _dump(dump: Callable[..., None], value: Any, file: IO[bytes], protocol: int | None = None) -> None:
    # A spawned worker imports the main script to find its classes. Cells are in no script, so send them along.
    is_process = isinstance(value, multiprocessing.process.BaseProcess)
    dump(ForWorker(value) if is_process and _is_in_cells() else value, file, protocol)


def _getfile(getfile: Callable[[Any], str], object: Any) -> str:
    if inspect.isclass(object) and object.__module__ == "__main__" and _is_in_cells():
        # A method's code knows the cell. Failing that, it is the latest cell to define a class of this name.
        methods = [m.__code__ for m in vars(object).values() if inspect.isfunction(m)]
        own = [code.co_filename for code in methods if code.co_qualname.startswith(object.__qualname__ + ".")]
        definition = re.compile(rf"^\s*class\s+{re.escape(object.__name__)}\b", re.MULTILINE)
        for filename in [*own, *(name for name in reversed(linecache.cache) if name.startswith("<ipython-input-"))]:
            if definition.search("".join(linecache.getlines(filename))):
                return filename
    return getfile(object)
