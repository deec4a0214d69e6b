"""Parsing the line of ``%ddp_pull``, which may hold Python."""

import ast
import keyword
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from nbddp.errors import UsageError
from nbddp.jupyter.arguments import Parser, split_names

_OPTION = r"(?:--all|--live|(?:--rank[=\s]\s*|-r[=\s]*)(?:\d+|\$\w+|\$?\{\w+\}))"
_LINE = re.compile(rf"(?P<before>(?:\s*{_OPTION}\s)*)(?P<code>.*?)(?P<after>(?:\s+{_OPTION})*)\s*", re.S)
_STRING = re.compile(r"""'[^']*'|"[^"]*\"""")


class Wanted(NamedTuple):
    """What a ``%ddp_pull`` asks for."""

    expressions: dict[str, str]
    """By the name that each gets in the notebook. That is empty for one whose value is only to be shown."""
    rank: int | None
    """``None`` for all."""


def parse_pull(line: str, namespace: Mapping[str, Any]) -> Wanted:
    parser = Parser("%ddp_pull")
    parser.add_argument("names", nargs="+", metavar="NAME")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--rank", "-r", type=int)
    choice.add_argument("--all", action="store_true")
    parser.add_argument("--live", action="store_true")  # which it is anyway
    parts = _LINE.fullmatch(re.sub(f"({_STRING.pattern})|#.*", lambda found: found[1] or "", line))
    if parts and (expressions := _expressions(parts["code"].strip())):
        options = parser.parse(f"value {parts['before']} {parts['after']}", namespace)
    else:
        options = parser.parse(line, namespace)
        expressions = {name: name for name in split_names(options["names"])}
        if not all(name.isidentifier() and not keyword.iskeyword(name) for name in expressions):
            raise UsageError(
                f"%ddp_pull {line.strip()}: expected names, or an expression. Try: %ddp_pull losses[-10:] as tail"
            )
    return Wanted(expressions, None if "all" in options else options.get("rank", 0))


def _expressions(code: str) -> dict[str, str] | None:
    """``None`` unless it is Python, and more than a list of names."""
    if re.search(r"\s--[a-z]|^-", _STRING.sub("", code)) or re.fullmatch(
        r"""[\w\s,'"]*|\{\w+\}""", code.replace(" as ", ".")
    ):
        return None
    try:
        ast.parse(code, mode="eval")
        return {"": code}
    except SyntaxError:
        pass
    try:
        statement = ast.parse(f"with {code}: pass").body[0]  # whose grammar is `a as b, c as d`
    except SyntaxError:
        return None
    assert isinstance(statement, ast.With)
    names = [item.optional_vars or item.context_expr for item in statement.items]
    if not all(isinstance(name, ast.Name) for name in names):
        return None
    return {
        ast.unparse(name): ast.unparse(item.context_expr) for name, item in zip(names, statement.items, strict=True)
    }
