"""What a rank's shell takes over from the notebook's: ``%autoreload``, and the ways of auto mode."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator

from IPython.core.interactiveshell import InteractiveShell

from nbddp import _ipython
from nbddp.errors import UsageError
from nbddp.protocol.rank import Autoreload

_VERBS = "attach auto check copy debug init memory plot profile pull push restart shutdown status stop wait"
NOTEBOOK_MAGICS = ("ddp", "local", *(f"ddp_{verb}" for verb in _VERBS.split()))
_MEMBERSHIP = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


class Reloading:
    """Follows the notebook's ``%autoreload`` whenever that changes. Until then, the rank's own stands."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._followed: Autoreload | None = None
        self.edited: Callable[[], Collection[str]] = tuple

    def follow(self, wanted: Autoreload | None) -> None:
        if wanted is not None and wanted != self._followed:
            _ipython.set_autoreload(self._shell, wanted, self.edited())
            self._followed = wanted


def refuse_notebook_magics(shell: InteractiveShell) -> None:
    def refusing(name: str) -> Callable[..., None]:
        def magic(line: str, cell: str | None = None) -> None:
            if name in ("ddp", "local"):
                typed = f"{'%' if cell is None else '%%'}{name}"
                raise UsageError(f"{typed} belongs in the notebook, once, at a cell's start. This is a rank already.")
            raise UsageError(
                f"%{name} belongs in the notebook, and this is a rank. Put it in a cell without %%ddp. "
                "In auto mode, put it on an unindented line, or start the cell with %%local."
            )

        return magic

    for name in NOTEBOOK_MAGICS:
        shell.register_magic_function(refusing(name), "cell" if name == "local" else "line_cell", name)


def command_as_seen(shell: InteractiveShell, command: str) -> tuple[str, ...]:
    """The host, and then all by which a shell command could differ between its ranks."""
    used = (os.environ.get(name, "") for name in re.findall(r"\$\{?(\w+)", command))
    expanded = command.partition("\n")[0] if command.startswith("%%") else command  # IPython leaves a body alone
    return os.environ["GROUP_RANK"], os.getcwd(), shell.var_expand(expanded), *used


@contextlib.contextmanager
def outside_group(command: str) -> Iterator[None]:
    """A script that this command starts would take itself for a rank, and wait for the others."""
    unused = set(_MEMBERSHIP) - set(re.findall(r"\w+", command))
    hidden = {name: os.environ.pop(name) for name in unused & os.environ.keys()}
    try:
        yield
    finally:
        os.environ.update(hidden)
