"""A check's result as rows, and what follows from them. ``tables`` and ``page`` show it, and ``Report`` stores it."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbddp.health.culprits import to_leave_out
from nbddp.health.findings import FAULTS
from nbddp.launch.hostlist import compress
from nbddp.wording import count

HEALTHY, FAULTS_FOUND, COULD_NOT_TEST = 0, 1, 2


class Row(dict[str, Any]):
    """A device or a link, as in the JSON. ``row.verdict`` is ``row["verdict"]``."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"This row has no {name}. It has: {', '.join(self)}") from None


class Rows:
    """``devices`` and ``links`` have a row for each, with its verdict and evidence."""

    _is_only_host = False

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.devices = list(map(Row, stored["devices"]))
        self.links = list(map(Row, stored["links"]))
        self.notes: list[str] = list(stored["notes"])
        self._is_only_host = bool(stored.get("only_host"))
        self.path: Path | None = None
        """Where it was saved, if it was."""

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
        """The hosts to give to ``--exclude``: those with a bad device, and one end of each bad link.

        Without Slurm, the only host cannot be left out. A note then says what can.
        """
        if self._is_only_host:
            return ""
        hosts = [row.host for row in self.devices if row.verdict in FAULTS]
        links = [row.hosts for row in self.links if row.verdict in FAULTS and len(set(row.hosts)) <= 2]
        return compress(to_leave_out(hosts, links))

    @property
    def summary(self) -> str:
        """The count, in one line."""

        def tally(rows: list[Row]) -> str:
            verdicts = Counter(row.verdict for row in rows)
            return ", ".join(f"{verdicts[v]:,} {v}" for v in ("ok", *FAULTS, "untested") if verdicts[v])

        hosts = count(len({row.host for row in self.devices}), "host")
        links = f". {count(len(self.links), 'link')}: {tally(self.links)}" if self.links else ""
        return f"{count(len(self.devices), 'device')} on {hosts}: {tally(self.devices)}{links}."
