"""Lets requests wait for news of a run, at no cost to runs that nobody waits for."""

import asyncio

from surerun_runtime.state import RunKey


class Waiters:
    def __init__(self) -> None:
        self._waiting: dict[RunKey, set[asyncio.Future[bool]]] = {}

    def notify(self, key: RunKey) -> None:
        for waiter in self._waiting.get(key, ()):
            _resolve(waiter, True)

    async def wait(self, key: RunKey, seconds: float) -> bool:
        """False when the time ran out."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bool] = loop.create_future()
        waiters = self._waiting.setdefault(key, set())
        waiters.add(waiter)
        timer = loop.call_later(seconds, _resolve, waiter, False)
        try:
            return await waiter
        finally:
            timer.cancel()
            waiters.discard(waiter)
            if not waiters:
                del self._waiting[key]


def _resolve(waiter: asyncio.Future[bool], notified: bool) -> None:
    if not waiter.done():
        waiter.set_result(notified)
