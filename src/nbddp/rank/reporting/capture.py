"""Reading back what this process, its C code and its children write to stdout and stderr.

The launcher points both descriptors at files, and we follow those. Unlike a pipe, a file never blocks a writer that
holds the GIL, and it still has the last words of a process that crashed.
"""

import codecs
import contextlib
import errno
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Literal

from nbddp import _torch
from nbddp.protocol.rank import RUN_STARTS, RankSpec, Text

BURST_BYTES = 2_000_000
BYTES_PER_S = 100_000
TAIL_BYTES = 4096
LARGEST_LOG_BYTES = 256_000_000
_BYTES_PER_EVENT = 50
_MARK_BYTES = 32
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Log:
    """One of the two files, and how far we have read it."""

    def __init__(self, path: str, stream: Literal["stdout", "stderr"]) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        self._stream = stream
        self._position = 0
        self._mark, self._held_back = b"", ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def has_news(self) -> bool:
        return self.size() != self._position

    def size(self) -> int:
        return os.lseek(self._descriptor, 0, os.SEEK_END)

    def read(self, most_bytes: int) -> list[Text]:
        """What is new; if that is too much, its head and its tail."""
        if os.pread(self._descriptor, len(self._mark), self._position - len(self._mark)) != self._mark:
            self._position, self._mark = 0, b""  # `> /dev/stderr` in a shell truncates the file
        if (end := self.size()) == self._position:
            return []
        skipped = max(0, end - self._position - most_bytes - TAIL_BYTES)
        texts = [Text(self._stream, self._take(self._position + most_bytes if skipped else end))]
        if skipped:
            self._position += skipped
            self._decoder.reset()
            texts.append(Text(self._stream, self._take(end), skipped))
        self.trim(end)
        return [text for text in texts if text.text]

    def trim(self, size: int) -> None:
        if size > LARGEST_LOG_BYTES:
            os.ftruncate(self._descriptor, 0)
            self._position, self._mark = 0, b""

    def _take(self, end: int) -> str:
        data = os.pread(self._descriptor, max(0, end - self._position), self._position)
        self._position += len(data)
        self._mark = (self._mark + data[-_MARK_BYTES:])[-_MARK_BYTES:]
        text, self._held_back = _torch.without_gloos_greeting(self._held_back + self._decoder.decode(data))
        return text


class _Stream(io.TextIOWrapper):
    """A rank's ``sys.stdout`` or ``sys.stderr``: unbuffered, with a callback before and after each write."""

    def __init__(
        self,
        descriptor: int,
        before_write: Callable[[], None],
        after_write: Callable[[], None],
        bypass: Callable[[str], None],
    ) -> None:
        raw = io.FileIO(descriptor, "w", closefd=False)
        super().__init__(raw, encoding="utf-8", errors="backslashreplace", write_through=True)
        self._before_write, self._after_write = before_write, after_write
        self._bypass = bypass

    def write(self, text: str) -> int:
        self._before_write()
        try:
            written = super().write(text)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            self._bypass(text)
            written = len(text)
        self._after_write()
        return written

    def close(self) -> None:
        """A script may close its stdout as it ends, but the next cell needs it."""


class Capture:
    """Turns output into ``Text`` events, in the order written and at a bounded rate."""

    def __init__(self, spec: RankSpec, emit: Callable[[Text], None], after_write: Callable[[], None]) -> None:
        self._emit = emit
        stdout, stderr = _Log(spec.log_path("stdout"), "stdout"), _Log(spec.log_path("stderr"), "stderr")
        self._logs = stdout, stderr  # the one that Python wrote to last comes first
        self._by_descriptor = stdout, stderr
        self._starts = os.open(spec.log_path("starts"), os.O_WRONLY | os.O_CREAT, 0o600)
        self._reading = threading.RLock()
        self._forked = False
        self.renew_allowance()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_forked", True))
        self.streams = (
            _Stream(
                1, lambda: self._keep_order(stdout, stderr), after_write, lambda text: self._bypass("stdout", text)
            ),
            _Stream(
                2, lambda: self._keep_order(stderr, stdout), after_write, lambda text: self._bypass("stderr", text)
            ),
        )
        sys.stdout, sys.stderr = self.streams

    def renew_allowance(self) -> None:
        self._allowance_bytes, self._allowed_at = BURST_BYTES, time.monotonic()

    def note_start_of_run(self) -> None:
        """For the keeper, which quotes this run's output if the process dies."""
        with contextlib.suppress(OSError):
            os.pwrite(self._starts, RUN_STARTS.pack(*(log.size() for log in self._by_descriptor)), 0)

    def drain(self) -> None:
        if self._forked:
            return
        with self._reading:
            now = time.monotonic()
            earned = int((now - self._allowed_at) * BYTES_PER_S)
            self._allowance_bytes, self._allowed_at = min(BURST_BYTES, self._allowance_bytes + earned), now
            for log in self._logs:
                for text in log.read(self._allowance_bytes):
                    self._allowance_bytes = max(0, self._allowance_bytes - len(text.text) - _BYTES_PER_EVENT)
                    self._emit(text)

    def trim(self) -> None:
        """Keep the files within their limit while nobody reads them."""
        with self._reading:
            for log in self._logs:
                log.trim(log.size())

    def _bypass(self, stream: Literal["stdout", "stderr"], text: str) -> None:
        """The disk is full. What Python prints is still shown, at the usual rate, but no log has it."""
        self.drain()
        if not self._forked and (shown := text[: self._allowance_bytes].encode(errors="backslashreplace").decode()):
            self._allowance_bytes = max(0, self._allowance_bytes - len(shown) - _BYTES_PER_EVENT)
            self._emit(Text(stream, shown))

    def _keep_order(self, own: _Log, other: _Log) -> None:
        if self._allowance_bytes > TAIL_BYTES and other.has_news():
            self.drain()
        self._logs = own, other
