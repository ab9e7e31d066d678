"""Pay a fixed cost once for everything that is waiting."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from typing import Any, Generic, TypeVar

from surerun_kernel.errors import SurerunError, Unavailable

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

RIDE_SECONDS = 0.02


class Batcher(Generic[Item, Result]):
    """Hands all waiting items to one call of `process`, one call at a time. Alone, an item goes at once.

    `process` returns a result for each item, in order, and must be atomic: when it fails for any reason other than
    `Unavailable`, each item is tried by itself, so that a bad one fails alone.
    """

    def __init__(
        self,
        process: Callable[[list[Item]], Awaitable[Sequence[Result]]],
        *,
        largest: int = 256,
        capacity: int = 20_000,
    ) -> None:
        self._process = process
        self._largest = largest
        self._capacity = capacity
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._draining: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, item: Item, *, ride: bool = False) -> asyncio.Future[Result]:
        """With `ride`, the item waits up to 20 ms for a batch that something else starts.

        Cancelling the future does not withdraw the item.
        """
        if len(self._waiting) >= self._capacity:
            raise Unavailable("The service is overloaded. Try again shortly.")
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()
        self._waiting.append((item, future))
        if self._draining is None:
            if not ride:
                self._start()
            elif self._timer is None:
                self._timer = loop.call_later(RIDE_SECONDS, self._start)
        return future

    def _start(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._draining = asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        try:
            while self._waiting:
                batch, self._waiting = self._waiting[: self._largest], self._waiting[self._largest :]
                await self._settle(batch)
        finally:
            self._draining = None

    async def _settle(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        try:
            results = await self._process([item for item, _ in batch])
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, Unavailable):
                for entry in batch:
                    await self._settle([entry])
                return
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)


class Flights(Generic[Key, Result]):
    """Runs one piece of work per key at a time. Later callers join it, and it outlives those who leave."""

    def __init__(self) -> None:
        self._tasks: dict[Key, asyncio.Task[None]] = {}
        self._callers: dict[Key, list[asyncio.Future[Result]]] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._tasks

    def join(self, key: Key, start: Callable[[], Coroutine[Any, Any, Result]]) -> Awaitable[Result]:
        if key not in self._tasks:
            self._callers[key] = []
            self._tasks[key] = asyncio.create_task(self._fly(key, start))
        caller: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._callers[key].append(caller)
        return caller

    async def _fly(self, key: Key, start: Callable[[], Coroutine[Any, Any, Result]]) -> None:
        """A defect that nobody is left to hear of is raised, and so logged. A refusal is not."""
        callers = self._callers[key]
        try:
            result = await start()
        except Exception as error:
            staying = [caller for caller in callers if not caller.done()]
            for caller in staying:
                caller.set_exception(error)
            if not (staying or isinstance(error, SurerunError)):
                raise
        else:
            for caller in callers:
                if not caller.done():
                    caller.set_result(result)
        finally:
            del self._tasks[key], self._callers[key]
            for caller in callers:
                caller.cancel()  # any that has no answer, because the work itself was cancelled

    async def landed(self) -> None:
        """Returns when the work that is under way now has ended."""
        if self._tasks:
            await asyncio.wait(list(self._tasks.values()))
