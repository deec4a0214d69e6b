"""Recognising, in a class that arrives, one that this side's cells have already defined.

Without that, an instance pushed after ``%%ddp --also-local`` would be of a twin class, and ``isinstance``, ``==`` and
``torch.save`` would all fail on it.
"""

import enum
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

_BOOKKEEPING = ("__firstlineno__", "__slotnames__", "__doc__", "_abc_impl", "__static_attributes__")
_bound: dict[str, type] = {}


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def recognisable(cls: type, reduced: tuple[Any, ...], bind: bool) -> tuple[Any, ...]:
    """Amend cloudpickle's reduction of a class. With ``bind`` it also gets its name there, if that is free."""
    make, arguments, state, _, _, set_state = reduced
    name = cls.__name__ if (cls.__module__, cls.__qualname__) == ("__main__", cls.__name__) else ""
    outline = _outline(cls)
    return _find_or_make, (name, outline, bind, make, arguments), (outline, set_state, state), None, None, _fill


def _find_or_make(name: str, outline: str, bind: bool, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    namespace = main_namespace()
    if isinstance(own := namespace.get(name), type) and _outline(own) == outline:
        return own
    cls = make(*arguments)
    if name and bind and (name not in namespace or own is _bound.get(name)):
        namespace[name] = _bound[name] = cls
    return cls


def _fill(cls: type, arrived: tuple[str, Callable[..., Any], Any]) -> None:
    outline, set_state, state = arrived
    functions = [value for value in vars(cls).values() if isinstance(value, FunctionType)]
    # A class that comes back to where it lives keeps its own methods, which read this side's variables.
    if not (any(function.__globals__ is main_namespace() for function in functions) and _outline(cls) == outline):
        set_state(cls, state)


def _outline(cls: type) -> str:
    """The same for two classes that were made by the same source, in any process."""
    members = [(name, _describe(value)) for name, value in vars(cls).items() if name not in _BOOKKEEPING]
    return repr((cls.__qualname__, [base.__qualname__ for base in cls.__bases__], sorted(members)))


def _describe(value: Any) -> str:
    value = getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
    if isinstance(value, property):
        value = value.fget
    if isinstance(value, FunctionType):
        return _describe(value.__code__) + _describe(value.__defaults__)
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, _describe(value.co_consts)))
    if isinstance(value, enum.Enum):
        return _describe(value.value)
    if isinstance(value, list | tuple):
        return repr(list(map(_describe, value)))
    if isinstance(value, dict | set | frozenset):
        return repr(sorted(map(_describe, value.items() if isinstance(value, dict) else value)))
    return repr(value) if isinstance(value, int | float | str | bytes | None) else type(value).__name__
