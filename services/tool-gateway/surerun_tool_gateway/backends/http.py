"""Tools that are HTTP endpoints."""

import asyncio
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from surerun import jsonform
from surerun_internal.v1.gateways_pb2 import (
    COMMIT_STATUS_COMMITTED,
    COMMIT_STATUS_NOT_COMMITTED,
    COMMIT_STATUS_UNKNOWN,
    InvokeResponse,
)
from surerun_kernel.definitions.endpoints import HttpEndpoint
from surerun_kernel.errors import Unavailable
from surerun_kernel.gateway.egress import NOT_CONNECTED, is_forbidden, retry_after
from surerun_kernel.gateway.refusals import Refusal
from surerun_kernel.gateway.scrubbing import Scrubber
from surerun_tool_gateway.backends import lookups
from surerun_tool_gateway.backends.abstract import Dispatch, answered, failed, unprepared
from surerun_tool_gateway.backends.credentials import NO_CREDENTIALS, Credentials, Keyring
from surerun_tool_gateway.backends.requests import Request, call_request, lookup_request, template_values

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 5
_LARGEST_LOOKUP = 8 * 1024 * 1024
_timeout = lru_cache(256)(lambda seconds: aiohttp.ClientTimeout(total=seconds, connect=min(seconds / 2, 10)))


class Answer(NamedTuple):
    response: aiohttp.ClientResponse
    data: bytes
    whole: bool

    def text(self) -> str:
        """Raises `UnicodeError` or `LookupError`."""
        charset = self.response.charset or "utf-8"
        try:
            return self.data.decode(charset)
        except UnicodeDecodeError as error:
            if self.whole or error.end < len(self.data):
                raise
            return self.data[: error.start].decode(charset)


class HttpBackend:
    def __init__(self, http: aiohttp.ClientSession, keyring: Keyring) -> None:
        self._http = http
        self._keyring = keyring

    async def call(self, dispatch: Dispatch) -> InvokeResponse:
        endpoint, spec = _endpoint(dispatch), dispatch.spec
        try:
            credentials = await self._credentials(dispatch, endpoint) if endpoint.auth else NO_CREDENTIALS
            request = call_request(endpoint, dispatch, credentials)
        except (Refusal, Unavailable, ValueError) as error:
            return unprepared(spec.name, error)
        tool, scrubber = f"Tool `{spec.name}`", credentials.scrubber
        limit = spec.max_result_bytes + scrubber.margin
        try:
            if spec.effect == "read":
                answer = await self._follow(request, credentials, endpoint.timeout, limit)
            else:
                answer = await self._send(request, endpoint.timeout, limit)
        except NOT_CONNECTED as error:
            return not_connected(tool, error, scrubber)
        except TimeoutError:
            message = f"{tool} did not answer within {endpoint.timeout:g} s (`http.timeout`)."
            return failed(COMMIT_STATUS_UNKNOWN, "tool_timeout", message, retryable=True)
        except (aiohttp.ClientError, OSError, ValueError):
            message = f"{tool} broke off the connection before it had answered."
            return failed(COMMIT_STATUS_UNKNOWN, "tool_disconnected", message, retryable=True)
        if 200 <= answer.response.status < 300:
            return _success(tool, answer, scrubber, spec.max_result_bytes)
        return by_status(tool, answer.response.status, answer.response.headers, _quoted(answer, scrubber))

    async def look_up(self, dispatch: Dispatch) -> InvokeResponse | None:
        endpoint = _endpoint(dispatch)
        if (lookup := endpoint.lookup) is None:
            return None
        try:
            credentials = await self._credentials(dispatch, endpoint)
            request = lookup_request(endpoint, lookup, dispatch, credentials)
            answer = await self._follow(request, credentials, endpoint.timeout, _LARGEST_LOOKUP)
            if answer.response.status != 200 or not answer.whole:
                return None
            record = lookups.proof(lookup, jsonform.parse(answer.text()), template_values(dispatch))
        except (Refusal, Unavailable, ValueError, LookupError, aiohttp.ClientError, OSError):
            return None
        if record is None:
            return None
        result = credentials.scrubber.result(jsonform.dumps(record), dispatch.spec.max_result_bytes)
        return InvokeResponse(result=result, commit_status=COMMIT_STATUS_COMMITTED)

    async def _credentials(self, dispatch: Dispatch, endpoint: HttpEndpoint) -> Credentials:
        assert dispatch.binding
        return await self._keyring.open(dispatch.request.origin.tenant, dispatch.binding.credentials, endpoint.auth)

    async def _follow(self, request: Request, credentials: Credentials, seconds: float, limit: int) -> Answer:
        deadline = asyncio.get_running_loop().time() + seconds
        answer = await self._send(request, seconds, limit)
        for _ in range(_MOST_REDIRECTS):
            if (onward := _redirected(request, answer.response, credentials)) is None:
                break
            request, credentials = onward
            async with asyncio.timeout_at(deadline):
                answer = await self._send(request, seconds, limit)
        return answer

    async def _send(self, request: Request, seconds: float, limit: int) -> Answer:
        method, url, headers, body = request
        async with self._http.request(
            method, url, data=body, headers=headers, timeout=_timeout(seconds), allow_redirects=False
        ) as response:
            chunks, size = [], 0
            while size <= limit and not response.content.at_eof():
                chunks.append(await response.content.readany())
                size += len(chunks[-1])
            return Answer(response, b"".join(chunks)[:limit], size <= limit)


def _endpoint(dispatch: Dispatch) -> HttpEndpoint:
    assert dispatch.binding
    assert dispatch.binding.definition.http
    return dispatch.binding.definition.http


def _redirected(
    request: Request, response: aiohttp.ClientResponse, credentials: Credentials
) -> tuple[Request, Credentials] | None:
    """Another origin gets no credential, header or body, and neither does any origin that it leads on to."""
    if response.status not in _REDIRECTS or "Location" not in response.headers:
        return None
    try:
        url = request.url.join(URL(response.headers["Location"])).with_user(None)
    except ValueError:
        return None
    method, body = (request.method, request.body) if response.status >= 307 else ("GET", None)
    if (url.scheme, url.host, url.port) == (request.url.scheme, request.url.host, request.url.port):
        signed = url.update_query(credentials.query) if credentials.query else url
        return Request(method, signed, request.headers, body), credentials
    if url.scheme not in ("https", request.url.scheme) or body or credentials.scrubber.finds(str(url)):
        return None
    return Request(method, url, CIMultiDict(), None), Credentials(scrubber=credentials.scrubber)


def _success(tool: str, answer: Answer, scrubber: Scrubber, limit: int) -> InvokeResponse:
    try:
        result = scrubber.result(answer.text(), limit, whole=answer.whole)
    except (ValueError, LookupError):
        kind = scrubber.quote(answer.response.headers.get("Content-Type", "no type"))[:100]
        message = f"{tool} succeeded, but its answer ({kind}, {len(answer.data)} bytes) is not text."
        return failed(COMMIT_STATUS_COMMITTED, "result_not_text", message)
    return InvokeResponse(result=result, commit_status=COMMIT_STATUS_COMMITTED)


def _quoted(answer: Answer, scrubber: Scrubber) -> str:
    try:
        return scrubber.quote(answer.text(), whole=answer.whole)
    except (ValueError, LookupError):
        return "Its answer is not text."


def by_status(tool: str, status: int, headers: Mapping[str, str], said: str) -> InvokeResponse:
    return answered(tool, status, said, retry_after(headers))


def not_connected(tool: str, error: BaseException, scrubber: Scrubber) -> InvokeResponse:
    # The other errors quote the URL, whose query may hold a credential.
    cause = scrubber.quote(str(error.os_error)) if isinstance(error, aiohttp.ClientConnectorError) else "no connection"
    if is_forbidden(error):
        return failed(COMMIT_STATUS_NOT_COMMITTED, "address_forbidden", f"{tool} was not called: {cause}.")
    message = f"{tool} cannot be reached ({cause}). Check that it is running at its `url`."
    return failed(COMMIT_STATUS_NOT_COMMITTED, "tool_unreachable", message, retryable=True)
