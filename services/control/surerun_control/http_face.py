"""The HTTP face: the methods of the gRPC API at the routes that their `(http)` options give. It decides nothing."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf.message import Message

from surerun import jsonform
from surerun_control.openapi import describe, http_rule
from surerun_kernel.errors import Invalid, NotFound, SurerunError, TooLarge
from surerun_kernel.http_server import listening
from surerun_kernel.identity import bearer_token
from surerun_kernel.rpc.api import Authenticate, Method, for_caller
from surerun_kernel.rpc.server import PublicApi

LARGEST_BODY = 32 * 1024 * 1024
FIRST_EVENT_SECONDS = 1.0
"""How long a stream's headers wait for its first event, so that a refusal can still be an HTTP error."""
KEEP_ALIVE_SECONDS = 15.0

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_HEADERS = {"Content-Type": "application/json", "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_STREAM_HEADERS = {**_HEADERS, "Content-Type": "text/event-stream; charset=utf-8", "X-Accel-Buffering": "no"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_TOO_LARGE = f"The request's body is larger than {LARGEST_BODY >> 20} MiB. Send less."


@asynccontextmanager
async def serving_http(address: str, api: PublicApi, grpc_port: int) -> AsyncIterator[int]:
    """Gives the port, which the system picks when `address` ends in `:0`."""
    application = web.Application(client_max_size=LARGEST_BODY, middlewares=[_refuse_unrouted])
    routed = [method for method in api.methods if http_rule(method.descriptor).path]
    for method in routed:
        route = _Route(method, api.authenticate)
        application.router.add_route(route.rule.method, route.rule.path, route.stream if method.streams else route.call)
    application.router.add_get("/healthz", _constant({"status": "ok"}))
    application.router.add_get("/.well-known/surerun", _constant({"grpc_port": grpc_port}))
    application.router.add_get("/v1/openapi.json", _constant(describe([method.descriptor for method in routed])))
    async with listening(application, address, cancels=True, grace=0.2) as port:
        yield port


class _Route:
    def __init__(self, method: Method, authenticate: Authenticate) -> None:
        self.rule = http_rule(method.descriptor)
        self._method = method
        self._authenticate = authenticate
        self._headers = dict(self.rule.headers)

    async def call(self, request: web.Request) -> web.StreamResponse:
        try:
            caller = await self._authenticate(bearer_token(request.headers))
            response = await self._method.handler(await self._message(request), caller)
            return _answer(self._json(response), self.rule.status or 200)
        except Exception as error:
            return _refusal(for_caller(error, self._method))

    async def stream(self, request: web.Request) -> web.StreamResponse:
        events = _EventStream(request)
        try:
            caller = await self._authenticate(bearer_token(request.headers))
            message = await self._message(request)
            async with events.kept_alive(), aclosing(self._method.handler(message, caller)) as responses:
                async for response in responses:
                    data = self._json(response)
                    if not await events.send(data, data.get("type"), data.get("sequence")):
                        break
        except Exception as error:
            known = for_caller(error, self._method)
            if not events.response.prepared:
                return _refusal(known)
            await events.send(_error(known.code, str(known)), "error")
        return events.response

    async def _message(self, request: web.Request) -> Message:
        # A header outranks the query: a browser that resumes a stream repeats its first URL.
        text = dict(request.query)
        if len(text) < len(request.query):
            raise Invalid("The query string gives a parameter twice. Give each once.")
        text.update((field, request.headers[name]) for name, field in self._headers.items() if name in request.headers)
        text.update(request.match_info)
        body = await _body(request) if request.body_exists and request.method != "GET" else ""
        try:
            data = {self.rule.raw_body: body} if self.rule.raw_body else jsonform.loads(body) if body.strip() else {}
            return jsonform.from_json(data, self._method.request_type, text)
        except ValueError as error:
            raise Invalid(f"The request is not valid: {error}") from None

    def _json(self, response: Message) -> dict[str, Any]:
        return jsonform.to_json(getattr(response, self.rule.response_body) if self.rule.response_body else response)


class _EventStream:
    """Server-sent events, whose headers go out with the first thing written."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=_STREAM_HEADERS)
        self._request = request
        self._writing = asyncio.Lock()

    async def send(self, data: Any, name: str | None, sequence: int | None = None) -> bool:
        """False once the client has left."""
        text = jsonform.dumps(data)
        for separator in "\x85\u2028\u2029":  # some clients split lines at these too
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        head = ("" if sequence is None else f"id: {sequence}\n") + (f"event: {name}\n" if name else "")
        return await self._write(f"{head}data: {text}\n\n".encode())

    @asynccontextmanager
    async def kept_alive(self) -> AsyncIterator[None]:
        async def beat() -> None:
            await asyncio.sleep(FIRST_EVENT_SECONDS)
            if self.response.prepared:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
            while await self._write(b": keep-alive\n\n"):  # noqa: ASYNC110
                await asyncio.sleep(KEEP_ALIVE_SECONDS)

        beating = asyncio.create_task(beat())
        try:
            yield
        finally:
            beating.cancel()

    async def _write(self, chunk: bytes) -> bool:
        with suppress(ConnectionError):
            async with self._writing:
                await self.response.prepare(self._request)
                await self.response.write(chunk)
                return True
        return False


async def _body(request: web.Request) -> str:
    if (request.content_length or 0) > LARGEST_BODY:
        raise TooLarge(_TOO_LARGE)
    try:
        return (await request.read()).decode("utf-8-sig")
    except web.HTTPRequestEntityTooLarge:
        raise TooLarge(_TOO_LARGE) from None
    except UnicodeDecodeError:
        raise Invalid("The request's body is not UTF-8 text. Send it as UTF-8.") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise Invalid("The request's body is cut short, or does not fit its Content-Encoding. Send it again.") from None


@web.middleware
async def _refuse_unrouted(request: web.Request, handler: _Handler) -> web.StreamResponse:
    refusal = request.match_info.http_exception
    if refusal is None:
        return await handler(request)
    if isinstance(refusal, web.HTTPMethodNotAllowed):
        allowed = ", ".join(sorted(refusal.allowed_methods))
        message = f"This path does not take {request.method}. Use {allowed}."
        return _answer(_error("UNIMPLEMENTED", message), 405, {"Allow": allowed})
    paths = [resource.canonical for resource in request.app.router.resources()]
    remedy = jsonform.nearest(request.path, paths) or " /v1/openapi.json lists the paths."
    return _refusal(NotFound(f"There is nothing at this path.{remedy}"))


def _constant(data: Any) -> _Handler:
    async def handle(_: web.Request) -> web.StreamResponse:
        return _answer(data, 200)

    return handle


def _answer(data: Any, status: int, headers: dict[str, str] | None = None) -> web.Response:
    body = f"{jsonform.dumps(data)}\n".encode(errors="replace")
    return web.Response(body=body, status=status, headers={**_HEADERS, **headers} if headers else _HEADERS)


def _refusal(error: SurerunError) -> web.Response:
    return _answer(_error(error.code, str(error)), error.http_status, _ERROR_HEADERS.get(error.http_status))


def _error(code: str, message: str) -> dict[str, Any]:
    return {"error": {"code": code.lower(), "message": message}}
