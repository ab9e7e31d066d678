"""The public API of what people decide. The tool gateway keeps it all, so no answer is stale."""

import asyncio
from contextlib import suppress

from surerun.v1 import approvals_pb2 as approvals
from surerun.v1 import effects_pb2 as effects
from surerun_control.runs import Runs
from surerun_control.tickets import Tickets
from surerun_internal.v1 import decisions_pb2 as pb
from surerun_kernel.errors import NotFound, Unavailable
from surerun_kernel.identity import Caller
from surerun_kernel.rpc.link import Link

_WAKE_SECONDS = 2
_BACKEND_SECONDS = 20
"""A decision may call a tool: its lookup, or the reads that authorize an edit."""


class Decisions:
    def __init__(self, tool_gateway: Link, tickets: Tickets, runs: Runs) -> None:
        self._gateway = tool_gateway
        self._tickets = tickets
        self._runs = runs

    async def list_approvals(
        self, request: approvals.ListApprovalsRequest, caller: Caller
    ) -> approvals.ListApprovalsResponse:
        if request.run:
            await self._tickets.of(caller, request.run, scope="approve")
        else:
            caller.require("approve")
        asked = pb.PageApprovalsRequest(tenant=caller.tenant, query=request)
        page = (await self._gateway.ask(asked, pb.PageApprovalsResponse)).page
        for approval in page.approvals:
            _withhold_result(approval, caller)
        return page

    async def get_approval(
        self, request: approvals.GetApprovalRequest, caller: Caller
    ) -> approvals.GetApprovalResponse:
        caller.require_tenant()
        try:
            asked = pb.FindApprovalRequest(tenant=caller.tenant, id=request.id)
            approval = (await self._gateway.ask(asked, pb.FindApprovalResponse)).approval
            await self._tickets.of(caller, approval.run, scope="approve")
        except NotFound:
            raise NotFound(f"There is no approval `{request.id[:100]}` that this key can read.") from None
        _withhold_result(approval, caller)
        return approvals.GetApprovalResponse(approval=approval)

    async def approve(self, request: approvals.ApproveRequest, caller: Caller) -> approvals.ApproveResponse:
        decision = pb.DecideApprovalRequest(
            decider=_decider(caller), id=request.id, approve=True, reason=request.reason
        )
        if request.HasField("arguments"):
            decision.arguments.CopyFrom(request.arguments)
        return approvals.ApproveResponse(approval=await self._decide(decision, caller))

    async def deny(self, request: approvals.DenyRequest, caller: Caller) -> approvals.DenyResponse:
        decision = pb.DecideApprovalRequest(decider=_decider(caller), id=request.id, reason=request.reason)
        return approvals.DenyResponse(approval=await self._decide(decision, caller))

    async def list_effects(self, request: effects.ListEffectsRequest, caller: Caller) -> effects.ListEffectsResponse:
        await self._require(caller, "approve", request.run)
        asked = pb.PageEffectsRequest(tenant=caller.tenant, query=request)
        return (await self._gateway.ask(asked, pb.PageEffectsResponse)).page

    async def resolve_effect(
        self, request: effects.ResolveEffectRequest, caller: Caller
    ) -> effects.ResolveEffectResponse:
        decision = pb.DecideEffectRequest(decider=_decider(caller), resolution=request)
        decided = await self._gateway.ask(decision, pb.DecideEffectResponse, _BACKEND_SECONDS)
        if decided.HasField("wake"):
            await self._wake(decided.wake, caller)
        return effects.ResolveEffectResponse(effect=decided.effect)

    async def list_denials(self, request: effects.ListDenialsRequest, caller: Caller) -> effects.ListDenialsResponse:
        await self._require(caller, "apply", request.run)
        asked = pb.PageDenialsRequest(tenant=caller.tenant, query=request)
        return (await self._gateway.ask(asked, pb.PageDenialsResponse)).page

    async def _require(self, caller: Caller, scope: str, run: str) -> None:
        caller.require(scope)
        if run:
            await self._tickets.of(caller, run, scope=scope)

    async def _decide(self, decision: pb.DecideApprovalRequest, caller: Caller) -> approvals.Approval:
        decided = await self._gateway.ask(decision, pb.DecideApprovalResponse, _BACKEND_SECONDS)
        await self._wake(decided.wake, caller)
        return decided.approval

    async def _wake(self, wake: pb.Wake, caller: Caller) -> None:
        """The decision is committed, and the topic brings it to the run if this does not."""
        with suppress(Unavailable, NotFound, TimeoutError):
            async with asyncio.timeout(_WAKE_SECONDS):
                issued = await self._tickets.of(caller, wake.run, scope="approve")
                await self._runs.post(issued, wake.id, wake.kind, wake.step)


def _decider(caller: Caller) -> pb.Decider:
    caller.require("approve")
    return pb.Decider(tenant=caller.tenant, subject=caller.subject, key_id=caller.key_id)


def _withhold_result(approval: approvals.Approval, caller: Caller) -> None:
    if not (approval.tool or caller.has("approve")):
        approval.ClearField("arguments")
        approval.ClearField("edited_arguments")
