"""What only a kept cluster has: a history, a lease, and a record by which it is found."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable

from nbddp.launch import kept, versions
from nbddp.supervisor.clock import now
from nbddp.supervisor.history import RunHistory
from nbddp.supervisor.lease import Lease
from nbddp.supervisor.loop import ClusterState, Supervisor
from nbddp.supervisor.saving import Saver
from nbddp.supervisor.server import Server
from nbddp.wording import count, name_ranks

_CHECK_S = 1.0
_log = logging.getLogger(__name__)


class Keeping:
    """Making one claims the name, or raises."""

    def __init__(self, name: str, token: str, server: Server, log: str) -> None:
        self.history, self._server = RunHistory(), server
        self._lease: Lease | None = None
        self._record = kept.KeptRecord(
            name, socket.gethostname(), os.getpid(), token, server.folder, log, sys.executable, versions.own()
        )
        kept.claim(self._record)

    async def watch(self, supervisor: Supervisor) -> None:
        lease = self._lease = Lease(supervisor, Saver(self._record.name, self.history, supervisor.life).save)
        # This is how `nbddp shutdown` asks, so that any version of it can.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, supervisor.shut_down)
        await asyncio.gather(
            *map(_persist, (self._server.watch, lease.watch, lambda: self._keep_record(supervisor, lease)))
        )

    def close(self) -> bool:
        """Returns whether a record stays, to say where the results are."""
        epitaph = self._lease.epitaph if self._lease else ""
        with contextlib.suppress(OSError):
            if epitaph:
                kept.write(dataclasses.replace(self._record, ending=epitaph, is_unseen=self.history.has_unseen_end))
            else:
                kept.remove(self._record.name)
        return bool(epitaph)

    async def _keep_record(self, supervisor: Supervisor, lease: Lease) -> None:
        written_at, clock_offset = now(), time.time() - now()
        while supervisor.state is not ClusterState.ENDED:
            record = dataclasses.replace(
                self._record,
                host=socket.gethostname(),
                folder=self._server.folder,
                devices=_devices(supervisor),
                run=self._run(supervisor),
                clients=len(supervisor.clients.names),
                idle_since=lease.idle_since and lease.idle_since + clock_offset,
                idle_s=supervisor.life.driver.options.idle_s if supervisor.life.driver else None,
                remark=supervisor.remark,
            )
            if record != self._record or now() > written_at + kept.REFRESH_S:
                self._record, written_at = record, now()
                try:
                    kept.write(record)
                except OSError as error:
                    _log.warning("The record could not be written: %s", error)
            await supervisor.transitions.next(_CHECK_S)
            await asyncio.sleep(0)  # the lease goes first

    def _run(self, supervisor: Supervisor) -> str:
        work, latest, driver = supervisor.work, self.history.latest, supervisor.life.driver
        if supervisor.state is not ClusterState.READY:
            return supervisor.state.name.lower()
        if driver and not driver.ranks.are_reachable:
            return "its ranks are gone"
        if work:
            doing = "at a prompt" if work.prompts.next() else "running"
            if failed := [rank for rank, ending in work.endings.items() if ending == "failed"]:
                doing = f"{name_ranks(failed)} failed, the others are {doing}"
            return f"{doing}: {work.header.label or 'a command'}"
        if not (latest and latest.outcome):
            return "none"
        return f"{type(latest.outcome.error).__name__ if latest.outcome.error else 'done'}: {latest.header.label}"


async def _persist(chore: Callable[[], Awaitable[None]]) -> None:
    """A fault in a chore must not end days of training."""
    while True:
        try:
            return await chore()
        except Exception:
            _log.exception("A chore failed, and is taken up again")
            await asyncio.sleep(kept.REFRESH_S)


def _devices(supervisor: Supervisor) -> str:
    if not (driver := supervisor.life.driver):
        return ""
    by_host: dict[str, list[str]] = {}
    for rank in driver.ranks.all:
        spec = rank.spec
        visible = spec.env.get("CUDA_VISIBLE_DEVICES", spec.env.get("HIP_VISIBLE_DEVICES"))
        index = spec.device.removeprefix("cuda:")
        device = f"cuda:{visible.split(',')[int(index)]}" if visible and index.isdecimal() else spec.device
        by_host.setdefault(driver.ranks.launcher.hosts[spec.node], []).append(device)
    hosts = (f"{host} {','.join(dict.fromkeys(devices))}" for host, devices in by_host.items())
    return f"{count(len(driver.ranks.all), 'rank')}: {'; '.join(hosts)}"
