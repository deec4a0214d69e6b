"""The supervisor's time and its one way to wait. Both are the event loop's, so a test can put its own clock in."""

import asyncio
from collections.abc import Callable


def now() -> float:
    return asyncio.get_running_loop().time()


class Changes:
    """Wakes whoever waits for news of the ranks, or for Stop. The loop serves everybody else meanwhile."""

    def __init__(self) -> None:
        self._waiting: set[asyncio.Future[None]] = set()

    def announce(self) -> None:
        for waiter in self._waiting:
            _wake(waiter)

    async def next(self, timeout_s: float) -> None:
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()
        timer = loop.call_later(timeout_s, _wake, waiter)
        self._waiting.add(waiter)
        try:
            await waiter
        finally:
            self._waiting.discard(waiter)
            timer.cancel()

    async def until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        deadline = now() + timeout_s
        while not condition() and now() < deadline:
            await self.next(deadline - now())
        return bool(condition())


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
