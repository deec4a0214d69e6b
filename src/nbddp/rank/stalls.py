"""How long the GPU stands waiting in NCCL's collectives, which return at once and so look free from Python.

Each wait is put between two CUDA events. They are read later, once they have passed, so nothing is synchronized.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _torch


class Stalls:
    def __init__(self) -> None:
        self._spans: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()
        self._reading = threading.Lock()
        self._backward = -1
        self.total_s = 0.0

    def issue(self, issue: Callable[[], Any], is_async: bool, caller: str) -> Any:
        """Issue a collective that holds up the stream."""
        if torch.cuda.is_current_stream_capturing():  # reading an event would spoil the graph
            return issue()
        self._read_passed()
        if is_async and caller not in _torch.WAITING_FUNCTIONS:
            self._time_end_of_backward()
            return issue()
        with self._timing():
            result = issue()
            if is_async:  # the caller's own wait comes next, in C++, where it cannot be seen
                dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        return result

    @contextlib.contextmanager
    def _timing(self) -> Iterator[None]:
        began = _mark()
        yield
        self._spans.append((began, _mark()))

    def _time_end_of_backward(self) -> None:
        """DDP waits for its buckets in a callback that comes after our first, and before the one that ours adds."""

        def on_computed() -> None:
            began = _mark()
            _torch.when_backward_has_computed(lambda: self._spans.append((began, _mark())))

        if (backward := _torch.current_backward()) not in (-1, self._backward):
            self._backward = backward
            _torch.when_backward_has_computed(on_computed)

    def _read_passed(self) -> None:
        with self._reading:
            while self._spans and all(event.query() for event in self._spans[0]):
                began, ended = self._spans.popleft()
                self.total_s += began.elapsed_time(ended) / 1000


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
