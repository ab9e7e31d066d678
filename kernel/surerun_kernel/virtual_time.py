"""An event loop on which time passes only while every task sleeps, and then at once."""

import asyncio
import heapq
import itertools
import math
import selectors
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar, TypeVarTuple

from surerun_kernel.clock import SECOND

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

BEGINNING = 1_800_000_000 * SECOND
_NEVER = 1e18


class Stuck(RuntimeError):
    """Every task waits, and none of them for a time."""


class _Skipping(selectors.SelectSelector):
    microseconds = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise Stuck("Every task waits, and no timer is set. Sockets and threads do not work in virtual time.")
        self.microseconds += math.ceil(timeout * SECOND - 0.125)  # less than the resolution, and more than rounding
        return []


class _Timer(asyncio.TimerHandle):
    __slots__ = ("turn",)
    turn: tuple[int, int]

    def __lt__(self, other: Any) -> bool:
        return bool(self.turn < other.turn)


class VirtualLoop(asyncio.SelectorEventLoop):
    """Timers fire on whole microseconds, in the order in which they were set. So nothing depends on unrelated tasks."""

    _scheduled: list[asyncio.TimerHandle]

    def __init__(self) -> None:
        self._timers_set = itertools.count()
        self._skipping = _Skipping()
        super().__init__(self._skipping)
        # A float of months cannot hold the real clock's nanosecond, and a timer due exactly now would never fire.
        self._clock_resolution = 0.25 / SECOND

    def time(self) -> float:
        return self._skipping.microseconds / SECOND

    def call_at(
        self, when: float, callback: Callable[[*Arguments], object], *args: *Arguments, context: Context | None = None
    ) -> asyncio.TimerHandle:
        due = math.ceil(min(when, _NEVER) * SECOND - 0.125)
        timer = _Timer(due / SECOND, callback, args, self, context)
        timer.turn = due, next(self._timers_set)
        heapq.heappush(self._scheduled, timer)
        timer._scheduled = True  # type: ignore[attr-defined]
        return timer


def now() -> int:
    """The `Clock` of the running loop."""
    return BEGINNING + round(asyncio.get_running_loop().time() * SECOND)


def run(work: Coroutine[Any, Any, Result]) -> Result:
    """As `asyncio.run`."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        # `runner.run` swaps the handler of SIGINT, which in Python 3.11 formats the result and can outlast the work.
        return runner.get_loop().run_until_complete(work)
