"""What differs between IPython 7, 8 and 9."""

import asyncio
import io
import linecache
import tokenize
from types import CodeType

import IPython
from IPython.core import async_helpers
from IPython.core.compilerop import CachingCompiler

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


def ends_in_semicolon(source: str) -> bool:
    """IPython 7 asks this only of its history, which a rank does not keep."""
    tokens = [token for token in tokenize.generate_tokens(io.StringIO(source).readline) if token.type not in _NO_CODE]
    return bool(tokens) and tokens[-1].exact_type == tokenize.SEMI
