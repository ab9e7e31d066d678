"""A service's gRPC server: its public methods, its batched stream, health and reflection."""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from surerun_kernel.errors import Invalid
from surerun_kernel.identity import bearer_token
from surerun_kernel.rpc.api import LARGEST_MESSAGE, WIDE_WINDOW, Authenticate, Method, for_caller
from surerun_kernel.rpc.exchange import Exchange

_OPTIONS = [
    ("grpc.max_receive_message_length", LARGEST_MESSAGE),
    *WIDE_WINDOW,
    ("grpc.so_reuseport", 0),  # or a second stack would silently share the port
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
]
_DETAILS_BYTES = 2000  # gRPC drops a status whose percent-encoded text outgrows the peer's header limit


@dataclass(frozen=True, slots=True)
class PublicApi:
    methods: Sequence[Method]
    authenticate: Authenticate


@asynccontextmanager
async def serving(address: str, exchange: Exchange, public: PublicApi | None = None) -> AsyncIterator[None]:
    server = grpc.aio.server(options=_OPTIONS)
    services: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    if public is not None:
        for method in public.methods:
            service = method.descriptor.containing_service.full_name
            services[service][method.descriptor.name] = _handler(method, public.authenticate)
    server.add_generic_rpc_handlers(
        [exchange.handler(), *(grpc.method_handlers_generic_handler(*service) for service in services.items())]
    )
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for name in ("", *services):
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise Invalid(f"Cannot listen on {address}. Free that port, or set SURERUN_LISTEN to another.") from None
    await server.start()
    try:
        yield
    finally:
        await server.stop(0.2)


def _handler(method: Method, authenticate: Authenticate) -> Any:
    async def refuse(context: Any, error: Exception) -> None:
        known = for_caller(error, method)
        details = str(known).encode(errors="replace")[:_DETAILS_BYTES].decode(errors="ignore")
        await context.abort(grpc.StatusCode[known.code], details)

    async def unary(request: Message, context: Any) -> Any:
        try:
            return await method.handler(request, await authenticate(bearer_token(dict(context.invocation_metadata()))))
        except Exception as error:
            return await refuse(context, error)

    async def stream(request: Message, context: Any) -> AsyncIterator[Message]:
        try:
            caller = await authenticate(bearer_token(dict(context.invocation_metadata())))
            async with aclosing(method.handler(request, caller)) as responses:
                async for response in responses:
                    yield response
        except Exception as error:
            await refuse(context, error)

    parse, serialize = method.request_type.FromString, lambda response: response.SerializeToString()
    if method.streams:
        return grpc.unary_stream_rpc_method_handler(stream, parse, serialize)
    return grpc.unary_unary_rpc_method_handler(unary, parse, serialize)
