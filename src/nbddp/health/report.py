"""The result of a check, and its stored form."""

import dataclasses
import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

from nbddp.errors import UsageError
from nbddp.health import page, tables
from nbddp.health.findings import Device, Findings, Link, LinkSpeed
from nbddp.health.rows import Row as Row  # pickled reports look for it here
from nbddp.health.rows import Rows

VERSION = 1


class Report(Rows):
    """What ``nbddp.check`` returns.

    ``devices`` and ``links`` have a row for each, with its verdict and evidence. It prints as a table.
    """

    @classmethod
    def of(cls, findings: Findings, is_only_host: bool = False) -> "Report":
        devices = sorted(findings.devices.values(), key=lambda device: device.seat.order())
        links = sorted(findings.links.values(), key=lambda link: sorted(end.order() for end in link.ends))
        rows = {"devices": map(_device_row, devices), "links": map(_link_row, links)}
        return cls(rows | {"notes": findings.notes, "only_host": is_only_host})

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

    def to_json(self) -> str:
        stored: dict[str, Any] = {"version": VERSION, "devices": self.devices, "links": self.links}
        if self._is_only_host:
            stored["only_host"] = True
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
