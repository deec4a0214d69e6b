"""The table of ranks."""

import html
from dataclasses import dataclass

from nbddp.cluster.driver import Driver
from nbddp.cluster.ranks import Rank
from nbddp.cluster.run import Run

_COLUMNS = ("rank", "host", "pid", "device", "backend", "state")


@dataclass(frozen=True)
class RankStatus:
    rank: int
    host: str
    pid: int | None
    device: str
    backend: str
    state: str


class Status(tuple[RankStatus, ...]):
    """A row for each rank. It prints, and shows in a notebook, as a table."""

    __slots__ = ()

    def _cells(self) -> list[list[str]]:
        return [["" if (value := getattr(row, name)) is None else str(value) for name in _COLUMNS] for row in self]

    def __repr__(self) -> str:
        rows = [list(_COLUMNS), *self._cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_pretty_(self, printer: object, _cycle: bool) -> None:
        printer.text(repr(self))  # type: ignore[attr-defined]

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(row("td", cells) for cells in self._cells())
        return f"<table><thead>{row('th', list(_COLUMNS))}</thead><tbody>{body}</tbody></table>"


def status_of(driver: Driver, run: Run | None) -> Status:
    """``run`` is the one in progress, if any."""
    launcher = driver.ranks.launcher
    left_over = driver.unsettled

    def state(rank: Rank) -> str:
        if not launcher.is_running(rank.spec.name):
            return "starting" if rank.info is None and rank.exit is None else "dead"
        if not launcher.is_running("controller"):
            return "unreachable: the controller died"
        if rank.info is None:
            return "starting"
        if run and rank.spec.rank in run.ranks:
            return run.state_of(rank.spec.rank)
        if left_over and rank in left_over.busy() and not rank.has_finished(left_over.id):
            return "busy"
        return "idle, replaced" if rank.spec.incarnation else "idle"

    if run is None:
        driver.refresh()
    return Status(
        RankStatus(
            r.spec.rank,
            r.info.host if r.info else "",
            r.info.pid if r.info else None,
            r.spec.device,
            r.spec.backend,
            state(r),
        )
        for r in driver.ranks.all
    )
