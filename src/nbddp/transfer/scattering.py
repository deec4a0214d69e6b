"""Splitting a value into one share for each rank."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from nbddp.errors import UsageError


def shares(name: str, value: Any, count: int) -> list[Any]:
    """Consecutive parts along the first axis, whose lengths differ by one at most. A dict is split key by key."""
    if isinstance(value, Mapping):
        by_key = {key: shares(f"{name}[{key!r}]", item, count) for key, item in value.items()}
        return [{key: parts[place] for key, parts in by_key.items()} for place in range(count)]
    try:
        size, extra = divmod(len(value), count)
        if isinstance(value, str | bytes) or not hasattr(value, "__getitem__"):
            raise TypeError
    except TypeError:
        raise UsageError(
            f"--scatter splits a list, array, tensor, DataFrame or dataset, or a dict of them, and {name} is "
            f"a {type(value).__name__}. Push it without --scatter."
        ) from None
    edges = [place * size + min(place, extra) for place in range(count + 1)]
    return [_part(value, start, end) for start, end in pairwise(edges)]


def _part(value: Any, start: int, end: int) -> Any:
    if hasattr(value, "iloc"):
        return value.iloc[start:end]
    if any(cls.__module__ == "torch.utils.data.dataset" for cls in type(value).__mro__):
        from torch.utils.data import Subset

        return Subset(value, range(start, end))
    if hasattr(value, "select") and hasattr(value, "column_names"):  # a Hugging Face dataset, whose slice is a dict
        return value.select(range(start, end))
    part = value[start:end]
    return part.clone() if hasattr(part, "untyped_storage") else part  # a view would take the whole tensor along
