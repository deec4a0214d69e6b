"""Finding magics in a cell without running it."""

import ast
import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from IPython.core.inputtransformer2 import TransformerManager

from nbddp.errors import UsageError
from nbddp.jupyter.arguments import Parser


@dataclass(frozen=True)
class Magic:
    """One magic or shell command found in a cell's source, for ``nbddp run`` and ``nbddp export`` to inspect."""

    name: str
    """``!`` for a shell command."""
    line: str
    body: str | None = None

    def __str__(self) -> str:
        if self.name == "!":
            return f"!{self.line}"
        return f"{'%' if self.body is None else '%%'}{self.name} {self.line}".rstrip()

    def starts_cluster(self) -> bool:
        with contextlib.suppress(UsageError):  # whoever parses the line says what is wrong with it
            if "--dry-run" in Parser(f"%{self.name}").words(self.line):
                return False
        return self.name == "ddp_init"


def as_python(source: str) -> str:
    """The cell as IPython would run it: each magic has become a call on ``get_ipython()``."""
    return str(TransformerManager().transform_cell(source))


def magic_of(node: ast.AST) -> Magic | None:
    match node.value if isinstance(node, ast.Expr) else node:
        case ast.Call(func=ast.Attribute(value=ast.Call(func=ast.Name(id="get_ipython")), attr=method), args=arguments):
            texts = [a.value for a in arguments if isinstance(a, ast.Constant) and isinstance(a.value, str)]
            if method in ("system", "getoutput") and len(texts) == 1:
                return Magic("!", texts[0])
            if (method, len(texts)) in (("run_line_magic", 2), ("run_cell_magic", 3)):
                return Magic(*texts)
    return None


def may_start_cluster(source: str) -> bool:
    return "ddp_init" in source or "%run" in source


def ends_in_background(sources: Iterable[str]) -> bool:
    """Whether the notebook leaves a background run going, which the end of its kernel would kill."""
    pattern = r"^\s*%%?ddp\s[^#\n]*--(background)|^\s*%ddp_(?:wait|stop|shutdown|restart)"
    found = [match for source in sources for match in re.findall(pattern, source, re.MULTILINE)]
    return bool(found and found[-1])
