"""What a notebook does, in order, as plain records."""

from dataclasses import dataclass, field
from typing import Any

from nbddp.cli.statements import Statement

Ranks = tuple[int, ...] | None


@dataclass(frozen=True)
class OnRanks:
    """A statement that runs on these ranks, or on all of them if ``ranks`` is ``None``."""

    statement: Statement
    ranks: Ranks


@dataclass(frozen=True)
class InNotebook:
    """A statement that runs in the notebook's own process."""

    statement: Statement
    before_init: bool


@dataclass(frozen=True)
class Push:
    """A ``%ddp_push``: variables that go from the notebook to the ranks."""

    names: tuple[str, ...]
    ranks: Ranks
    scatter: bool
    weights: bool = False


@dataclass(frozen=True)
class Pull:
    """A ``%ddp_pull``: variables that go from the ranks to the notebook."""

    names: tuple[str, ...]
    rank: int | None
    expressions: tuple[str, ...]
    """For each name, what it gets the value of."""


@dataclass(frozen=True)
class WriteFile:
    """A ``%%writefile``."""

    path: str
    text: str
    append: bool


@dataclass(frozen=True)
class LeftOut:
    """Code that a script cannot have, and the reason that the user is given."""

    text: str
    why: str


Step = OnRanks | InNotebook | Push | Pull | WriteFile | LeftOut


@dataclass
class Program:
    """A whole notebook as steps by cell number, which ``translate`` makes and ``export`` writes as a script."""

    cells: dict[int, list[Step]] = field(default_factory=dict)
    init_options: dict[str, Any] | None = None
    future_imports: list[str] = field(default_factory=list)

    def steps(self) -> list[Step]:
        return [step for steps in self.cells.values() for step in steps]
