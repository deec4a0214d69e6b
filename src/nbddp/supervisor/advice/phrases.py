"""What the warnings' texts have in common."""

from collections.abc import Hashable, Iterable, Mapping

from nbddp.protocol.evidence import Code
from nbddp.results.warnings import RunWarning
from nbddp.supervisor.reports import by_ranks
from nbddp.wording import name_ranks


def warning(code: Code, ranks: Iterable[int], seen: str, advice: str) -> RunWarning:
    """Two lines, whatever the user's names and paths hold."""
    lines = (" ".join(line.splitlines()) for line in (f"Warning ({code}): {seen}", advice))
    return RunWarning(code, sorted(ranks), "\n".join(lines))


def camps(values: Mapping[int, Hashable]) -> list[list[int]]:
    """The ranks, grouped by their values."""
    return list(by_ranks(values).values())


def differ(values: Iterable[Hashable]) -> bool:
    return len(set(values)) > 1


def against(values: Mapping[int, Hashable]) -> str:
    """``rank 0 against ranks 1-3``"""
    groups = camps(values)
    if len(groups) > 3:
        return f"among {name_ranks(values)}"
    return " against ".join(map(name_ranks, groups))
