"""What a scripted model and a scripted tool share: a record of requests, and faults that land on chosen ones."""

import asyncio
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from aiohttp import web

from surerun_harness.waiting import eventually

Request = TypeVar("Request")


class Refusal(Exception):
    def __init__(self, status: int, retry_after: float | None, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {} if retry_after is None else {"Retry-After": f"{retry_after:g}"}


class HangUp(Exception):
    pass


class Hold(Generic[Request]):
    """Keeps requests unanswered. It can be used from any thread."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self._released: Future[None] = Future()

    async def reached(self, count: int = 1, *, seconds: float = 30) -> None:
        """Returns once `count` requests have run into the hold."""
        await eventually(lambda: len(self.requests) >= count, f"{count} held request(s)", seconds=seconds)

    def release(self) -> None:
        """Lets the held requests go on, and holds no more."""
        if not self._released.done():
            self._released.set_result(None)

    async def keep(self, request: Request) -> None:
        if not self._released.done():
            self.requests.append(request)
            await asyncio.shield(asyncio.wrap_future(self._released))


@dataclass(slots=True)
class _Fault(Generic[Request]):
    strike: Callable[[Request], Awaitable[None]]
    times: float
    midway: bool
    match: Mapping[str, Any]

    def applies(self, request: Request, midway: bool) -> bool:
        matches = all(getattr(request, name) == value for name, value in self.match.items())
        return matches and midway == self.midway and self.times > 0


class Endpoint(ABC, Generic[Request]):
    """Each fault strikes the next `times` requests whose fields equal `match`, such as `turn=2`.

    It strikes on arrival, or `midway`: after a model's first token, and after a tool's effect.
    """

    def __init__(self, name: str, url: str, fields: Mapping[str, Any]) -> None:
        self.name = name
        self.url = url
        self.fields = dict(fields)
        """What `definition` says beyond its defaults."""
        self.requests: list[Request] = []
        """All that arrived, in order."""
        self._faults: list[_Fault[Request]] = []
        self._holds: list[Hold[Request]] = []
        self._lock = threading.Lock()

    @property
    @abstractmethod
    def definition(self) -> dict[str, Any]:
        """What points Surerun at this endpoint."""

    @abstractmethod
    async def answer(self, http: web.Request) -> web.StreamResponse: ...

    def hold(self, *, times: float = math.inf, midway: bool = False, **match: Any) -> Hold[Request]:
        hold: Hold[Request] = Hold()
        self._holds.append(hold)
        self._add(_Fault(hold.keep, times, midway, match))
        return hold

    def delay(
        self, seconds: float | Callable[[], float], *, times: float = math.inf, midway: bool = False, **match: Any
    ) -> None:
        self._add(_Fault(lambda _: asyncio.sleep(seconds() if callable(seconds) else seconds), times, midway, match))

    def fail(
        self,
        status: int,
        *,
        retry_after: float | None = None,
        message: str = "scripted failure",
        times: float = 1,
        midway: bool = False,
        **match: Any,
    ) -> None:
        async def refuse(_: Request) -> None:
            raise Refusal(status, retry_after, message)

        self._add(_Fault(refuse, times, midway, match))

    def hang_up(self, *, times: float = 1, midway: bool = False, **match: Any) -> None:
        async def hang_up(_: Request) -> None:
            raise HangUp

        self._add(_Fault(hang_up, times, midway, match))

    def heal(self) -> None:
        """Removes every fault, and releases every hold."""
        with self._lock:
            self._faults.clear()
        for hold in self._holds:
            hold.release()

    def _add(self, fault: _Fault[Request]) -> None:
        with self._lock:
            self._faults.append(fault)

    async def _suffer(self, request: Request, *, midway: bool) -> None:
        with self._lock:
            due = [fault for fault in self._faults if fault.applies(request, midway)]
            for fault in due:
                fault.times -= 1
        for fault in due:
            await fault.strike(request)
