"""The calling end of the batched streams between services."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import grpc
from google.protobuf.message import Message

from surerun_internal.v1.batch_pb2 import Answer, ExchangeRequest, ExchangeResponse
from surerun_kernel.errors import Unavailable, from_code
from surerun_kernel.rpc.api import LARGEST_MESSAGE, WIDE_WINDOW
from surerun_kernel.rpc.exchange import SERVICE
from surerun_kernel.rpc.outgoing import Outgoing

logger = logging.getLogger(__name__)

Response = TypeVar("Response", bound=Message)

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", LARGEST_MESSAGE),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    *WIDE_WINDOW,
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    # A frozen replica is left within 6 s. gRPC times a ping by the last of these, which is a minute unless set.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
]


class _Open(NamedTuple):
    answer: asyncio.Future[bytes]
    on_partial: Callable[[bytes], None] | None


class Link:
    """One stream to another service, opened on first use and again after it breaks."""

    def __init__(self, name: str, target: str, token: str) -> None:
        self._name = name
        self._target = target
        self._metadata = (("authorization", f"Bearer {token}"),)
        self._channel = grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
        self._ids = itertools.count(1)
        self._open: dict[int, _Open] = {}
        self._outgoing = Outgoing(ExchangeRequest)
        self._session: asyncio.Task[None] | None = None
        self._last_complaint = ""

    async def call(
        self, request: Message, response_type: type[Response], on_partial: Callable[[Response], None] | None = None
    ) -> Response:
        """Calls the one method that takes this type of request. Cancelling withdraws the call.

        `Unavailable` does not say whether the other side saw the request.
        """
        if self._session is None:
            self._session = asyncio.create_task(self._converse())
        call_id, data = next(self._ids), request.SerializeToString()
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        parse = response_type.FromString
        self._open[call_id] = _Open(answer, (lambda part: on_partial(parse(part))) if on_partial else None)
        self._outgoing.frame(len(data)).calls.add(id=call_id, method=_method_taking(request.DESCRIPTOR), request=data)
        try:
            return parse(await answer)
        except asyncio.CancelledError:
            if self._open.pop(call_id, None):
                self._outgoing.frame(0).calls.add(id=call_id)
            raise

    async def ask(self, request: Message, response_type: type[Response], within: float = 5) -> Response:
        """A call that gives up, with `Unavailable`, when the other side does not answer in time."""
        try:
            async with asyncio.timeout(within):
                return await self.call(request, response_type)
        except TimeoutError:
            raise Unavailable(f"The {self._name} service did not answer in time. Try again shortly.") from None

    async def close(self) -> None:
        await self._channel.close()

    async def _converse(self) -> None:
        reason = "it closed the stream"
        pump = None
        try:
            stream: Any = self._channel.stream_stream(
                f"/{SERVICE}/Exchange", ExchangeRequest.SerializeToString, ExchangeResponse.FromString
            )(metadata=self._metadata)
            pump = asyncio.create_task(self._outgoing.pump(stream.write))
            pump.add_done_callback(lambda task: task.cancelled() or task.exception())  # `read` reports the failure
            while (frame := await stream.read()) is not grpc.aio.EOF:
                self._last_complaint = ""
                for answer in frame.answers:
                    self._receive(answer)
        except grpc.aio.AioRpcError as error:
            reason = "nothing answers there" if error.code() is grpc.StatusCode.UNAVAILABLE else str(error.details())
        finally:
            if pump is not None:
                pump.cancel()
            self._fail_open_calls(reason)

    def _receive(self, answer: Answer) -> None:
        if answer.partial:
            if (call := self._open.get(answer.id)) and call.on_partial:
                call.on_partial(answer.response)
        elif (call := self._open.pop(answer.id, None)) and not call.answer.done():
            if answer.error_code:
                call.answer.set_exception(from_code(answer.error_code, answer.error_message))
            else:
                call.answer.set_result(answer.response)

    def _fail_open_calls(self, reason: str) -> None:
        calls, self._open = self._open, {}
        self._outgoing, self._session = Outgoing(ExchangeRequest), None
        if calls and reason != self._last_complaint:
            self._last_complaint = reason
            logger.warning("%s at %s cannot be reached: %s", self._name, self._target, reason)
        for call in calls.values():
            if not call.answer.done():
                call.answer.set_exception(
                    Unavailable(f"The {self._name} service cannot be reached. Try again shortly.")
                )


@cache
def _method_taking(request: Any) -> str:
    """`buf lint` ensures that no two methods share a request type."""
    services = request.file.services_by_name.values()
    return str(next(m.full_name for service in services for m in service.methods if m.input_type is request))
