"""What control asks on behalf of people: to see what waits for them, and to bring their decisions."""

from surerun_internal.v1 import decisions_pb2 as pb
from surerun_tool_gateway.approvals import Approvals, CheckEdit
from surerun_tool_gateway.denials import Denials
from surerun_tool_gateway.resolutions import Resolutions


class Desk:
    def __init__(self, approvals: Approvals, check_edit: CheckEdit, resolutions: Resolutions, denials: Denials) -> None:
        self._approvals = approvals
        self._check_edit = check_edit
        self._resolutions = resolutions
        self._denials = denials

    async def find_approval(self, request: pb.FindApprovalRequest) -> pb.FindApprovalResponse:
        _, kept = await self._approvals.get(request.tenant, request.id)
        return pb.FindApprovalResponse(approval=kept.record.approval)

    async def page_approvals(self, request: pb.PageApprovalsRequest) -> pb.PageApprovalsResponse:
        return pb.PageApprovalsResponse(page=await self._approvals.page(request.tenant, request.query))

    async def decide_approval(self, request: pb.DecideApprovalRequest) -> pb.DecideApprovalResponse:
        return await self._approvals.decide(request, self._check_edit)

    async def page_effects(self, request: pb.PageEffectsRequest) -> pb.PageEffectsResponse:
        return pb.PageEffectsResponse(page=await self._resolutions.page(request.tenant, request.query))

    async def decide_effect(self, request: pb.DecideEffectRequest) -> pb.DecideEffectResponse:
        return await self._resolutions.decide(request.decider, request.resolution)

    async def page_denials(self, request: pb.PageDenialsRequest) -> pb.PageDenialsResponse:
        return pb.PageDenialsResponse(page=await self._denials.page(request.tenant, request.query))
