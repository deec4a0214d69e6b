"""Checking the arguments that users give to jobs and decentralized models."""

import numbers
from collections.abc import Collection
from typing import Any

from nbddp.errors import UsageError


def check_positive(name: str, value: Any, *, whole: bool = True, optional: bool = True) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if whole else numbers.Real) or not value > 0:  # type: ignore[operator,unused-ignore]
        kind = "whole number" if whole else "number"
        raise UsageError(f"{name}={value!r}: expected a {kind} above 0. Try {name}=2")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name}={value!r}: expected one of {', '.join(map(repr, choices))}.")
