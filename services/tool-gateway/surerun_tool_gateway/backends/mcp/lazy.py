"""Loads the MCP backend when it is first needed."""

import asyncio
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

import aiohttp

from surerun_internal.v1.discovery_pb2 import DiscoverRequest, DiscoverResponse
from surerun_internal.v1.gateways_pb2 import InvokeResponse
from surerun_tool_gateway.backends.abstract import Dispatch
from surerun_tool_gateway.backends.credentials import Keyring
from surerun_tool_gateway.backends.mcp.commands import Command

if TYPE_CHECKING:
    from surerun_tool_gateway.backends.mcp.backend import McpBackend


class LazyMcp:
    def __init__(self, http: aiohttp.ClientSession, keyring: Keyring, commands: Mapping[str, Command]) -> None:
        self._parts = http, keyring, commands
        self._backend: McpBackend | None = None

    async def call(self, dispatch: Dispatch) -> InvokeResponse:
        return await (await self._loaded()).call(dispatch)

    async def look_up(self, dispatch: Dispatch) -> InvokeResponse | None:
        return None

    async def discover(self, request: DiscoverRequest) -> DiscoverResponse:
        return await (await self._loaded()).discover(request)

    async def close(self) -> None:
        if self._backend:
            await self._backend.close()

    async def _loaded(self) -> "McpBackend":
        if self._backend is None:
            # In a thread, since on the loop the import could outlast the gateway's lease.
            module = await asyncio.to_thread(importlib.import_module, f"{__package__}.backend")
            self._backend = self._backend or module.McpBackend(*self._parts)
        return self._backend
