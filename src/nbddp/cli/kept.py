"""``nbddp list``, ``nbddp attach`` and ``nbddp shutdown``."""

import argparse
import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nbddp.client import finding
from nbddp.client.watching import watch
from nbddp.errors import NbddpError, UsageError
from nbddp.launch import kept
from nbddp.launch.options import checked_name
from nbddp.wording import clock, count, table

_COLUMNS = ("name", "host", "devices", "run", "idle")
_LISTING_S = 30.0


def add_commands(commands: Any) -> None:
    commands.add_parser("list", help="show the clusters that were started with --keep").set_defaults(on_kept=_list)
    attach = commands.add_parser("attach", help="follow a kept cluster's runs; Ctrl-C only detaches")
    attach.add_argument("name", nargs="?", help="it may be left out if there is only one")
    attach.set_defaults(on_kept=_attach)
    shutdown = commands.add_parser("shutdown", help="end a kept cluster, and lose its variables")
    shutdown.add_argument("name")
    shutdown.add_argument("--forget", action="store_true", help="only drop the name, for a host that is gone for good")
    shutdown.set_defaults(on_kept=_shut_down)


def _list(_: argparse.Namespace) -> None:
    with ThreadPoolExecutor() as pool:  # each may need a login
        found = [described for described in pool.map(_describe, kept.names()) if described]
    lines = table([_COLUMNS, *(row for row, _ in found)]) if found else [finding.listing()]
    print("\n".join([*lines, *(f"{row[0]}: {note}" for row, note in found if note)]))


def _describe(name: str) -> tuple[tuple[str, ...], str] | None:
    """Its row, and a note to go under the table."""
    try:
        with contextlib.closing(finding.find(name, timeout_s=_LISTING_S)) as place:
            record = place.record()
    except NbddpError as error:
        return (name, "", "", "unreachable", ""), "\n".join([str(error), *getattr(error, "__notes__", ())])
    if record is None:
        kept.remove_route(name)
        return None
    if not record.is_running:
        return (name, record.host, "", "ended", ""), record.how_it_ended()
    idle = f"no: {count(record.clients, 'client')}" if record.clients else "no"
    if record.idle_since and record.idle_s:
        idle = f"{clock(time.time() - record.idle_since)} of {clock(record.idle_s)}"
    run = "".join(character if character.isprintable() else " " for character in record.run)
    return (name, record.host, record.devices, run, idle), record.remark


def _attach(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & leaves it ignored
    watch(arguments.name or finding.only_name("nbddp attach"))


def _shut_down(arguments: argparse.Namespace) -> None:
    name = checked_name(arguments.name)
    if arguments.forget:
        if (own := kept.read(name)) and own.has_process():
            raise UsageError(f"{name} is running here. Nothing was changed. To end it: nbddp shutdown {name}")
        if name not in kept.names():
            raise finding.unknown(name)
        kept.remove(name)
        kept.remove_route(name)
        print(f"{name} is forgotten. If it is still running somewhere, it ends when it has been idle for long enough.")
        return
    with contextlib.closing(finding.find(name)) as place:
        if not (record := place.record()):
            kept.remove_route(name)
            raise finding.unknown(name)
        finding.refuse_elsewhere(place, record)
        if record.is_running:
            print(f"Ending {name}. A Job that is running saves first.", flush=True)
        place.end(record)
    print(f"{name} has ended." if record.is_running else f"{name} was no longer running. {record.how_it_ended()}")
