"""Calls a tool on an MCP server, and lists a server's tools."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Hashable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import aiohttp
from mcp.types import Tool, ToolAnnotations
from yarl import URL

from surerun import jsonform
from surerun.v1.content_pb2 import Content
from surerun.v1.tools_pb2 import DiscoveredTool
from surerun_internal.v1.discovery_pb2 import DiscoverRequest, DiscoverResponse
from surerun_internal.v1.gateways_pb2 import COMMIT_STATUS_NOT_STARTED, InvokeResponse
from surerun_kernel import json_schemas
from surerun_kernel.definitions.endpoints import McpEndpoint, McpServer
from surerun_kernel.errors import Invalid, Unavailable
from surerun_kernel.gateway.refusals import Refusal
from surerun_kernel.gateway.scrubbing import Scrubber
from surerun_tool_gateway.backends.abstract import Dispatch, failed, unprepared
from surerun_tool_gateway.backends.credentials import Keyring
from surerun_tool_gateway.backends.mcp import outcomes
from surerun_tool_gateway.backends.mcp.commands import Command
from surerun_tool_gateway.backends.mcp.sessions import Connect, Session, Sessions, over_http, over_stdio
from surerun_tool_gateway.backends.mcp.wire import Exchange, Post, Wire, exchange
from surerun_tool_gateway.backends.requests import check_header

_LISTING_SECONDS = 60
_DISCOVERY_SECONDS = 20

# The SDK's logs quote what servers send, which may be a user's content or a credential.
for _library in ("mcp", "client", "httpx2"):
    logging.getLogger(_library).setLevel(logging.CRITICAL + 1)


class Route(NamedTuple):
    tenant: str
    key: Hashable
    connect: Connect
    scrubber: Scrubber


class NoSession(Exception):
    def __init__(self, response: InvokeResponse) -> None:
        self.response = response


class McpBackend:
    def __init__(self, http: aiohttp.ClientSession, keyring: Keyring, commands: Mapping[str, Command]) -> None:
        self._http = http
        self._keyring = keyring
        self._commands = commands
        self._sessions = Sessions()

    async def call(self, dispatch: Dispatch) -> InvokeResponse:
        assert dispatch.binding
        endpoint, spec = dispatch.binding.definition.mcp, dispatch.spec
        assert endpoint
        try:
            tenant, ids = dispatch.request.origin.tenant, dispatch.binding.credentials
            route = await self._route(tenant, endpoint, ids, dispatch.headers)
        except (Refusal, Unavailable, ValueError) as error:
            return unprepared(spec.name, error)
        # A write goes only into a session that has just answered, since a dead one would leave its outcome unknown.
        max_age = _LISTING_SECONDS if spec.effect == "read" else 0
        try:
            async with self._listed(route, f"Tool `{spec.name}`", endpoint.timeout, max_age) as session:
                return await _call(session, endpoint, dispatch, route.scrubber)
        except NoSession as error:
            return error.response

    async def discover(self, request: DiscoverRequest) -> DiscoverResponse:
        server = McpServer.model_validate_json(request.server)
        try:
            route = await self._route(request.tenant, server, request.credentials, {})
            async with self._listed(route, "The MCP server", min(server.timeout, _DISCOVERY_SECONDS), 0) as session:
                return DiscoverResponse(tools=[_discovered(tool, route.scrubber) for tool in session.tools.values()])
        except Refusal as refusal:
            raise Invalid(refusal.failure.message) from None
        except NoSession as error:
            raise Invalid(error.response.failure.message) from None

    async def close(self) -> None:
        await self._sessions.close()

    async def _route(self, tenant: str, server: McpServer, ids: Mapping[str, str], bound: Mapping[str, str]) -> Route:
        if server.url:
            credentials = await self._keyring.open(tenant, ids, server.auth)
            identity = {name: check_header(name, value) for name, value in bound.items()}
            url = URL(server.url).update_query(credentials.query)
            headers = server.headers | identity | credentials.headers
            connect = partial(over_http, Wire(self._http, url, headers))
            return Route(tenant, (url, frozenset(headers.items())), connect, credentials.scrubber)
        command = self._command(tenant, server)
        secrets = {name: await self._keyring.reveal(tenant, ids, name) for name in server.secrets_env}
        key, scrubber = (
            (server.command, frozenset(secrets.items())),
            self._keyring.scrubber(frozenset(secrets.values())),
        )
        return Route(tenant, key, partial(over_stdio, command.run, secrets), scrubber)

    def _command(self, tenant: str, server: McpServer) -> Command:
        command, remedy = self._commands.get(server.command or ""), "The operator can add it to SURERUN_MCP_COMMANDS."
        if command is None or (command.tenants is not None and tenant not in command.tenants):
            raise Refusal("command_forbidden", f"The command `{server.command}` is not listed. {remedy}")
        if not command.secrets.issuperset(server.secrets_env):
            allowed = ", ".join(sorted(command.secrets)) or "none"
            raise Refusal("command_forbidden", f"`{server.command}` does not take that secret, but {allowed}. {remedy}")
        return command

    @asynccontextmanager
    async def _listed(self, route: Route, who: str, seconds: float, max_age: float) -> AsyncIterator[Session]:
        """A session with a list of tools no older than `max_age`. One that has died is replaced."""
        deadline = asyncio.get_running_loop().time() + seconds
        try:
            for last_try in (False, True):
                with self._sessions.use(route.tenant, route.key, route.connect) as session:
                    had_answered, listing = bool(session.tools), Exchange()
                    try:
                        if time.monotonic() - session.listed_at >= max_age:
                            exchange.set(listing)
                            async with asyncio.timeout_at(deadline):
                                await session.list_tools()
                    except Exception as error:
                        session.retire()
                        if had_answered and not last_try and not isinstance(error, TimeoutError):
                            continue
                        post = (listing.posts or session.opening.posts or [Post()])[-1]
                        raise NoSession(outcomes.of_no_session(who, error, post, route.scrubber)) from None
                    yield session
                    return
        except Unavailable as error:
            raise NoSession(outcomes.of_no_session(who, error, Post(), route.scrubber)) from None


async def _call(session: Session, endpoint: McpEndpoint, dispatch: Dispatch, scrubber: Scrubber) -> InvokeResponse:
    tool, name = f"Tool `{dispatch.spec.name}`", endpoint.tool or dispatch.spec.name
    if drift := _drift(session.tools.get(name), dispatch):
        session.listed_at = -math.inf
        message = f"{tool} was not called, because its MCP server differs from this release: {scrubber.quote(drift)}."
        return failed(COMMIT_STATUS_NOT_STARTED, "schema_drifted", f"{message} Apply its definition again.")
    meta: Any = {"surerun/idempotency_key": dispatch.operation_key}
    if endpoint.command and dispatch.headers:
        meta["surerun/headers"] = dispatch.headers
    exchange.set(sent := Exchange(dispatch.operation_key))
    try:
        async with asyncio.timeout(endpoint.timeout):
            # `Client.call_tool` may send a call again. The session's does not.
            client = (await session.client()).session
            result = await client.call_tool(name, dispatch.arguments, meta=meta, allow_input_required=True)
        return outcomes.of_result(tool, result, endpoint, scrubber, dispatch.spec.max_result_bytes)
    except Exception as error:
        session.listed_at = -math.inf
        return outcomes.of_error(tool, error, (sent.posts or [Post()])[0], endpoint, scrubber)


def _drift(tool: Tool | None, dispatch: Dispatch) -> str:
    """How the server's present schema would misread this call. A change that leaves the call alone does not matter."""
    if tool is None:
        return "it no longer has the tool"
    pinned, present = dispatch.spec.parameters.get("properties"), tool.input_schema.get("properties")
    if isinstance(pinned, dict) and isinstance(present, dict) and not tool.input_schema.get("additionalProperties"):
        # Most servers ignore an argument that they do not know, even if it is `dry_run`.
        for name in dispatch.arguments:
            if name in pinned and name not in present:
                return f"it does not take `{name}`"
    try:
        return json_schemas.misfit(json_schemas.compile_schema(tool.input_schema), dispatch.arguments)
    except Exception:  # a definition may give `parameters` of its own because the server's are not valid
        return ""


def _discovered(tool: Tool, scrubber: Scrubber) -> DiscoveredTool:
    claims = tool.annotations or ToolAnnotations()
    return DiscoveredTool(
        name=scrubber.clean(tool.name),
        description=scrubber.clean(tool.description or ""),
        parameters=Content(json=scrubber.clean(jsonform.dumps(tool.input_schema))),
        claims_read_only=bool(claims.read_only_hint),
        claims_idempotent=bool(claims.idempotent_hint),
    )
