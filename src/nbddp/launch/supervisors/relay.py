"""The far end of ``over_ssh``: python -m nbddp.launch.supervisors.relay NAME

It passes frames on unread. When it goes, for whatever reason, the supervisor has only lost a client.
"""

import dataclasses
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from nbddp.errors import NbddpError
from nbddp.launch import versions
from nbddp.launch.remote import wire
from nbddp.launch.remote.curve import LOST_AFTER_S
from nbddp.launch.remote.pipes import PipeLink
from nbddp.launch.supervisors.here import Here, SocketLink
from nbddp.protocol import codec

_FLUSH_S = 5.0


class SshRelay:
    """Serves one client, until either side goes or the client falls silent."""

    def __init__(self, name: str) -> None:
        self._place, self._pipes = Here(name), PipeLink.over_own_stdio()
        self._silent_s = 0
        self._link: SocketLink | None = None

    def serve(self) -> NoReturn:
        chunks = self._chunks()
        try:
            record = self._place.record()
            self._pipes.send([versions.hello(host=self._place.host, record=record and dataclasses.asdict(record))])
            threading.Thread(target=self._beat, daemon=True).start()
            action = next(chunks, b"")
            if action == b"start":
                self._link = self._place.start()
            elif action == b"dial" and record:
                self._link = self._place.dial(record)
            elif action == b"end" and record:
                self._place.end(record)
            self._pipes.send([json.dumps({"log": self._link and self._link.log}).encode()])
        except NbddpError as error:
            self._pipes.send([json.dumps({"error": str(error)}).encode()])
        if link := self._link:
            link.listen(self._to_client)
            for frames in filter(None, map(wire.Joiner().feed, chunks)):
                link.send(frames)
                del frames  # they may be gigabytes
            link.close(supervisor_ends=False)
        self._leave()

    def _chunks(self) -> Iterator[bytes]:
        for chunk in self._pipes.receive():
            self._silent_s = 0
            if chunk != wire.HEARTBEAT:
                yield chunk

    def _to_client(self, frames: codec.Frames | None) -> None:
        if frames is None:
            self._leave()
        self._pipes.send(wire.split(frames))

    def _beat(self) -> None:
        while self._silent_s <= LOST_AFTER_S:
            time.sleep(1)
            self._pipes.send([wire.HEARTBEAT])
            self._silent_s += self._link is not None  # until then, this process may itself be too busy to listen
        os._exit(0)

    def _leave(self) -> NoReturn:
        self._pipes.close(flush_s=_FLUSH_S)
        os._exit(0)


if __name__ == "__main__":
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    SshRelay(sys.argv[1]).serve()
