"""Chunks over a pair of pipes, as ssh offers them."""

import contextlib
import os
import queue
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Self

from nbddp.launch.remote.wire import Chunk

_MARK = b"\0nbddp\0"


class PipeLink:
    """Takes the descriptors over. Sending never blocks."""

    def __init__(self, reading: int, writing: int) -> None:
        self._reading, self._writing = Connection(reading, writable=False), Connection(writing, readable=False)
        self._outbox: queue.SimpleQueue[Sequence[Chunk] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="nbddp-pipe", daemon=True)
        self._writer.start()

    @classmethod
    def over_own_stdio(cls) -> Self:
        """The far end of an ssh connection. What this process prints from now on goes to stderr."""
        link = cls(os.dup(0), os.dup(1))
        os.write(1, _MARK)  # a login script may have printed anything before this
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        return link

    def send(self, chunks: Sequence[Chunk]) -> None:
        self._outbox.put(chunks)

    def receive(self, after_mark: bool = False) -> Iterator[bytes]:
        with contextlib.suppress(EOFError, OSError), self._reading:
            seen = b""
            while after_mark and seen != _MARK:
                if not (byte := os.read(self._reading.fileno(), 1)):
                    return
                seen = (seen + byte)[-len(_MARK) :]
            while True:
                yield self._reading.recv_bytes()

    def close(self, flush_s: float = 0) -> None:
        self._outbox.put(None)
        self._writer.join(flush_s)

    def _write(self) -> None:
        with contextlib.suppress(OSError), self._writing:  # whoever receives notices the end
            while self._write_next():
                pass

    def _write_next(self) -> bool:
        chunks = self._outbox.get()
        for chunk in chunks or ():
            self._writing.send_bytes(chunk)
        return chunks is not None
