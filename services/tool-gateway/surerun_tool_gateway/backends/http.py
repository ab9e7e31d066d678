"""Tools that are HTTP endpoints."""

import codecs
import json
from functools import lru_cache

import aiohttp
from yarl import URL

from surerun_internal.v1.gateways_pb2 import (
    COMMIT_STATUS_COMMITTED,
    COMMIT_STATUS_NOT_COMMITTED,
    COMMIT_STATUS_UNKNOWN,
    InvokeResponse,
)
from surerun_kernel.gateway.egress import is_forbidden, retry_after
from surerun_tool_gateway.backends.abstract import Dispatch, failed

_QUOTED_CHARACTERS = 2000
_url = lru_cache(4096)(URL)
_timeout = lru_cache(256)(lambda seconds: aiohttp.ClientTimeout(total=seconds, connect=min(seconds / 2, 10)))


class HttpBackend:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http

    async def call(self, dispatch: Dispatch) -> InvokeResponse:
        assert dispatch.binding
        endpoint, tool = dispatch.binding.definition.http, f"Tool `{dispatch.spec.name}`"
        try:
            async with self._http.post(
                _url(endpoint.url),
                data=json.dumps(dispatch.arguments).encode(),
                headers={"Content-Type": "application/json", "Idempotency-Key": dispatch.operation_key},
                timeout=_timeout(endpoint.timeout),
                allow_redirects=False,
            ) as response:
                return _outcome(tool, response, await _read(response, dispatch.spec.max_result_bytes))
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL) as error:
            return _not_sent(tool, error)
        except TimeoutError:
            message = f"{tool} did not answer within {endpoint.timeout:g} s (`http.timeout`)."
            return failed(COMMIT_STATUS_UNKNOWN, "tool_timeout", message, retryable=True)
        except (aiohttp.ClientError, OSError):
            message = f"{tool} broke off the connection before it had answered."
            return failed(COMMIT_STATUS_UNKNOWN, "tool_disconnected", message, retryable=True)

    async def look_up(self, dispatch: Dispatch) -> InvokeResponse | None:
        return None


async def _read(response: aiohttp.ClientResponse, limit: int) -> tuple[bytes, bool]:
    """The body up to the limit, and whether that is all of it."""
    chunks, size = [], 0
    while size <= limit and not response.content.at_eof():
        chunks.append(await response.content.readany())
        size += len(chunks[-1])
    return b"".join(chunks)[:limit], size <= limit


def _outcome(tool: str, response: aiohttp.ClientResponse, body: tuple[bytes, bool]) -> InvokeResponse:
    data, whole = body
    status = response.status
    if status < 300:
        try:
            text = codecs.getincrementaldecoder(response.get_encoding() if response.charset else "utf-8")().decode(
                data, whole
            )
        except (UnicodeError, LookupError):
            message = f"{tool} succeeded, but its answer ({response.content_type}, {len(data)} bytes) is not text."
            return failed(COMMIT_STATUS_COMMITTED, "result_not_text", message)
        if not whole:
            text += f"\n[The result was cut here, after {len(data)} bytes.]"
        return InvokeResponse(result=text, commit_status=COMMIT_STATUS_COMMITTED)
    message = f"{tool} answered HTTP {status}. {data.decode(errors='replace')[:_QUOTED_CHARACTERS]}".rstrip()
    wait = retry_after(response.headers)
    if status >= 500:
        return failed(COMMIT_STATUS_UNKNOWN, "tool_error", message, retryable=True, retry_after=wait)
    if status in (408, 425, 429):
        return failed(COMMIT_STATUS_NOT_COMMITTED, "tool_busy", message, retryable=True, retry_after=wait)
    if status < 400:
        # 302 and 303 are also how a backend says "done, now look over there".
        commit_status = COMMIT_STATUS_NOT_COMMITTED if status in (301, 307, 308) else COMMIT_STATUS_UNKNOWN
        message = f"{tool} answered with a redirect (HTTP {status}), which is not followed. Set its final URL."
        return failed(commit_status, "tool_redirected", message)
    return failed(COMMIT_STATUS_NOT_COMMITTED, "tool_rejected", message)


def _not_sent(tool: str, error: Exception) -> InvokeResponse:
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if is_forbidden(error):
        return failed(COMMIT_STATUS_NOT_COMMITTED, "address_forbidden", f"{tool} was not called: {cause}.")
    message = f"{tool} cannot be reached ({cause}). Check that it is running at its `http.url`."
    return failed(COMMIT_STATUS_NOT_COMMITTED, "tool_unreachable", message, retryable=True)
