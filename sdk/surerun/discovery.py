"""The client's method for finding an MCP server's tools."""

import os
import re
from collections.abc import Mapping
from typing import Any

from surerun import jsonform
from surerun.records import Record
from surerun.transport import Transport
from surerun.v1 import tools_pb2 as pb


class DiscoveryMethods:
    _transport: Transport

    async def discover_tools(
        self, mcp: Mapping[str, Any], *, environment: Mapping[str, str] | None = None
    ) -> list[Record]:
        """The tools of the server that `mcp` describes, as in a definition: `{"url": ..., "auth": {...}}`."""
        variables = os.environ if environment is None else environment
        request = pb.DiscoverToolsRequest(
            mcp=jsonform.to_content(dict(mcp)),
            secrets={name: variables[name] for name in _named(mcp) if name in variables},
        )
        return [Record(tool) for tool in (await self._transport.call(request, pb.DiscoverToolsResponse)).tools]


def _named(mcp: Mapping[str, Any]) -> list[str]:
    auth = mcp.get("auth") or {}
    values = [list(value.values()) if isinstance(value, Mapping) else value for value in auth.values()]
    return re.findall(r"\w+", jsonform.dumps([values, mcp.get("secrets_env") or ()]))
