"""Picks the backend that carries out a call."""

from collections.abc import Mapping

from surerun_internal.v1.gateways_pb2 import COMMIT_STATUS_NOT_STARTED, InvokeResponse
from surerun_tool_gateway.backends.abstract import Backend, Dispatch, failed


class Router:
    def __init__(self, http: Backend, mcp: Backend, built_in: Mapping[str, Backend]) -> None:
        """`built_in` has, by name, the tools that Surerun itself carries out."""
        self._http = http
        self._mcp = mcp
        self._built_in = built_in

    async def call(self, dispatch: Dispatch) -> InvokeResponse:
        if backend := self._pick(dispatch):
            return await backend.call(dispatch)
        message = f"Tool `{dispatch.spec.name}` has no address. Apply its definition again."
        return failed(COMMIT_STATUS_NOT_STARTED, "tool_unbound", message)

    async def look_up(self, dispatch: Dispatch) -> InvokeResponse | None:
        backend = self._pick(dispatch)
        return await backend.look_up(dispatch) if backend else None

    def _pick(self, dispatch: Dispatch) -> Backend | None:
        if dispatch.binding is None:
            return self._built_in.get(dispatch.spec.name)
        return self._http if dispatch.binding.definition.http else self._mcp
