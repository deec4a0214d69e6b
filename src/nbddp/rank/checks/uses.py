"""Which variables and local modules a cell uses: itself, or through the functions and objects that it names."""

import ast
import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from nbddp._python import globals_read, modules_imported
from nbddp.rank import frames

_MOST_OBJECTS = 5000
_MAGICS_WITH_CODE = ("time", "timeit", "prun", "capture")


class Uses:
    """Read from the cell's source, and from the variables as they are when it is first asked. No code is run."""

    def __init__(self, source: Callable[[], str], namespace: Mapping[str, Any], local_modules: Collection[str]) -> None:
        self._source, self._namespace, self._local_modules = source, namespace, local_modules

    @property
    def variables(self) -> set[str]:
        return self._found[0]

    @property
    def modules(self) -> set[str]:
        return self._found[1]

    @functools.cached_property
    def _found(self) -> tuple[set[str], set[str]]:
        variables, modules, pending, seen = set[str](), set[str](), list[Any](), set[int]()

        def read(code: CodeType, scope: Mapping[str, Any]) -> None:
            names = globals_read(code) & scope.keys()
            variables.update(names if scope is self._namespace else ())
            pending.extend(scope[name] for name in names)
            pending.extend(sys.modules.get(name) for name in modules_imported(code))

        for code in _codes(self._source()):
            read(code, self._namespace)
        for value in pending:
            if id(value) in seen or len(seen) > _MOST_OBJECTS:
                continue
            seen.add(id(value))
            if type(value) is FunctionType and frames.is_users(value.__code__.co_filename):
                read(value.__code__, value.__globals__)
            if issubclass(type(value), ModuleType):
                if (name := vars(value).get("__name__")) in self._local_modules:
                    modules.add(name)
                    pending.extend(vars(value).values())
            else:
                modules.update({_home(value)} & set(self._local_modules))
                pending.extend(_inside(value))
        return variables, modules


def _codes(source: str) -> Iterator[CodeType]:
    """The cell's, and that which it gives to magics such as ``%time``. A script under ``%run`` imports afresh."""
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        yield compile(source, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        for call in ast.walk(ast.parse(source)) if "_magic(" in source else ():
            if isinstance(call, ast.Call) and getattr(call.func, "attr", "") in ("run_line_magic", "run_cell_magic"):
                name, *_, text = (str(getattr(argument, "value", "")) for argument in call.args)
                if name in _MAGICS_WITH_CODE:
                    yield from _codes(text)


def _home(value: Any) -> str:
    """The name of the module that defines a function or a class."""
    return str(value.__module__) if issubclass(type(value), FunctionType | type) else ""


def _inside(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, type):
        module = sys.modules.get(_home(value))
        is_users = _home(value) == "__main__" or frames.is_users(str(getattr(module, "__file__", "<string>")))
        return [*vars(value).values(), *value.__bases__] if is_users else []
    if kind is FunctionType:
        return [vars(value).get("__wrapped__")]
    if kind in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    if issubclass(kind, nn.Module):
        return [kind, *value.children()]
    if issubclass(kind, DataLoader):
        return [value.dataset, value.collate_fn]
    return [kind]
