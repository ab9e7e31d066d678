"""The client against a scripted gRPC server, which misbehaves at moments that a real stack cannot be made to hit."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

import surerun
from surerun import AsyncClient, Client, transport
from surerun.v1 import definitions_pb2, runs_pb2, tenants_pb2

UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


@asynccontextmanager
async def serving(**handlers):
    server = grpc.aio.server()
    for contract in (definitions_pb2, runs_pb2, tenants_pb2):
        for service in contract.DESCRIPTOR.services_by_name.values():
            bound = {m.name: bind(m, handlers[m.name]) for m in service.methods if m.name in handlers}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, bound)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(0)


def bind(method, handler):
    kind = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
    response = GetMessageClass(method.output_type)
    return kind(handler, GetMessageClass(method.input_type).FromString, lambda f: response(**f).SerializeToString())


def token(text, attempt=1):
    return {"event": {"type": "token", "step": 1, "attempt": attempt, "content": {"text": text}}}


async def test_a_submit_is_repeated_with_the_same_made_up_key():
    keys = []

    async def submit(request, context):
        keys.append(request.idempotency_key)
        return {"id": "run_1"} if len(keys) >= 3 else await context.abort(UNAVAILABLE, "Busy.")

    async with serving(SubmitRun=submit) as url, AsyncClient(url, "key") as client:
        assert (await client.submit("app", "hi")).id == "run_1"
        await client.submit("app", "hi")
    assert keys[0] == keys[1] == keys[2] != keys[3]


async def test_retries_end_with_the_servers_own_message_and_creating_a_key_is_never_repeated():
    calls = []

    async def busy(request, context):
        calls.append(type(request))
        await context.abort(UNAVAILABLE, "The database is away.")

    async with serving(SubmitRun=busy, CreateKey=busy) as url, AsyncClient(url, "key", patience=0.2) as client:
        for call in (client.submit("app", "hi"), client.create_key("ana")):
            with pytest.raises(surerun.Unavailable, match="The database is away"):
                await call
    assert calls.count(runs_pb2.SubmitRunRequest) > 1
    assert calls.count(tenants_pb2.CreateKeyRequest) == 1


@pytest.mark.parametrize("scheme", ["grpc", "http"])
async def test_when_nothing_listens_the_error_says_how_to_start_the_stack(scheme):
    with socket.socket() as released:
        released.bind(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{released.getsockname()[1]}"
    async with AsyncClient(url, "key", patience=0) as client:
        with pytest.raises(surerun.Unavailable, match=r"Nothing is listening at .* `surerun up`"):
            await client.apps()


async def test_a_broken_watch_resumes_and_gives_each_token_once():
    scripts = [
        [{"event": {"sequence": 1, "type": "run.queued"}}, token("Hel"), token("lo w")],
        [token("He")],
        [token("Hello"), token(" wor"), token("ld")],
        [token("Bye", attempt=2), {"event": {"sequence": 2, "type": "run.succeeded"}}],
    ]
    resumed_after = []

    async def watch(request, context):
        resumed_after.append(request.after)
        for response in scripts.pop(0):
            yield response
        if scripts:
            await context.abort(UNAVAILABLE, "Restarting.")

    async with serving(WatchRun=watch) as url, AsyncClient(url, "key") as client:
        seen = [event.content or event.type async for event in client.watch("run_1")]
    assert seen == ["run.queued", "Hel", "lo w", "or", "ld", "Bye", "run.succeeded"]
    assert resumed_after == [0, 1, 1, 1]


async def test_a_watch_leaves_a_connection_that_has_frozen(monkeypatch):
    faster = [
        (name, value // 10 if name.endswith("time_ms") or "timeout" in name else value)
        for name, value in transport._OPTIONS
    ]
    monkeypatch.setattr(transport, "_OPTIONS", faster)
    sockets, frozen = [], []

    async def watch(request, context):
        yield {"event": {"sequence": request.after + 1, "type": "run.succeeded" if request.after else "run.queued"}}
        if not request.after:
            await asyncio.Event().wait()

    async def copy(reader, writer):
        while data := await reader.read(65536):
            if writer not in frozen:
                writer.write(data)

    async def relay(near_reader, near):
        far_reader, far = await asyncio.open_connection(*url.split(":"))
        sockets.extend((near, far))
        await asyncio.gather(copy(near_reader, far), copy(far_reader, near), return_exceptions=True)

    async with serving(WatchRun=watch) as url, await asyncio.start_server(relay, "127.0.0.1") as front:
        async with AsyncClient(f"127.0.0.1:{front.sockets[0].getsockname()[1]}", "key") as client, asyncio.timeout(20):
            events = client.watch("run_1")
            assert (await anext(events)).type == "run.queued"
            frozen += sockets
            assert [event.type async for event in events] == ["run.succeeded"]
        for writer in sockets:
            writer.close()


async def test_a_wait_follows_the_home_to_a_restarted_stack_on_another_port(tmp_path):
    asked = asyncio.Event()

    async def hang(request, context):
        asked.set()
        await asyncio.Event().wait()

    async def answer(request, context):
        return {"run": {"id": request.id, "status": runs_pb2.RUN_STATUS_SUCCEEDED}}

    def publish(url):
        saved = {"grpc": url, "http": f"http://{url}", "key": "key", "operator_key": "operator"}
        (tmp_path / "connection.json").write_text(json.dumps(saved))

    async with AsyncClient("", "", home=tmp_path) as client:
        async with serving(GetRun=hang) as url:
            publish(url)
            with pytest.raises(surerun.Timeout, match="run_1 has not ended"):
                await client.wait("run_1", timeout=0.05)
            asked.clear()
            waiting = asyncio.create_task(client.wait("run_1"))
            await asked.wait()
            (tmp_path / "connection.json").unlink()
        async with serving(GetRun=answer) as url:
            publish(url)
            assert (await waiting).status == "succeeded"


async def test_apply_sends_only_the_variables_that_both_the_plan_and_the_source_name():
    sent = {}

    async def plan(request, context):
        return {"secrets": ["MODEL_KEY", "MODEL", "CLOUD_SECRET", "UNSET"]}

    async def apply(request, context):
        sent.update(request.secrets)
        return {}

    environment = {"MODEL_KEY": "a", "MODEL": "b", "CLOUD_SECRET": "c", "PROSE": "d"}
    async with serving(Plan=plan, Apply=apply) as url, AsyncClient(url, "key") as client:
        await client.apply("api_key_env: MODEL_KEY  # PROSE UNSET", environment=environment)
    assert sent == {"MODEL_KEY": "a"}


async def test_runs_are_paged_up_to_the_limit():
    async def page(request, context):
        start = int(request.page_token or 0)
        end = min(start + request.limit, 450)
        return {"runs": [{"id": str(n)} for n in range(start, end)], "next_page_token": str(end) if end < 450 else ""}

    async with serving(ListRuns=page) as url, AsyncClient(url, "key") as client:
        assert [int(run.id) async for run in client.runs()] == list(range(450))
        assert [int(run.id) async for run in client.runs(limit=201)] == list(range(201))


async def test_leaving_a_blocking_watch_closes_its_stream():
    closed = asyncio.Event()

    async def watch(request, context):
        context.add_done_callback(lambda _: closed.set())
        yield token("Hi")
        await asyncio.Event().wait()

    async with serving(WatchRun=watch) as url:
        with Client(url, "key") as client:
            assert await asyncio.to_thread(lambda: next(client.watch("run_1")).content) == "Hi"
            await asyncio.wait_for(closed.wait(), 10)
