"""Calls that were not authorized. The model is told next to nothing, and the journal keeps why."""

import asyncio
from typing import Protocol

from surerun.v1 import effects_pb2 as public
from surerun_internal.v1.gateways_pb2 import InvokeRequest
from surerun_kernel.clock import Clock
from surerun_kernel.definitions.policies import Policy
from surerun_kernel.gateway.refusals import Refusal
from surerun_tool_gateway import operations
from surerun_tool_gateway.operations import Operation, Window

_GENERIC = "This call is not permitted, and was not made."


class Unauthorized(Refusal):
    def __init__(
        self, reason: str, explanation: str, *, decided: bool = True, message: str = "", policy: Policy | None = None
    ) -> None:
        """`decided` is false when no decision could be reached. Only `message` reaches the model."""
        super().__init__(f"authorization_{'denied' if decided else 'unavailable'}:{reason}", message or _GENERIC)
        self.explanation = explanation
        self.policy = policy


class DenialStore(Protocol):
    async def add(self, request: InvokeRequest, denial: public.Denial) -> None: ...

    async def last(self, operation: Operation) -> public.Denial | None: ...

    async def select(self, window: Window) -> list[Operation]: ...


class Denials:
    def __init__(self, store: DenialStore, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def record(self, request: InvokeRequest, tool: str, refusal: Unauthorized) -> None:
        denial = public.Denial(
            run=request.origin.run,
            step=request.step,
            tool=tool,
            arguments=request.arguments,
            code=refusal.failure.code,
            explanation=refusal.explanation,
            policy=refusal.policy.name if refusal.policy else "",
            policy_version=refusal.policy.version if refusal.policy else "",
            subject=request.identity.subject,
            actor=request.identity.actor,
        )
        denial.denied_at.FromMicroseconds(self._clock())
        await self._store.add(request, denial)

    async def page(self, tenant: str, query: public.ListDenialsRequest) -> public.ListDenialsResponse:
        found, token = await operations.page(tenant, query, self._store.select)
        denials = await asyncio.gather(*map(self._store.last, found))
        return public.ListDenialsResponse(denials=filter(None, denials), next_page_token=token)
