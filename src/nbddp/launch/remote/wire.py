"""Records as chunks of bounded size, so that a host that is sending gigabytes is never taken for a silent one."""

import pickle
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

Chunk = bytes | memoryview
Send = Callable[[Sequence[Chunk]], None]
"""Queues chunks, and keeps those of one call together."""

HEARTBEAT = b""
_CHUNK_BYTES = 1 << 18


def encode(record: object) -> list[Chunk]:
    """The sizes of the parts, and then the parts. Large buffers are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(record, protocol=5, buffer_callback=buffers.append))]
    parts += [buffer.raw() for buffer in buffers]
    sizes = struct.pack(f"!{len(parts)}Q", *map(len, parts))
    return [sizes, *(part[at : at + _CHUNK_BYTES] for part in parts for at in range(0, len(part), _CHUNK_BYTES))]


class Decoder:
    def __init__(self) -> None:
        self._parts: list[bytearray] = []
        self._unfilled: deque[memoryview] = deque()

    def feed(self, chunk: bytes) -> Any:
        """The record that this chunk completes, or ``None``."""
        if chunk == HEARTBEAT:
            return None
        if not self._unfilled:
            self._parts = [bytearray(size) for (size,) in struct.iter_unpack("!Q", chunk)]
            self._unfilled.extend(memoryview(part) for part in self._parts if part)
            return None
        room = self._unfilled.popleft()
        room[: len(chunk)] = chunk
        if len(room) > len(chunk):
            self._unfilled.appendleft(room[len(chunk) :])
        if self._unfilled:
            return None
        (data, *buffers), self._parts = self._parts, []
        return pickle.loads(data, buffers=buffers)
