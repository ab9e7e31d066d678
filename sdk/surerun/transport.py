"""gRPC calls, built from the contracts' descriptors, that ride out a restart of the stack."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from surerun.connection import Connection, nothing_answers
from surerun.errors import BY_STATUS, SurerunError, Unavailable

Response = TypeVar("Response", bound=Message)

_ANSWER_SECONDS = 30
_FIRST_CONTACT_SECONDS = 2
_OPERATOR_SERVICES = {"TenantService"}
_OPTIONS = [
    ("grpc.max_receive_message_length", 128 * 1024 * 1024),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # A frozen server is left within 15 s. gRPC times a ping by the last of these, which is a minute unless set.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a new client would inherit another one's reconnection backoff
]


class _Channel:
    """Belongs to the event loop in which it was made."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.loop = asyncio.get_running_loop()
        address = connection.address
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not address.loopback))]
        self.grpc = (
            grpc.aio.secure_channel(address.authority, grpc.ssl_channel_credentials(), options)
            if address.tls
            else grpc.aio.insecure_channel(address.authority, options)
        )
        self._methods: dict[type[Message], tuple[Any, str]] = {}
        self._as_tenant, self._as_operator = (
            grpc.aio.Metadata(("authorization", f"Bearer {key}")) for key in (connection.key, connection.operator_key)
        )

    def start(self, request: Message, response_type: type[Message], timeout: float | None) -> Any:
        if type(request) not in self._methods:
            self._methods[type(request)] = self._bind(type(request), response_type)
        method, service = self._methods[type(request)]
        metadata = self._as_operator if _is_for_the_operator(service, request) else self._as_tenant
        return method(request, metadata=metadata, timeout=timeout)

    def _bind(self, request_type: type[Message], response_type: type[Message]) -> tuple[Any, str]:
        """A request's type identifies its method: `buf lint` lets no two methods share one."""
        wanted: Any = request_type.DESCRIPTOR
        service, method = next(
            (service, method)
            for service in wanted.file.services_by_name.values()
            for method in service.methods
            if method.input_type is wanted
        )
        bind: Any = self.grpc.unary_stream if method.server_streaming else self.grpc.unary_unary
        return (
            bind(f"/{service.full_name}/{method.name}", request_type.SerializeToString, response_type.FromString),
            service.name,
        )


def _is_for_the_operator(service: str, request: Any) -> bool:
    if service == "UsageService":
        return bool(request.tenant) or "tenant" in getattr(request, "by", "")
    return service in _OPERATOR_SERVICES


class Transport:
    def __init__(self, resolve: Callable[[], Connection], patience: float) -> None:
        self._resolve = resolve
        self._patience = patience
        self._channel: _Channel | None = None
        self._suspect = False
        self._reached = False

    async def call(self, request: Message, response_type: type[Response], held: float = 0) -> Response:
        """Repeats the request, which must be idempotent, during an outage. The server may hold it `held` seconds."""
        failed_at = None
        while True:
            try:
                return await self.call_once(request, response_type, held)
            except Unavailable as error:
                failed_at = failed_at or time.monotonic()
                await self.pause(error, failed_at)

    async def call_once(self, request: Message, response_type: type[Response], held: float = 0) -> Response:
        channel = await self._open()
        try:
            response: Response = await channel.start(request, response_type, held + _ANSWER_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise self._explain(error, channel) from None
        self._reached = True
        return response

    async def pages(self, request: Any, response_type: type[Response]) -> AsyncGenerator[Response]:
        """Follows `next_page_token` for as long as the caller reads."""
        while True:
            page: Any = await self.call(request, response_type)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def stream(self, request: Message, response_type: type[Response]) -> AsyncGenerator[Response]:
        channel = await self._open()
        call = channel.start(request, response_type, None)
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                self._reached = True
                yield response
        except grpc.aio.AioRpcError as error:
            raise self._explain(error, channel) from None
        finally:
            call.cancel()

    async def pause(self, error: Unavailable, failed_at: float) -> None:
        """Waits before another try, or raises `error` once the outage has lasted too long.

        A stack that this client has never reached is more likely down than restarting, so it gets less time.
        """
        outage = time.monotonic() - failed_at
        patience = self._patience if self._reached else min(self._patience, _FIRST_CONTACT_SECONDS)
        if outage >= patience or self._channel is None:
            raise error
        await asyncio.sleep(min(0.05 + outage / 4, 1) * random.uniform(0.5, 1))

    async def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None and channel.loop is asyncio.get_running_loop():
            await channel.grpc.close()

    async def _open(self) -> _Channel:
        """Looks the address up again after a failure, since a restarted stack may have other ports.

        A replaced channel is dropped and not closed, because closing would cancel the tasks that still use it.
        """
        loop = asyncio.get_running_loop()
        if self._channel is None or self._channel.loop is not loop or self._suspect:
            connection = await asyncio.to_thread(self._resolve)
            if self._channel is None or self._channel.loop is not loop or self._channel.connection != connection:
                self._channel = _Channel(connection)
            self._suspect = False
        return self._channel

    def _explain(self, error: grpc.aio.AioRpcError, channel: _Channel) -> SurerunError:
        code, details, address = error.code(), error.details() or "", channel.connection.address
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return Unavailable(f"Surerun at {address.authority} did not answer in time. Try again shortly.")
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return SurerunError(f"The server at {address.authority} lacks this method. Check its address and version.")
        if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return BY_STATUS.get(code.name, SurerunError)(details or code.name)
        state = channel.grpc.get_state()
        # A connection that breaks leaves the channel idle, and one that cannot be made leaves it failing.
        self._reached |= state in (grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.IDLE)
        if state is grpc.ChannelConnectivity.READY:
            return Unavailable(details)
        self._suspect = True
        return nothing_answers(address, details)
