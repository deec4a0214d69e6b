"""Running a script on a fresh cluster."""

import os
import runpy
import sys
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

from nbddp.client.cluster import Cluster
from nbddp.errors import RankDiedError, RankError

_exit_code = 0
"""On a rank: what the script passed to ``sys.exit``."""


def run_script(file: Path, arguments: list[str], options: dict[str, Any]) -> int:
    with Cluster(**options) as cluster:
        try:
            cluster.call(_as_main, os.path.abspath(file), arguments)
        except (KeyboardInterrupt, RankDiedError, RankError) as error:
            message = str(error).replace(error._advice, "") if isinstance(error, RankDiedError) else error
            print(f"{type(error).__name__}: {message}", file=sys.stderr, flush=True)
            if not isinstance(error, RankError):
                raise
            return next(filter(None, cluster.call(_own_exit_code)), 1)
    return 0


def _as_main(path: str, arguments: list[str]) -> None:
    global _exit_code
    sys.argv[:] = [path, *arguments]
    sys.path.insert(0, folder := os.path.dirname(os.path.realpath(path)))
    shell: Any = get_ipython()
    try:
        with shell.scripts.running(folder, is_included=True):  # its exit handlers expect the folder that it chose
            runpy.run_path(path, run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            _exit_code = exit.code % 256 if isinstance(exit.code, int) else 1
            raise


def _own_exit_code() -> int:
    return _exit_code
