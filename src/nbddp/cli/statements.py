"""Cutting a cell's Python into top-level statements, each with its text and comments."""

import ast
import contextlib
import io
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_OWN_SCOPE = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Statement:
    """One statement, or several that share a line."""

    comments: str
    text: str

    @property
    def tree(self) -> ast.Module:
        return ast.parse(self.text)

    def binds(self) -> set[str]:
        return set(_bound(self.tree))

    def mentions(self) -> set[str]:
        return self.binds() | {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)}

    def needs(self) -> set[str]:
        """The variables that it reads and does not make for itself."""
        nodes = list(ast.walk(self.tree))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        inner = {n.id for n in names if isinstance(n.ctx, ast.Store)} | {n.arg for n in nodes if isinstance(n, ast.arg)}
        if all(isinstance(node, ast.Assign | ast.AugAssign) for node in self.tree.body):
            inner -= self.binds()
        return {name.id for name in names if isinstance(name.ctx, ast.Load)} - inner

    def literal(self) -> dict[str, Any]:
        """``{"lr": 0.1}`` if it is ``lr = 0.1``, and otherwise nothing."""
        match self.tree.body:
            case [ast.Assign(targets=[ast.Name(id=name)], value=value)]:
                with contextlib.suppress(ValueError, TypeError):
                    return {name: ast.literal_eval(value)}
        return {}

    def constants_after(self, constants: dict[str, Any]) -> dict[str, Any]:
        """The variables whose values are known once it has run. It may change any that it mentions."""
        mentioned = self.mentions()
        return {name: value for name, value in constants.items() if name not in mentioned} | self.literal()

    def is_import(self) -> bool:
        return all(isinstance(node, ast.Import | ast.ImportFrom) for node in self.tree.body)

    def replacing(self, node: ast.stmt, text: str) -> "Statement":
        rows = [line.encode() for line in lines_of(self.text)]  # ast counts columns in bytes
        last = node.end_lineno or node.lineno
        before, after = rows[node.lineno - 1][: node.col_offset], rows[last - 1][node.end_col_offset :]
        rows[node.lineno - 1 : last] = [before + text.encode() + after]
        return Statement(self.comments, b"".join(rows).decode())


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif not isinstance(node, _OWN_SCOPE):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def lines_of(text: str) -> list[str]:
    """Python's lines. ``str.splitlines`` would also break at characters that may stand within a string."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def split(python: str) -> list[Statement]:
    lines, spans = lines_of(python), list[list[int]]()
    for node in ast.parse(python).body:
        first = min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))]) - 1
        if spans and (first < spans[-1][1] or lines[spans[-1][1] - 1].endswith("\\\n")):
            spans[-1][1] = node.end_lineno or 0
        else:
            spans.append([first, node.end_lineno or 0])
    found, done = [], 0
    for first, end in spans:
        found.append(Statement("".join(lines[done:first]), "".join(lines[first:end])))
        done = end
    rest = "".join(lines[done:])
    return [*found, Statement(rest, "")] if rest.strip() else found


def indented(python: str) -> str:
    """One level deeper, but for the lines inside strings, which are the user's text."""
    inside, opened = set[int](), []
    for token in tokenize.generate_tokens(io.StringIO(python).readline):
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START"):  # from Python 3.12, an f-string is several tokens
            opened.append(token.start[0])
        elif kind == "STRING" or kind.endswith("STRING_END"):
            inside.update(range((token.start[0] if kind == "STRING" else opened.pop()) + 1, token.end[0] + 1))
    numbered = enumerate(lines_of(python), 1)
    return "".join(line if number in inside or not line.strip() else "    " + line for number, line in numbered)


def commented(text: str) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in text.replace("\0", "").splitlines())
