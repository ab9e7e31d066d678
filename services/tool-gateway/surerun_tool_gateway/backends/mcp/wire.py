"""Carries the MCP SDK's HTTP requests over the gateway's own client, so that the allow-list holds for them too."""

from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

import aiohttp
import httpx2
from yarl import URL

LARGEST_MESSAGE = 16 * 1024 * 1024
_PATIENCE = aiohttp.ClientTimeout(connect=10)
_AIOHTTPS_OWN = {"host", "content-length", "accept-encoding", "connection", "user-agent", "cookie"}


@dataclass(slots=True)
class Post:
    """What the SDK's errors leave out, and what proves that a request was not carried out."""

    status: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    error: Exception | None = None


@dataclass(slots=True)
class Exchange:
    operation_key: str = ""
    posts: list[Post] = field(default_factory=list)


exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
"""The SDK sends each message in the context of the task that asked for it."""


class Wire(httpx2.AsyncBaseTransport):
    def __init__(self, http: aiohttp.ClientSession, url: URL, headers: Mapping[str, str]) -> None:
        self._http = http
        self._url = url
        self._headers = {name.lower(): value for name, value in headers.items()}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Every request goes to the one URL. Nothing listens for what a server says of its own accord."""
        if request.method == "GET" and "last-event-id" not in request.headers:
            return httpx2.Response(405)
        headers, post = {k: v for k, v in request.headers.items() if k not in _AIOHTTPS_OWN} | self._headers, Post()
        if request.method == "POST" and (current := exchange.get()):
            current.posts.append(post)
            headers |= {"idempotency-key": current.operation_key} if current.operation_key else {}
        try:
            response = await self._http.request(
                request.method,
                self._url,
                data=await request.aread() or None,
                headers=headers,
                timeout=_PATIENCE,
                allow_redirects=False,
            )
        except (aiohttp.ClientError, OSError, ValueError) as error:
            post.error = error
            raise httpx2.NetworkError(type(error).__name__) from None
        post.status, post.headers = response.status, response.headers
        # aiohttp has unpacked the body. Without `Location`, the SDK cannot send the request a second time.
        kept = [pair for pair in response.raw_headers if pair[0].lower() not in (b"content-encoding", b"location")]
        return httpx2.Response(response.status, headers=kept, stream=_Body(response))


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        try:
            async for chunk in self._response.content.iter_any():
                if (size := size + len(chunk)) > LARGEST_MESSAGE:
                    raise httpx2.ReadError("The answer is too large.")
                yield chunk
        except (aiohttp.ClientError, OSError) as error:
            raise httpx2.ReadError(type(error).__name__) from None

    async def aclose(self) -> None:
        self._response.release()
