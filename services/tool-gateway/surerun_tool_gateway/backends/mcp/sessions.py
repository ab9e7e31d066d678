"""Sessions with MCP servers, kept between calls."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx2
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import Implementation, Tool

from surerun_kernel.errors import Unavailable
from surerun_tool_gateway.backends.mcp.wire import LARGEST_MESSAGE, Exchange, Wire, exchange

_IDLE_SECONDS = 300
_CLOSING_SECONDS = 5
_MOST_SESSIONS = 64  # of one tenant
_MOST_TOOLS, _MOST_PAGES = 2000, 200
_WHO = Implementation(name="surerun", version="1")

Connect = Callable[[], AbstractAsyncContextManager[Client]]


@asynccontextmanager
async def over_http(wire: Wire) -> AsyncIterator[Client]:
    async with httpx2.AsyncClient(transport=wire, trust_env=False) as http:
        transport = streamable_http_client(
            "http://mcp.invalid/",  # the wire has the address, which may hold a credential
            http_client=http,
            max_sse_event_size=LARGEST_MESSAGE,
            keep_open_on_network_error=True,
        )
        async with Client(transport, client_info=_WHO, cache=None, validate_tool_results=False) as client:
            yield client


@asynccontextmanager
async def over_stdio(run: tuple[str, ...], secrets: dict[str, str]) -> AsyncIterator[Client]:
    """The SDK adds only HOME, LOGNAME, PATH, SHELL, TERM and USER. What the program logs may hold its secrets."""
    with Path(os.devnull).open("w") as nowhere:  # noqa: ASYNC230
        transport = stdio_client(StdioServerParameters(command=run[0], args=list(run[1:]), env=secrets), nowhere)
        async with Client(transport, client_info=_WHO, cache=None, validate_tool_results=False) as client:
            yield client


class Session:
    """The SDK's client must be entered and left by one task, which is this session's own."""

    def __init__(self, connect: Connect) -> None:
        self.users = 0
        self.used_at = time.monotonic()
        self.retired = False
        """It takes no more calls, and closes when those under way have ended."""
        self.tools: dict[str, Tool] = {}
        self.listed_at = -math.inf
        self.opening = Exchange()
        self._client: Client | Exception = ConnectionError()
        self._opened, self._unused = asyncio.Event(), asyncio.Event()
        self.task = asyncio.create_task(self._live(connect))

    async def client(self) -> Client:
        await self._opened.wait()
        if isinstance(self._client, Exception):
            raise self._client
        return self._client

    async def list_tools(self) -> None:
        client, cursor = await self.client(), None
        tools: dict[str, Tool] = {}
        for _ in range(_MOST_PAGES):
            page = await client.list_tools(cursor=cursor)
            tools |= {tool.name: tool for tool in page.tools}
            if not (cursor := page.next_cursor) or len(tools) > _MOST_TOOLS:
                break
        if cursor or len(tools) > _MOST_TOOLS:
            raise OverflowError(f"it lists more than {_MOST_TOOLS} tools or {_MOST_PAGES} pages of them")
        self.tools, self.listed_at = tools, time.monotonic()

    def retire(self) -> None:
        self.retired = True
        if not self.users and not self._unused.is_set():
            self._unused.set()
            asyncio.get_running_loop().call_later(_CLOSING_SECONDS if self._opened.is_set() else 0, self.task.cancel)

    async def _live(self, connect: Connect) -> None:
        exchange.set(self.opening)
        try:
            async with connect() as self._client:
                self._opened.set()
                while not self._unused.is_set():
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._unused.wait(), _IDLE_SECONDS / 4)
                    if not self.users and time.monotonic() - self.used_at > _IDLE_SECONDS:
                        self.retire()
        except Exception as error:
            self._client = error
        finally:
            self.retired = True
            self._opened.set()


class Sessions:
    def __init__(self) -> None:
        self._current: dict[str, dict[Hashable, Session]] = {}
        self._living: set[Session] = set()

    @contextmanager
    def use(self, tenant: str, key: Hashable, connect: Connect) -> Iterator[Session]:
        """A session is its tenant's alone. `key` holds whatever else a server could tell callers apart by."""
        session = self._current.get(tenant, {}).get(key)
        if session is None or session.retired:
            session = self._open(tenant, key, connect)
        session.users += 1
        try:
            yield session
        finally:
            session.users -= 1
            session.used_at = time.monotonic()
            if session.retired:
                session.retire()

    async def close(self) -> None:
        for session in self._living:
            session.retire()
        await asyncio.gather(*(session.task for session in self._living), return_exceptions=True)

    def _open(self, tenant: str, key: Hashable, connect: Connect) -> Session:
        own = {name: session for name, session in self._current.get(tenant, {}).items() if not session.retired}
        if len(own) >= _MOST_SESSIONS:
            if not (idle := [session for session in own.values() if not session.users]):
                raise Unavailable(f"all {_MOST_SESSIONS} of the tenant's MCP sessions are in use")
            min(idle, key=lambda session: session.used_at).retire()
        session = Session(connect)
        self._current[tenant] = own | {key: session}
        self._living.add(session)
        session.task.add_done_callback(lambda _: self._living.discard(session))
        return session
