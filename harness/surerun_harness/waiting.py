"""Waiting for a condition."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, overload

Value = TypeVar("Value")


@overload
async def eventually(probe: Callable[[], Awaitable[Value]], what: str = "", *, seconds: float = 30) -> Value: ...
@overload
async def eventually(probe: Callable[[], Value], what: str = "", *, seconds: float = 30) -> Value: ...
async def eventually(probe: Callable[[], Any], what: str = "", *, seconds: float = 30) -> Any:
    """The first true value of `probe`. Raises `TimeoutError`, which names `what` was waited for, after `seconds`."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while True:
        answer = probe()
        value = await answer if inspect.isawaitable(answer) else answer
        if value:
            return value
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s in vain for {what or 'a condition'}.")
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.05)


async def lasting(problems: Callable[[], Awaitable[list[str]]], *, seconds: float = 30) -> list[str]:
    """Nothing, as soon as `problems` finds none. Otherwise those that are left after `seconds`."""
    found: list[str] = []

    async def gone() -> bool:
        found[:] = await problems()
        return not found

    try:
        await eventually(gone, seconds=seconds)
    except TimeoutError:
        if not found:  # it was `problems` that timed out
            raise
    return found
