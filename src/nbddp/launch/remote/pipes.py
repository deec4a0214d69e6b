"""Chunks over a pair of pipes, as ssh offers them."""

import contextlib
import os
import queue
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

from nbddp.launch.remote.wire import Chunk

_MARK = b"\0nbddp\0"


class PipeLink:
    """Takes the descriptors over. Sending never blocks."""

    def __init__(self, reading: int, writing: int) -> None:
        self._reading, self._writing = Connection(reading, writable=False), Connection(writing, readable=False)
        self._outbox: queue.SimpleQueue[Sequence[Chunk] | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, name="nbddp-pipe", daemon=True).start()

    def write_mark(self) -> None:
        """A login script may have printed anything before this."""
        os.write(self._writing.fileno(), _MARK)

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

    def close(self) -> None:
        self._outbox.put(None)

    def _write(self) -> None:
        with contextlib.suppress(OSError), self._writing:  # whoever receives notices the end
            while self._write_next():
                pass

    def _write_next(self) -> bool:
        chunks = self._outbox.get()
        for chunk in chunks or ():
            self._writing.send_bytes(chunk)
        return chunks is not None
