"""One attempt at a provider over HTTP, whatever format it speaks."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

import aiohttp
from cachetools import FIFOCache
from multidict import CIMultiDict
from yarl import URL

from surerun_kernel.gateway.egress import retry_after
from surerun_model_gateway.providers import failures
from surerun_model_gateway.providers.abstract import Completion, Prompt
from surerun_model_gateway.providers.openai_wire import Cut, Decoder, Malformed, Reported, TooLarge

_MAX_ERROR_BYTES = 64 << 10
_BIG_CHUNK_BYTES = 32 << 10
_CONNECT_SECONDS = 10
_LINGER_SECONDS = 0.1
_BURST_SECONDS = 0.004
"""Chunks that follow each other faster than this are passed on together, for one write in place of many."""


class Listener(Protocol):
    def begin(self, decoder: Decoder) -> None:
        """A response begins, which this decoder will read."""

    def hear(self, chunk: bytes) -> Awaitable[None]:
        """Feeds the decoder. No more is read from the provider until this returns."""


@dataclass(slots=True)
class Relayed(Prompt):
    """A client's own request. `messages` and `tools` are empty, and `max_output_tokens` is 0 for no limit."""

    fields: dict[str, Any]
    """In the provider's format, without the model's id and the output limit."""
    translated: bool
    headers: Mapping[str, str]
    listener: Listener
    embeds: bool = False


class Dialect(Protocol):
    """How one server wants to be asked."""

    def body(self, prompt: Prompt) -> bytes: ...

    def adapted_to(self, refusal: bytes, prompt: Prompt) -> Self | None:
        """Another way to ask, if the server refused something that the gateway chose."""

    def lasting(self) -> Self:
        """Without what was adapted to a single request."""


D = TypeVar("D", bound=Dialect)


@dataclass(slots=True)
class _Endpoint(Generic[D]):
    url: URL
    headers: CIMultiDict[str]
    timeout: aiohttp.ClientTimeout
    dialect: D


@dataclass
class _Refused(Exception):
    status: int
    body: bytes
    retry_after: float


class Remote(ABC, Generic[D]):
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        self._endpoints: FIFOCache[tuple[object, ...], _Endpoint[D]] = FIFOCache(4096)

    @abstractmethod
    def _path(self, prompt: Prompt) -> str: ...

    @abstractmethod
    def _headers(self, api_key: str) -> dict[str, str]: ...

    @abstractmethod
    def _dialect(self, url: URL) -> D: ...

    @abstractmethod
    def _decoder(self, prompt: Prompt) -> Decoder: ...

    async def complete(self, prompt: Prompt, on_text: Callable[[str], None]) -> Completion:
        key = (prompt.binding.base_url, self._path(prompt), prompt.binding.timeout, prompt.api_key, prompt.spec.model)
        try:
            endpoint = self._endpoints[key]
        except KeyError:
            endpoint = self._endpoints[key] = self._endpoint(prompt)
        dialect = known = endpoint.dialect
        body = _body(dialect, prompt)
        while True:
            try:
                completion = await self._ask(endpoint, body, prompt, on_text)
            except _Refused as refusal:
                # A refusal does no work, so asking in another way is still the same attempt.
                adapted = dialect.adapted_to(refusal.body, prompt) if refusal.status in (400, 422) else None
                if adapted is None or body == (body := _body(adapted, prompt)):
                    raise failures.from_response(prompt, refusal.status, refusal.body, refusal.retry_after) from None
                dialect = adapted
            else:
                if dialect is not known:
                    endpoint.dialect = dialect.lasting()
                return completion

    async def _ask(
        self, endpoint: _Endpoint[D], body: bytes, prompt: Prompt, on_text: Callable[[str], None]
    ) -> Completion:
        decoder, headers, listener = self._decoder(prompt), endpoint.headers, None
        if isinstance(prompt, Relayed):
            listener = prompt.listener
            listener.begin(decoder)
            if prompt.headers:
                headers = CIMultiDict({**headers, **prompt.headers})
        try:
            # Unlike aiohttp's read timeout, this also covers a server that never takes the request.
            with _Silence(prompt.binding.timeout) as silence:
                async with (
                    silence.timeout,
                    self._http.post(
                        endpoint.url, data=body, headers=headers, timeout=endpoint.timeout, allow_redirects=False
                    ) as response,
                ):
                    if response.status != 200:
                        raise _Refused(response.status, await _error_body(response), retry_after(response.headers))
                    if response.headers.get("Server") == "llama.cpp":
                        _use_once(response)
                    await _read(response.content, decoder, silence, listener, on_text)
            return decoder.finish()
        except (aiohttp.ClientError, OSError, Cut, Malformed, Reported, TooLarge) as error:
            failure = failures.from_exception(prompt, error)
            failure.partial, failure.tokens = decoder.partial(), decoder.final_tokens
            raise failure from None

    def _endpoint(self, prompt: Prompt) -> _Endpoint[D]:
        try:
            base = URL(prompt.binding.base_url or "")
            url = base.with_path(base.raw_path.rstrip("/") + self._path(prompt), encoded=True, keep_query=True)
            (url.raw_host or "").encode("idna")
        except ValueError:
            raise failures.failure(prompt, "provider_rejected", "`base_url` is not a valid URL", "Correct it") from None
        key = (prompt.api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            remedy = "Correct the variable that `api_key_env` names, and apply the model again"
            raise failures.failure(prompt, "provider_auth", "the API key holds a character that no key has", remedy)
        # Compression would hold tokens back.
        headers = CIMultiDict({"Content-Type": "application/json", "Accept-Encoding": "identity", **self._headers(key)})
        # Connecting gives up first, so that a request which was never sent is not taken for a billed one.
        timeout = aiohttp.ClientTimeout(connect=min(_CONNECT_SECONDS, prompt.binding.timeout / 2))
        return _Endpoint(url, headers, timeout, self._dialect(url))


class _Silence:
    """Ends `timeout` once the provider has been silent for too long. A chunk costs it a clock reading, not a timer."""

    __slots__ = ("_loop", "_patience", "_timer", "now", "since", "timeout")

    def __init__(self, patience: float) -> None:
        self._loop, self._patience = asyncio.get_running_loop(), patience
        self.now = self._loop.time
        self.since: float | None = self.now()
        """None while the gateway is not waiting for the provider."""
        self.timeout = asyncio.Timeout(None)
        self._timer = self._loop.call_later(patience, self._check)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        left = self._patience - (0 if self.since is None else self.now() - self.since)
        if left > 0:
            self._timer = self._loop.call_later(max(left, 0.001), self._check)
        else:
            self.timeout.reschedule(self.now())


async def _read(
    content: aiohttp.StreamReader,
    decoder: Decoder,
    silence: _Silence,
    listener: Listener | None,
    on_text: Callable[[str], None],
) -> None:
    heard_at = -math.inf
    while True:
        chunk = await content.readany()
        silence.since = None
        if listener:
            await listener.hear(chunk)
        else:
            decoder.feed(chunk)
        if content.at_eof():
            return None
        if decoder.done:
            return await _linger(content)
        if not listener and (text := decoder.new_text()):
            on_text(text)
        before, heard_at = heard_at, silence.now()
        if heard_at - before < _BURST_SECONDS and len(chunk) < _BIG_CHUNK_BYTES and not content.is_eof():
            await asyncio.sleep(_BURST_SECONDS)
        silence.since = silence.now()


def _body(dialect: Dialect, prompt: Prompt) -> bytes:
    try:
        return dialect.body(prompt)
    except (TypeError, ValueError) as error:
        cause = f"the request or `parameters` cannot be sent ({error})"
        raise failures.failure(prompt, "provider_rejected", cause, "Correct them") from None


async def _error_body(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    with suppress(aiohttp.ClientError):
        while chunk := await response.content.read(_MAX_ERROR_BYTES - len(body)):
            body += chunk
    return body


def _use_once(response: aiohttp.ClientResponse) -> None:
    """llama.cpp announces keep-alive and hangs up after a stream, which would cut a call that follows at once."""
    if response.connection and response.connection.protocol is not None:
        response.connection.protocol.force_close()


async def _linger(content: aiohttp.StreamReader) -> None:
    """A connection is reused only if its response was read to the end, which often trails the end marker."""
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_LINGER_SECONDS):
            await content.wait_eof()
