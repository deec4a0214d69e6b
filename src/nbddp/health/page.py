"""A report in a notebook: a grid of hosts by devices, a heat map of the links, and the tables.

It is plain HTML, in which every cell also says in words what its colour does.
"""

from collections.abc import Iterable
from html import escape

from nbddp.health import tables, units
from nbddp.health.findings import Seat, gravity
from nbddp.health.rows import Row, Rows

MOST_IN_HEAT_MAP = 16
"""With more devices than this it is drawn by host, and with more hosts for those with the worst links."""
_COLOURS = {"ok": "#009E7340", "slow": "#E69F0090", "untested": "#80808030"}
_FAULT_COLOUR = "#D55E00B0"
_HEAT = "0, 114, 178"
_CELL = "text-align: center; padding: 4px 10px; border: 2px solid transparent; background-clip: padding-box"
_LEFT = "text-align: left"


def as_html(report: Rows) -> str:
    pictures = f'<div style="display: flex; flex-wrap: wrap; gap: 0 32px">{_grid(report)}{_heat_map(report)}</div>'
    listings = "".join(_listing(table) for table in tables.tables(report))
    if listings and not report.exit_code:
        listings = f"<details><summary>Every device and link</summary>{listings}</details>"
    remarks = "".join(f"<div>{escape(line)}</div>" for line in tables.remarks(report))
    return f"<div><p><b>{escape(report.summary)}</b></p>{pictures}{listings}{remarks}</div>"


def _grid(report: Rows) -> str:
    hosts: dict[str, dict[int, Row]] = {}
    for row in report.devices:
        hosts.setdefault(row.host, {})[row.local_rank or 0] = row
    places = range(1 + max((place for own in hosts.values() for place in own), default=0))
    rows = ((host, [_device_cell(own.get(place)) for place in places]) for host, own in hosts.items())
    return _matrix("Devices", map(str, places), rows)


def _device_cell(row: Row | None) -> str:
    if row is None:
        return "<td></td>"
    facts = [tables.device_name(row), row.model, row.forward_flop_per_s and units.flops(row.forward_flop_per_s)]
    return _cell(row.verdict, _COLOURS.get(row.verdict, _FAULT_COLOUR), ", ".join(filter(None, [*facts, row.evidence])))


def _heat_map(report: Rows) -> str:
    links = [row for row in report.links if len(row.hosts) == 2]
    if not links:
        return ""
    one_host = len({host for row in links for host in row.hosts}) == 1
    by_host = any(None in row.local_ranks for row in links) or (len(report.devices) > MOST_IN_HEAT_MAP and not one_host)
    worst: dict[frozenset[Seat], Row] = {}
    for row in sorted(links, key=lambda row: (-gravity(row.verdict), row.all_reduce_bytes_per_s or 0)):
        worst.setdefault(frozenset(map(Seat, row.hosts, [None, None] if by_host else row.local_ranks)), row)
    everyone = list(dict.fromkeys(end for ends in worst for end in ends))
    ends = sorted(everyone[:MOST_IN_HEAT_MAP], key=Seat.order)
    fastest = max(row.all_reduce_bytes_per_s or 1 for row in worst.values())
    names = [str(end.local_rank if one_host else end) for end in ends]
    cells = ([_link_cell(worst.get(frozenset((one, other))), fastest) for other in ends] for one in ends)
    title = "Links: all_reduce in GB/s"
    if by_host:
        title += ", the worst of each pair of hosts"
    if len(ends) < len(everyone):
        title += f", for the worst {len(ends)} of {len(everyone):,}"
    return _matrix(title, names, zip(names, cells, strict=True))


def _link_cell(row: Row | None, fastest: float) -> str:
    if row is None:
        return "<td></td>"
    hint = f"{tables.link_name(row)}, {row.evidence}"
    if row.verdict != "ok":
        return _cell(row.verdict, _COLOURS.get(row.verdict, _FAULT_COLOUR), hint)
    bytes_per_s = row.all_reduce_bytes_per_s
    return _cell(f"{bytes_per_s / 1e9:.3g}", f"rgba({_HEAT}, {0.08 + 0.52 * bytes_per_s / fastest:.2f})", hint)


def _cell(text: str, colour: str, hint: str) -> str:
    return f'<td style="background-color: {colour}; {_CELL}" title="{escape(hint)}">{escape(text)}</td>'


def _matrix(title: str, headings: Iterable[str], rows: Iterable[tuple[str, list[str]]]) -> str:
    head = "".join(f'<th style="text-align: center">{escape(heading)}</th>' for heading in headings)
    body = "".join(f'<tr style="background: none"><th>{escape(name)}</th>{"".join(cells)}</tr>' for name, cells in rows)
    table = f'<table style="margin-left: 0"><tr style="background: none"><th></th>{head}</tr>{body}</table>'
    return f'<div style="max-height: 480px; overflow: auto"><div>{escape(title)}</div>{table}</div>'


def _listing(table: tables.Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="{_LEFT}">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(row("td", cells) for cells in table[1:])
    return f'<table style="margin-left: 0"><thead>{row("th", table[0])}</thead><tbody>{body}</tbody></table>'
