"""What differs between IPython 7, 8 and 9."""

import asyncio
import contextlib
import io
import linecache
import tokenize
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any

import IPython
from IPython.core import async_helpers
from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell

from nbddp.protocol.rank import Autoreload

_NO_CODE = (tokenize.ENDMARKER, tokenize.NL, tokenize.NEWLINE, tokenize.COMMENT)


class Shell:
    """A mixin that gives every release's shell the ways of the newest."""

    def _update_code_co_name(self, code: CodeType) -> CodeType:
        return code  # IPython 7.34 would call a cell's top level "<cell line: 3>", and not "<module>"


def loop_of_cells() -> asyncio.AbstractEventLoop:
    """The one in which a top-level ``await`` runs."""
    is_old = IPython.version_info < (8,)
    loop: asyncio.AbstractEventLoop = async_helpers._asyncio_runner.loop if is_old else async_helpers.get_asyncio_loop()  # type: ignore[attr-defined,unused-ignore]
    return loop


def forget_cell(compiler: CachingCompiler, filename: str) -> None:
    """IPython 7 keeps a second copy of its source, and later ones keep its number."""
    for table in (linecache.cache, getattr(linecache, "_ipython_cache", {}), getattr(compiler, "_filename_map", {})):
        table.pop(filename, None)


def _reloader(shell: InteractiveShell) -> Any:
    magics: Any = shell.magics_manager
    return getattr(magics.registry.get("AutoreloadMagics"), "_reloader", None)


def autoreload_of(shell: InteractiveShell) -> Autoreload | None:
    """``None`` if the extension is not loaded."""
    if (own := _reloader(shell)) is None:
        return None
    adds_names = getattr(own, "autoload_obj", False)  # from IPython 8
    return Autoreload(own.enabled, own.check_all, adds_names, frozenset(own.modules), frozenset(own.skip_modules))


def set_autoreload(shell: InteractiveShell, wanted: Autoreload, edited: Collection[str]) -> None:
    """The extension takes each file to be as it was imported when it is loaded, so it would miss those ``edited``."""
    missed = () if _reloader(shell) else edited
    if not _reloader(shell):
        shell.run_line_magic("load_ext", "autoreload")
    own = _reloader(shell)
    own.enabled, own.check_all, own.autoload_obj = wanted.is_on, wanted.takes_all, wanted.adds_names
    for name in wanted.marked:
        own.mark_module_reloadable(name)
    for name in wanted.skipped:
        own.mark_module_skipped(name)
    for name in missed:
        own.modules_mtimes[name] = 0
    if hasattr(own, "deduper_reloader"):
        # IPython 9 patches a module where it can. After one whole reload, that misses names imported from it earlier.
        own.deduper_reloader.enabled = False


@contextlib.contextmanager
def autoreload_paused(shell: InteractiveShell) -> Iterator[None]:
    own = _reloader(shell)
    if own is None or not own.enabled:
        yield
        return
    own.enabled = False
    try:
        yield
    finally:
        own.enabled = True


def ends_in_semicolon(source: str) -> bool:
    """IPython 7 asks this only of its history, which a rank does not keep."""
    tokens = [token for token in tokenize.generate_tokens(io.StringIO(source).readline) if token.type not in _NO_CODE]
    return bool(tokens) and tokens[-1].exact_type == tokenize.SEMI
