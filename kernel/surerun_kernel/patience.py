"""Waiting out another part of the stack that is briefly away."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from random import Random
from typing import Any, TypeVar

from surerun_kernel.errors import Unavailable

Result = TypeVar("Result")

logger = logging.getLogger(__name__)

jitter: ContextVar[Random | None] = ContextVar("jitter", default=None)
"""Whoever must replay exactly sets a seeded one."""
_UNSEEDED = Random()


async def persist(attempt: Callable[[], Awaitable[Result]]) -> Result:
    """Repeats `attempt`, which must be idempotent, for as long as it raises `Unavailable`."""
    delay = 0.02
    while True:
        try:
            return await attempt()
        except Unavailable:
            await asyncio.sleep(delay * (jitter.get() or _UNSEEDED).uniform(0.5, 1))
            delay = min(delay * 2, 0.5)


async def every(seconds: float, chore: Callable[[], Awaitable[object]]) -> None:
    """Does `chore` again and again. An outage is logged once, and only costs the turns that fall within it."""
    failing = False
    while True:
        try:
            await chore()
            failing = False
        except Unavailable as error:
            if not failing:
                logger.warning("%s is waiting: %s", getattr(chore, "__qualname__", "a chore"), error)
            failing = True
        await asyncio.sleep(seconds)


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Asks until they have ended, since Python 3.11's `wait_for` drops a cancellation that meets its result."""
    pending = set(tasks)
    while pending:
        for task in pending:
            task.cancel()
        _, pending = await asyncio.wait(pending, timeout=1)
