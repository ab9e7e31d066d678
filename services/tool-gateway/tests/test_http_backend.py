import asyncio
import base64
import gzip
import html
import json
import tracemalloc
from contextlib import AsyncExitStack
from types import SimpleNamespace
from urllib.parse import quote, quote_plus

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from surerun_internal.v1.gateways_pb2 import CommitStatus, InvokeRequest, Origin
from surerun_kernel.definitions.loading import load
from surerun_kernel.definitions.manifest import Binding
from surerun_kernel.errors import Invalid
from surerun_kernel.gateway.egress import AllowList, open_session
from surerun_kernel.gateway.scrubbing import Scrubber
from surerun_tool_gateway.backends import Dispatch
from surerun_tool_gateway.backends.credentials import Keyring
from surerun_tool_gateway.backends.http import HttpBackend

SECRET = 'sk/live+"9f3a" <b>&7c1e\\d2=='
SECRETS = {"TOKEN": SECRET, "LOGIN": "ana:correct horse", "COOKIE": "session=c9d1e8"}
LOOKUP = {"path": "/refunds", "query": {"ref": "{$key}"}, "at": "data", "match": {"ref": "{$key}", "meta.sum": "{sum}"}}


class Vault:
    async def reveal(self, tenant, name):
        return SECRETS[name]


@pytest.fixture
async def serve():
    async with AsyncExitStack() as stack:

        async def start(answer=lambda request: web.Response(text="ok"), host="127.0.0.1"):
            seen = []

            async def handle(request):
                body = await request.text()
                seen.append(
                    SimpleNamespace(line=f"{request.method} {request.raw_path}", body=body, headers=request.headers)
                )
                response = answer(request)
                return await response if asyncio.iscoroutine(response) else response

            server = await stack.enter_async_context(RawTestServer(handle, host=host))
            return SimpleNamespace(url=f"http://{host}:{server.port}", seen=seen)

        yield start


@pytest.fixture
async def backend():
    async with open_session(AllowList(["127.0.0.1/32"])) as session:
        yield HttpBackend(session, Keyring(Vault()))


def define(**fields):
    return load(json.dumps({"kind": "Tool", "name": "t", **fields}))[0].definition


def dispatch(server, arguments=None, *, bound=None, tool=None, **http):
    definition = define(http={"url": server.url, **http}, **tool or {})
    binding = Binding(definition=definition, credentials={name: name for name in SECRETS})
    request = InvokeRequest(origin=Origin(tenant="acme"))
    return Dispatch(request, definition, binding, arguments or {}, "run-1", headers=bound or {})


def outcome(response):
    return CommitStatus.Name(response.commit_status).removeprefix("COMMIT_STATUS_"), response.failure.code


async def test_by_default_the_arguments_are_posted_with_the_key(backend, serve):
    server = await serve()
    response = await backend.call(dispatch(server, {"n": 2**70, "who": "Zoë"}))
    [seen] = server.seen
    assert (seen.line, json.loads(seen.body)) == ("POST /", {"n": 2**70, "who": "Zoë"})
    assert (seen.headers["Idempotency-Key"], seen.headers["Content-Type"]) == ("run-1", "application/json")
    assert (response.result, outcome(response)) == ("ok", ("COMMITTED", ""))


@pytest.mark.parametrize(
    ("http", "arguments", "line", "body"),
    [
        ({"path": "/o/{id}/r", "method": "PUT"}, {"id": 7.0, "sum": 5}, "PUT /o/7/r", '{"sum":5}'),
        ({"path": "/o/{id}"}, {"id": "a b?c=#é%"}, "POST /o/a%20b%3Fc%3D%23%C3%A9%25", "{}"),
        ({"path": "/{id}"}, {"id": "@other.example"}, "POST /%40other.example", "{}"),
        ({"method": "GET"}, {"q": "a&b=c", "on": True, "none": None}, "GET /?q=a%26b%3Dc&on=true", ""),
        ({"query": {"t": "{tags}", "p": "{page}", "v": "{{2}}"}}, {"tags": [1, 2]}, "POST /?t=1&t=2&v=%7B2%7D", "{}"),
        ({"query": {"t": "{tags|,}"}}, {"tags": ["a", "b"]}, "POST /?t=a%2Cb", "{}"),
        ({"body": "form"}, {"a": "x&y", "m": {"k": [{"z": 1}]}}, "POST /", "a=x%26y&m%5Bk%5D%5B0%5D%5Bz%5D=1"),
        ({"body_from": "rows"}, {"rows": [1], "dry": False}, "POST /?dry=false", "[1]"),
        ({"method": "DELETE", "body": "json"}, {"id": 1}, "DELETE /", '{"id":1}'),
    ],
)
async def test_arguments_go_where_the_templates_say(backend, serve, http, arguments, line, body):
    server = await serve()
    await backend.call(dispatch(server, arguments, **http))
    assert [(seen.line, seen.body) for seen in server.seen] == [(line, body)]


async def test_identity_and_credentials_outrank_templated_headers(backend, serve):
    server = await serve()
    headers = {"If-Match": '"{rev}"', "x-customer": "{who}", "x-key": "{who}", "X-Note": "{note}"}
    auth = {"basic_env": "LOGIN", "header_env": {"X-Key": "TOKEN"}}
    call = dispatch(
        server,
        {"rev": 3, "who": "b"},
        bound={"X-Customer": "a"},
        headers=headers,
        auth=auth,
        idempotency_header="X-Once",
    )
    await backend.call(call)
    sent = server.seen[0].headers
    assert (sent["If-Match"], sent.getall("X-Customer"), sent.getall("X-Key")) == ('"3"', ["a"], [SECRET])
    assert (sent["X-Once"], sent["Authorization"]) == ("run-1", "Basic YW5hOmNvcnJlY3QgaG9yc2U=")
    assert not {"X-Note", "Idempotency-Key"} & set(sent)


@pytest.mark.parametrize(
    ("http", "arguments"),
    [
        *(({"path": "/o/{id}"}, {"id": bad}) for bad in ("..", ".", "", "a/b", "a\\b", "%2e%2e", "a%2Fb", "..;", "\0")),
        *(({"path": "/o/{id}"}, {"id": bad}) for bad in (None, {}, [], "x" * 9000)),
        ({"headers": {"If-Match": "{rev}"}}, {"rev": "1\r\nX-Admin: 1"}),
        ({"query": {"q": "owner:me {text}"}}, {}),
        ({"query": {"ids": "{ids|,}"}}, {"ids": ["1,2"]}),
        ({"method": "GET", "query": {"owner": "me"}}, {"owner": "you"}),
        ({"method": "GET", "query": {"owner": "me"}}, {"Owner[ne]": "me"}),
        ({"method": "GET", "auth": {"query_env": {"key": "TOKEN"}}}, {"key": "mine"}),
        ({"body": "form"}, {"owner": "me", "owner[]": "you"}),
    ],
)
async def test_an_argument_that_is_more_than_data_is_not_sent(backend, serve, http, arguments):
    server = await serve()
    response = await backend.call(dispatch(server, arguments, **http))
    assert (outcome(response), server.seen) == (("NOT_STARTED", "invalid_arguments"), [])


@pytest.mark.parametrize(
    ("http", "said"),
    [
        ({"url": "http://127.0.0.1/{id}"}, "under `path`"),
        ({"path": "@{host}"}, "starts with /"),
        ({"path": "/a/../b"}, "starts with /"),
        ({"path": "/a/{id"}, "brace is unmatched"),
        ({"headers": {"Host": "{h}"}}, "sets the header Host itself"),
        ({"headers": {"Authorization": "Bearer abc"}}, "never goes in the file"),
        ({"auth": {"token": "abc"}}, "never goes in the file"),
        ({"auth": {"bearer_env": "A", "basic_env": "B"}}, "Keep one"),
        ({"lookup": {"query": {"k": "{$key}"}, "match": {"state": "done"}}}, "from every other"),
        ({"method": "GET", "lookup": {"match": {"k": "{$key}"}}}, "repeat the write"),
    ],
)
def test_an_unsafe_endpoint_is_refused_when_applied(http, said):
    with pytest.raises(Invalid, match=said):
        define(http={"url": "http://127.0.0.1", **http})


def test_a_misspelt_argument_in_a_template_is_refused_when_applied():
    with pytest.raises(Invalid, match=r"uses `custmer`.*Did you mean `customer`"):
        define(
            http={"url": "http://127.0.0.1", "query": {"c": "{custmer}"}}, parameters={"properties": {"customer": {}}}
        )


@pytest.mark.parametrize("status", [200, 401, 500])
async def test_an_echoed_credential_is_scrubbed(backend, serve, status):
    server = await serve(
        lambda r: web.json_response([r.raw_path, r.query["k"], r.headers["Authorization"]], status=status)
    )
    response = await backend.call(dispatch(server, auth={"basic_env": "LOGIN", "query_env": {"k": "TOKEN"}}))
    said = response.result or response.failure.message
    assert said.endswith('["/?k=[credential]", "[credential]", "Basic [credential]"]')


@pytest.mark.parametrize(
    "spell",
    [
        str,
        quote,
        quote_plus,
        html.escape,
        json.dumps,
        lambda text: quote(quote(text, safe="")),
        lambda text: json.dumps(json.dumps(text).replace("/", "\\/").replace("<", "\\u003C")),
        *(lambda text, lead=lead: base64.b64encode(f"{lead}{text}!".encode()).decode() for lead in ("", "a", "ab")),
    ],
)
def test_no_cut_leaves_a_part_of_a_credential(spell):
    scrubber, spelt = Scrubber([SECRET]), spell(SECRET)
    text = "·" * 300 + spelt + "·" * 300
    assert "[credential]" in scrubber.clean(text)
    for cut in range(len(text)):
        assert len(scrubber.clean(text[:cut], whole=False).replace("[credential]", "").strip("·")) <= 8


async def test_the_value_of_a_cookie_is_scrubbed_without_its_name(backend, serve):
    server = await serve(lambda request: web.Response(text=request.cookies["session"]))
    assert (await backend.call(dispatch(server, auth={"header_env": {"Cookie": "COOKIE"}}))).result == "[credential]"


async def test_a_compressed_flood_is_cut_without_being_unpacked(backend, serve):
    packed = gzip.compress("é".encode() * 30_000_000, 1)
    server = await serve(lambda _: web.Response(body=packed, headers={"Content-Encoding": "gzip"}))
    call = dispatch(server, tool={"max_result_bytes": 1001})
    tracemalloc.start()
    response = await backend.call(call)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert response.result.startswith("é" * 500 + "\n[The result was cut here")
    assert peak < 10_000_000


@pytest.mark.parametrize(
    ("body", "charset"), [(b"\xff\xfe", "utf-8"), (b"6869", "hex"), (b"\\ud800", "unicode_escape")]
)
async def test_an_answer_that_is_not_text_says_so(backend, serve, body, charset):
    server = await serve(lambda _: web.Response(body=body, content_type="text/plain", charset=charset))
    assert outcome(await backend.call(dispatch(server))) == ("COMMITTED", "result_not_text")


def redirect(to, status=302):
    return web.Response(status=status, headers={"Location": to})


async def test_a_read_follows_redirects_and_its_credentials_stay_at_home(backend, serve):
    other = await serve(lambda _: redirect(f"{home.url}/back"))
    steps = {"/": redirect("/moved"), "/moved": redirect(other.url), "/back": web.Response(text="found")}
    home = await serve(lambda request: steps[request.path])
    auth = {"bearer_env": "TOKEN", "query_env": {"k": "LOGIN"}}
    response = await backend.call(
        dispatch(home, bound={"X-Who": "a"}, tool={"effect": "read"}, method="GET", auth=auth)
    )
    shown = [("Authorization" in s.headers, "X-Who" in s.headers, "k=" in s.line) for s in (*home.seen, *other.seen)]
    assert (response.result, shown) == ("found", [(True,) * 3] * 2 + [(False,) * 3] * 2)


async def test_a_redirect_that_carries_the_credential_elsewhere_is_not_followed(backend, serve):
    other = await serve()
    home = await serve(lambda request: redirect(other.url + request.raw_path))
    call = dispatch(home, tool={"effect": "read"}, method="GET", auth={"query_env": {"k": "TOKEN"}})
    assert ((await backend.call(call)).failure.code, other.seen) == ("tool_redirected", [])


async def test_each_hop_is_checked_against_the_allow_list(backend, serve):
    unlisted = await serve(host="127.0.0.2")
    home = await serve(lambda _: redirect(unlisted.url))
    response = await backend.call(dispatch(home, tool={"effect": "read"}))
    assert (response.failure.code, unlisted.seen) == ("address_forbidden", [])


async def test_a_redirect_loop_ends(backend, serve):
    home = await serve(lambda _: redirect("/"))
    response = await backend.call(dispatch(home, tool={"effect": "read"}))
    assert (response.failure.code, len(home.seen)) == ("tool_redirected", 6)


def hang_up(request):
    request.transport.close()
    return web.Response()


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (lambda _: redirect("/again", 307), ("NOT_COMMITTED", "tool_redirected")),
        (lambda _: redirect("/done", 303), ("UNKNOWN", "tool_redirected")),
        (lambda _: web.Response(status=412), ("NOT_COMMITTED", "tool_rejected")),
        (lambda _: web.Response(status=429), ("NOT_COMMITTED", "tool_busy")),
        (lambda _: web.Response(status=502), ("UNKNOWN", "tool_error")),
        (lambda _: asyncio.sleep(30, web.Response()), ("UNKNOWN", "tool_timeout")),
        (hang_up, ("UNKNOWN", "tool_disconnected")),
    ],
)
async def test_a_write_is_sent_once_and_claims_only_what_the_answer_proves(backend, serve, answer, expected):
    server = await serve(answer)
    response = await backend.call(dispatch(server, method="PUT", timeout=0.5 if "tool_timeout" in expected else 30))
    assert (outcome(response), len(server.seen)) == (expected, 1)


async def test_a_lookup_proves_a_write_by_its_own_record(backend, serve):
    ours = {"ref": "run-1", "meta": {"sum": 5.0}}
    server = await serve(lambda _: web.json_response({"data": [{"ref": "run-0", "meta": {"sum": 5}}, ours]}))
    call = dispatch(server, {"sum": 5}, lookup=LOOKUP, auth={"bearer_env": "TOKEN"}, headers={"If-Match": "{sum}"})
    found = await backend.look_up(call)
    assert (json.loads(found.result), outcome(found)) == (ours, ("COMMITTED", ""))
    [seen] = server.seen
    assert (seen.line, "Authorization" in seen.headers, "If-Match" in seen.headers) == ("GET /refunds?ref=run-1", 1, 0)


@pytest.mark.parametrize(
    ("status", "text"),
    [
        *((200, text) for text in ('{"data": []}', "[]", "{}", "null", "", "<html>", '{"error": "run-1 not found"}')),
        (200, '{"data": [{"ref": "run-10", "meta": {"sum": 5}}, {"ref": "run-1", "meta": {"sum": null}}]}'),
        *((status, '{"data": {"ref": "run-1", "meta": {"sum": 5}}}') for status in (202, 404, 500)),
    ],
)
async def test_nothing_else_is_proof(backend, serve, status, text):
    server = await serve(lambda _: web.Response(status=status, text=text))
    assert (await backend.look_up(dispatch(server, {"sum": 5}, lookup=LOOKUP)), len(server.seen)) == (None, 1)
