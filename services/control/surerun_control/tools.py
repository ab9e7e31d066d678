"""Asking an MCP server for its tools. Only the tool gateway connects to one."""

from collections.abc import Mapping, Sequence

from surerun.v1 import tools_pb2 as pb
from surerun_control.credentials import store_secret
from surerun_control.releasing import unset
from surerun_internal.v1.discovery_pb2 import DiscoverRequest, DiscoverResponse
from surerun_kernel.definitions.documents import read
from surerun_kernel.definitions.endpoints import McpServer
from surerun_kernel.definitions.problems import Problems
from surerun_kernel.definitions.validation import validate
from surerun_kernel.errors import Invalid
from surerun_kernel.identity import Caller
from surerun_kernel.rpc.link import Link

_ANSWER_SECONDS = 25


class ToolsApi:
    def __init__(self, gateway: Link) -> None:
        self._gateway = gateway

    async def discover_tools(self, request: pb.DiscoverToolsRequest, caller: Caller) -> pb.DiscoverToolsResponse:
        caller.require("apply")
        server, credentials = _server(request.mcp.json), {}
        for use in server.secrets():
            if not (secret := request.secrets.get(use.variable, "").strip()):
                raise Invalid(unset(use.variable))
            credentials[use.variable] = await store_secret(self._gateway, caller.tenant, use.variable, secret)
        tools = await discover(self._gateway, caller.tenant, server.model_dump_json(), credentials)
        return pb.DiscoverToolsResponse(tools=tools)


async def discover(
    gateway: Link, tenant: str, server: str, credentials: Mapping[str, str]
) -> Sequence[pb.DiscoveredTool]:
    request = DiscoverRequest(tenant=tenant, server=server, credentials=credentials)
    return (await gateway.ask(request, DiscoverResponse, _ANSWER_SECONDS)).tools


def _server(text: str) -> McpServer:
    problems = Problems("mcp")
    if len(text) > 65_536 or not (documents := read(text, problems)):
        raise Invalid('`mcp` describes the server in a small object, such as {"url": "https://example.com/mcp"}.')
    server = validate(documents[0], McpServer, problems)
    problems.raise_any()
    assert server
    return server
