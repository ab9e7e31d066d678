import asyncio
import gzip
import io
import json
import socket

import aiohttp
import jsonschema_rs
import pytest

from surerun.v1 import definitions_pb2, runs_pb2, tenants_pb2
from surerun_control import http_face
from surerun_control.http_face import LARGEST_BODY, serving_http
from surerun_kernel.errors import Conflict, Invalid, NotFound, Unauthenticated, Unavailable
from surerun_kernel.identity import Caller
from surerun_kernel.rpc.api import methods
from surerun_kernel.rpc.server import PublicApi

KEY = {"Authorization": "Bearer good"}


class Handlers:
    """Notes each request, and answers with whatever the test has queued."""

    def __init__(self):
        self.requests = []
        self.answers = asyncio.Queue()
        self.left = asyncio.Event()

    def will(self, *answers):
        for answer in answers:
            self.answers.put_nowait(answer)

    async def next(self):
        if isinstance(answer := await self.answers.get(), Exception):
            raise answer
        return answer

    def __getattr__(self, name):
        async def handle(request, caller):
            self.requests.append(request)
            return await self.next()

        return handle

    async def watch_run(self, request, caller):
        self.requests.append(request)
        try:
            while event := await self.next():
                yield runs_pb2.WatchRunResponse(event=event)
        finally:
            self.left.set()


async def authenticate(key):
    if key != "good":
        raise Unauthenticated("This key is not valid.")
    return Caller("acme", "key_1", "ana")


@pytest.fixture
def handlers():
    return Handlers()


@pytest.fixture
def api(handlers):
    contracts = {"RunService": runs_pb2, "DefinitionService": definitions_pb2, "KeyService": tenants_pb2}
    return PublicApi(
        [m for name, contract in contracts.items() for m in methods(contract, name, handlers)], authenticate
    )


@pytest.fixture
async def port(api):
    async with serving_http("127.0.0.1:0", api, 7001) as port:
        yield port


@pytest.fixture
async def http(port):
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=KEY) as session:
        yield session


async def error_of(response):
    error = (await response.json())["error"]
    return response.status, error["code"], error["message"]


async def send_raw(port, text):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(text)
    status = await reader.readline()
    writer.close()
    return int(status.split()[1])


async def test_a_post_takes_its_body_and_headers_whatever_the_content_type(http, handlers):
    handlers.will(runs_pb2.SubmitRunResponse(id="run_1", status="RUN_STATUS_QUEUED"))
    body = '\ufeff{"app": "a", "input": {"n": 123456789012345678901234567890}, "deadline": 30}'
    headers = {"idempotency-key": "k", "Content-Type": "application/x-www-form-urlencoded; charset=latin-1"}
    response = await http.post("/v1/runs", data=body.encode(), headers=headers)
    assert (response.status, await response.json()) == (202, {"id": "run_1", "status": "queued"})
    assert handlers.requests == [
        runs_pb2.SubmitRunRequest(
            app="a", input={"json": '{"n":123456789012345678901234567890}'}, idempotency_key="k", deadline="30"
        )
    ]


async def test_a_get_takes_its_path_and_query_and_answers_with_one_field(http, handlers):
    handlers.will(runs_pb2.GetRunResponse(run={"id": "run_1", "output": {"text": "é"}}))
    run = await (await http.get("/v1/runs/run_1?wait=1.5")).json()
    assert (run["id"], run["output"], run["error"]) == ("run_1", "é", None)
    assert handlers.requests == [runs_pb2.GetRunRequest(id="run_1", wait=1.5)]


async def test_an_empty_body_is_an_empty_object(http, handlers):
    handlers.will(runs_pb2.CancelRunResponse(), tenants_pb2.RevokeKeyResponse())
    assert (await http.post("/v1/runs/run_1/cancel")).status == 200
    assert await (await http.delete("/v1/keys/key_1")).json() == {}
    assert [request.id for request in handlers.requests] == ["run_1", "key_1"]


async def test_a_raw_body_arrives_as_text(http, handlers):
    handlers.will(definitions_pb2.RegisterAppResponse(app={"name": "a", "release": "rel_1"}))
    assert await (await http.post("/v1/apps", data="name: a\n")).json() == {"name": "a", "release": "rel_1"}
    assert handlers.requests[0].definition == "name: a\n"


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code", "complaint"),
    [
        ("POST", "/v1/runs", b"{'app': 1}", 400, "invalid_argument", "not valid JSON at line 1, column 2"),
        ("POST", "/v1/runs", b"[]", 400, "invalid_argument", "expected an object"),
        ("POST", "/v1/runs", b'{"ap": "a"}', 400, "invalid_argument", "Did you mean `app`?"),
        ("POST", "/v1/runs", b'{"input": NaN}', 400, "invalid_argument", "NaN"),
        ("POST", "/v1/runs", b'{"\\ud800": 1}', 400, "invalid_argument", "unknown key"),
        ("POST", "/v1/runs", b'{"input": "\xff"}', 400, "invalid_argument", "UTF-8"),
        ("POST", "/v1/runs", b"[" * 5000, 400, "invalid_argument", "nest"),
        ("POST", "/v1/runs/a/cancel", b'{"id": "b"}', 400, "invalid_argument", "given twice"),
        ("GET", "/v1/runs/a?wait=soon", None, 400, "invalid_argument", "`wait`: expected a number"),
        ("GET", "/v1/runs?limit=1&limit=2", None, 400, "invalid_argument", "twice"),
        ("GET", "/v1/runs/a/events?afte=1", None, 400, "invalid_argument", "Did you mean `after`?"),
        ("GET", "/v1/run", None, 404, "not_found", "Did you mean `/v1/runs`?"),
        ("PUT", "/v1/runs", None, 405, "unimplemented", "Use GET, POST."),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_request_is_refused_in_json(http, handlers, method, path, body, status, code, complaint):
    *refusal, message = await error_of(await http.request(method, path, data=body))
    assert refusal == [status, code]
    assert complaint in message
    assert handlers.requests == []


async def test_errors_keep_their_status_and_defects_their_details(http, handlers):
    handlers.will(Conflict("Used."), Unavailable("Later."), KeyError("private"))
    assert await error_of(await http.post("/v1/runs")) == (409, "already_exists", "Used.")
    busy = await http.post("/v1/runs")
    assert (busy.status, busy.headers["Retry-After"]) == (503, "1")
    status, code, message = await error_of(await http.post("/v1/runs"))
    assert (status, code, "private" in message) == (500, "internal", False)


@pytest.mark.parametrize("header", [b"", b"Authorization: Bearer bad\r\n", b"Authorization: Basic good\r\n"])
async def test_a_stranger_is_refused_before_the_body_is_read(port, header):
    assert await send_raw(port, b"POST /v1/runs HTTP/1.1\r\nHost: x\r\n%bContent-Length: 9\r\n\r\n" % header) == 401


async def test_an_oversized_body_is_refused_however_it_is_sent(http, port):
    head = b"POST /v1/runs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer good\r\nContent-Length: %d\r\n\r\n"
    assert await send_raw(port, head % (LARGEST_BODY + 1)) == 413
    packed = io.BytesIO(gzip.compress(b" " * (LARGEST_BODY + 1), 1))
    refusal = await error_of(await http.post("/v1/runs", data=packed, headers={"Content-Encoding": "gzip"}))
    assert refusal == (413, "resource_exhausted", "The request's body is larger than 32 MiB. Send less.")


async def test_a_request_that_is_not_http_leaves_no_key_in_the_log(port, caplog):
    assert await send_raw(port, b"GET /v1/runs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer hush\x01\r\n\r\n") == 400
    assert "hush" not in caplog.text


async def test_a_stream_is_server_sent_events(http, handlers):
    handlers.will({"sequence": 4, "type": "run.claimed"}, {"type": "token", "content": {"text": "a\n\u2028b"}}, None)
    response = await http.get("/v1/runs/run_1/events?after=1", headers={"Last-Event-ID": "3"})
    durable, token = (block.splitlines() for block in (await response.text()).strip().split("\n\n"))
    assert response.content_type == "text/event-stream"
    assert durable[:2] == ["id: 4", "event: run.claimed"]
    assert token[0] == "event: token"
    assert json.loads(token[1].removeprefix("data: "))["content"] == "a\n\u2028b"
    assert handlers.requests == [runs_pb2.WatchRunRequest(id="run_1", after=3)]


async def test_a_stream_with_no_events_ends_cleanly(http, handlers):
    handlers.will(None)
    response = await http.get("/v1/runs/run_1/events")
    assert (response.status, response.content_type, await response.text()) == (200, "text/event-stream", "")


async def test_an_error_is_a_status_before_the_first_event_and_an_event_after_it(http, handlers):
    handlers.will(NotFound("No such run."), {"sequence": 1, "type": "run.queued"}, Unavailable("Later."))
    assert await error_of(await http.get("/v1/runs/a/events")) == (404, "not_found", "No such run.")
    text = await (await http.get("/v1/runs/a/events")).text()
    assert text.endswith('event: error\ndata: {"error":{"code":"unavailable","message":"Later."}}\n\n')


async def test_a_quiet_stream_is_kept_alive_until_its_client_leaves(http, handlers, monkeypatch):
    monkeypatch.setattr(http_face, "FIRST_EVENT_SECONDS", 0.01)
    monkeypatch.setattr(http_face, "KEEP_ALIVE_SECONDS", 0.01)
    response = await http.get("/v1/runs/a/events")
    assert [await response.content.readuntil(b"\n\n") for _ in range(2)] == [b": keep-alive\n\n"] * 2
    assert not handlers.left.is_set()
    response.close()
    await asyncio.wait_for(handlers.left.wait(), 10)


async def test_stopping_breaks_open_streams_so_that_they_do_not_look_finished(api, handlers):
    handlers.will({"sequence": 1, "type": "run.queued"})
    async with aiohttp.ClientSession(headers=KEY) as session:
        async with serving_http("127.0.0.1:0", api, 1) as port:
            response = await session.get(f"http://127.0.0.1:{port}/v1/runs/a/events")
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    assert handlers.left.is_set()


async def test_health_and_discovery_need_no_key(http):
    anonymous = {"Authorization": ""}
    assert (await http.get("/healthz", headers=anonymous)).status == 200
    assert await (await http.get("/.well-known/surerun", headers=anonymous)).json() == {"grpc_port": 7001}


async def test_the_openapi_document_describes_the_real_answers(http, handlers):
    document = await (await http.get("/v1/openapi.json")).json()
    operation = document["paths"]["/v1/runs/{id}"]["get"]
    assert [(each["name"], each["in"]) for each in operation["parameters"]] == [("id", "path"), ("wait", "query")]
    schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    validator = jsonschema_rs.validator_for({**schema, "components": document["components"]})
    handlers.will(runs_pb2.GetRunResponse(run={"status": "RUN_STATUS_FAILED", "usage": {"cost_usd": "1"}}))
    run = await (await http.get("/v1/runs/a")).json()
    assert validator.is_valid(run)
    assert not validator.is_valid({**run, "status": "FAILED"})


async def test_a_port_in_use_names_the_remedy(api):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Invalid, match="SURERUN_HTTP_LISTEN"):
        async with serving_http(f"127.0.0.1:{taken.getsockname()[1]}", api, 1):
            pass
