"""How long the GPU stands waiting in NCCL's collectives, which return at once and so look free from Python.

A wait is put between two CUDA events. They are read later, once they have passed, so nothing is synchronized.
Events cost more than a small collective does. So when those come often, as SyncBatchNorm's do, a sample is timed.
"""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from nbddp import _torch

_TIME_ONE_EVERY_S = 0.02


class Stalls:
    """Adds up the time that the GPU waits in NCCL collectives, for ``VitalsMeter`` to report."""

    def __init__(self) -> None:
        self._spans: deque[tuple[torch.cuda.Event, torch.cuda.Event, float]] = deque()
        self._reading = threading.Lock()
        self._chance = random.Random().random  # the user's own generator must not move
        self._backward, self._last_at = -1, 0.0
        self.total_s = 0.0

    def weight(self) -> float:
        """For how many collectives the next one should count. With 0 it need not be timed."""
        last_at, self._last_at = self._last_at, time.monotonic()
        share = (self._last_at - last_at) / _TIME_ONE_EVERY_S
        return max(1, 1 / share) if self._chance() < share else 0

    def time(self, issue: Callable[[], Any], weight: float) -> Any:
        """Issue a collective that holds up the stream."""
        self._read_passed()
        began = _mark()
        result = issue()
        self._spans.append((began, _mark(), weight))
        return result

    def time_end_of_backward(self) -> None:
        """DDP waits for its buckets after backward has computed everything."""

        def on_computed() -> None:
            began = _mark()
            _torch.when_backward_has_computed(lambda: self._spans.append((began, _mark(), 1)))

        if (backward := _torch.current_backward()) not in (-1, self._backward):
            self._backward = backward
            self._read_passed()
            _torch.when_backward_has_computed(on_computed)

    def _read_passed(self) -> None:
        with self._reading:
            while self._spans and self._spans[0][0].query() and self._spans[0][1].query():
                began, ended, weight = self._spans.popleft()
                self.total_s += weight * began.elapsed_time(ended) / 1000


def _mark() -> torch.cuda.Event:
    # torch.Event is cheaper, but holds the GIL while it waits for room in a full queue, so the rank could not abort.
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
