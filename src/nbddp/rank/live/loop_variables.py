"""Showing a live task the variables of the running loop, and keeping it from taking the loop's own by accident."""

import contextlib
import numbers
import re
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from nbddp import _python
from nbddp.rank import frames
from nbddp.train import sink

_UNBOUND: Any = object()
_FOR_TARGETS = re.compile(r"\bfor\s+([\w\s,()*]+?)\s+in\b")
_TARGETS = re.compile(r"(?:^|[;:=]) *([\w, ]+?) *(?==(?!=))", re.MULTILINE)


def users_frames(innermost: FrameType | None) -> list[FrameType]:
    return [frame for frame in frames.outwards(innermost) if frames.is_users(frame.f_code.co_filename)]


def locals_of(stack: Iterable[FrameType], namespace: dict[str, Any]) -> dict[str, tuple[FrameType, Any]]:
    """Those of each function, and the globals of a script that ``%run`` runs. The innermost of a name wins."""
    found: dict[str, tuple[FrameType, Any]] = {}
    for frame in stack:
        if (scope := frame.f_locals) is not namespace:
            found = {name: (frame, value) for name, value in scope.items() if name[:2] != "__"} | found
    return found


@contextlib.contextmanager
def in_view(source: str, namespace: dict[str, Any], stack: list[FrameType]) -> Iterator[None]:
    """Within this, the locals that ``source`` mentions are in the namespace, and can be assigned there."""
    mentioned = set(re.findall(r"[^\W\d]\w*", source))
    lent = {name: own for name, own in locals_of(stack, namespace).items() if name in mentioned}
    hidden = {name: namespace.get(name, _UNBOUND) for name in lent}
    assigned = {name for f in stack if f.f_globals is namespace for name in _python.globals_assigned(f.f_code)}
    before = {name: namespace[name] for name in assigned & mentioned & namespace.keys()}
    before |= {name: value for name, (_, value) in lent.items()}
    namespace.update(before)
    try:
        yield
    finally:
        changed = {name: new for name, old in before.items() if (new := namespace.get(name, _UNBOUND)) is not old}
        scratch = _scratch(source)
        for name, new in changed.items():
            old = before[name]
            if name in scratch:
                namespace[name] = old
            elif _is_setting(new) and _is_setting(old):
                if name in lent:
                    _python.assign_local(lent[name][0], name, new)
                sink.notify(f"The running loop's `{name}` is now {new!r}. It was {old!r}.")
            else:
                namespace[name] = old
                print(
                    f"The running loop has its own `{name}`, and keeps it. Of its variables, only a number or a text "
                    "can be assigned. Use another name, or change the object in place.",
                    file=sys.stderr,
                )
        for name, value in hidden.items():
            namespace[name] = value
            if value is _UNBOUND:
                del namespace[name]


def _scratch(source: str) -> set[str]:
    """The cell's own counters: a ``for`` assigns them, or it sets them and then adds to them."""
    looped, assigned = (set(re.findall(r"\w+", " ".join(each.findall(source)))) for each in (_FOR_TARGETS, _TARGETS))
    return {"_"} | looped | (assigned & set(re.findall(r"(\w+) *\+=", source)))


def _is_setting(value: Any) -> bool:
    return value is None or isinstance(value, numbers.Number | str)
