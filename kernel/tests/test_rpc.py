"""The server and the batched streams, over loopback.

The contract under test borrows its messages from the real ones: `GetManifest` answers once, `GetTenant` streams.
"""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from surerun.v1 import usage_pb2
from surerun_cli.stack.ports import Claims
from surerun_harness.waiting import eventually
from surerun_internal.v1 import authority_pb2
from surerun_internal.v1.authority_pb2 import (
    GetManifestRequest,
    GetManifestResponse,
    GetTenantRequest,
    GetTenantResponse,
)
from surerun_internal.v1.batch_pb2 import Call, ExchangeRequest, ExchangeResponse
from surerun_kernel.errors import Denied, Invalid, SurerunError, Unauthenticated, Unavailable
from surerun_kernel.identity import Caller
from surerun_kernel.rpc.api import methods
from surerun_kernel.rpc.exchange import SERVICE, Exchange
from surerun_kernel.rpc.link import Link
from surerun_kernel.rpc.server import PublicApi, serving

TOKEN = "service token"
GET_MANIFEST = "surerun_internal.v1.AuthorityService.GetManifest"


class Echo:
    def __init__(self):
        self.seen, self.withdrawn = [], []
        self.release = asyncio.Event()
        self.errors = {}

    async def get_manifest(self, request):
        self.seen.append(request.release)
        if error := self.errors.get(request.release):
            raise error
        if request.release == "held":
            try:
                await self.release.wait()
            except asyncio.CancelledError:
                self.withdrawn.append(request.release)
                raise
        return GetManifestResponse(manifest=request.release.encode())

    async def get_tenant(self, request, emit):
        for version in (1, 2, 3):
            emit(GetTenantResponse(version=version))
        await self.release.wait()
        return GetTenantResponse(version=4)

    async def get_usage(self, request, caller):
        if error := self.errors.get("usage"):
            raise error
        return usage_pb2.GetUsageResponse(spent_usd=caller.tenant)

    def __getattr__(self, method):
        """The services' other methods, which no test calls."""


async def authenticate(key):
    if key != "good key":
        raise Unauthenticated("Unknown key.")
    return Caller("acme", "key", "ana")


def server(address, echo):
    internal = methods(authority_pb2, "AuthorityService", echo)
    internal = [replace(method, streams=method.descriptor.name == "GetTenant") for method in internal]
    return serving(
        address, Exchange(TOKEN, internal), PublicApi(methods(usage_pb2, "UsageService", echo), authenticate)
    )


@pytest.fixture
def address():
    with Claims() as claims:
        yield f"127.0.0.1:{claims.take_any()}"


@pytest.fixture
async def running():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def echo(address, running):
    await running.enter_async_context(server(address, echo := Echo()))
    return echo


@pytest.fixture
async def link(address):
    link = Link("echo", address, TOKEN)
    yield link
    await link.close()


@pytest.fixture
async def channel(address):
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


async def say(link, text):
    return (await link.call(GetManifestRequest(release=text), GetManifestResponse)).manifest.decode()


async def get_usage(channel, **metadata):
    method = channel.unary_unary("/surerun.v1.UsageService/GetUsage", None, usage_pb2.GetUsageResponse.FromString)
    return await method(b"", metadata=tuple(metadata.items()))


async def test_waiting_calls_leave_in_one_frame_and_each_gets_its_own_answer(address, link):
    frames = []

    async def answer_backwards(requests, _):
        async for frame in requests:
            frames.append(frame)
            texts = {call.id: GetManifestRequest.FromString(call.request).release for call in reversed(frame.calls)}
            responses = {id: GetManifestResponse(manifest=text.encode()) for id, text in texts.items()}
            yield ExchangeResponse(
                answers=[{"id": id, "response": r.SerializeToString()} for id, r in responses.items()]
            )

    handler = grpc.stream_stream_rpc_method_handler(
        answer_backwards, ExchangeRequest.FromString, ExchangeResponse.SerializeToString
    )
    peer = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE, {"Exchange": handler})])
    peer.add_insecure_port(address)
    await peer.start()
    texts = [str(number) for number in range(200)]
    try:
        assert await asyncio.gather(*(say(link, text) for text in texts)) == texts
    finally:
        await peer.stop(None)
    assert [len(frame.calls) for frame in frames] == [200]


async def test_waiting_answers_return_in_one_frame_and_a_bad_call_fails_alone(echo, channel):
    exchange = channel.stream_stream(
        f"/{SERVICE}/Exchange", ExchangeRequest.SerializeToString, ExchangeResponse.FromString
    )
    stream = exchange(metadata=[("authorization", f"Bearer {TOKEN}")])
    calls = [Call(id=1, method="Nothing"), Call(id=2, method=GET_MANIFEST, request=b"\xff")]
    await stream.write(ExchangeRequest(calls=[*calls, *(Call(id=id, method=GET_MANIFEST) for id in range(3, 50))]))

    codes = {answer.id: answer.error_code for answer in (await stream.read()).answers}
    assert codes == {1: "UNAVAILABLE", 2: "INTERNAL"} | dict.fromkeys(range(3, 50), "")


async def test_a_slow_call_holds_up_no_other(echo, link):
    held = asyncio.create_task(say(link, "held"))
    await eventually(lambda: echo.seen)

    assert await say(link, "quick") == "quick"
    assert not held.done()
    echo.release.set()
    assert await held == "held"


async def test_calls_larger_than_a_frame_arrive_whole(echo, link):
    texts = [letter * 5_000_000 for letter in "abc"]

    assert await asyncio.gather(*(say(link, text) for text in texts)) == texts


async def test_partial_answers_arrive_in_order_before_the_call_ends(echo, link):
    parts = []
    call = asyncio.create_task(link.call(GetTenantRequest(), GetTenantResponse, parts.append))
    await eventually(lambda: len(parts) == 3)

    assert not call.done()
    echo.release.set()
    assert [answer.version for answer in (*parts, await call)] == [1, 2, 3, 4]


async def test_an_error_keeps_its_kind_and_its_message(echo, link):
    echo.errors = {kind.code: kind(f"Pour la raison « {kind.code} ».") for kind in SurerunError.__subclasses__()}
    raised = await asyncio.gather(*(say(link, code) for code in echo.errors), return_exceptions=True)

    assert [(type(error), str(error)) for error in raised] == [(type(e), str(e)) for e in echo.errors.values()]


async def test_a_defect_is_logged_and_its_details_stay_on_the_server(echo, link, caplog):
    echo.errors = {"defect": KeyError("password")}

    with pytest.raises(SurerunError, match="unexpected error") as raised:
        await say(link, "defect")
    assert raised.value.code == "INTERNAL"
    assert "password" not in str(raised.value)
    assert "KeyError: 'password'" in caplog.text


async def test_cancelling_withdraws_the_call_and_keeps_the_stream(echo, link):
    cancelled, kept = (asyncio.create_task(say(link, "held")) for _ in range(2))
    await eventually(lambda: len(echo.seen) == 2)
    cancelled.cancel()
    await eventually(lambda: echo.withdrawn)
    echo.release.set()

    assert await kept == "held"
    assert echo.withdrawn == ["held"]


async def test_asking_gives_up_on_a_silent_server(echo, link):
    with pytest.raises(Unavailable, match="echo service did not answer in time"):
        await link.ask(GetManifestRequest(release="held"), GetManifestResponse, within=0.05)


async def test_the_calls_of_a_caller_that_has_gone_are_withdrawn(echo, link):
    held = asyncio.create_task(say(link, "held"))
    await eventually(lambda: echo.seen)
    await link.close()

    with pytest.raises(Unavailable):
        await held
    assert await eventually(lambda: echo.withdrawn) == ["held"]


async def test_a_restart_fails_the_open_calls_repeats_none_and_the_link_finds_the_new_server(
    address, running, echo, link
):
    held = asyncio.create_task(say(link, "held"))
    await eventually(lambda: echo.seen)
    await running.aclose()
    for call in (held, say(link, "while away")):
        with pytest.raises(Unavailable, match="echo service cannot be reached"):
            await call

    async def answered():
        return await asyncio.gather(say(link, "again"), return_exceptions=True) == ["again"]

    async with server(address, successor := Echo()):
        await eventually(answered)
    assert successor.seen == ["again"]


@pytest.mark.parametrize("token", ["wrong", TOKEN[:-1], ""])
async def test_a_wrong_token_reaches_no_handler_and_the_log_says_why(address, echo, token, caplog):
    stranger = Link("echo", address, token)
    with pytest.raises(Unavailable):
        await say(stranger, "hello")
    await stranger.close()

    assert echo.seen == []
    assert ("SURERUN_SERVICE_TOKEN" if token else "No key was sent") in caplog.text


async def test_a_public_method_gets_the_caller_that_the_key_stands_for(echo, channel):
    assert (await get_usage(channel, authorization="bearer good key")).spent_usd == "acme"


@pytest.mark.parametrize("metadata", [{}, {"authorization": "good key"}, {"authorization": f"Bearer {TOKEN}"}])
async def test_a_public_method_needs_a_key(echo, channel, metadata):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await get_usage(channel, **metadata)

    assert raised.value.code() is grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("letter", ["a", "é", "字", "🙂"])
async def test_a_public_error_keeps_its_status_however_long_its_message(echo, channel, letter):
    echo.errors = {"usage": Denied(letter * 100_000)}
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await get_usage(channel, authorization="Bearer good key")

    assert raised.value.code() is grpc.StatusCode.PERMISSION_DENIED
    assert set(raised.value.details()) == {letter}


@pytest.mark.parametrize("service", ["", "surerun.v1.UsageService"])
async def test_health_needs_no_key(echo, channel, service):
    answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))

    assert answer.status == health_pb2.HealthCheckResponse.SERVING


async def test_reflection_describes_the_public_services_and_lists_no_internal_one(echo, channel):
    request = reflection_pb2.ServerReflectionRequest
    requests = [request(list_services=""), request(file_containing_symbol="surerun.v1.UsageService")]
    stream = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter(requests))
    listing, description = [answer async for answer in stream]

    names = [service.name for service in listing.list_services_response.service]
    assert [name for name in names if not name.startswith("grpc.")] == ["surerun.v1.UsageService"]
    assert b"GetUsageRequest" in description.file_descriptor_response.file_descriptor_proto[0]


async def test_a_port_in_use_is_refused_instead_of_shared(address, echo):
    with pytest.raises(Invalid, match=f"Cannot listen on {address}"):
        await server(address, Echo()).__aenter__()
