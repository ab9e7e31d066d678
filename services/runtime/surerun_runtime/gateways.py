"""The gateways, reached over batched streams."""

import asyncio
from collections.abc import Callable

from surerun_internal.v1.gateways_pb2 import (
    CompleteRequest,
    CompleteResponse,
    InvokeRequest,
    InvokeResponse,
    RaiseFenceRequest,
    RaiseFenceResponse,
)
from surerun_internal.v1.memory_pb2 import RecallRequest, RecallResponse
from surerun_kernel.pacing import Pacer
from surerun_kernel.rpc.link import Link


class RemoteGateways:
    def __init__(self, models: Link, tools: Link, control: Link, pacer: Pacer) -> None:
        self._pacer = pacer
        self._control = control
        self._models = models
        self._tools = tools

    async def complete(self, request: CompleteRequest, on_text: Callable[[str], None]) -> CompleteResponse:
        """Every other step follows from a model turn, so pacing these paces the run."""
        return await self._pacer.paced(
            request.origin.tenant,
            lambda: self._models.call(request, CompleteResponse, lambda partial: on_text(partial.delta)),
        )

    async def invoke(self, request: InvokeRequest) -> InvokeResponse:
        return await self._tools.call(request, InvokeResponse)

    async def recall(self, request: RecallRequest) -> RecallResponse:
        return await self._control.ask(request, RecallResponse)

    async def fence(self, request: RaiseFenceRequest) -> None:
        await asyncio.gather(*(link.call(request, RaiseFenceResponse) for link in (self._models, self._tools)))
