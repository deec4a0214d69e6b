"""Running a script on a rank as if its process were new."""

import contextlib
from collections.abc import Callable, Collection, Iterator

from nbddp.rank.patches.scripts import AdoptedGroup
from nbddp.rank.shell.helper_modules import HelperModules
from nbddp.rank.shell.leftovers import Leftovers


class Scripts:
    """``%run`` and ``nbddp run`` run a script inside ``running``."""

    def __init__(
        self, group: AdoptedGroup, edited: Callable[[], Collection[str]], on_begin: Callable[[], None]
    ) -> None:
        self._group, self._on_begin = group, on_begin
        self._modules, self._leftovers = HelperModules(edited), Leftovers()

    @contextlib.contextmanager
    def running(self, folder: str, is_included: bool = False) -> Iterator[None]:
        """One that ``is_included``, by ``%run -i``, goes on from the cells before it, and what it sets stays."""
        with self._modules.afresh(folder, only_outdated=is_included), self._group.in_script():
            if not is_included:
                self._leftovers.undo()
            self._on_begin()
            with contextlib.nullcontext() if is_included else self._leftovers.noted():
                yield
