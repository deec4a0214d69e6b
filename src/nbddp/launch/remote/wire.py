"""The codec's frames as small chunks, so that a host that is sending gigabytes is never taken for a silent one."""

import struct
from collections import deque
from collections.abc import Callable, Sequence

from nbddp.protocol import codec

Chunk = bytes | memoryview
Send = Callable[[Sequence[Chunk]], None]
"""Queues chunks, and keeps those of one call together."""

HEARTBEAT = b""
_CHUNK_BYTES = 1 << 18


def split(frames: codec.Frames) -> list[Chunk]:
    """The sizes of the frames, and then the frames, uncopied."""
    parts = [memoryview(frame) for frame in frames]
    sizes = struct.pack(f"!{len(parts)}Q", *map(len, parts))
    return [sizes, *(part[at : at + _CHUNK_BYTES] for part in parts for at in range(0, len(part), _CHUNK_BYTES))]


class Joiner:
    """Puts frames together again, from one sender's chunks."""

    def __init__(self) -> None:
        self._parts: list[bytearray] = []
        self._unfilled: deque[memoryview] = deque()

    def feed(self, chunk: bytes) -> codec.Frames | None:
        """The frames that this chunk completes, or ``None``."""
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
        frames, self._parts = self._parts, []
        return frames
