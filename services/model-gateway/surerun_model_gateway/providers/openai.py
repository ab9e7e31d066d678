"""Chat completions from any OpenAI-compatible server."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import aiohttp
import orjson
from cachetools import FIFOCache
from multidict import CIMultiDict
from yarl import URL

from surerun_kernel.gateway.egress import retry_after
from surerun_model_gateway.providers import failures
from surerun_model_gateway.providers.abstract import Completion, Prompt
from surerun_model_gateway.providers.openai_wire import Cut, Decoder, Malformed, Reported, TooLarge

_OPENAI_HOSTS = (".api.openai.com", ".openai.azure.com", ".cognitiveservices.azure.com")
_MAX_ERROR_BYTES = 64 << 10
_CONNECT_SECONDS = 10
_LINGER_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class _Endpoint:
    url: URL
    headers: CIMultiDict[str]
    timeout: aiohttp.ClientTimeout
    limit_field: str
    """Never both: OpenAI's reasoning models refuse `max_tokens`, and Ollama ignores `max_completion_tokens`."""
    asks_for_usage: bool = True

    def body(self, prompt: Prompt) -> bytes:
        spec = prompt.spec
        head = {**spec.parameters, "model": spec.model, "stream": True, self.limit_field: prompt.max_output_tokens}
        if self.asks_for_usage:
            head["stream_options"] = {"include_usage": True}
        if prompt.tools:
            return b'%b,"tools":%b,"messages":%b}' % (orjson.dumps(head)[:-1], prompt.tools, prompt.messages)
        if spec.parameters:
            # OpenAI refuses these in a turn without tools.
            head.pop("tool_choice", None)
            head.pop("parallel_tool_calls", None)
        return b'%b,"messages":%b}' % (orjson.dumps(head)[:-1], prompt.messages)

    def adapted_to(self, refusal: "_Refused") -> "_Endpoint | None":
        """Another way to ask, if the server refused a field that the gateway chose."""
        if refusal.status not in (400, 422):
            return None
        said = refusal.body
        if self.limit_field == "max_tokens" and b"not supported" in said and b"max_completion_tokens" in said:
            return replace(self, limit_field="max_completion_tokens")
        if self.asks_for_usage and b"stream_options" in said:
            return replace(self, asks_for_usage=False)
        return None


@dataclass
class _Refused(Exception):
    status: int
    body: bytes
    retry_after: float


class OpenAI:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        self._endpoints: FIFOCache[tuple[object, ...], _Endpoint] = FIFOCache(4096)

    async def complete(self, prompt: Prompt, on_text: Callable[[str], None]) -> Completion:
        key = (prompt.binding.base_url, prompt.binding.timeout, prompt.api_key, prompt.spec.model)
        try:
            endpoint = known = self._endpoints[key]
        except KeyError:
            endpoint = known = self._endpoints[key] = _endpoint(prompt)
        while True:
            try:
                completion = await self._ask(endpoint, prompt, on_text)
            except _Refused as refusal:
                # A refusal does no work, so asking in another way is still the same attempt.
                if not (adapted := endpoint.adapted_to(refusal)):
                    raise failures.from_response(prompt, refusal.status, refusal.body, refusal.retry_after) from None
                endpoint = adapted
            else:
                if endpoint is not known:
                    self._endpoints[key] = endpoint
                return completion

    async def _ask(self, endpoint: _Endpoint, prompt: Prompt, on_text: Callable[[str], None]) -> Completion:
        try:
            body = endpoint.body(prompt)
        except orjson.JSONEncodeError as error:
            cause = f"`parameters` cannot be sent as JSON ({error})"
            raise failures.failure(prompt, "provider_rejected", cause, "Correct them") from None
        decoder, patience, now = Decoder(), prompt.binding.timeout, asyncio.get_running_loop().time
        try:
            # Unlike aiohttp's read timeout, this also covers a server that never takes the request.
            async with asyncio.timeout(patience) as silence:
                async with self._http.post(
                    endpoint.url, data=body, headers=endpoint.headers, timeout=endpoint.timeout, allow_redirects=False
                ) as response:
                    if response.status != 200:
                        raise _Refused(response.status, await _error_body(response), retry_after(response.headers))
                    if response.headers.get("Server") == "llama.cpp":
                        _use_once(response)
                    content = response.content
                    while True:
                        decoder.feed(await content.readany())
                        if content.at_eof():
                            break
                        if decoder.done:
                            silence.reschedule(None)
                            await _linger(content)
                            break
                        if text := decoder.new_text():
                            on_text(text)
                        silence.reschedule(now() + patience)
            return decoder.finish()
        except (aiohttp.ClientError, OSError, Cut, Malformed, Reported, TooLarge) as error:
            failure = failures.from_exception(prompt, error)
            failure.partial, failure.tokens = decoder.partial(), decoder.tokens
            raise failure from None


def _endpoint(prompt: Prompt) -> _Endpoint:
    try:
        base = URL(prompt.binding.base_url or "")
        url = base.with_path(base.raw_path.rstrip("/") + "/chat/completions", encoded=True, keep_query=True)
        (url.raw_host or "").encode("idna")
    except ValueError:
        raise failures.failure(prompt, "provider_rejected", "`base_url` is not a valid URL", "Correct it") from None
    # Compression would hold tokens back.
    headers = CIMultiDict({"Content-Type": "application/json", "Accept-Encoding": "identity"})
    if key := (prompt.api_key or "").strip():
        if not (key.isascii() and key.isprintable()):
            remedy = "Correct the variable that `api_key_env` names, and apply the model again"
            raise failures.failure(prompt, "provider_auth", "the API key holds a character that no key has", remedy)
        headers["Authorization"] = f"Bearer {key}"
    # Connecting gives up first, so that a request which was never sent is not taken for a billed one.
    timeout = aiohttp.ClientTimeout(connect=min(_CONNECT_SECONDS, prompt.binding.timeout / 2))
    limit_field = "max_completion_tokens" if f".{url.host}".endswith(_OPENAI_HOSTS) else "max_tokens"
    return _Endpoint(url, headers, timeout, limit_field)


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
