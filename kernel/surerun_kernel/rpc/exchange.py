"""The serving end of the batched streams between services."""

import asyncio
from collections.abc import Iterable
from typing import Any

import grpc
from google.protobuf.message import Message

from surerun_internal.v1.batch_pb2 import Call, ExchangeRequest, ExchangeResponse
from surerun_kernel.errors import SurerunError, Unauthenticated, Unavailable
from surerun_kernel.identity import bearer_token, same_secret
from surerun_kernel.rpc.api import Method, for_caller
from surerun_kernel.rpc.outgoing import Outgoing

SERVICE = "surerun_internal.v1.BatchService"
_MOST_OPEN_CALLS = 50_000


class Exchange:
    def __init__(self, token: str, methods: Iterable[Method]) -> None:
        self._token = token
        self._methods = {method.descriptor.full_name: method for method in methods}

    def handler(self) -> grpc.GenericRpcHandler:
        exchange: Any = grpc.stream_stream_rpc_method_handler(
            self._exchange, ExchangeRequest.FromString, ExchangeResponse.SerializeToString
        )
        return grpc.method_handlers_generic_handler(SERVICE, {"Exchange": exchange})

    async def _exchange(self, _: object, context: Any) -> None:
        try:
            if not same_secret(bearer_token(dict(context.invocation_metadata())), self._token):
                raise Unauthenticated("The service token is wrong. Give every service the same SURERUN_SERVICE_TOKEN.")
        except Unauthenticated as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        outgoing = Outgoing(ExchangeResponse)
        calls: dict[int, asyncio.Task[None]] = {}
        writing = asyncio.Lock()

        async def write(answers: ExchangeResponse) -> None:
            async with writing:
                await context.write(answers)

        pump = asyncio.create_task(outgoing.pump(write))
        try:
            while (frame := await context.read()) is not grpc.aio.EOF:
                for call in frame.calls:
                    if call.method:
                        calls[call.id] = asyncio.create_task(self._answer(call, outgoing, calls))
                    elif withdrawn := calls.pop(call.id, None):
                        withdrawn.cancel()
            await writing.acquire()  # gRPC cannot end the stream while a write is open, even a cancelled one
        finally:
            for task in calls.values():
                task.cancel()
            pump.cancel()
            await asyncio.gather(pump, return_exceptions=True)

    async def _answer(self, call: Call, outgoing: Outgoing, calls: dict[int, asyncio.Task[None]]) -> None:
        call_id = call.id

        def send(response: Message, partial: bool = True) -> None:
            if call_id in calls:
                data = response.SerializeToString()
                outgoing.frame(len(data)).answers.add(id=call_id, response=data, partial=partial)

        try:
            send(await self._dispatch(call, send, len(calls)), partial=False)
        except SurerunError as error:
            outgoing.frame(0).answers.add(id=call_id, error_code=error.code, error_message=str(error))
        finally:
            calls.pop(call_id, None)

    async def _dispatch(self, call: Call, emit: Any, open_calls: int) -> Any:
        method = self._methods.get(call.method)
        if method is None:
            raise Unavailable(f"This service has no {call.method}. Check the address and the versions.")
        if open_calls > _MOST_OPEN_CALLS:
            raise Unavailable("The service is overloaded. Try again shortly.")
        try:
            request = method.request_type.FromString(call.request)
            return await (method.handler(request, emit) if method.streams else method.handler(request))
        except Exception as error:
            raise for_caller(error, method) from None
