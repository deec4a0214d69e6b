"""Telling the user where the notebook's folder, import path or environment is no longer the ranks'."""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

from nbddp import gpu_settings
from nbddp.client.cluster import Cluster
from nbddp.protocol.rank import Missing

_EXPANDED = re.compile(r"""[${}"'\\\n]|^\s|\s$|^$""")
"""Text that a magic would not take as it is."""


class Drift:
    """Compares the notebook before and after each cell. What has changed and is not so on the ranks gets a line."""

    def __init__(self, cluster: Callable[[], Cluster | None], notify: Callable[[str], None]) -> None:
        self._cluster, self._notify = cluster, notify
        self._cell, self._folder, self._env = "", _folder(), dict[str, str]()

    def install(self, shell: InteractiveShell) -> None:
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def _before_cell(self, info: ExecutionInfo) -> None:
        self._cell, self._folder = info.raw_cell or "", _folder()
        self._env = dict(os.environ) if "env" in self._cell else {}

    def _after_cell(self, _: ExecutionResult | None) -> None:
        folder, before = _folder(), self._env
        has_moved, self._folder, self._env = folder != self._folder, folder, {}
        if not (cluster := self._cluster()):
            return
        if has_moved and (theirs := cluster.look_up("folder", folder)) and theirs != folder:
            self._notify(f"The ranks still work in {theirs}. To take them along:\n{_going_to(folder)}")
        # Libraries set variables as they are imported, and do so on the ranks too.
        named = [name for name in os.environ if "dotenv" in self._cell or name in self._cell] if before else []
        changed = [name for name in named if os.environ[name] != before.get(name)]
        changed = [name for name in changed if not gpu_settings.is_read_at_start(name)]  # those have their own line
        if lacking := [name for name in changed if cluster.look_up("variable", name) not in (None, [os.environ[name]])]:
            self._notify(
                f"The ranks do not have the notebook's new {', '.join(lacking)}. To set it there too:\n"
                + _setting(lacking, self._cell)
            )


def advice_on(missing: Missing) -> str:
    """If the notebook would have found what a rank did not."""
    name, folder = missing.name, _folder()
    if missing.kind == "variable":
        return f"The notebook has {name}. To set it there too:\n{_setting([name])}" if name in os.environ else ""
    entry = _entry_with(name) if missing.kind == "module" else folder if os.path.exists(name) else None
    if not entry:
        return ""
    if entry != folder:
        adding = f"%ddp import sys; sys.path.insert(0, {entry!r})"
        return f"The notebook finds {name} through its sys.path. To have the ranks look there too:\n{adding}"
    if folder == missing.folder:
        return ""
    return f"The notebook's folder has {name}, but the ranks work in {missing.folder}. To follow:\n{_going_to(folder)}"


def _entry_with(module: str) -> str | None:
    found = (entry for entry in sys.path if "site-packages" not in entry and PathFinder.find_spec(module, [entry]))
    return next(map(os.path.realpath, found), None)


def _folder() -> str:
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()
    return ""


def _going_to(folder: str) -> str:
    if _EXPANDED.search(folder):
        return f"%ddp import os; os.chdir({folder!r})"
    return f'%ddp %cd "{folder}"' if re.search(r"\s", folder) else f"%ddp %cd {folder}"


def _setting(names: list[str], cell: str = "") -> str:
    """A value that the user has not typed may be a secret, so it is not written into the notebook."""
    if all(os.environ[name] in cell and not _EXPANDED.search(os.environ[name]) for name in names):
        return "\n".join(f"%ddp %env {name}={os.environ[name]}" for name in names)
    return (
        f"import os; variables = {{name: os.environ[name] for name in {names!r}}}\n"
        "%ddp_push variables\n%ddp import os; os.environ.update(variables)"
    )
