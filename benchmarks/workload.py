"""The agent loop that every system runs. The peer's environment imports this too, so it needs no library."""

import asyncio
import base64
import os
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

STEP_BYTES = 1024
STEPS = 15
LONG_STEPS = 201
"""A run starts and ends with a model turn, so its length is odd."""
AT_ONCE = 64
WRITE_EVERY = {"mixed": 7, "writes": 1}

_DRAIN_SECONDS = 120


class Refused(Exception):
    """A check failed, so the figure does not count."""


class Task(NamedTuple):
    """The input of a run, from which the scripted model knows what to do."""

    steps: int = STEPS
    write_every: int = WRITE_EVERY["mixed"]

    def tool(self, number: int) -> str:
        """The tool of the run's `number`th call, counted from 1."""
        return "read" if number % self.write_every else "write"

    def calls(self) -> dict[str, int]:
        tools = self.steps // 2
        writes = tools // self.write_every
        return {"model": tools + 1, "read": tools - writes, "write": writes}


class Load(NamedTuple):
    """Each lane runs the task again as soon as it has ended, for `seconds` and at least `runs` times."""

    task: Task
    lanes: int
    seconds: float = 0
    runs: int = 1


def text() -> str:
    """One step's text. It is random, so that no database can compress it."""
    return base64.b64encode(os.urandom(STEP_BYTES * 3 // 4)).decode()


async def drive(load: Load, run: Callable[[Task], Awaitable[None]]) -> list[float]:
    """Returns the seconds that each run took, once all have ended."""
    durations: list[float] = []
    until = time.perf_counter() + load.seconds

    async def lane() -> None:
        done = 0
        while (began := time.perf_counter()) < until or done < load.runs:
            await run(load.task)
            durations.append(time.perf_counter() - began)
            done += 1

    try:
        async with asyncio.timeout(load.seconds + _DRAIN_SECONDS), asyncio.TaskGroup() as lanes:
            for _ in range(load.lanes):
                lanes.create_task(lane())
    except TimeoutError:
        raise Refused(f"Some runs had not ended {_DRAIN_SECONDS} s after the load did.") from None
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return durations
