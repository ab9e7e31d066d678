import asyncio
import json
import runpy
import socket
import sys
from pathlib import Path

import psutil
import pytest
import uvicorn
from starlette.responses import PlainTextResponse

from surerun_harness.waiting import eventually
from surerun_internal.v1.discovery_pb2 import DiscoverRequest
from surerun_internal.v1.gateways_pb2 import CommitStatus, InvokeRequest, Origin
from surerun_kernel.definitions.manifest import Binding
from surerun_kernel.definitions.tools import Tool
from surerun_kernel.errors import Invalid
from surerun_kernel.gateway.egress import AllowList, open_session
from surerun_tool_gateway.backends import Dispatch
from surerun_tool_gateway.backends.credentials import Keyring
from surerun_tool_gateway.backends.mcp.commands import Command
from surerun_tool_gateway.backends.mcp.lazy import LazyMcp

PROGRAM = str(Path(__file__).parents[3] / "tests" / "samples" / "mcp_shop.py")
SECRET = "tok-93f1c07a55"
COMMANDS = {"shop": Command(run=[sys.executable, PROGRAM], secrets=["TOKEN"], tenants=["acme"])}


class Vault:
    async def reveal(self, tenant, name):
        return SECRET


class Shop:
    """Over HTTP. Unless it is `modern`, it knows only the revisions of MCP that have sessions."""

    def __init__(self, modern, host="127.0.0.1"):
        self.modern, self.address = modern, (host, 0)
        self.refunds, self.requests, self.on_call = [], [], None

    async def __aenter__(self):
        self.mcp = runpy.run_path(PROGRAM)["shop"](self.refunds)
        self._app = self.mcp.streamable_http_app()
        listener = socket.create_server(self.address)
        self.address = listener.getsockname()
        self.url = "http://{}:{}/mcp".format(*self.address)
        config = uvicorn.Config(self._answer, interface="asgi3", log_config=None, timeout_graceful_shutdown=0.01)
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))
        await eventually(lambda: self._server.started)
        return self

    async def __aexit__(self, *_):
        self._server.should_exit = True
        await self._serving

    def hang_up(self):
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()

    async def _answer(self, scope, receive, send):
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        first = await receive()
        method, unread = json.loads(first["body"]).get("method"), [first]
        self.requests.append((method, {name.decode(): value.decode() for name, value in scope["headers"]}))

        async def again():
            return unread.pop() if unread else await receive()

        refusal = PlainTextResponse("", 400) if method == "server/discover" and not self.modern else None
        return await (refusal or (method == "tools/call" and self.on_call) or self._app)(scope, again, send)

    def sent(self, method):
        return [headers for name, headers in self.requests if name == method]


@pytest.fixture(params=["modern", "with sessions"])
async def shop(request):
    async with Shop(request.param == "modern") as shop:
        yield shop


@pytest.fixture
async def backend():
    async with open_session(AllowList(["127.0.0.1/32"])) as session:
        yield (backend := LazyMcp(session, Keyring(Vault()), COMMANDS))
        await backend.close()


def dispatch(mcp, name, arguments=None, *, tenant="acme", bound=None, **fields):
    tool = Tool(name=name, mcp=mcp, **fields)
    binding = Binding(definition=tool, credentials={"TOKEN": "1", "LD_PRELOAD": "2"})
    return Dispatch(InvokeRequest(origin=Origin(tenant=tenant)), tool, binding, arguments or {}, "run-1", bound or {})


def outcome(response):
    return CommitStatus.Name(response.commit_status).removeprefix("COMMIT_STATUS_"), response.failure.code


async def test_a_call_carries_its_key_credential_and_identity(backend, shop):
    mcp = {"url": shop.url, "auth": {"bearer_env": "TOKEN"}}
    response = await backend.call(dispatch(mcp, "refund", {"order": SECRET}, bound={"X-Customer": "a"}))
    assert (response.result, outcome(response)) == ("refunded [credential]", ("COMMITTED", ""))
    [sent] = shop.sent("tools/call")
    assert (sent["authorization"], sent["x-customer"], sent["idempotency-key"]) == (f"Bearer {SECRET}", "a", "run-1")
    assert shop.refunds == [(SECRET, "run-1")]


async def test_a_session_is_reused_but_not_by_another_tenant_or_identity(backend, shop):
    callers = [{}, {}, {}, {"tenant": "other"}, {"bound": {"X-Customer": "b"}}]
    calls = [dispatch({"url": shop.url}, "get_order", {"order": "o1"}, effect="read", **caller) for caller in callers]
    assert {response.result for response in await asyncio.gather(*map(backend.call, calls))} == {"o1 is paid"}
    assert len(shop.sent("server/discover")) == 3


async def test_a_write_after_a_restart_gets_a_new_session(backend):
    shop = Shop(modern=False)
    for _ in range(2):
        async with shop:
            call = dispatch({"url": shop.url}, "refund", {"order": "o1"})
            assert outcome(await backend.call(call)) == ("COMMITTED", "")
    assert len(shop.sent("tools/call")) == 2


async def test_errors_claim_only_what_they_prove(backend, shop):
    async def refund(then="", **mcp):
        return outcome(await backend.call(dispatch({"url": shop.url, **mcp}, "refund", {"order": "o", "then": then})))

    assert await refund("crash") == ("UNKNOWN", "tool_error")
    assert await refund("crash", errors="not_committed") == ("NOT_COMMITTED", "tool_error")
    assert await refund("hang", timeout=1.5) == ("UNKNOWN", "tool_timeout")
    hanging = asyncio.create_task(refund("hang"))
    await eventually(lambda: len(shop.refunds) == 4)
    shop.hang_up()
    assert await hanging == ("UNKNOWN", "tool_disconnected")
    for status, expected in [
        (200, ("UNKNOWN", "tool_error")),
        (202, ("UNKNOWN", "tool_error")),
        (307, ("NOT_COMMITTED", "tool_redirected")),
        (401, ("NOT_COMMITTED", "tool_rejected")),
        (429, ("NOT_COMMITTED", "tool_busy")),
        (502, ("UNKNOWN", "tool_error")),
    ]:
        shop.on_call = PlainTextResponse("?", status, {"Location": "/mcp"})
        assert await refund() == expected
    assert len(shop.sent("tools/call")) == 10


async def test_content_that_is_not_text_is_described(backend):
    async with Shop(modern=True) as shop:
        response = await backend.call(dispatch({"url": shop.url}, "receipt"))
    assert response.result == "Here it is.\n[An image (image/png, 4000 bytes) is not shown.]"


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("cancel", {}, "no longer has"),
        ("refund", {"order": "o1", "dry_run": True}, "does not take `dry_run`"),
        ("refund", {"order": 1}, "is not of type"),
    ],
)
async def test_a_call_that_a_changed_server_would_misread_is_not_sent(backend, name, arguments, said):
    async with Shop(modern=True) as shop:
        pinned = {"properties": {"order": {}, "dry_run": {}}}
        response = await backend.call(dispatch({"url": shop.url}, name, arguments, parameters=pinned))
    assert (outcome(response), shop.sent("tools/call")) == (("NOT_STARTED", "schema_drifted"), [])
    assert said in response.failure.message


async def test_the_allow_list_holds_for_calls_and_discovery(backend):
    async with Shop(modern=True, host="127.0.0.2") as shop:
        response = await backend.call(dispatch({"url": shop.url}, "refund", {"order": "o1"}))
        with pytest.raises(Invalid, match="SURERUN_EGRESS_ALLOW"):
            await backend.discover(DiscoverRequest(tenant="acme", server=json.dumps({"url": shop.url})))
    assert (outcome(response), shop.requests) == (("NOT_COMMITTED", "address_forbidden"), [])


async def test_a_command_gets_only_its_secrets_and_is_restarted(backend, monkeypatch):
    monkeypatch.setenv("SURERUN_CREDENTIAL_KEY", "the gateway's")
    mcp = {"command": "shop", "secrets_env": ["TOKEN"]}
    first = json.loads((await backend.call(dispatch(mcp, "whoami"))).result)
    assert first["environment"].pop("TOKEN") == "[credential]"
    assert set(first["environment"]) <= {"HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "LC_CTYPE"}

    died = await backend.call(dispatch(mcp, "refund", {"order": "o1", "then": "exit"}))
    assert outcome(died) == ("UNKNOWN", "tool_disconnected")
    second = json.loads((await backend.call(dispatch(mcp, "whoami"))).result)
    assert second["pid"] != first["pid"]
    await backend.close()
    assert not psutil.pid_exists(second["pid"])


@pytest.mark.parametrize(
    ("mcp", "tenant"),
    [
        ({"command": "sh"}, "acme"),
        ({"command": "shop"}, "other"),
        ({"command": "shop", "secrets_env": ["LD_PRELOAD"]}, "acme"),
    ],
)
async def test_only_what_the_operator_lists_is_started(backend, mcp, tenant):
    response = await backend.call(dispatch(mcp, "whoami", tenant=tenant))
    assert outcome(response) == ("NOT_STARTED", "command_forbidden")
