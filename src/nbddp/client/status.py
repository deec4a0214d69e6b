"""The table of ranks."""

import html
from dataclasses import dataclass

from nbddp.protocol.host import CONTROLLER
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.membership import Rank
from nbddp.supervisor.runs.run import Run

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

    note = ""
    """About the hosts: the time that is left, and any that is out of reach."""

    def _cells(self) -> list[list[str]]:
        return [["" if (value := getattr(row, name)) is None else str(value) for name in _COLUMNS] for row in self]

    def __repr__(self) -> str:
        rows = [list(_COLUMNS), *self._cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), *self.note.splitlines()])

    def _repr_pretty_(self, printer: object, _cycle: bool) -> None:
        printer.text(repr(self))  # type: ignore[attr-defined]

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(row("td", cells) for cells in self._cells())
        note = "".join(f'<div class="tex2jax_ignore">{html.escape(line)}</div>' for line in self.note.splitlines())
        head = row("th", list(_COLUMNS))
        return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>{note}'


def status_of(driver: Driver, run: Run | None) -> Status:
    """``run`` is the one in progress, if any."""
    launcher = driver.ranks.launcher
    left_over, silent = driver.unsettled, launcher.silent_nodes()

    def state(rank: Rank) -> str:
        node = rank.spec.node
        if node in launcher.lost_nodes:
            return "lost"
        if node in silent:
            return "unreachable"
        if not launcher.is_running(node, rank.spec.name):
            return "starting" if rank.info is None and rank.exit is None else "dead"
        if not launcher.is_running(node, CONTROLLER):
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
    status = Status(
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
    status.note = launcher.summary()
    return status
