"""The gateway's HTTP face. Who may call what, and at which cost, is the pipeline's to decide."""

import asyncio
import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError

from surerun_kernel.definitions.models import Model
from surerun_kernel.definitions.values import format_money
from surerun_kernel.errors import Unauthenticated
from surerun_kernel.http_server import listening
from surerun_kernel.identity import Caller, bearer_token
from surerun_kernel.service import Service
from surerun_kernel.settings import ServiceSettings
from surerun_model_gateway.calls import Refused
from surerun_model_gateway.formats.fields import Json, named
from surerun_model_gateway.formats.writer import Problem
from surerun_model_gateway.pipeline import Pipeline
from surerun_model_gateway.providers.abstract import Provider, ProviderError
from surerun_model_gateway.providers.sse import dump_json
from surerun_model_gateway.public.calls import CHAT, EMBEDDINGS, MESSAGES, RESPONSES, Format, PublicCall

logger = logging.getLogger(__name__)

LARGEST_BODY = 32 << 20
STALL_SECONDS = 60.0
"""How long a client may take to send its request, or to make room for more of a stream."""

_NEVER_WAITS = 8 << 10
_FORMATS = {"/chat/completions": CHAT, "/messages": MESSAGES, "/responses": RESPONSES, "/embeddings": EMBEDDINGS}
_BASES = ("/v1", "/v1/v1")
"""Anthropic's clients add the version to whatever base URL they are given."""
_HEADERS = {"Content-Type": "application/json", "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_STREAM_HEADERS = {**_HEADERS, "Content-Type": "text/event-stream; charset=utf-8", "X-Accel-Buffering": "no"}
_PROVIDER_STATUS = {
    "provider_rejected": 400,
    "context_too_long": 400,
    "provider_rate_limited": 429,
    "provider_timeout": 504,
}
"""Any other is a 502: the provider's 401 or 402 is not about the client's key or budget."""
_TOO_LARGE = Problem(413, "too_large", f"The request's body is larger than {LARGEST_BODY >> 20} MiB. Send less.")


async def serve_public(
    service: Service[ServiceSettings], pipeline: Pipeline, providers: Mapping[str, Provider], address: str
) -> None:
    if address:
        face, grace = Face(pipeline, providers), service.settings.drain_seconds
        service.before_stop(face.drain)
        await service.resources.enter_async_context(listening(face.application(), address, cancels=False, grace=grace))


class Face:
    def __init__(self, pipeline: Pipeline, providers: Mapping[str, Provider]) -> None:
        self._pipeline, self._providers = pipeline, providers
        self._calls = 0
        self._idle = asyncio.Event()

    def application(self) -> web.Application:
        application = web.Application(client_max_size=LARGEST_BODY)
        for base in _BASES:
            for path, form in _FORMATS.items():
                application.router.add_post(base + path, partial(self._call, form))
            application.router.add_get(f"{base}/models", self._models)
            application.router.add_get(f"{base}/models/{{name}}", self._models)
        application.router.add_get("/healthz", _healthy)
        application.router.add_route("*", "/{path:.*}", _unrouted)
        return application

    async def drain(self) -> None:
        """Waits for the calls in flight, which include those whose clients have left."""
        while self._calls:
            self._idle.clear()
            await self._idle.wait()

    async def _call(self, form: Format, request: web.Request) -> web.StreamResponse:
        stream, call = _Stream(request), None
        self._calls += 1
        try:
            caller = await self._caller(request)
            call = PublicCall(form, await _body(request), request.headers, self._providers, stream.send)
            receipt = await self._pipeline.serve(caller, call.model, call, _timeout(request))
            rest = call.relay.rest(call.finish_reason, receipt.tokens)
        except Exception as error:
            if call and call.begun:
                return await stream.end(call.relay.broken(_problem(error)))
            return _refusal(form, _problem(error))
        finally:
            self._calls -= 1
            self._idle.set()
        if call.begun:
            return await stream.end(rest)
        billed = {"x-surerun-model": receipt.target.spec.name, "x-surerun-cost-usd": format_money(receipt.cost)}
        return web.Response(body=rest, headers=(_STREAM_HEADERS if call.streams else _HEADERS) | billed)

    async def _models(self, request: web.Request) -> web.Response:
        form = _likely_format(request)
        try:
            models = [_described(model, form) for model in await self._pipeline.models(await self._caller(request))]
        except Exception as error:
            return _refusal(form, _problem(error))
        if name := request.match_info.get("name"):
            if found := [model for model in models if model["id"] == name]:
                return _json(found[0])
            return _refusal(form, Problem(404, "model_not_found", f"There is no Model named {named(name)}."))
        if form is CHAT:
            return _json({"object": "list", "data": models})
        first, last = (models[0]["id"], models[-1]["id"]) if models else (None, None)
        return _json({"data": models, "has_more": False, "first_id": first, "last_id": last})

    async def _caller(self, request: web.Request) -> Caller:
        try:
            key = request.headers.get("x-api-key") or bearer_token(request.headers)
        except Unauthenticated as error:
            raise Refused("unauthenticated", str(error)) from None
        return await self._pipeline.authenticate(key)


class _Stream:
    """Waits for a slow client, and carries on without one that has left or stalled, so that the call is settled."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._response: web.StreamResponse | None = None

    async def send(self, events: bytes) -> None:
        request, watch = self._request, None
        if self._response is None:
            self._response = web.StreamResponse(headers=_STREAM_HEADERS)
        if (transport := request.transport) is None or transport.is_closing():
            return
        # Only a write that fills the buffer can wait, so the others need no timer.
        if transport.get_write_buffer_size() + len(events) > _NEVER_WAITS:
            watch = asyncio.get_running_loop().call_later(STALL_SECONDS, transport.abort)
        try:
            if not self._response.prepared:
                await self._response.prepare(request)
            await self._response.write(events)
        except ConnectionError:
            pass
        finally:
            if watch:
                watch.cancel()

    async def end(self, events: bytes) -> web.StreamResponse:
        assert self._response is not None
        if len(events) > _NEVER_WAITS or not self._response.prepared:
            await self.send(events)
        else:
            with suppress(ConnectionError):
                await self._response.write_eof(events)
        return self._response


async def _body(request: web.Request) -> bytes:
    if (request.content_length or 0) > LARGEST_BODY:
        raise web.HTTPRequestEntityTooLarge(LARGEST_BODY, request.content_length or 0)
    try:
        if request.content.is_eof():
            return await request.read()
        async with asyncio.timeout(STALL_SECONDS):
            return await request.read()
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError, TimeoutError):
        raise Refused("invalid_request", "The request's body did not arrive whole. Send it again.") from None


def _timeout(request: web.Request) -> float | None:
    if (text := request.headers.get("x-surerun-timeout")) is None:
        return None
    with suppress(ValueError):
        if 0 < float(text) <= 86400:
            return float(text)
    raise Refused("invalid_request", "`x-surerun-timeout` must be a number of seconds, above 0 and up to 86400.")


def _problem(error: Exception) -> Problem:
    match error:
        case Refused():
            return Problem(error.http_status, error.code, str(error), error.retry_after > 0, error.retry_after)
        case ProviderError():
            status = _PROVIDER_STATUS.get(error.code, 502)
            return Problem(status, error.code, str(error), error.retryable, error.retry_after)
        case web.HTTPRequestEntityTooLarge():
            return _TOO_LARGE
    logger.error("a public call failed unexpectedly", exc_info=error)
    return Problem(500, "internal", "The model gateway met an error. Its log has the details.")


def _refusal(form: Format, problem: Problem) -> web.Response:
    # Both makers' clients obey this header, and would otherwise repeat every 5xx.
    headers = {"x-should-retry": "true" if problem.retryable else "false"}
    if problem.retry_after:
        headers["Retry-After"] = str(math.ceil(problem.retry_after))
    if problem.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return web.Response(body=dump_json(form.error_body(problem)), status=problem.status, headers=_HEADERS | headers)


def _json(value: Json) -> web.Response:
    return web.Response(body=orjson.dumps(value), headers=_HEADERS)


def _likely_format(request: web.Request) -> Format:
    return MESSAGES if "anthropic-version" in request.headers else CHAT


def _described(model: Model, form: Format) -> Json:
    if form is CHAT:
        return {"id": model.name, "object": "model", "created": 0, "owned_by": "surerun"}
    limits = {"max_input_tokens": model.context_tokens, "max_tokens": model.max_output_tokens}
    named_as = {"id": model.name, "type": "model", "display_name": model.name}
    return {**named_as, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active", **limits}


async def _healthy(_: web.Request) -> web.Response:
    return _json({"status": "ok"})


async def _unrouted(request: web.Request) -> web.Response:
    served = f"POST {', '.join(f'/v1{path}' for path in _FORMATS)} and GET /v1/models"
    return _refusal(_likely_format(request), Problem(404, "not_found", f"The gateway serves only {served}."))
