"""What a notebook does, in order, as plain records."""

from dataclasses import dataclass, field
from typing import Any

from nbddp.cli.statements import Statement

Ranks = tuple[int, ...] | None


@dataclass(frozen=True)
class OnRanks:
    statement: Statement
    ranks: Ranks


@dataclass(frozen=True)
class InNotebook:
    statement: Statement
    before_init: bool


@dataclass(frozen=True)
class Push:
    names: tuple[str, ...]
    ranks: Ranks
    scatter: bool
    weights: bool = False


@dataclass(frozen=True)
class Pull:
    names: tuple[str, ...]
    rank: int | None


@dataclass(frozen=True)
class LeftOut:
    text: str
    why: str


Step = OnRanks | InNotebook | Push | Pull | LeftOut


@dataclass
class Program:
    cells: dict[int, list[Step]] = field(default_factory=dict)
    init_options: dict[str, Any] | None = None
    future_imports: list[str] = field(default_factory=list)

    def steps(self) -> list[Step]:
        return [step for steps in self.cells.values() for step in steps]
