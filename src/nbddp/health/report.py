"""The result of a check, and its stored form."""

import dataclasses
import itertools
import json
import os
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbddp.errors import UsageError
from nbddp.health import page, tables
from nbddp.health.findings import FAULTS, Device, Findings, Link, LinkSpeed
from nbddp.launch.hostlist import compress
from nbddp.wording import count

VERSION = 1
HEALTHY, FAULTS_FOUND, COULD_NOT_TEST = 0, 1, 2


class Row(dict[str, Any]):
    """A device or a link, as in the JSON. ``row.verdict`` is ``row["verdict"]``."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"This row has no {name}. It has: {', '.join(self)}") from None


class Report:
    """What ``nbddp.check`` returns.

    ``devices`` and ``links`` have a row for each, with its verdict and evidence. It prints as a table.
    """

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.devices = list(map(Row, stored["devices"]))
        self.links = list(map(Row, stored["links"]))
        self.notes: list[str] = list(stored["notes"])
        self.path: Path | None = None
        """Where it was saved, if it was."""

    @classmethod
    def of(cls, findings: Findings) -> "Report":
        devices = sorted(findings.devices.values(), key=lambda device: device.seat.order())
        links = sorted(findings.links.values(), key=lambda link: sorted(end.order() for end in link.ends))
        rows = {"devices": map(_device_row, devices), "links": map(_link_row, links)}
        return cls(rows | {"notes": findings.notes})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """A report that was saved."""
        try:
            stored = json.loads(Path(path).read_bytes())
            if stored["version"] == VERSION:
                return cls(stored)
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{path} is not a report of nbddp check.") from None
        raise UsageError(f"{path} has format {stored['version']}, and this nbddp reads {VERSION}. Upgrade nbddp.")

    @property
    def faults(self) -> list[Row]:
        """The devices and links that failed."""
        return [row for row in (*self.devices, *self.links) if row.verdict in FAULTS]

    @property
    def exit_code(self) -> int:
        """0 if all is healthy, 1 if there are faults, and else 2: something could not be tested."""
        if self.faults:
            return FAULTS_FOUND
        return HEALTHY if self.devices and all(row.verdict == "ok" for row in self.devices) else COULD_NOT_TEST

    @property
    def exclude(self) -> str:
        """The hosts to give to ``--exclude``: those with a bad device, and one end of each bad link."""
        hosts = [row.host for row in self.devices if row.verdict in FAULTS]
        links = [row.hosts for row in self.links if row.verdict in FAULTS and len(set(row.hosts)) <= 2]
        while links := [ends for ends in links if set(ends).isdisjoint(hosts)]:
            hosts.append(Counter(host for ends in links for host in reversed(ends)).most_common(1)[0][0])
        return compress(hosts)

    @property
    def summary(self) -> str:
        """The count, in one line."""

        def tally(rows: list[Row]) -> str:
            verdicts = Counter(row.verdict for row in rows)
            return ", ".join(f"{verdicts[v]:,} {v}" for v in ("ok", *FAULTS, "untested") if verdicts[v])

        hosts = count(len({row.host for row in self.devices}), "host")
        links = f". {count(len(self.links), 'link')}: {tally(self.links)}" if self.links else ""
        return f"{count(len(self.devices), 'device')} on {hosts}: {tally(self.devices)}{links}."

    def to_json(self) -> str:
        stored = {"version": VERSION, "devices": self.devices, "links": self.links}
        return json.dumps(stored | {"exclude": self.exclude, "notes": self.notes}, indent=1, allow_nan=False)

    def save_in(self, folder: str | os.PathLike[str]) -> None:
        """Under a name that no earlier report has."""
        stem = time.strftime("check-%Y%m%d-%H%M%S")
        for attempt in itertools.count(1):
            path = Path(folder, f"{stem}-{attempt}.json" if attempt > 1 else f"{stem}.json")
            try:
                with path.open("x") as file:
                    file.write(self.to_json() + "\n")
            except FileExistsError:
                continue
            self.path = path
            return

    def __repr__(self) -> str:
        return tables.as_text(self)

    def _repr_html_(self) -> str:
        return page.as_html(self)


def _device_row(device: Device) -> dict[str, Any]:
    facts = dataclasses.asdict(device)
    host, local_rank = facts.pop("seat")
    return {"host": host, "device": device.device, "rank": device.rank, "local_rank": local_rank} | facts


def _link_row(link: Link) -> dict[str, Any]:
    speed = {field.name: getattr(link.speed, field.name, None) for field in dataclasses.fields(LinkSpeed)}
    places = sorted(range(len(link.ends)), key=lambda place: link.ends[place].order())
    return {
        "hosts": [link.ends[place].host for place in places],
        "local_ranks": [link.ends[place].local_rank for place in places],
        "ranks": link.ranks and [link.ranks[place] for place in places],
        "verdict": link.verdict,
        "evidence": link.evidence,
    } | speed
