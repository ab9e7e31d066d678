"""A tool call from end to end: resolve, validate, authorize, and dispatch, through the journal if it writes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import jsonschema_rs
from cachetools import LRUCache

from surerun import jsonform
from surerun_internal.v1.gateways_pb2 import COMMIT_STATUS_UNKNOWN, InvokeRequest, InvokeResponse, Origin
from surerun_kernel import json_schemas
from surerun_kernel.authority import Authority
from surerun_kernel.batching import Flights
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.definitions.tools import ToolSpec
from surerun_kernel.gateway.refusals import Refusal, check_key
from surerun_kernel.json_schemas import compile_schema
from surerun_kernel.patience import persist
from surerun_tool_gateway.backends import Backend, Dispatch, failed
from surerun_tool_gateway.effects import Effects, Operation, not_started

_CLOSING_SECONDS = 1


class Pipeline:
    def __init__(
        self, authority: Authority, effects: Effects, check_fence: Callable[[Origin], Awaitable[None]], backend: Backend
    ) -> None:
        self._authority = authority
        self._effects = effects
        self._check_fence = check_fence
        self._backend = backend
        self._validators: LRUCache[tuple[str, str], jsonschema_rs.Validator] = LRUCache(16384)
        self._writes: Flights[tuple[Operation, int, int], InvokeResponse] = Flights()

    async def invoke(self, request: InvokeRequest) -> InvokeResponse:
        origin = request.origin
        operation = Operation(origin.tenant, origin.run, request.step)
        manifest = await self._authority.manifest(origin.tenant, origin.release)
        if (spec := manifest.tools.get(request.tool)) is None:
            return not_started("unknown_tool", _no_such_tool(request.tool, manifest))
        if request.closing:
            return await self._close(operation, spec)
        try:
            dispatch = await self._admit(request, operation, spec)
        except Refusal as refusal:
            refused = not_started(refusal.failure.code, refusal.failure.message)
            return refused if spec.effect == "read" else await self._effects.report(operation, spec, refused)
        if spec.effect == "read":
            await self._check_fence(origin)
            response = await self._backend.call(dispatch)
            response.ClearField("commit_status")
            return response
        # A write outlives its caller, so that its outcome is journalled for whoever takes the run over.
        return await self._writes.join(
            (operation, origin.epoch, request.attempt),
            lambda: self._effects.perform(operation, request, spec, lambda: self._backend.call(dispatch)),
        )

    async def drain(self) -> None:
        await self._writes.landed()

    async def _admit(self, request: InvokeRequest, operation: Operation, spec: ToolSpec) -> Dispatch:
        origin = request.origin
        arguments = _parse(request.arguments)
        if (validator := self._validators.get((origin.release, spec.name))) is None:
            validator = self._validators[origin.release, spec.name] = compile_schema(spec.parameters)
        if problems := json_schemas.misfit(validator, arguments):
            raise Refusal("invalid_arguments", f"The arguments do not fit the tool's schema: {problems}.")
        tenant = await self._authority.tenant(origin.tenant, origin.tenant_version)
        check_key(origin, tenant)
        return Dispatch(request, spec, tenant.tools.get(spec.name), arguments, operation.key)

    async def _close(self, operation: Operation, spec: ToolSpec) -> InvokeResponse:
        """A run that is stopping does not wait out a slow write. The journal still gets its outcome."""
        stopped = not_started("run_stopped", "The run stopped before this call was sent.")
        try:
            async with asyncio.timeout(_CLOSING_SECONDS):
                return await persist(lambda: self._effects.report(operation, spec, stopped))
        except TimeoutError:
            message = "The run stopped while this call was in flight. The write may or may not have happened."
            return failed(COMMIT_STATUS_UNKNOWN, "run_stopped", message)


def _parse(text: str) -> dict[str, Any]:
    try:
        arguments = jsonform.parse(text) if text.strip() else {}
    except ValueError as error:
        raise Refusal("invalid_arguments", f"The arguments cannot be read: {error}.") from None
    if not isinstance(arguments, dict):
        raise Refusal("invalid_arguments", "The arguments must be a JSON object.")
    return arguments


def _no_such_tool(name: str, manifest: Manifest) -> str:
    return f"There is no tool named {name[:64]!r}. The tools are: {', '.join(manifest.tools) or 'none'}."
