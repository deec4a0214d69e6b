"""A report as tables of text."""

import shlex
from collections.abc import Sequence

from nbddp.health import units
from nbddp.health.findings import Seat
from nbddp.health.rows import Row, Rows
from nbddp.launch.hostlist import compress
from nbddp.wording import ranges

Table = list[list[str]]
MOST_OK_ROWS = 32
"""A table that would have more shows only what is not ok."""
_LONGEST_EVIDENCE = 600


def as_text(report: Rows) -> str:
    parts = [report.summary, *map(_aligned, tables(report)), "\n".join(map(_printable, remarks(report)))]
    return "\n\n".join(filter(None, parts))


def tables(report: Rows) -> list[Table]:
    """Each begins with its headings."""
    devices = [
        [row.host, device_name(row), str(row.rank), row.verdict, _throughput(row), _evidence(row)]
        for row in _shown(report.devices)
        if row.rank is not None
    ]
    devices += _never_started(report.devices)
    links = [
        [link_name(row), row.verdict, _speed(row, "all_reduce"), _speed(row, "broadcast"), _evidence(row)]
        for row in _shown(report.links)
    ]
    both = (
        [["host", "device", "rank", "verdict", "forward", "evidence"], *devices],
        [["link", "verdict", "all_reduce", "broadcast", "evidence"], *links],
    )
    return [[list(map(_printable, row)) for row in table] for table in both if len(table) > 1]


def remarks(report: Rows) -> list[str]:
    """What stands below the tables."""
    lines = list(report.notes)
    if any(len(_shown(rows)) < len(rows) for rows in (report.devices, report.links)):
        lines.append("Rows that are ok are left out of long tables. The report's devices and links have them all.")
    if report.path:
        lines.append(f"Saved as {report.path}")
    if report.exclude:
        lines.append(f"To leave out the hosts with faults: --exclude {shlex.quote(report.exclude)}")
    return lines


def device_name(row: Row) -> str:
    if row.local_rank is None:
        return "all"
    return (
        str(row.device) if row.device == f"cuda:{row.local_rank}" else f"{row.device or ''} #{row.local_rank}".strip()
    )


def link_name(row: Row) -> str:
    if len(row.hosts) > 2:
        return f"all of {compress(row.hosts)}"
    return " - ".join(str(Seat(*end)) for end in zip(row.hosts, row.local_ranks, strict=True))


def _never_started(devices: Sequence[Row]) -> Table:
    """One cause often holds for hundreds, so those that share it get one row."""
    alike: dict[tuple[str, str], list[Row]] = {}
    for row in (row for row in devices if row.rank is None):
        alike.setdefault((row.verdict, _evidence(row)), []).append(row)
    table = []
    for (verdict, evidence), rows in alike.items():
        places = {row.local_rank for row in rows}
        which = "all" if None in places else f"#{ranges(places)}"
        table.append([compress(row.host for row in rows), which, "", verdict, "", evidence])
    return table


def _shown(rows: Sequence[Row]) -> Sequence[Row]:
    others = [row for row in rows if row.verdict != "ok"]
    return rows if len(rows) - len(others) <= MOST_OK_ROWS else others


def _evidence(row: Row) -> str:
    # --gpus and Slurm renumber GPUs, so only the UUID tells an administrator which card to pull.
    text = row.evidence + (f" [{row['uuid']}]" if row.get("uuid") and row.verdict != "ok" else "")
    return text if len(text) <= _LONGEST_EVIDENCE else f"{text[:300]} [...] {text[-293:]}"


def _throughput(row: Row) -> str:
    return units.flops(row.forward_flop_per_s) if row.forward_flop_per_s else ""


def _speed(row: Row, collective: str) -> str:
    if (bytes_per_s := row[f"{collective}_bytes_per_s"]) is None:
        return ""
    return f"{units.bandwidth(bytes_per_s)}, {units.latency(row[f'{collective}_latency_s'])}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
