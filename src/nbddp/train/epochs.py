"""Keeping each ``nbddp.loader`` in step between cells.

Ranks that have begun different numbers of epochs would shuffle differently, and their shares would overlap. They know
each other's samplers by a key: the task that made it, its number in that task, and what it is over.
"""

import itertools
import weakref
from collections.abc import Mapping
from typing import Any

_samplers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_made_apart: weakref.WeakSet[Any] = weakref.WeakSet()
"""In a cell that ran on some ranks only, as when one that was replaced runs the set-up again."""
_NO_TASK, _APART = "-", "apart"
_task, _is_on_all, _numbers = _NO_TASK, True, itertools.count()


def register(sampler: Any, description: str) -> str:
    """Returns its key, which sorts by age."""
    key = f"{_task}.{next(_numbers):09}{'' if _is_on_all else _APART} {description}"
    _samplers[key] = sampler
    if not _is_on_all:
        _made_apart.add(sampler)
    return key


def register_copy(sampler: Any, key: str) -> str:
    """One that has come from another rank is that rank's twin."""
    if key in _samplers or key.startswith(_NO_TASK):
        return register(sampler, _description(key))
    _samplers[key] = sampler
    return key


def begun() -> dict[str, int]:
    """One more than each has begun, as the supervisor's maximum over the ranks would drop a 0."""
    return {key: sampler.epoch + 1 for key, sampler in _samplers.items()}


def catch_up(furthest: Mapping[str, int], task: int, is_on_all: bool) -> None:
    global _task, _is_on_all, _numbers
    _task, _is_on_all, _numbers = f"{task:012}", is_on_all, itertools.count()
    of_all = [key for key in furthest if not key.partition(" ")[0].endswith(_APART)]
    for sampler in sorted(_made_apart, key=lambda sampler: sampler.key, reverse=True):
        _take_place_of_earlier(sampler, [key for key in of_all if key not in _samplers])
    for key, sampler in _samplers.items():
        sampler.epoch = max(sampler.epoch, furthest.get(key, 0) - 1)


def _take_place_of_earlier(sampler: Any, lacking: list[str]) -> None:
    """Of the newest like it that was made on all ranks, and that only others still have."""
    if alike := [key for key in lacking if key < sampler.key and _description(key) == _description(sampler.key)]:
        del _samplers[sampler.key]
        sampler.key = max(alike)
        _samplers[sampler.key] = sampler
        _made_apart.discard(sampler)


def _description(key: str) -> str:
    return key.partition(" ")[2]
