"""Calls that may never return, made on threads that are used again whenever they do."""

import os
import queue
import threading
from collections.abc import Callable
from typing import Any


class BlockingCall:
    """A call that ``WaiterThreads`` is making, which its caller polls and may abandon."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call: Callable[[], Any] | None = call
        self._outcome: tuple[Any, Exception | None] = None, None
        self._running = threading.Lock()
        self._running.acquire()

    def is_done(self, within_s: float) -> bool:
        """True once only."""
        return self._running.acquire(timeout=within_s)

    def result(self) -> Any:
        (value, error), self._outcome = self._outcome, (None, None)
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # or this frame and the traceback would keep each other, and the caller's tensors, alive

    def _run(self, on_return: Callable[[], None]) -> None:
        assert self._call is not None
        try:
            self._outcome = self._call(), None
        except Exception as error:
            self._outcome = None, error
        self._call = None
        on_return()
        self._running.release()


class WaiterThreads:
    """A pool of daemon threads for waits that a cut may leave blocked for ever.

    Not a ``ThreadPoolExecutor``, which has a fixed number of threads and waits for them at exit.
    """

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[BlockingCall]] = []
        os.register_at_fork(after_in_child=self._idle.clear)

    def start(self, call: Callable[[], Any]) -> BlockingCall:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), name="nbddp-wait", daemon=True).start()
        inbox.put(blocking_call := BlockingCall(call))
        return blocking_call

    def _serve(self, inbox: queue.SimpleQueue[BlockingCall]) -> None:
        while True:
            inbox.get()._run(lambda: self._idle.append(inbox))
